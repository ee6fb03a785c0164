"""Protocol buffer varints, for whole arrays at once."""

import numpy as np

from tfshards._format.columns import windows
from tfshards._storage.storage import Buffer

MAX_BYTES = 10
_PIECE = 1 << 15  # Values per pass, so that the temporaries stay in the CPU's cache.
# By the size of a varint: its bits in a word of 8 bytes, and the top bits that it must have set.
_OWN_BITS = np.array([256**size - 1 for size in range(9)], np.uint64)
_TOP_BITS = (_OWN_BITS >> 8) & 0x8080808080808080


def encode_one(value: int) -> bytes:
    r"""Encodes a number that is not negative.

    >>> encode_one(300)
    b'\xac\x02'
    """
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


def decode_one(data: Buffer, position: int) -> tuple[int, int]:
    """Returns the number at `position`, and the position after it."""
    value = 0
    for shift in range(0, 7 * MAX_BYTES, 7):
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise ValueError("a varint is too long")


def encode(values: np.ndarray, splits: np.ndarray) -> tuple[Buffer, np.ndarray]:
    r"""Encodes flat integers as int64 varints, and maps `splits` from values to bytes.

    >>> data, splits = encode(np.array([1, 300, 2]), np.array([0, 2, 3]))
    >>> bytes(data), splits.tolist()
    (b'\x01\xac\x02\x02', [0, 3, 4])
    """
    if not len(values):
        return b"", splits
    width = MAX_BYTES if values.min() < 0 else len(encode_one(int(values.max())))
    if width == 1:
        return values.astype(np.uint8).data, splits
    dtype = np.dtype(f"u{min(values.itemsize, 4 if width <= 4 else 8)}")
    if width == MAX_BYTES:
        dtype = np.dtype(np.uint64)
    # Pages of `out` that stay untouched cost nothing.
    out = np.empty((len(values) + 1) * width, np.uint8)
    byte_splits = np.empty_like(splits)
    offsets = np.zeros(_PIECE + 1, np.intp)
    done = 0
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE].astype(dtype, copy=False)
        _encode_piece(piece, width, out[done:], offsets[: len(piece) + 1])
        first, last = np.searchsorted(splits, [start, start + len(piece) + 1])
        byte_splits[first:last] = offsets[splits[first:last] - start] + done
        done += offsets[len(piece)]
    return out[:done].data, byte_splits


def _encode_piece(values: np.ndarray, width: int, out: np.ndarray, offsets: np.ndarray) -> None:
    """Writes the varints to `out`, and where each starts to `offsets`, whose first entry is 0."""
    lengths = np.ones(len(values), np.uint8)
    groups = []
    for _ in range(width - 1):
        more = (values > 127).view(np.uint8)
        lengths += more
        groups.append(values.astype(np.uint8) | more * np.uint8(128))
        values = values >> 7
    groups.append(values.astype(np.uint8))
    np.cumsum(lengths, dtype=np.intp, out=offsets[1:])
    # Every value writes all `width` bytes, which needs no branch. The surplus lands on earlier
    # bytes of later values, so going from the last byte to the first overwrites all of it.
    for place in reversed(range(width)):
        out[place:][offsets[:-1]] = groups[place]


def decode(data: Buffer, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    r"""Decodes varints to int64, and maps `splits` from bytes to values.

    >>> [array.tolist() for array in decode(b"\x01\xac\x02\x02", np.array([0, 3, 4]))]
    [[1, 300, 2], [0, 2, 3]]
    """
    raw = np.frombuffer(data, np.uint8)
    if raw.max(initial=0) < 128:
        return raw.astype(np.int64), splits
    if (raw[splits[splits > 0] - 1] > 127).any():
        raise ValueError("a varint is cut short")
    values = np.empty(np.count_nonzero(raw < 128), np.int64)
    value_splits, start, done = np.zeros_like(splits), 0, 0
    while start < len(raw):
        piece = raw[start : start + 4 * _PIECE]
        ends = np.flatnonzero(piece < 128)
        if not len(ends):
            raise ValueError("a varint is too long")
        _decode_piece(piece, ends, values[done : done + len(ends)])
        first, last = np.searchsorted(splits, [start, start + ends[-1] + 2])
        value_splits[first:last] = done + np.searchsorted(ends, splits[first:last] - start)
        start, done = start + int(ends[-1]) + 1, done + len(ends)
    return values, value_splits


def decode_each(data: bytes, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
    r"""Decodes ranges that each hold one varint of up to 8 bytes. Returns None for any others.

    `data` must go on for 8 bytes from each start.

    >>> decode_each(b"\x01\xac\x02" + bytes(8), np.array([1, 0]), np.array([3, 1])).tolist()
    [300, 1]
    """
    sizes = stops - starts
    if sizes.min() < 1 or sizes.max() > 8:
        return None
    words = windows(data, 8)[starts].view("<u8") & _OWN_BITS.take(sizes)
    words ^= _TOP_BITS.take(sizes)
    if np.bitwise_or.reduce(words) & np.uint64(0x8080808080808080):
        return None
    words -= (words & 0x7F007F007F007F00) >> 1
    words -= (words >> 16 & 0x0000FFFF0000FFFF) * 0xC000
    words -= (words >> 32) * 0xF0000000
    return words.view(np.int64)


def field_contents(raw: np.ndarray, tags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    r"""Returns the bounds of the content of the length-prefixed field that begins at each tag.

    >>> raw = np.frombuffer(b"\x0a\x01a\x0a\xac\x02", np.uint8)
    >>> [array.tolist() for array in field_contents(raw, np.array([0, 3]))]
    [[2, 6], [3, 306]]
    """
    byte, starts = raw[1:].take(tags), tags + 2
    lengths, shift = (byte & 127).astype(np.int64), 0
    while (goes_on := byte > 127).any():
        if (shift := shift + 7) > 28:
            raise ValueError("a length is too long")
        byte = raw.take(starts) * goes_on
        lengths |= (byte & 127).astype(np.int64) << shift
        starts += goes_on
    return starts, starts + lengths


def _decode_piece(raw: np.ndarray, ends: np.ndarray, values: np.ndarray) -> None:
    """Decodes the values whose last bytes are at `ends`, four bytes at a time."""
    padded = np.concatenate([raw, np.zeros(3 * 4, np.uint8)])
    words = np.ndarray(len(padded) - 3, "<u4", padded, strides=1).copy()
    starts = np.empty_like(ends)
    starts[0], starts[1:] = 0, ends[:-1] + 1
    values[:], longer = _decode_words(words.take(starts))
    if len(longer):
        if (ends[longer] - starts[longer]).max() >= MAX_BYTES:
            raise ValueError("a varint is too long")
        for place in (4, 8):
            bits, more = _decode_words(words.take(starts[longer] + place))
            values[longer] |= bits.astype(np.int64) << 7 * place
            longer = longer[more]


def _decode_words(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decodes up to 28 bits of the varint that begins each 4-byte word.

    Also returns the indices of the varints that go on past their word.
    """
    last_bytes = ~words & 0x80808080
    words &= (last_bytes ^ (last_bytes - 1)) & 0x7F7F7F7F
    words -= (words & 0x7F007F00) >> 1  # Closes the gap within each pair of bytes.
    words -= (words >> 16) * 0xC000  # Closes the gap between the two pairs.
    return words, np.flatnonzero(last_bytes == 0)
