"""Megatron's `.idx` files, and fairseq's, which lack the table of documents."""

import itertools
import struct
from collections.abc import Iterator

import numpy as np

from tfshards._base.errors import InputError
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import ids
from tfshards._sources.tokens.ids import Pieces, TokenFile, check_size
from tfshards._storage import storage

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def dtype_of(code: int, name: str) -> np.dtype:
    if code not in _DTYPES:
        raise InputError(f"{name} has the dtype code {code}, which is not one for token ids.")
    return np.dtype(_DTYPES[code])


def _numbers(url: str, dtype: str, offset: int, start: int, stop: int) -> Iterator[np.ndarray]:
    array = ArrayFile(url, np.dtype(dtype), (stop,), offset)
    return arrays.read_rows(array, start, stop, ids.CHUNK)


def open_indexed(files: tuple[InputFile, ...], index: InputFile) -> TokenFile:
    """Checks a Megatron index against its `.bin` file or that file's pieces, and opens them."""
    size = _HEADER.size
    header = storage.read(index.url, 0, size).ljust(size, b"\0")
    magic, version, code, sequences, bounds = _HEADER.unpack(header)
    if magic.startswith(b"TNTIDX"):
        raise InputError(f"{index.url} has Megatron's older TNTIDX layout. Only MMIDIDX is read.")
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        kinds.require(index.name, index.url, ())
        raise InputError(
            f"{index.url} is no Megatron index of version 1: it begins {magic!r}, {version}."
        )
    dtype, expected = dtype_of(code, index.url), size + 12 * sequences + 8 * bounds
    if is_fairseq := index.size == size - 8 + 12 * sequences:
        size -= 8
    elif index.size != expected + sequences:  # A multimodal index has one more byte per sequence.
        reason = f"{sequences:,} sequences and {bounds:,} boundaries"
        check_size(index.name, index.size, expected, reason)
    tokens, offsets_at = _count(index.url, size, sequences, dtype), size + 4 * sequences
    if (found := sum(file.size or 0 for file in files)) != (end := tokens * dtype.itemsize):
        for file in files:
            kinds.require(file.name, file.url, ())
        check_size(ids.name_of(files), found, end, f"the {tokens:,} {dtype} tokens in {index.url}")

    def sequence_starts() -> Iterator[np.ndarray]:
        offsets = _numbers(index.url, "<i8", offsets_at, 0, sequences)
        return (each // dtype.itemsize for each in itertools.chain(offsets, [np.array([end])]))

    def document_starts() -> Iterator[np.ndarray]:
        last = 0
        for firsts in _numbers(index.url, "<i8", offsets_at + 8 * sequences, 0, bounds):
            if (np.diff(firsts, prepend=last) < 0).any() or firsts[-1] > sequences:
                raise InputError(f"{index.url} is damaged: its documents are out of order.")
            low, last = int(firsts[0]), int(firsts[-1])
            offsets = _numbers(index.url, "<i8", offsets_at, low, min(last + 1, sequences))
            yield np.concatenate([*offsets, [end]])[firsts - low] // dtype.itemsize

    return TokenFile(
        Pieces(files, dtype, tokens) if files[1:] else ArrayFile(files[0].url, dtype, (tokens,)),
        (index,),
        sequence_starts if is_fairseq else document_starts if bounds > 1 or not tokens else None,
    )


def _count(url: str, start: int, sequences: int, dtype: np.dtype) -> int:
    """Returns the total number of tokens. The table of sequence lengths is at byte `start`."""
    tokens = 0
    for lengths, offsets in zip(
        _numbers(url, "<i4", start, 0, sequences),
        _numbers(url, "<i8", start + 4 * sequences, 0, sequences),
        strict=True,
    ):
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or ((ends - lengths) * dtype.itemsize != offsets).any():
            raise InputError(f"{url} is damaged: its sequences do not lie end to end.")
        tokens = int(ends[-1])
    return tokens
