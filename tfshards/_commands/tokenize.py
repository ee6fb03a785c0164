"""`tfshards tokenize`: text to a token dataset."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError, StorageError, as_names, check_choice
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import WriteKeywords, WriteOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.token_writer import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._format.dataset import Dataset
from tfshards._inputs import splits
from tfshards._inputs.files import InputFile, Inputs, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources.holdout import Holdout
from tfshards._sources.records.options import DEFAULT_ENCODING
from tfshards._sources.records.tasks import total_size
from tfshards._sources.text import formats
from tfshards._sources.text.cuts import Cutter, Engine
from tfshards._sources.text.encoder import Encoder, Joiner, TypedSpecials
from tfshards._sources.text.options import TextOptions
from tfshards._sources.text.reader import TextReader
from tfshards._storage import storage
from tfshards._tokenizers import fast, library
from tfshards._tokenizers.files import Tokenizer, TokenizerFile
from tfshards._tokenizers.frames import choose_bos, choose_eos

_LARGE_JOB_BYTES = 20_000_000


@takes(WriteOptions)
def tokenize(
    inputs: Inputs | Iterable[str],
    out_dir: storage.PathLike,
    *,
    tokenizer: storage.PathLike = "gpt2",
    shard_tokens: int = SHARD_TOKENS,
    record_tokens: int = RECORD_TOKENS,
    drop_remainder: bool = False,
    bos: str | None = "auto",
    eos: str | None = "auto",
    input_format: str = "auto",
    text_key: str = "text",
    separator: str | None = None,
    text_encoding: str = DEFAULT_ENCODING,
    special_tokens: str = "match",
    engine: str = "tokenizers",
    whole_documents: bool = False,
    bad_rows: str = "fail",
    holdout: float | None = None,
    holdout_key: Sequence[str] = (),
    split: str | None = None,
    keep: Sequence[str] = (),
    delimiter: str | None = None,
    quoting: str = "double",
    header_line: int | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    r"""Tokenizes text files, tables or archives into a token dataset.

    The ids are those of encoding each whole document at once, with any number of workers.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input. Any other iterable
            of strings, such as a generator or `iter(texts)`, gives the documents themselves.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder, a `tokenizer.json` or a SentencePiece
            model.
        shard_tokens: The number of tokens in every shard but the last.
        record_tokens: The number of tokens in every record but a shard's last.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        bos: The token before each document, `none`, or `auto` for what the tokenizer puts there.
        eos: The token after each document, `none`, or `auto` for the tokenizer's own.
        input_format: `text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, or `auto` to go by
            each file's name and first bytes.
        text_key: The key, column or feature that holds the text.
        separator: What divides a text file into documents, such as `\n` for one on each line.
            Without it, a text file is one document.
        text_encoding: The encoding of text, JSON and CSV files.
        special_tokens: `match` turns a literal `<|endoftext|>` into its id; `text` encodes it as
            plain text.
        engine: The library that encodes: `tokenizers`, or the quicker `gigatoken`, whose ids are
            checked against `tokenizers` on samples.
        whole_documents: Never encode a document in pieces. Memory then grows with the longest one.
        bad_rows: Whether a broken JSON line or a row with no text should `fail` the run, or be
            counted and left out (`skip`).
        holdout: The fraction of the documents that belongs to the validation split.
        holdout_key: The keys or columns that decide a document's split, such as `url`. By default,
            its text does.
        split: With `holdout`, the split to write: `train`, which is the default, or `validation`.
            Otherwise, the split to take from inputs that are named by split, or `all`.
        keep: The keys or columns to store with each document's file and line, such as `id,url`.
        delimiter: What divides the cells of a CSV file, such as `;` or `tab`. By default, it is
            found from the first lines.
        quoting: `double` if a cell may be in double quotes, or `none` if a quote is plain text.
        header_line: The number of the CSV line that names the columns, for a file with a title
            above it. 0 means that there is no header, and the columns are called 1, 2 and so on.

    Returns:
        The dataset, opened.
    """
    sizes, write = TokenSizes(shard_tokens, record_tokens, drop_remainder), WriteOptions(**options)
    text = TextOptions(
        input_format=input_format,
        text_key=text_key,
        separator=separator,
        text_encoding=text_encoding,
        bad_rows=bad_rows,
        holdout=Holdout.of(holdout, split, holdout_key).or_key(text_key),
        keep=tuple(as_names("keep", keep)),
        delimiter=delimiter,
        quoting=quoting,
        header_line=header_line,
    )
    encoding = Encoding(tokenizer, bos, eos, special_tokens, engine, whole_documents)
    return write_text(inputs, storage.to_url(out_dir), text, encoding, sizes, write, split)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How documents become ids. `tokenize` describes the attributes."""

    tokenizer: storage.PathLike
    bos: str | None
    eos: str | None
    special_tokens: str = "match"
    engine: str = "tokenizers"
    whole_documents: bool = False

    def __post_init__(self) -> None:
        check_choice("special_tokens", self.special_tokens, ("match", "text"))
        check_choice("engine", self.engine, ("tokenizers", "gigatoken"))


def write_text(
    inputs: Inputs | Iterable[str],
    out_dir: str,
    text: TextOptions,
    encoding: Encoding,
    sizes: TokenSizes,
    write: WriteOptions,
    split: str | None = None,
    job_type: type[Job] = Job,
) -> Dataset:
    skipped = Skipped()
    files, strings = _resolve(inputs, out_dir, skipped, None if text.holdout else split)
    base = Base.of(out_dir, write, "tokenize")
    if base and files:
        files = base.new_among(files)
    known = formats.settled(files, text, skipped) if files else []
    file = TokenizerFile.find(encoding.tokenizer)
    with library.one_thread():
        reference = file.load(match_special=encoding.special_tokens == "match")
        ends = {
            "bos_id": choose_bos(encoding.bos, file, reference),
            "eos_id": choose_eos(encoding.eos, file, reference),
        }
        chosen, software = _engine(encoding.engine, reference, total_size(known) or 0)
        reader = TextReader(
            text,
            Encoder(
                chosen,
                Joiner.find(reference),
                ends["bos_id"],
                ends["eos_id"],
                TypedSpecials(reference),
            ),
            Cutter.of(reference, chosen, whole_documents=encoding.whole_documents),
        )
        settings = {
            "tokenizer_sha256": file.sha256,
            **ends,
            "special_tokens": encoding.special_tokens,
            **text.recipe(),
            **vars(sizes),
            **write._recipe(),
        }
        task_options: dict[str, Any] = {"whole_documents": encoding.whole_documents}
        if reader.splitter.few_large_streams(known):
            task_options["runner"] = write.runner
        recipe = make_recipe("tokenize", settings, files)
        job = job_type(
            out_dir,
            write,
            recipe,
            software,
            file.kept,
            task_options=task_options,
            inputs=files or (),
            base=base,
        )
        if base and files == []:
            base.check_options(recipe)
            return base.as_it_is()
        source = (
            reader.string_source(strings)
            if files is None
            else reader.file_source(known, skipped, driver_reads=write.runner == "local")
        )
        about = file.describe() | ends
        return write_tokens(
            job,
            source,
            sizes,
            max_id=reference.max_id,
            tokenizer=about,
            noun="document",
        )


def _engine(name: str, reference: Tokenizer, size: int) -> tuple[Engine, dict[str, str]]:
    """Returns the engine that encodes, and the versions of the packages behind it."""
    if not isinstance(reference, library.LibraryTokenizer):
        if name == "gigatoken":
            raise OptionError("gigatoken cannot run a SentencePiece model. Drop --engine.")
    elif name == "gigatoken":
        return fast.FastTokenizer(reference), reference.software | {"gigatoken": fast.version()}
    elif size >= _LARGE_JOB_BYTES and not library.IS_V1:
        log.info(
            f"tokenizers {library.VERSION} is installed, and 1.x is many times quicker. Upgrade "
            'it, or install the "fast" extra and pass --engine=gigatoken.'
        )
    return reference, reference.software


def _resolve(
    inputs: Inputs | Iterable[str], out_dir: str, skipped: Skipped, split: str | None
) -> tuple[list[InputFile] | None, Iterable[Any]]:
    """Returns the input files, or else None and the documents."""
    find = functools.partial(
        find_files, skipped=skipped, out_dir=out_dir, companions="beside data", split=split
    )
    if isinstance(inputs, str | os.PathLike):
        return find(inputs), ()
    if not isinstance(inputs, Iterable):
        raise OptionError(f"inputs must be paths or an iterable of strings; got {inputs!r}.")
    if isinstance(inputs, list | tuple):
        try:
            return find(inputs), ()
        except (InputError, StorageError) as error:
            if not any(isinstance(each, str) and len(each.split()) != 1 for each in inputs):
                raise
            # Guessing would turn a mistyped path into a dataset of that path's name.
            raise InputError(
                f"{str(error)[:300]} A list names files; to tokenize its strings, pass iter(texts)."
            ) from None
    rest = iter(inputs)
    first = list(itertools.islice(rest, 1))
    # Paths from `Path.glob` and the like come in no fixed order.
    if first and isinstance(first[0], os.PathLike):
        return find(sorted([*first, *rest], key=os.fspath)), ()
    splits.Choice(split, skipped).check_named()
    return None, itertools.chain(first, rest)
