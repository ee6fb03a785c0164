"""One shard of a sharded array, as TFRecord or as npy. `docs/format.md` has the layout."""

import io
import json
import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError, Error, InputError, check_choice, check_int
from tfshards._format import framing
from tfshards._format.decode import decode_records
from tfshards._format.encode import encode_records, raw_record_prefix
from tfshards._format.schema import NUMBERS, Field, numpy_dtype
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._storage import storage

VERSION = 1
_HEADER_KEY, _VALUES_KEY = "tfshards_array", "values"
_HEADER_SCHEMA = {_HEADER_KEY: Field("string")}
_HEADER_BYTES = 1 << 12  # The header record is never larger than this.
# Small enough that a record is still in the CPU's cache when its checksum is computed.
_RECORD_BYTES = 1 << 20
_NPY_MARK = b"# tfshards"


class ArrayShard(NamedTuple):
    """One file of a sharded array.

    Attributes:
        field: The dtype and shape of one row.
        padded_rows: The number of rows, including the padding.
        rows: The number of rows without the padding, or None for an npy file, which does not say.
        start: In a TFRecord file, the byte at which the first record after the header starts.
        record_rows: The number of rows in each record but the last.
    """

    url: str
    field: Field
    padded_rows: int
    rows: int | None = None
    start: int = 0
    record_rows: int = 1
    npy: arrays.ArrayFile | None = None

    @property
    def stored_rows(self) -> int:
        return self.padded_rows if self.rows is None else self.rows


def row_bytes(field: Field) -> int:
    return math.prod(field.shape) * numpy_dtype(field.dtype).itemsize


def _record_rows(field: Field) -> int:
    return max(_RECORD_BYTES // max(row_bytes(field), 1), 1)


def _as_bytes(rows: np.ndarray) -> memoryview:
    return rows.reshape(-1).view(np.uint8).data


def _native_pieces(rows: np.ndarray, field: Field) -> Iterator[memoryview]:
    step = _record_rows(field)
    for start in range(0, len(rows), step):
        yield _as_bytes(np.ascontiguousarray(rows[start : start + step], numpy_dtype(field.dtype)))


def write_tfrecord(file: BinaryIO, rows: np.ndarray, field: Field, padded_rows: int) -> None:
    header = {
        "version": VERSION,
        "dtype": field.dtype,
        "shape": field.shape,
        "rows": len(rows),
        "padded_rows": padded_rows,
        "record_rows": _record_rows(field),
    }
    column = np.array([json.dumps(header).encode()], object)
    file.write(encode_records({_HEADER_KEY: column}, _HEADER_SCHEMA).data)
    for piece in _native_pieces(rows, field):
        before, after = framing.frame_around(raw_record_prefix(_VALUES_KEY, len(piece)), piece)
        for part in (before, piece, after):
            file.write(part)


def write_npy(file: BinaryIO, rows: np.ndarray, field: Field, padded_rows: int) -> None:
    dtype, header = numpy_dtype(field.dtype), io.BytesIO()
    about = {"descr": dtype.str, "fortran_order": False, "shape": (padded_rows, *field.shape)}
    np.lib.format.write_array_header_1_0(header, about)
    # The header is a Python literal with spare room, so a comment there can mark the file as
    # written by tfshards.
    file.write(header.getvalue().replace(b"}" + b" " * len(_NPY_MARK), b"}" + _NPY_MARK))
    padding = np.broadcast_to(np.zeros((), dtype), (padded_rows - len(rows), *field.shape))
    for part in (rows, padding):
        for piece in _native_pieces(part, field):
            file.write(piece)


def is_ours(url: str) -> bool:
    start = storage.read(url, 0, _HEADER_BYTES)
    if start.startswith(arrays.NPY_MAGIC):
        return b"}" + _NPY_MARK in start[: 10 + int.from_bytes(start[8:10], "little")]
    is_tfrecord = framing.record_length(start[: framing.HEADER_BYTES]) is not None
    return is_tfrecord and _HEADER_KEY.encode() in start[:48]


def open_shard(file: InputFile) -> ArrayShard:
    """Tells the two formats apart by content, and checks the file's size."""
    start = storage.read(file.url, 0, _HEADER_BYTES)
    if start.startswith(arrays.NPY_MAGIC):
        npy = arrays.npy_array(file, numpy_dtype("bfloat16"))
        if npy.field.dtype not in NUMBERS:
            raise InputError(f"{file.url} holds {npy.field}, and a sharded array holds numbers.")
        return ArrayShard(file.url, npy.field, npy.rows, npy=npy)
    shard = _parse_header(start, file.url)
    full, rest = divmod(shard.stored_rows, shard.record_rows)
    expected = shard.start + full * _record_size(shard, shard.record_rows)
    expected += _record_size(shard, rest)
    if file.size != expected:
        raise DatasetError(
            f"{file.url} has {file.size:,} bytes instead of {expected:,}. Save or copy it again."
        )
    return shard


def _record_size(shard: ArrayShard, rows: int) -> int:
    size = rows * row_bytes(shard.field)
    return rows and framing.FRAMING_BYTES + len(raw_record_prefix(_VALUES_KEY, size)) + size


def _parse_header(start: bytes, url: str) -> ArrayShard:
    end = (framing.record_length(start[: framing.HEADER_BYTES]) or 0) + framing.FRAMING_BYTES
    try:
        columns = decode_records(framing.unframe(start[:end], url), _HEADER_SCHEMA, url)
        header = json.loads(np.asarray(columns[_HEADER_KEY])[0])
        if (version := check_int("version", header["version"], 1)) <= VERSION:
            check_choice("dtype", header["dtype"], NUMBERS)
            rows = check_int("rows", header["rows"], 0)
            field = Field(header["dtype"], tuple(check_int("shape", n, 0) for n in header["shape"]))
            padded = check_int("padded_rows", header["padded_rows"], rows)
            each = check_int("record_rows", header["record_rows"], 1)
            return ArrayShard(url, field, padded, rows, end, each)
    except (Error, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{url} is neither an npy file nor a shard that save_sharded_array wrote, or its "
            "start is damaged. Check the pattern."
        ) from None
    raise DatasetError(f"{url} has format version {version}. Upgrade tfshards to read it.")


def read_shard(shard: ArrayShard, out: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yields the stored rows in pieces. They are also written to `out`, if that is given."""
    dtype, total = numpy_dtype(shard.field.dtype), shard.stored_rows
    if shard.npy:
        step, done = 8 * _record_rows(shard.field), 0
        for piece in arrays.read_rows(shard.npy, 0, total, step):
            if out is not None:
                out[done : done + len(piece)] = piece
            done += len(piece)
            yield piece
        return
    with storage.reporting(shard.url), storage.open_file(shard.url) as file:
        position = shard.start
        for first in range(0, total, shard.record_rows):
            count = min(shard.record_rows, total - first)
            shape = (count, *shard.field.shape)
            piece = np.empty(shape, dtype) if out is None else out[first : first + count]
            prefix = raw_record_prefix(_VALUES_KEY, piece.nbytes)
            file.seek(position)
            before = file.read(framing.HEADER_BYTES + len(prefix))
            storage.read_into(file, position + len(before), piece)
            if (before, file.read(4)) != framing.frame_around(prefix, _as_bytes(piece)):
                raise DatasetError(f"{shard.url}: the record at byte {position:,} is damaged.")
            position += _record_size(shard, count)
            yield piece
