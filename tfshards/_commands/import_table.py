"""`tfshards import-table`: CSV, JSON, Parquet and Arrow tables to a row dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import OptionError, as_names, by_name
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._commands.tables import write_table
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._sources.holdout import Holdout
from tfshards._sources.records import readers
from tfshards._sources.records.options import DEFAULT_ENCODING
from tfshards._sources.tables.formats import find_tables
from tfshards._sources.tables.options import TableOptions
from tfshards._sources.tables.reader import TableReader
from tfshards._sources.text.encoder import FramedEncoder, Joiner, TypedSpecials
from tfshards._storage import storage
from tfshards._tokenizers import library
from tfshards._tokenizers.files import TokenizerFile
from tfshards._tokenizers.frames import frame_of


@takes(RowOptions)
def import_table(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    columns: Sequence[str] = (),
    dtype: Sequence[str] | Mapping[str, Any] = (),
    tokenize: Sequence[str] = (),
    tokenizer: storage.PathLike | None = None,
    bad_rows: str = "fail",
    holdout: float | None = None,
    holdout_key: Sequence[str] = (),
    split: str | None = None,
    input_format: str = "auto",
    text_encoding: str = DEFAULT_ENCODING,
    delimiter: str | None = None,
    quoting: str = "double",
    header_line: int | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Imports the rows of CSV, TSV, JSON, JSON Lines, Parquet or Arrow files.

    Values are kept exactly. A list becomes an axis of variable length, and a struct's members
    become fields such as `a/b`.

    Args:
        inputs: A file, folder or glob, or a list of them.
        out_dir: The dataset's folder.
        columns: The columns to take, such as `text,label`. By default, all.
        dtype: A column's dtype, as in `age:int32`. `string` keeps a cell's text, and `json` keeps
            any value as JSON text. Can be given more than once.
        tokenize: The text columns to turn into token ids, such as `source,target`.
        tokenizer: The tokenizer for the `tokenize` columns: a name on the Hugging Face hub, a
            folder, a `tokenizer.json` or a SentencePiece model.
        bad_rows: Whether a broken row, a null or an empty cell among numbers should `fail` the
            run, or be counted and left out (`skip`).
        holdout: The fraction of the rows that belongs to the validation split.
        holdout_key: The columns that decide a row's split, such as `customer`, or `all`. By
            default, the first of `tokenize`.
        split: With `holdout`, the split to write: `train`, which is the default, or `validation`.
            Otherwise, the split to take from inputs that are named by split, or `all`.
        input_format: `csv`, `tsv`, `json`, `jsonl`, `parquet`, `arrow`, or `auto` to go by each
            file's name and first bytes.
        text_encoding: The encoding of CSV and JSON files.
        delimiter: What divides the cells of a CSV file, such as `;` or `tab`. By default, it is
            found from the first lines.
        quoting: `double` if a cell may be in double quotes, or `none` if a quote is plain text.
        header_line: The number of the CSV line that names the columns, for a file with a title
            above it. 0 means that there is no header, and the columns are called 1, 2 and so on.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), RowOptions(**options), Skipped()
    table = TableOptions(
        columns=tuple(as_names("columns", columns)),
        dtypes=by_name("dtype", dtype),
        tokenize=tuple(as_names("tokenize", tokenize)),
        bad_rows=bad_rows,
        holdout=Holdout.of(holdout, split, holdout_key),
        input_format=input_format,
        text_encoding=text_encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_line=header_line,
    )
    if table.tokenize and tokenizer is None:
        raise OptionError("--tokenize needs --tokenizer, such as --tokenizer=gpt2.")
    known = find_tables(inputs, out_dir, table, skipped, None if table.holdout else split)
    if tokenizer is None or not table.tokenize:
        if tokenizer is not None:
            log.warning("--tokenizer has no effect, since --tokenize names no column.")
        reader = TableReader(table, readers.read_span)
        return write_table("import-table", reader, known, out_dir, write, skipped)
    file = TokenizerFile.find(tokenizer)
    with library.one_thread():
        engine = file.load()
        before, after = frame_of(engine)
        encoder = FramedEncoder(engine, Joiner.find(engine), before, after, TypedSpecials(engine))
        reader = TableReader(table, readers.read_span, encoder)
        return write_table(
            "import-table", reader, known, out_dir, write, skipped, file, engine.software
        )
