"""`tfshards tokenize-chat`: conversations to a token dataset with a loss mask."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import OptionError, as_names, check_choice
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import WriteKeywords, WriteOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.token_writer import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._sources.chat import templates
from tfshards._sources.chat.reader import FORMATS, ChatOptions, ChatReader, Frame
from tfshards._sources.chat.rendering import Rendering
from tfshards._sources.holdout import Holdout
from tfshards._sources.records.options import DEFAULT_ENCODING
from tfshards._sources.tables.formats import find_tables
from tfshards._storage import storage
from tfshards._tokenizers import library
from tfshards._tokenizers.files import TokenizerFile
from tfshards._tokenizers.frames import choose_bos, choose_eos


@takes(WriteOptions)
def tokenize_chat(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    tokenizer: storage.PathLike,
    chat_template: storage.PathLike | None = None,
    train_on: str = "assistant",
    template_vars: str | Mapping[str, Any] | None = None,
    date: str = "2026-01-01",
    keep: Sequence[str] = (),
    bad_rows: str = "fail",
    holdout: float | None = None,
    holdout_key: Sequence[str] = (),
    split: str | None = None,
    bos: str | None = "auto",
    eos: str | None = "auto",
    shard_tokens: int = SHARD_TOKENS,
    input_format: str = "auto",
    text_encoding: str = DEFAULT_ENCODING,
    delimiter: str | None = None,
    quoting: str = "double",
    header_line: int | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Tokenizes conversations into a token dataset whose loss mask marks the answers.

    A row has `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`, or a
    `prompt` and a `completion`. The ids are those of `apply_chat_template` in `transformers`.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        chat_template: A Jinja file, the name of one of the tokenizer's templates, or `none` to
            join each prompt and completion as they are. By default, the tokenizer's own.
        train_on: Which tokens are targets: every answer of the `assistant`, only the `last` answer,
            or `all` tokens.
        template_vars: More variables for the template, as a JSON object such as
            `{"enable_thinking": false}`.
        date: The date that a template gets when it asks for today's, as YYYY-MM-DD.
        keep: The keys or columns to store with each conversation's file and line, such as
            `id,source`.
        bad_rows: Whether a row that is broken, has no target or is refused by the template should
            `fail` the run, or be counted and left out (`skip`).
        holdout: The fraction of the conversations that belongs to the validation split.
        holdout_key: The keys or columns that decide a conversation's split, or `all` for all its
            messages. By default, what the user says before the first answer.
        split: With `holdout`, the split to write: `train`, which is the default, or `validation`.
            Otherwise, the split to take from inputs that are named by split, or `all`.
        bos: With no template, the token before each prompt, `none`, or `auto`.
        eos: With no template, the token after each completion, `none`, or `auto`.
        shard_tokens: The number of tokens in every shard but the last.
        input_format: `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, or `auto` to go by each
            file's name and first bytes.
        text_encoding: The encoding of JSON and CSV files.
        delimiter: What divides the cells of a CSV file, such as `;` or `tab`. By default, it is
            found from the first lines.
        quoting: `double` if a cell may be in double quotes, or `none` if a quote is plain text.
        header_line: The number of the CSV line that names the columns, for a file with a title
            above it.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), WriteOptions(**options), Skipped()
    sizes = TokenSizes(shard_tokens, RECORD_TOKENS)
    chat = ChatOptions(
        holdout=Holdout.of(holdout, split, holdout_key),
        keep=tuple(as_names("keep", keep)),
        bad_rows=bad_rows,
        input_format=input_format,
        text_encoding=text_encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_line=header_line,
    )
    check_choice("train_on", train_on, ("assistant", "last", "all"))
    variables, day = templates.parsed_variables(template_vars), templates.parsed_date(date)
    known = find_tables(
        inputs, out_dir, chat, skipped, None if chat.holdout else split, (*FORMATS, "auto")
    )
    if base := Base.of(out_dir, write, "tokenize-chat"):
        new = set(base.new_among([each.file for each in known]))
        known = [each for each in known if each.file in new]
    file, files = TokenizerFile.find(tokenizer), [each.file for each in known]
    settings = {"tokenizer_sha256": file.sha256, "train_on": train_on}
    with library.one_thread():
        engine = file.as_transformers_runs_it().load()
        if not isinstance(engine, library.LibraryTokenizer):
            raise OptionError(
                f"{file.name} is a SentencePiece model, which cannot read a chat template's "
                "special tokens. Give the model's tokenizer.json."
            )
        ends: dict[str, Any] = {"bos_id": None, "eos_id": None}
        form: Rendering | Frame
        if sources := templates.find_sources(chat_template, file):
            if (bos, eos) != ("auto", "auto"):
                raise OptionError(
                    "A chat template writes its own BOS and EOS. Drop --bos and --eos."
                )
            name = os.fspath(chat_template or f"The chat template of {file.name}")
            given = templates.special_tokens(file, engine, sources) | variables
            template = templates.Template(sources, name, day, given)
            form = Rendering(template, train_on)
            settings |= {"chat_template_sha256": template.sha256, "date": day.isoformat()}
        else:
            if chat_template is None:
                log.info(f"{file.name} has no chat template, so prompts are taken as plain text.")
            ends = {
                "bos_id": choose_bos(bos, file, engine),
                "eos_id": choose_eos(eos, file, engine),
            }
            form, given = Frame(ends["bos_id"], ends["eos_id"], train_on == "all"), {}
        recipe = make_recipe(
            "tokenize-chat",
            settings
            | {"template_vars": given or None}
            | ends
            | chat.recipe()
            | vars(sizes)
            | write._recipe(),
            files,
        )
        if base and not files:
            base.check_options(recipe)
            return base.as_it_is()
        reader = ChatReader(
            chat, engine, form, is_guarded=bool(file.settings.get("sanitize_control_tokens"))
        )
        task_options = {"runner": write.runner} if reader.splitter.few_large_streams(known) else {}
        return write_tokens(
            Job(
                out_dir,
                write,
                recipe,
                engine.software,
                file.kept,
                task_options=task_options,
                inputs=files,
                base=base,
            ),
            reader.source(known, skipped, driver_reads=write.runner == "local"),
            sizes,
            max_id=engine.max_id,
            tokenizer=file.describe() | ends,
            noun="conversation",
        )
