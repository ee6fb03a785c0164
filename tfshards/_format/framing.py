"""TFRecord framing: a length, its checksum, the data and its checksum."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar

import fastcrc
import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format.columns import windows
from tfshards._storage.storage import Buffer

HEADER_BYTES = 12
FRAMING_BYTES = 16
MAX_RECORD_BYTES = 2**31 - 1  # Protocol buffers stop here.
_MANY_RECORDS = 32

Bytes = TypeVar("Bytes", bytes, memoryview)
crc32c: Callable[..., int] = fastcrc.crc32.iscsi

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class Records(NamedTuple):
    """Framed records end to end, and the size of each with its framing."""

    data: Buffer
    sizes: np.ndarray


def _mask(crc: Any) -> Any:
    """Masks a checksum as TFRecord requires. `crc` is an int or a uint32 array."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1 << 16)
def _length_checksum(length: int) -> int:
    return _mask(crc32c(length.to_bytes(8, "little")))


@functools.lru_cache(maxsize=1 << 16)
def _header(length: int) -> bytes:
    return _HEADER.pack(length, _length_checksum(length))


def frame(payloads: Iterable[Buffer]) -> Records:
    """Frames each payload as one record.

    >>> frame([b"abc", b""]).sizes.tolist()
    [19, 16]
    """
    payloads = list(payloads)
    lengths = list(map(len, payloads))
    checksums = np.fromiter(map(crc32c, payloads), np.uint32, len(payloads))
    parts: list[Buffer] = [b""] * (3 * len(payloads))
    parts[0::3] = map(_header, lengths)
    parts[1::3] = payloads
    parts[2::3] = _mask(checksums).astype("<u4").view("V4").tolist()
    return Records(b"".join(parts), np.array(lengths, np.int64) + FRAMING_BYTES)


def frame_around(prefix: bytes, body: Buffer) -> tuple[bytes, bytes]:
    """Returns what precedes and follows `body` in the record `prefix + body`."""
    checksum = _mask(crc32c(body, crc32c(prefix)))
    return _header(len(prefix) + len(body)) + prefix, _FOOTER.pack(checksum)


def record_length(header: Buffer) -> int | None:
    """Returns the payload length that a header gives, or None if it is not a valid header."""
    if len(header) < HEADER_BYTES:
        return None
    length = _HEADER.unpack_from(header)[0]
    return length if length <= MAX_RECORD_BYTES and _header(length) == header else None


def unframe(data: Buffer, name: str, offset: int = 0) -> list[memoryview]:
    """Returns the checked payloads of whole records, read from byte `offset` of the file `name`."""
    view, payloads, position = memoryview(data), [], 0
    # For speed, this loop only stops at a fault. The code after it works out the error.
    with contextlib.suppress(struct.error):
        while position < len(view):
            length, length_checksum = _HEADER.unpack_from(view, position)
            if length > MAX_RECORD_BYTES or length_checksum != _length_checksum(length):
                break
            stop = position + HEADER_BYTES + length
            payload = view[position + HEADER_BYTES : stop]
            if _mask(crc32c(payload)) != _FOOTER.unpack_from(view, stop)[0]:
                break
            payloads.append(payload)
            position = stop + 4
    if position < len(view):
        start = position + HEADER_BYTES
        length = _checked_length(view[position:start], name, offset + position)
        _checked(view[start : start + length + 4], length, name, offset + position)
    return payloads


def unframe_at(data: Buffer, name: str, offsets: np.ndarray) -> list[memoryview]:
    """Like `unframe`, but quicker, given the offsets in the file of the records and their end."""
    bounds = offsets - offsets[0]
    if len(bounds) > _MANY_RECORDS and bounds[-1] == len(data):
        payloads = payloads_at(memoryview(data), bounds[:-1], bounds[1:])
        if payloads is not None:
            return payloads
    return unframe(data, name, int(offsets[0]))


def payloads_at(data: Bytes, starts: np.ndarray, stops: np.ndarray) -> list[Bytes] | None:
    """Returns the payloads of the records in some ranges, or None unless all pass their checks.

    >>> payloads_at(frame([b"abc", b"", b"d"]).data, np.array([0, 35]), np.array([19, 52]))
    [b'abc', b'd']
    """
    lows, highs = starts + HEADER_BYTES, stops - _FOOTER.size
    if starts.min() < 0 or stops.max() > len(data) or (lows > highs).any():
        return None
    payloads = [data[low:high] for low, high in zip(lows.tolist(), highs.tolist(), strict=True)]
    checksums = _mask(np.fromiter(map(crc32c, payloads), np.uint32, len(payloads)))
    headers = b"".join(map(_header, (highs - lows).tolist()))
    if windows(data, HEADER_BYTES)[starts].tobytes() != headers:
        return None
    footers = windows(data, _FOOTER.size)[highs].view("<u4")
    return payloads if (footers == checksums).all() else None


def scan(file: BinaryIO, name: str) -> Iterator[memoryview]:
    """Yields the checked payloads of a whole file, one in memory at a time."""
    offset = 0
    while header := file.read(HEADER_BYTES):
        length = _checked_length(header, name, offset)
        yield _checked(memoryview(file.read(length + 4)), length, name, offset)
        offset += length + FRAMING_BYTES


def _checked_length(header: Buffer, name: str, offset: int) -> int:
    length = record_length(header)
    if length is None:
        problem = "is cut short" if len(header) < HEADER_BYTES else "has a damaged length"
        raise DatasetError(f"{name}: the record at byte {offset:,} {problem}.")
    return length


def _checked(body: memoryview, length: int, name: str, offset: int) -> memoryview:
    if len(body) < length + 4:
        raise DatasetError(f"{name}: the record at byte {offset:,} is cut short.")
    payload = body[:length]
    if _mask(crc32c(payload)) != _FOOTER.unpack_from(body, length)[0]:
        raise DatasetError(f"{name}: the record at byte {offset:,} fails its checksum.")
    return payload
