"""Other projects' token files: where the ids lie, and where their indexes say documents start."""

import functools
import math
import re
import struct
from collections.abc import Iterator

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import dolma, dtypes, exports, headers, ids, litdata, megatron
from tfshards._sources.tokens.ids import TokenFile, beside, check_size
from tfshards._storage import storage

SUFFIXES = (".bin", ".ds", ".npy")
# Maps the ending of each kind of index, mask or metadata file to the ending of its token file.
SIDECAR_SUFFIXES = {
    ".idx": ".bin",
    ".ds.index": ".ds",
    ".ds.loss": ".ds",
    ".ds.metadata": ".ds",
    ".csv.gz": ".npy",
}

_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_LIT_HEADER = struct.Struct("<7sQBQ")
PIECE = re.compile(r"(.*)-(\d+)-of-(\d+)\.bin")


def open_token_file(files: tuple[InputFile, ...], dtype: np.dtype | None) -> TokenFile:
    """Opens a token file or its pieces. `dtype` is for files that do not record their own."""
    file = files[0]
    if exported := exports.open_export(file, dtype):
        return exported
    joined = InputFile(PIECE.sub(r"\1.bin", file.url), 0) if files[1:] else file
    if index := _sidecar(joined, ".idx"):
        return megatron.open_indexed(files, index)
    if arrays.has_header(file):
        return _with_dolma_index(file, _flat_npy(file))
    if file.name.lower().endswith(".ds"):
        return _datatrove(file, dtype)
    with_header = _llmc(file) or _lit_gpt(file) or litdata.open_chunk(file)
    return with_header or _with_dolma_index(file, _headerless(file, dtype))


def _sidecar(file: InputFile, suffix: str) -> InputFile | None:
    name, ending = storage.base_name(file.name), SIDECAR_SUFFIXES[suffix]
    if not name.lower().endswith(ending):
        return None
    stem = name[: -len(ending)]
    return beside(file, stem + suffix) or beside(file, stem + suffix.upper())


def _headerless(file: InputFile, dtype: np.dtype | None) -> ArrayFile:
    headers.check_has_none(file)
    if dtype is None:
        kinds.require(file.name, file.url, ())
        raise OptionError(
            f"{file.url} does not record its dtype. Pass --dtype=uint16 (nanoGPT, and most "
            "vocabularies of up to 65,536 tokens) or --dtype=uint32."
        )
    array = arrays.raw_array(file, dtype, (), "the token stream")
    dtypes.check_width(array)
    return array


def _flat_npy(file: InputFile) -> ArrayFile:
    array = arrays.npy_array(file)
    if array.dtype.kind not in "iu" or array.fortran:
        order = " in Fortran order" if array.fortran else ""
        raise InputError(
            f"{file.url} holds {array.dtype}{list(array.shape)}{order}, which is no run of token "
            "ids."
        )
    return array._replace(shape=(math.prod(array.shape),))


def _llmc(file: InputFile) -> TokenFile | None:
    magic, version, count = struct.unpack("<iiI", storage.read(file.url, 0, 12).ljust(12, b"\0"))
    if magic == _LLMC_EVALUATION:
        raise InputError(
            f"{file.url} is an llm.c evaluation file, which is no token stream. Leave it out."
        )
    if all(magic != known for known, _ in _LLMC_DTYPES):
        return None
    if (magic, version) not in _LLMC_DTYPES:
        raise InputError(f"{file.url} is an llm.c file of the unknown version {version}.")
    dtype = np.dtype(_LLMC_DTYPES[magic, version])
    return TokenFile(_after_header(file, dtype, count, _LLMC_HEADER_BYTES), eos_leads=True)


def _lit_gpt(file: InputFile) -> TokenFile | None:
    size = _LIT_HEADER.size
    header = storage.read(file.url, 0, size).ljust(size, b"\0")
    magic, version, code, count = _LIT_HEADER.unpack(header)
    if magic != b"LITPKDS":
        return None
    if version != 1:
        raise InputError(f"{file.url} is a lit-gpt file of the unknown version {version}.")
    return TokenFile(_after_header(file, megatron.dtype_of(code, file.url), count, size))


def _after_header(file: InputFile, dtype: np.dtype, count: int, size: int) -> ArrayFile:
    reason = f"its header's {count:,} tokens"
    check_size(file.name, file.size, size + count * dtype.itemsize, reason)
    return ArrayFile(file.url, dtype, (count,), size)


def _datatrove(file: InputFile, dtype: np.dtype | None) -> TokenFile:
    metadata, index = _sidecar(file, ".ds.metadata"), _sidecar(file, ".ds.index")
    if metadata:
        line = storage.read(metadata.url, 0, 1 << 16).partition(b"\n")[0]
        recorded = {b"2": "<u2", b"4": "<u4"}.get(line.rpartition(b"|")[2].strip())
        dtype = np.dtype(recorded) if recorded and b"|" in line else dtype
    array, sidecars = _headerless(file, dtype), tuple(filter(None, (metadata, index)))
    if index is None:
        return TokenFile(array, sidecars)
    ends = arrays.raw_array(index, np.dtype("<i8"), (), "the index")
    return TokenFile(array, sidecars, functools.partial(_starts, ends))


def _starts(ends: ArrayFile) -> Iterator[np.ndarray]:
    yield np.zeros(1, np.int64)
    yield from arrays.read_rows(ends, 0, ends.rows, ids.CHUNK)


def _with_dolma_index(file: InputFile, array: ArrayFile) -> TokenFile:
    if not (index := _sidecar(file, ".csv.gz")):
        return TokenFile(array)
    origins = functools.partial(dolma.origins, index.url)
    return TokenFile(array, (index,), functools.partial(dolma.starts, index.url), origins=origins)
