"""`tfshards import-table`: CSV, JSON, Parquet and Arrow tables to a row dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base.choices import EngineName
from tfshards._base.errors import OptionError, as_names, by_name
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.disputes import settles_disputes
from tfshards._commands.keywords import TableKeywords
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.source import RecordFiles
from tfshards._sources.text.parallel import ParallelLines, paths_by_column
from tfshards._stages.columns.options import TableOptions, fill_texts
from tfshards._stages.columns.stage import OptionalIds, TypedColumns
from tfshards._stages.holdout import SplitOptions
from tfshards._stages.shuffle import Shuffle
from tfshards._stages.text.stage import TokenizeColumns
from tfshards._storage import storage
from tfshards._tokenizers import library


@takes(RecordOptions, SplitOptions, RowOptions)
@settles_disputes
def import_table(
    inputs: Inputs | None,
    out_dir: storage.PathLike,
    *,
    columns: Sequence[str] = (),
    dtype: Sequence[str] | Mapping[str, Any] = (),
    fill: Sequence[str] | Mapping[str, Any] = (),
    optional: Sequence[str] = (),
    tokenize: Sequence[str] = (),
    tokenizer: storage.PathLike | None = None,
    engine: EngineName = "auto",
    lines: Sequence[str] | Mapping[str, Inputs] = (),
    **options: Unpack[TableKeywords],
) -> Dataset:
    """Imports the rows of CSV, TSV, JSON, JSON Lines, Parquet or Arrow files.

    Values are kept exactly. A list becomes an axis of variable length, and a struct's members
    become fields such as `a/b`. A column with nulls gets one more axis, of length 0 or 1.

    Args:
        inputs: A file, folder or glob, or a list of them. With `lines`, None.
        out_dir: The dataset's folder.
        columns: The columns to take, such as `text,label`. By default, all.
        dtype: A column's dtype, as in `age:int32`. `string` keeps a cell's text, and `json` keeps
            any value as JSON text. Can be given more than once.
        fill: A value to put for a column's nulls, as in `age:-1`, so that the field keeps its plain
            shape. A null list becomes empty. Can be given more than once.
        optional: The columns to store as if they had nulls, so that a later append or another
            split may have some. A file may also lack them.
        tokenize: The text columns to turn into token ids, such as `source,target`.
        tokenizer: The tokenizer for the `tokenize` columns: a name on the Hugging Face hub, a
            folder, a `tokenizer.json` or a SentencePiece model.
        engine: The library that encodes: `tokenizers`, `gigatoken`, or `auto` for the quicker of
            those that are installed and fit. The ids are the same.
        lines: In place of the inputs, a text file for each column, as in `source=a.de,target=a.en`.
            Each line gives one row, and the files must be equally long.
    """
    splits, rows = among(options, SplitOptions), among(options, RowOptions)
    records, paths = among(options, RecordOptions), paths_by_column(lines)
    if paths and inputs:
        raise OptionError("--lines names all the files. Drop the other inputs.")
    source = (
        ParallelLines(paths, records, splits.of_files)
        if paths
        else RecordFiles(() if inputs is None else inputs, records, splits.of_files)
    )
    texts = tuple(as_names("tokenize", tokenize))
    taken = tuple(as_names("columns", columns))
    # A line is text, even if it has only digits.
    dtypes = {name: "string" for name in paths if name in (taken or paths)}
    table = TableOptions(
        columns=taken,
        dtypes=dtypes | by_name("dtype", dtype),
        fill=fill_texts(fill),
        optional=tuple(as_names("optional", optional)),
        tokenize=texts,
    )
    typed = TypedColumns(table)
    with library.one_thread():
        tokenizing = [TokenizeColumns(texts, tokenizer, engine), OptionalIds(typed)]
        stages = [*typed.with_holdout(splits), *tokenizing, Shuffle(rows.seed)]
        return build("import-table", source, stages, RowShards(out_dir, rows), rows)
