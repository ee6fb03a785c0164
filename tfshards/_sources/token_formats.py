"""Other projects' token files: where the ids lie, and where their indexes say documents start."""

import csv
import functools
import gzip
import io
import itertools
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._format import storage
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources import arrays
from tfshards._sources.arrays import ArrayFile

SUFFIXES = (".bin", ".ds", ".npy")
# What each kind of side file has in place of its token file's ending.
SIDE_SUFFIXES = {".idx": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds", ".csv.gz": ".npy"}

_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 20  # Index entries in memory at once.


class TokenFile(NamedTuple):
    """A flat run of ids.

    Attributes:
        ids: Where they lie.
        sides: The other files that describe them.
        starts: If there is an index, yields in chunks where each document starts, and then the end.
        eos_leads: Whether the end-of-text token comes before each document rather than after.
    """

    ids: ArrayFile
    sides: tuple[InputFile, ...] = ()
    starts: Callable[[], Iterator[np.ndarray]] | None = None
    eos_leads: bool = False


def open_token_file(file: InputFile, dtype: np.dtype | None) -> TokenFile:
    """`dtype` is for files that do not record their own."""
    if index := _side(file, ".idx"):
        return _megatron(file, index)
    if arrays.has_header(file):
        return _with_dolma_index(file, _flat_npy(file))
    if file.name.lower().endswith(".ds"):
        return _datatrove(file, dtype)
    return _llmc(file) or _with_dolma_index(file, _headerless(file, dtype))


def _side(file: InputFile, suffix: str) -> InputFile | None:
    ending = SIDE_SUFFIXES[suffix]
    if file.name.lower().endswith(ending):
        for url in (file.url[: -len(ending)] + each for each in (suffix, suffix.upper())):
            if storage.info(url):
                return find_files(url, Skipped())[0]
    return None


def _headerless(file: InputFile, dtype: np.dtype | None) -> ArrayFile:
    if dtype is None:
        raise OptionError(
            f"{file.url} does not record its dtype. Pass --dtype=uint16 (nanoGPT, and most "
            "vocabularies "
            "of up to 65,536 tokens) or --dtype=uint32."
        )
    return arrays.raw_array(file, dtype, (), "the token stream")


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
    _check_size(file, _LLMC_HEADER_BYTES + count * dtype.itemsize, f"its header's {count:,} tokens")
    return TokenFile(ArrayFile(file.url, dtype, (count,), _LLMC_HEADER_BYTES), eos_leads=True)


def _check_size(file: InputFile, expected: int, reason: str) -> None:
    if file.size != expected:
        problem = "is cut short" if (file.size or 0) < expected else "is too long"
        raise InputError(
            f"{file.url} {problem}: it has {file.size:,} bytes, and {reason} take {expected:,}."
        )


def _numbers(url: str, dtype: str, offset: int, start: int, stop: int) -> Iterator[np.ndarray]:
    return arrays.read_rows(ArrayFile(url, np.dtype(dtype), (stop,), offset), start, stop, _CHUNK)


def _megatron(file: InputFile, index: InputFile) -> TokenFile:
    size = _MEGATRON_HEADER.size
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(
        storage.read(index.url, 0, size).ljust(size, b"\0")
    )
    if magic.startswith(b"TNTIDX"):
        raise InputError(f"{index.url} has Megatron's older TNTIDX layout. Only MMIDIDX is read.")
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise InputError(
            f"{index.url} is no Megatron index of version 1: it begins {magic!r}, {version}."
        )
    if code not in _MEGATRON_DTYPES:
        raise InputError(f"{index.url} has the dtype code {code}, which is not one for token ids.")
    expected = size + 12 * sequences + 8 * bounds
    if index.size != expected + sequences:  # A multimodal index has one more byte for each.
        _check_size(index, expected, f"{sequences:,} sequences and {bounds:,} boundaries")
    dtype, tokens, offsets_at = np.dtype(_MEGATRON_DTYPES[code]), 0, size + 4 * sequences
    for lengths, offsets in zip(
        _numbers(index.url, "<i4", size, 0, sequences),
        _numbers(index.url, "<i8", offsets_at, 0, sequences),
        strict=True,
    ):
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or ((ends - lengths) * dtype.itemsize != offsets).any():
            raise InputError(f"{index.url} is damaged: its sequences do not lie end to end.")
        tokens = int(ends[-1])
    _check_size(file, tokens * dtype.itemsize, f"the {tokens:,} {dtype} tokens in {index.url}")

    def starts() -> Iterator[np.ndarray]:
        last = 0
        for firsts in _numbers(index.url, "<i8", offsets_at + 8 * sequences, 0, bounds):
            if (np.diff(firsts, prepend=last) < 0).any() or firsts[-1] > sequences:
                raise InputError(f"{index.url} is damaged: its documents are out of order.")
            low, last = int(firsts[0]), int(firsts[-1])
            offsets = _numbers(index.url, "<i8", offsets_at, low, min(last + 1, sequences))
            yield (
                np.concatenate([*offsets, [tokens * dtype.itemsize]])[firsts - low]
                // dtype.itemsize
            )

    return TokenFile(ArrayFile(file.url, dtype, (tokens,)), (index,), starts)


def _datatrove(file: InputFile, dtype: np.dtype | None) -> TokenFile:
    metadata, index = _side(file, ".ds.metadata"), _side(file, ".ds.index")
    if metadata:
        line = storage.read(metadata.url, 0, 1 << 16).partition(b"\n")[0]
        recorded = {b"2": "<u2", b"4": "<u4"}.get(line.rpartition(b"|")[2].strip())
        dtype = np.dtype(recorded) if recorded and b"|" in line else dtype
    ids, sides = _headerless(file, dtype), tuple(filter(None, (metadata, index)))
    if index is None:
        return TokenFile(ids, sides)
    ends = arrays.raw_array(index, np.dtype("<i8"), (), "the index")
    return TokenFile(
        ids,
        sides,
        lambda: itertools.chain(
            [np.zeros(1, np.int64)], arrays.read_rows(ends, 0, ends.rows, _CHUNK)
        ),
    )


def _with_dolma_index(file: InputFile, ids: ArrayFile) -> TokenFile:
    index = _side(file, ".csv.gz")
    return (
        TokenFile(ids, (index,), functools.partial(_dolma_starts, index.url))
        if index
        else TokenFile(ids)
    )


def _dolma_starts(url: str) -> Iterator[np.ndarray]:
    yield np.zeros(1, np.int64)
    with storage.reporting(url), storage.open_file(url) as raw:
        # Only the first two columns are read, so any byte may stand in the others.
        reader = csv.reader(
            io.TextIOWrapper(gzip.GzipFile(fileobj=raw), "utf-8-sig", "replace", newline="")
        )
        end = 0
        try:
            while chunk := [
                (int(row[0]), int(row[1]))
                for row in itertools.islice(filter(None, reader), _CHUNK >> 4)
            ]:
                starts, ends = np.array(chunk, np.int64).T
                if len(wrong := np.flatnonzero(starts != np.append(end, ends[:-1]))):
                    raise ValueError(
                        f"a document starts at {starts[wrong[0]]:,}, not where the last one ends"
                    )
                end = int(ends[-1])
                yield ends
        except (
            ValueError,
            IndexError,
            OverflowError,
            EOFError,
            csv.Error,
            zlib.error,
            gzip.BadGzipFile,
        ) as error:
            raise InputError(
                f"{url}, near line {reader.line_num}, is no Dolma index of start and end: {error}."
            ) from None
