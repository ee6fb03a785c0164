"""Arrays in files: `.npy`, members of `.npz`, and files with no header. Nothing is unpickled."""

import contextlib
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from tfshards._base.errors import InputError, OptionError
from tfshards._format.schema import Field, numpy_dtype
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._storage import storage

NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"
_CONTAINERS = (".gz", ".zst", ".bz2", ".xz", ".zip", ".npz", ".h5", ".hdf5", ".pt", ".safetensors")
_MAX_UNPACKED_BYTES = 1 << 29
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error)


class ArrayFile(NamedTuple):
    """An array whose data starts at byte `offset` of a file, or of its compressed `member`."""

    url: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0
    fortran: bool = False
    member: str | None = None
    name: str = ""  # The name to use in messages, if the URL alone is not enough.

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def field(self) -> Field:
        name = {"U": "string", "S": "bytes"}.get(self.dtype.kind, self.dtype.name)
        return Field(name, self.shape[1:])

    def __str__(self) -> str:
        return self.name or self.url


def has_header(file: InputFile) -> bool:
    """Whether a file begins with an npy header. Many files called `.npy` have none."""
    return _start(file).startswith(NPY_MAGIC)


def is_npz(file: InputFile) -> bool:
    return _start(file).startswith(_ZIP_MAGIC) and file.name.lower().endswith(".npz")


def _start(file: InputFile) -> bytes:
    if file.size is None:
        raise InputError(
            f"{file.name} is not a regular file, and arrays cannot be read from a pipe."
        )
    return storage.read(file.url, 0, len(NPY_MAGIC))


def raw_array(file: InputFile, dtype: np.dtype, row_shape: tuple[int, ...], what: str) -> ArrayFile:
    """Describes a file with no header. `what` names its content in a message."""
    kinds.require(file.name, file.url, kinds.TEXTS if dtype.itemsize == 1 else ())
    if file.name.lower().endswith(_CONTAINERS):
        raise InputError(f"{file.url} is compressed or a container, not a bare array. Unpack it.")
    row_bytes = math.prod(row_shape) * dtype.itemsize
    rows, rest = divmod(file.size or 0, row_bytes)
    if rest:
        raise InputError(
            f"{file.url}: {what} has {file.size:,} bytes, which rows of "
            f"{Field(dtype.name, row_shape)} ({row_bytes:,} bytes) do not divide. The file is cut "
            "short, or its dtype or shape is another."
        )
    return ArrayFile(file.url, dtype, (rows, *row_shape))


def npy_array(file: InputFile, declared: np.dtype | None = None) -> ArrayFile:
    """Describes an `.npy` file from its header.

    numpy saves bfloat16 as two untyped bytes, so it is recognized only if `declared` says so.
    """
    with storage.reporting(file.url), storage.open_file(file.url) as raw:
        return _parse_header(raw, file.url, file.url, file.size or 0, declared)


def npz_names(file: InputFile) -> list[str]:
    with _open_zip(file.url) as (_, archive):
        return [name.removesuffix(".npy") for name in archive.namelist()]


def npz_array(file: InputFile, name: str) -> ArrayFile:
    """Describes one array of an `.npz` file. An uncompressed one is then read in place."""
    with _open_zip(file.url) as (raw, archive):
        entry = next(e for e in archive.infolist() if e.filename.removesuffix(".npy") == name)
        with archive.open(entry) as member:
            array = _parse_header(member, file.url, f"{file.url}:{name}", entry.file_size)
        if entry.compress_type == zipfile.ZIP_STORED:
            raw.seek(entry.header_offset + 26)  # The lengths of the name and the extra field.
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
            return array._replace(offset=start + array.offset)
    if array.fortran and entry.file_size > _MAX_UNPACKED_BYTES:
        raise InputError(
            f"{array} is compressed, in Fortran order and over 512 MB. Unzip the file."
        )
    return array._replace(member=entry.filename)


@contextlib.contextmanager
def _open_zip(url: str) -> Iterator[tuple[BinaryIO, zipfile.ZipFile]]:
    with storage.reporting(url), storage.open_file(url) as raw:
        try:
            with zipfile.ZipFile(raw) as archive:
                yield raw, archive
        except (*_ZIP_ERRORS, RuntimeError, UnicodeError) as error:
            raise InputError(f"{url} is cut short, or is no .npz file: {error}.") from None


def _parse_header(
    file: Any, url: str, name: str, size: int, declared: np.dtype | None = None
) -> ArrayFile:
    try:
        with warnings.catch_warnings():
            # numpy warns of old headers, and of odd escapes in damaged ones.
            warnings.simplefilter("ignore")
            # Version 3 differs from 2 only in the encoding of field names, which are refused.
            read = read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0
            shape, fortran, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, RecursionError) as error:
        raise InputError(f"{name} has a damaged .npy header: {error}") from None
    if dtype == np.dtype("V2") and declared is not None and declared.name == "bfloat16":
        dtype = declared
    array = ArrayFile(url, dtype, shape, file.tell(), fortran and len(shape) > 1, name=name)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. Save plain arrays."
        )
    try:
        if not shape or min(shape) < 0 or not dtype.itemsize:
            raise OptionError("it has no rows")
        expected = array.offset + array.rows * array.row_bytes
        array.field  # noqa: B018
    except OptionError as error:
        raise InputError(
            f"{name} has dtype {dtype} and shape {shape}, and cannot be a column: {error}"
        ) from None
    if size != expected:
        problem = "is cut short" if size < expected else "is longer than its header says"
        raise InputError(
            f"{name} {problem}: it has {size:,} bytes, and {dtype}{list(shape)} takes {expected:,}."
        )
    return array


def read_rows(array: ArrayFile, start: int, stop: int, step: int) -> Iterator[np.ndarray]:
    """Yields rows in native byte order, `step` at a time, with `bytes` objects for strings."""
    with contextlib.ExitStack() as stack:
        if array.member:
            _, archive = stack.enter_context(_open_zip(array.url))
            file: Any = stack.enter_context(archive.open(array.member))
        else:
            stack.enter_context(storage.reporting(array.url))
            file = stack.enter_context(storage.open_file(array.url, buffered=not array.fortran))
        # In Fortran order, each read takes one seek for every value in a row.
        step = max(stop - start, 1) if array.fortran else step
        for first in range(start, stop, step):
            yield _native(_read(file, array, first, min(step, stop - first)), array)


def _read(file: BinaryIO, array: ArrayFile, first: int, count: int) -> np.ndarray:
    shape, size = (count, *array.shape[1:]), array.dtype.itemsize
    if array.fortran:
        columns = np.empty((math.prod(shape[1:]), count), array.dtype)
        places = ((n * array.rows + first) * size for n in range(len(columns)))
        reads = zip(places, columns, strict=True)
        whole = all(storage.read_into(file, array.offset + at, out) for at, out in reads)
        rows = columns.reshape(shape[::-1]).T
    else:
        rows = np.empty(shape, array.dtype)
        whole = storage.read_into(file, array.offset + first * array.row_bytes, rows)
    if not whole:
        raise InputError(f"{array} shrank while it was being read. Run the command again.")
    return rows


def _native(rows: np.ndarray, array: ArrayFile) -> np.ndarray:
    if rows.dtype.kind not in "US":
        return np.ascontiguousarray(rows, numpy_dtype(array.field.dtype))
    try:
        return (np.char.encode(rows, "utf-8") if rows.dtype.kind == "U" else rows).astype(object)
    except ValueError as error:
        raise InputError(f"{array} holds text that is not valid Unicode: {error}.") from None
