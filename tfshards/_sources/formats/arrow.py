"""Reading Parquet and Arrow, through pyarrow."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tfshards._base.errors import InputError, import_extra
from tfshards._flow.batch import Batch
from tfshards._sources.records import arrow_sizes
from tfshards._sources.records.reading import Format, Reading
from tfshards._sources.records.streams import Span, Stream
from tfshards._sources.records.tables import Arrow

FILE_MAGIC = b"ARROW1"  # The other form of Arrow is a stream, which has no table of its batches.
NO_ROWS = b"tfshards.no_rows"  # In a batch's metadata, this says that its whole file is empty.
_ROW = "row {}".format
_MAX_BATCH_ROWS = 1 << 14
_TEXTS = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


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


def _wanted(schema: Any, reading: Reading) -> list[str]:
    kinds = {
        f.name: str(f.type.value_type if hasattr(f.type, "ordered") else f.type) for f in schema
    }
    types = ["text" if kinds[name] in _TEXTS else kinds[name] for name in schema.names]
    reading.check_columns(schema.names, types)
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
            yield reading.batch(Arrow(table[start:stop]), numbers, int(size), _ROW)
            start = stop
        before += len(table)


def _empty(pyarrow: Any, schema: Any, names: list[str], reading: Reading, *, is_all: bool) -> Batch:
    """Returns a batch with no rows, so that even an empty file reports its columns' types."""
    metadata = (schema.metadata or {}) | ({NO_ROWS: b""} if is_all else {})
    own = pyarrow.schema(map(schema.field, names), metadata)
    table = pyarrow.RecordBatch.from_arrays([pyarrow.nulls(0, f.type) for f in own], schema=own)
    return reading.batch(Arrow(table), [], 0, _ROW)


def read_parquet(raw: BinaryIO, span: Span | None, reading: Reading) -> Iterator[Batch]:
    """Reads the span's share of the row groups, or all of them."""
    with _reporting(reading, "Parquet") as pyarrow:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        names, before = _wanted(file.schema_arrow, reading), 0
        yield _empty(pyarrow, file.schema_arrow, names, reading, is_all=not file.metadata.num_rows)
        wanted, block_size = set(names), reading.options.block_size
        columns = [n for n, path in enumerate(file.reader.column_paths) if path[0] in wanted]
        for number in range(file.num_row_groups):
            if span is None or span.has_part(number, file.num_row_groups):
                rows = arrow_sizes.rows_at_once(raw, file, number, columns, block_size, pyarrow)
                tables = file.iter_batches(rows, [number], names, use_threads=False)
                yield from _numbered(pyarrow, tables, before, reading)
            before += file.metadata.row_group(number).num_rows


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
    names, before = _wanted(schema, reading), 0
    tables = filter(len, tables)
    table = next(tables, None)
    yield _empty(pyarrow, schema, names, reading, is_all=table is None)
    while table is not None:
        (table := table.select(names)).validate(full=True)
        yield from _numbered(pyarrow, [table], before, reading)
        before, table = before + len(table), next(tables, None)


FORMATS = [
    Format("parquet", read_parquet_stream, read_parquet, require=require_pyarrow),
    Format("arrow", read_arrow_stream, read_file=read_arrow_file, require=require_pyarrow),
]
