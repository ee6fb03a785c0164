"""`tfshards tokenize`: text to a token dataset."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError, StorageError, check_choice
from tfshards._build.job import Content, Job
from tfshards._build.options import WriteOptions
from tfshards._build.recipe import make_recipe
from tfshards._build.tokens import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._format import layout, storage
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import InputFile, Inputs, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Source, Tokens
from tfshards._sources.text import fast, library, plan, reach
from tfshards._sources.text.cuts import Cutter, Engine
from tfshards._sources.text.encoder import Encoder, Joiner
from tfshards._sources.text.options import DEFAULT_ENCODING, TextOptions
from tfshards._sources.text.reader import TextReader
from tfshards._sources.text.tokenizer import TokenizerFile, choose_bos, choose_eos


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
    split: str = "train",
    **options: Any,
) -> Dataset:
    r"""Tokenizes text, JSON Lines or Parquet into a token dataset.

    The ids are those of encoding each whole document at once, with any number of workers.

    Args:
        inputs: A file, folder or glob, or a list of them; `-` is standard input. Any other iterable
            of strings, such as a generator or `iter(texts)`, gives the documents themselves.
        out_dir: The dataset's folder.
        tokenizer: A name on the Hugging Face hub, a folder, or a `tokenizer.json`.
        shard_tokens: The tokens in every shard but the last.
        record_tokens: The tokens in every record but a shard's last.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        bos: The token before each document, `none`, or `auto` for what the tokenizer puts there.
        eos: The token after each document, `none`, or `auto` for the tokenizer's own.
        input_format: `text`, `jsonl`, `parquet`, or `auto` to go by each file's name.
        text_key: The JSON key or Parquet column that holds the text.
        separator: What divides a text file into documents, such as `\n` for one on each line.
            Without it, a text file is one document.
        text_encoding: The encoding of text and JSON Lines files.
        special_tokens: `match` turns a literal `<|endoftext|>` into its id; `text` encodes it as
            plain text.
        engine: `tokenizers`, or the quicker `gigatoken`, which is checked against it on samples.
        whole_documents: Never encode a document in pieces. Memory then grows with the longest one.
        bad_rows: Whether a broken JSON line or a row with no text should `fail` the run, or be
            counted and left out (`skip`).
        holdout: The fraction of the documents that belongs to the validation split.
        split: With `holdout`, the side to write: `train` or `validation`.
        **options: `store_as`, `workers`, `overwrite`, `runner` and `beam_options`.

    Returns:
        The dataset, opened.
    """
    out_dir, sizes = (
        storage.to_url(out_dir),
        TokenSizes(shard_tokens, record_tokens, drop_remainder),
    )
    replaces: re.Pattern[str] | None = options.pop("_replaces", None)
    write = WriteOptions(**options)
    text = TextOptions(
        input_format=input_format,
        text_key=text_key,
        separator=separator,
        text_encoding=text_encoding,
        bad_rows=bad_rows,
        holdout=holdout,
        split=split,
    )
    check_choice("special_tokens", special_tokens, ("match", "text"))
    check_choice("engine", engine, ("tokenizers", "gigatoken"))
    skipped = Skipped()
    files, strings = _resolve(inputs, out_dir, skipped)
    file = TokenizerFile.find(tokenizer)
    with library.one_thread():
        match = special_tokens == "match"
        reference = library.LibraryTokenizer(file.content, file.name, match_special=match)
        ends = {
            "bos_id": choose_bos(bos, file, reference),
            "eos_id": choose_eos(eos, file, reference),
        }
        software = {"tokenizers": library.VERSION}
        chosen: Engine = reference
        if engine == "gigatoken":
            chosen, software["gigatoken"] = fast.FastTokenizer(reference), fast.version()
        places = (
            reach.Places.NOWHERE if whole_documents else reach.cut_places(reference.description)
        )
        reader = TextReader(
            text,
            Encoder(chosen, Joiner.find(reference), ends["bos_id"], ends["eos_id"]),
            Cutter(
                chosen,
                places,
                reach.window_chars(reference.description),
                reach.words_stand_alone(reference.description),
            ),
        )
        settings = {
            "tokenizer_sha256": file.sha256,
            **ends,
            "special_tokens": special_tokens,
            **text.recipe(),
            **vars(sizes),
            **write._recipe(),
        }
        division: dict[str, Any] = {"whole_documents": whole_documents}
        if plan.few_large_streams(files or [], reader):
            division["runner"] = write.runner
        recipe = make_recipe("tokenize", settings, files)
        kept: dict[str, Content] = {layout.TOKENIZER: file.content}
        job = Job(
            out_dir, write, recipe, software, kept, replaces, division=division, inputs=files or ()
        )
        source: Source[Tokens] = (
            plan.string_source(strings, reader)
            if files is None
            else plan.file_source(files, reader, skipped, driver_reads=write.runner == "local")
        )
        about = file.describe() | ends
        return write_tokens(
            job, source, sizes, max_id=reference.max_id, tokenizer=about, check=_check
        )


def _resolve(
    inputs: Inputs | Iterable[str], out_dir: str, skipped: Skipped
) -> tuple[list[InputFile] | None, Iterable[Any]]:
    """Returns the input files, or else None and the documents."""
    if isinstance(inputs, str | os.PathLike):
        return find_files(inputs, skipped, out_dir=out_dir), ()
    if not isinstance(inputs, Iterable):
        raise OptionError(f"inputs must be paths or an iterable of strings; got {inputs!r}.")
    if isinstance(inputs, list | tuple):
        try:
            return find_files(inputs, skipped, out_dir=out_dir), ()
        except (InputError, StorageError) as error:
            if not any(isinstance(each, str) and len(each.split()) != 1 for each in inputs):
                raise
            # Guessing would turn a mistyped path into a dataset of that path's name.
            raise InputError(
                f"{str(error)[:300]} A list names files; to tokenize its strings, pass iter(texts)."
            ) from None
    rest = iter(inputs)
    first = list(itertools.islice(rest, 1))
    if first and isinstance(first[0], os.PathLike):  # Such as `Path.glob` gives, in no fixed order.
        return find_files(sorted([*first, *rest], key=os.fspath), skipped, out_dir=out_dir), ()
    return None, itertools.chain(first, rest)


def _check(num_tokens: int, skipped: Skipped) -> None:
    if num_tokens:
        return
    if bad := skipped.counts["bad_rows"]:
        raise InputError(
            f"There is no document to write, and {bad:,} rows are bad. "
            f"{skipped.remarks['bad_rows']}"
        )
    log.warning("There is no document to write, so the dataset is empty.")
