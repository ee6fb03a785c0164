"""Compressed files: how they begin, and their content as a stream."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from tfshards._base.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Reddit dumps and other large corpora are made with `zstd --long=31`.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BAD_DATA = (OSError, gzip.BadGzipFile)


class _Streams:
    """Several compressed streams in one file, as pbzip2 and Wikipedia's dumps have.

    `bz2.open` and `lzma.open` take a damaged later stream, or xz's padding, for the end.
    """

    def __init__(self, new_decompressor: Callable[[], Any], file: BinaryIO) -> None:
        self._new, self._file = new_decompressor, file
        self._stream = new_decompressor()

    def read(self, size: int) -> bytes:
        while True:
            data = getattr(self._stream, "unconsumed_tail", b"")  # Only zlib hands input back.
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._file.read(1 << 16)):
                    data = more.lstrip(b"\0")
                if not data:
                    return b""
                self._stream = self._new()
            elif getattr(self._stream, "needs_input", not data):
                data = self._file.read(1 << 16)
                if not data:
                    raise EOFError("it ends inside a stream")
            if text := self._stream.decompress(data, size):
                return text


class _Codec(NamedTuple):
    magic: tuple[bytes, ...]
    new_decompressor: Callable[[], Any]
    open: Callable[[BinaryIO], Any] | None = None


_CODECS = {
    "gz": _Codec((b"\x1f\x8b\x08",), functools.partial(zlib.decompressobj, 31), gzip.open),
    "bz2": _Codec(tuple(b"BZh%d1AY&SY" % n for n in range(1, 10)), bz2.BZ2Decompressor),
    "xz": _Codec((b"\xfd7zXZ\0",), lzma.LZMADecompressor),
    "zst": _Codec(
        (b"\x28\xb5\x2f\xfd",),
        functools.partial(zstd.ZstdDecompressor, options=_LONG_WINDOW),
        functools.partial(zstd.open, options=_LONG_WINDOW),
    ),
    "zlib": _Codec((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"), zlib.decompressobj),
}
BY_SUFFIX = {"gz": "gz", "gzip": "gz", "tgz": "gz", "bz2": "bz2", "xz": "xz", "txz": "xz"}
BY_SUFFIX |= {"zst": "zst", "zstd": "zst"}
_MAGIC = tuple(magic for codec in _CODECS.values() for magic in codec.magic)

# A function that returns the first n bytes of a file or stream, or all if it has fewer.
Peek = Callable[[int], bytes]


def without_ending(name: str) -> str:
    """Returns the name that a file would have if it were decompressed.

    >>> without_ending("a.jsonl.GZ"), without_ending("a.jsonl")
    ('a.jsonl', 'a.jsonl')
    """
    stem, _, ending = name.rpartition(".")
    return stem if ending.lower() in BY_SUFFIX else name


def by_magic(start: bytes) -> str | None:
    if not start.startswith(_MAGIC):
        return None
    return next(name for name, codec in _CODECS.items() if start.startswith(codec.magic))


def peek_inside(peek: Peek, compression: str, size: int) -> bytes:
    """Returns the first `size` decompressed bytes, or b"" if the data cannot be decompressed."""
    wanted = size
    with contextlib.suppress(*_ERRORS):
        while True:
            data, stream = peek(wanted), _CODECS[compression].new_decompressor()
            start = stream.decompress(data, size)
            if len(start) == size or len(data) < wanted or stream.eof:
                return start
            wanted *= 4
    return b""


class _Content(io.RawIOBase):
    def __init__(self, file: BinaryIO, name: str, compression: str) -> None:
        codec, self._name, self._compression = _CODECS[compression], name, compression
        self._file = codec.open(file) if codec.open else _Streams(codec.new_decompressor, file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(len(buffer))
        except _ERRORS as error:
            # gzip and bz2 report bad data as an OSError with no number.
            if isinstance(error, OSError) and (error.errno or type(error) not in _BAD_DATA):
                raise
            raise damaged(self._name, self._compression, error) from None
        buffer[: len(data)] = data
        return len(data)


def decompressed(file: BinaryIO, name: str, compression: str | None) -> BinaryIO:
    """Returns the content of an open file, which stays open. Bad data raises an InputError."""
    return io.BufferedReader(_Content(file, name, compression), 1 << 16) if compression else file


def damaged(name: str, compression: str, reason: object) -> InputError:
    return InputError(
        f"{name} is cut short or is not .{compression} data: {reason}. Fetch it again, or correct "
        "its name."
    )
