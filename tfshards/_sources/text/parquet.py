"""Reading one span of a Parquet file."""

import functools
from collections.abc import Iterator
from typing import Any, BinaryIO

from tfshards._base.errors import InputError, import_extra
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.reading import Span
from tfshards._sources.text.rows import BadRowError, checked_text, missing_key, reject

_MAX_BATCH_ROWS = 1024


def require_pyarrow() -> tuple[Any, Any]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    return import_extra("pyarrow", "parquet", "Reading Parquet"), parquet


def read_span(raw: BinaryIO, span: Span, batcher: Batcher) -> Iterator[TextBatch]:
    """Reads the span's share of the row groups. So planning need not open any file."""
    pyarrow, parquet = require_pyarrow()
    try:
        file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        _check_column(file.schema_arrow, batcher, pyarrow)
        size, first_row = span.text_file.file.size or 0, 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if span.start <= number * size // file.num_row_groups < span.stop:
                yield from _read_group(file, number, first_row, batcher)
            first_row += group.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports damaged pages as a bare OSError.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise InputError(f"{batcher.name} is not a whole Parquet file: {error}") from None


def _check_column(schema: Any, batcher: Batcher, pyarrow: Any) -> None:
    texts = (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())

    def is_text(kind: Any) -> bool:
        kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
        return kind in texts or str(kind) in ("string_view", "null")

    key, holds_text = batcher.options.text_key, {f.name: is_text(f.type) for f in schema}
    if key not in holds_text:
        raise InputError(f"{batcher.name}: {missing_key(key, 'column', holds_text)}")
    if schema.names.count(key) > 1:
        raise InputError(f'{batcher.name} has several columns called "{key}". Rename all but one.')
    if not holds_text[key]:
        raise InputError(
            f'{batcher.name}: the column "{key}" holds {schema.field(key).type}, not text. '
            "Name another with --text_key."
        )


def _read_group(file: Any, number: int, row: int, batcher: Batcher) -> Iterator[TextBatch]:
    key, group = batcher.options.text_key, file.metadata.row_group(number)
    rows = group.num_rows * batcher.options.block_size // max(group.total_byte_size, 1)
    batches = file.iter_batches(
        min(max(rows, 1), _MAX_BATCH_ROWS), [number], [key], use_threads=False
    )
    for batch in batches:
        texts = []
        for value in batch.column(key).to_pylist():
            row += 1
            try:
                texts.append(value if type(value) is str else _text(value, key))
            except BadRowError as error:
                reject(error, batcher, functools.partial("row {}".format, row))
        yield from batcher.documents(texts)


def _text(value: Any, key: str) -> str:
    try:
        return checked_text(value.decode() if isinstance(value, bytes) else value, f'"{key}"')
    except UnicodeDecodeError:
        raise BadRowError(f'"{key}" is not utf-8 text') from None
