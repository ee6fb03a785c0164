"""Reading Parquet and Arrow, through pyarrow."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tfshards._base.errors import InputError, import_extra
from tfshards._flow.batch import Batch
from tfshards._format.columns import splits_of
from tfshards._sources.records import arrow_sizes
from tfshards._sources.records.arrow_types import no_rows, plain_table
from tfshards._sources.records.reading import Format, Reading
from tfshards._sources.records.streams import Span, Stream
from tfshards._sources.records.tables import Arrow

FILE_MAGIC = b"ARROW1"  # The other form of Arrow is a stream, which has no table of its batches.
NO_ROWS = b"tfshards.no_rows"  # In a batch's metadata, this says that its whole file is empty.
# There too, the paths of the Parquet columns that have nulls or empty lists (true), or may (false).
NULLS = b"tfshards.nulls"
OWN_COLUMNS = b"tfshards.own_columns"  # And their number, before a folder's name adds any.
# With this before its name, a column with INT96 times comes a second time, in nanoseconds. Those
# wrap around outside the years 1677 to 2262, so the column itself is in microseconds.
NANOSECONDS = "\0nanoseconds "
_ROW = "row {}".format
_MAX_BATCH_ROWS = 1 << 14
_TEXTS = {"string", "large_string", "binary", "large_binary", "null"}


def require_pyarrow() -> Any:
    for part in ("parquet", "compute"):
        import_extra(f"pyarrow.{part}", "parquet", "Reading Parquet or Arrow")
    return import_extra("pyarrow", "parquet", "Reading Parquet or Arrow")


@contextlib.contextmanager
def _reporting(reading: Reading, format: str) -> Iterator[Any]:
    pyarrow = require_pyarrow()
    try:
        yield pyarrow
    except MemoryError:  # Arrow's own is an `ArrowException` too.
        raise
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports damaged pages as a bare OSError.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise InputError(f"{reading.name} is not a whole {format} file: {error}") from None


def _wanted(pyarrow: Any, schema: Any, reading: Reading) -> list[str]:
    kinds = map(str, plain_table(no_rows(schema, pyarrow), pyarrow).schema.types)
    reading.check_columns(schema.names, ["text" if kind in _TEXTS else kind for kind in kinds])
    return list(filter(reading.needs.reads, schema.names))


def _numbered(
    pyarrow: Any, tables: Iterable[Any], before: int, reading: Reading
) -> Iterator[Batch]:
    """Cuts the tables into batches that unpack to about a block each."""
    for table in tables:
        sizes = np.zeros(len(table) + 1, np.int64)
        for column in table.columns:
            sizes[1:] += arrow_sizes.row_sizes(column, pyarrow)
        ends, start = sizes.cumsum(), 0
        while start < len(table):
            stop = int(np.searchsorted(ends, ends[start] + reading.options.block_size))
            stop = min(stop, start + _MAX_BATCH_ROWS, len(table))
            numbers, size = range(before + start + 1, before + stop + 1), ends[stop] - ends[start]
            part = plain_table(table[start:stop], pyarrow)
            yield reading.batch(Arrow(part), numbers, int(size), _ROW)
            start = stop
        before += len(table)


def _empty(pyarrow: Any, table: Any, about: dict[bytes, Any], reading: Reading) -> Batch:
    """Returns a batch with no rows, so that even an empty file reports its columns' types."""
    table = table.replace_schema_metadata((table.schema.metadata or {}) | about)
    return reading.batch(Arrow(plain_table(table, pyarrow)), [], 0, _ROW)


def read_parquet(raw: BinaryIO, span: Span | None, reading: Reading) -> Iterator[Batch]:
    """Reads the span's share of the row groups, or all of them."""
    with _reporting(reading, "Parquet") as pyarrow:
        opened = functools.partial(
            pyarrow.parquet.ParquetFile, raw, buffer_size=1 << 20, pre_buffer=False
        )
        file = opened(coerce_int96_timestamp_unit="us")
        names, paths = _wanted(pyarrow, file.schema_arrow, reading), file.reader.column_paths
        wanted, block_size = set(names), reading.options.block_size
        columns = [n for n, path in enumerate(paths) if path[0] in wanted]
        count = file.num_row_groups
        groups = [n for n in range(count) if span is None or span.has_part(n, count)]
        about: dict[bytes, Any] = {} if file.metadata.num_rows else {NO_ROWS: b""}
        empty, times = no_rows(file.schema_arrow, pyarrow).select(names), []
        if reading.needs.reads_twice:
            about[NULLS] = json.dumps(_nulls(file, groups, columns))
            int96 = (n for n in columns if file.schema.column(n).physical_type == "INT96")
            times = sorted({paths[n][0] for n in int96})
        if times:
            fine = opened(metadata=file.metadata)
            empty = _beside(empty, no_rows(fine.schema_arrow, pyarrow).select(times))
        about[OWN_COLUMNS] = str(empty.num_columns)
        yield _empty(pyarrow, empty, about, reading)
        befores = splits_of([file.metadata.row_group(n).num_rows for n in range(count)]).tolist()
        for number in groups:
            rows = arrow_sizes.rows_at_once(raw, file, number, columns, block_size, pyarrow)
            tables = file.iter_batches(rows, [number], names, use_threads=False)
            if times:
                again = fine.iter_batches(rows, [number], times, use_threads=False)
                tables = itertools.starmap(_beside, zip(tables, again, strict=True))
            yield from _numbered(pyarrow, tables, befores[number], reading)


def _nulls(file: Any, groups: list[int], columns: list[int]) -> dict[str, bool]:
    """Returns what some row groups' statistics say of nulls, as `NULLS` describes it."""
    found, paths = dict[str, bool](), file.reader.column_paths
    for group in map(file.metadata.row_group, groups):
        for number in columns:
            statistics, path = group.column(number).statistics, "/".join(paths[number])
            if statistics is None or not statistics.has_null_count:
                found.setdefault(path, False)
            elif statistics.null_count:
                found[path] = True
    return found


def _beside(table: Any, times: Any) -> Any:
    for field, array in zip(times.schema, times.columns, strict=True):
        table = table.append_column(field.with_name(NANOSECONDS + field.name), array)
    return table


def read_parquet_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    return read_parquet(stream.in_memory(reading.name), None, reading)


def read_arrow_file(raw: BinaryIO, reading: Reading) -> Iterator[Batch]:
    if (stream := Stream(raw)).start(len(FILE_MAGIC)) != FILE_MAGIC:
        yield from read_arrow_stream(stream, reading)
        return
    with _reporting(reading, "Arrow") as pyarrow:
        file = pyarrow.ipc.open_file(raw, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        batches = map(file.get_batch, range(file.num_record_batches))
        yield from _checked(pyarrow, file.schema, batches, reading)


def read_arrow_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    if stream.start(len(FILE_MAGIC)) == FILE_MAGIC:
        yield from read_arrow_file(stream.in_memory(reading.name), reading)
        return
    with _reporting(reading, "Arrow") as pyarrow:
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        file = pyarrow.ipc.open_stream(stream, options=options)
        yield from _checked(pyarrow, file.schema, file, reading)
    # pyarrow reads nothing after the mark that ends a stream, and does not mind if it is missing.
    if stream.ran_out:
        raise InputError(
            f"{reading.name} is cut short: it lacks the mark that ends an Arrow stream. Fetch it "
            "again, or close the writer that makes it. If you know that it is whole, add the mark "
            r"with `printf '\377\377\377\377\0\0\0\0' >> FILE`."
        )
    if stream.read(1):
        raise InputError(f"{reading.name} has more data after its end. Give each stream a file.")


def _checked(pyarrow: Any, schema: Any, tables: Iterable[Any], reading: Reading) -> Iterator[Batch]:
    """Yields the batches after validating each one.

    Arrow's reader trusts a file's offsets, so a damaged file could otherwise crash the process.
    """
    names, before = _wanted(pyarrow, schema, reading), 0
    tables = filter(len, tables)
    table = next(tables, None)
    about = {NO_ROWS: b""} if table is None else {}
    yield _empty(pyarrow, no_rows(schema, pyarrow).select(names), about, reading)
    while table is not None:
        (table := table.select(names)).validate(full=True)
        yield from _numbered(pyarrow, [table], before, reading)
        before, table = before + len(table), next(tables, None)


FORMATS = [
    Format("parquet", read_parquet_stream, read_parquet, require=require_pyarrow),
    Format("arrow", read_arrow_stream, read_file=read_arrow_file, require=require_pyarrow),
]
