"""Reading Parquet and Arrow, through pyarrow."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tfshards._base.errors import InputError, import_extra
from tfshards._sources.records.batches import Arrow
from tfshards._sources.records.options import Reading
from tfshards._sources.records.streams import Span, Stream

FILE_MAGIC = b"ARROW1"  # The other form of Arrow is a stream, which has no table of its batches.
_STREAM_END = b"\0\0\0\0"
_MAX_BATCH_ROWS = 1 << 14
_TEXTS = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


def require_pyarrow() -> Any:
    import_extra("pyarrow.parquet", "parquet", "Reading Parquet or Arrow")
    return import_extra("pyarrow", "parquet", "Reading Parquet or Arrow")


@contextlib.contextmanager
def _reporting(reading: Reading, format: str) -> Iterator[Any]:
    pyarrow = require_pyarrow()
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports damaged pages as a bare OSError.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise InputError(f"{reading.name} is not a whole {format} file: {error}") from None


def _wanted(schema: Any, reading: Reading) -> list[str]:
    kinds = {
        f.name: str(f.type.value_type if hasattr(f.type, "ordered") else f.type) for f in schema
    }
    types = {name: "text" if kind in _TEXTS else kind for name, kind in kinds.items()}
    reading.options.check_columns(reading.name, types)
    reading.check_names(schema.names)
    return list(filter(reading.options.wants, schema.names))


def _rows_at_once(rows: int, size: int, reading: Reading) -> int:
    return min(max(rows * reading.options.block_size // max(size, 1), 1), _MAX_BATCH_ROWS)


def _numbered(tables: Iterable[Any], before: int, reading: Reading) -> Iterator[Arrow]:
    for table in tables:
        size = table.nbytes
        step = _rows_at_once(len(table), size, reading)
        for start in range(0, len(table), step):
            part = table.slice(start, step)
            numbers = range(before + 1, (before := before + len(part)) + 1)
            yield Arrow(numbers, "row {}".format, size * len(part) // len(table), part)


def _empty(pyarrow: Any, schema: Any, names: list[str]) -> Arrow:
    """Returns a batch with no rows, so that even an empty file reports its columns' types."""
    own = pyarrow.schema(map(schema.field, names), schema.metadata)
    table = pyarrow.RecordBatch.from_arrays([pyarrow.nulls(0, f.type) for f in own], schema=own)
    return Arrow(range(0), "row {}".format, 0, table)


def read_parquet(raw: BinaryIO, span: Span | None, reading: Reading) -> Iterator[Arrow]:
    """Reads the span's share of the row groups, or all of them."""
    with _reporting(reading, "Parquet") as pyarrow:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        names, before = _wanted(file.schema_arrow, reading), 0
        yield _empty(pyarrow, file.schema_arrow, names)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if span is None or span.has_part(number, file.num_row_groups):
                rows = _rows_at_once(group.num_rows, group.total_byte_size, reading)
                # `total_byte_size` counts dictionary-encoded values, which may unpack to far more,
                # so the batch size is capped.
                tables = file.iter_batches(min(rows, 4096), [number], names, use_threads=False)
                yield from _numbered(tables, before, reading)
            before += group.num_rows


def read_parquet_stream(stream: Stream, reading: Reading) -> Iterator[Arrow]:
    return read_parquet(stream.in_memory(reading.name), None, reading)


def read_arrow_file(raw: BinaryIO, reading: Reading) -> Iterator[Arrow]:
    with _reporting(reading, "Arrow") as pyarrow:
        file = pyarrow.ipc.open_file(raw, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        batches = map(file.get_batch, range(file.num_record_batches))
        yield from _checked(pyarrow, file.schema, batches, reading)


def read_arrow_stream(stream: Stream, reading: Reading) -> Iterator[Arrow]:
    if stream.start(len(FILE_MAGIC)) == FILE_MAGIC:
        yield from read_arrow_file(stream.in_memory(reading.name), reading)
        return
    with _reporting(reading, "Arrow") as pyarrow:
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        file = pyarrow.ipc.open_stream(stream, options=options)
        yield from _checked(pyarrow, file.schema, file, reading)
    if not stream.end.endswith(_STREAM_END) or stream.end[:4] != b"\xff" * 4:
        advice = f"{reading.name} lacks the mark that ends it, so it may be cut short."
        reading.skipped.note("unfinished_arrow_files", 1, advice)
    elif stream.read(1):
        raise InputError(f"{reading.name} has more data after its end. Give each stream a file.")


def _checked(pyarrow: Any, schema: Any, tables: Iterable[Any], reading: Reading) -> Iterator[Arrow]:
    """Yields the batches after validating each one.

    Arrow's reader trusts a file's offsets, so a damaged file could otherwise crash the process.
    """
    names, before = _wanted(schema, reading), 0
    yield _empty(pyarrow, schema, names)
    for table in tables:
        (table := table.select(names)).validate(full=True)
        yield from _numbered([table], before, reading)
        before += len(table)
