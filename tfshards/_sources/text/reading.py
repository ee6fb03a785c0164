"""An input file's format, its bytes and its text."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tfshards._base.errors import InputError
from tfshards._format import storage
from tfshards._inputs.files import STDIN, InputFile
from tfshards._sources.text.options import DEFAULT_ENCODING, TextOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENCODING_REMEDY = "Pass its encoding, such as --text_encoding=utf-16 or --text_encoding=latin-1."


def _open_zstd(file: BinaryIO) -> Any:
    # Reddit dumps and other large corpora are made with `zstd --long=31`.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


class _Streams(io.RawIOBase):
    """Several compressed streams in one file, as pbzip2 and Wikipedia's dumps have.

    `bz2.open` and `lzma.open` take a damaged later stream, or xz's padding, for the end.
    """

    def __init__(self, new_decompressor: Callable[[], Any], file: BinaryIO) -> None:
        self._new, self._file = new_decompressor, file
        self._stream = new_decompressor()

    def read(self, size: int = -1) -> bytes:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._file.read(1 << 16)):
                    data = more.lstrip(b"\0")
                if not data:
                    return b""
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(1 << 16)):
                raise EOFError("it ends inside a stream")
            if text := self._stream.decompress(data, size):
                return text


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gz": gzip.open,
    "gzip": gzip.open,
    "bz2": functools.partial(_Streams, bz2.BZ2Decompressor),
    "xz": functools.partial(_Streams, lzma.LZMADecompressor),
    "zst": _open_zstd,
    "zstd": _open_zstd,
}
_FORMATS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
}
_ARCHIVES = ("tar", "tgz", "zip", "7z")
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY&SY")
_BAD_DATA = (OSError, gzip.BadGzipFile)


class TextFile(NamedTuple):
    """An input, with what its name says about it. A pipe's `format` may still be `auto`."""

    file: InputFile
    format: str
    compression: str | None

    @classmethod
    def of(cls, file: InputFile, options: TextOptions) -> "TextFile":
        suffixes = ["", "", *storage.base_name(file.name).lower().split(".")[1:]]
        compression = suffixes.pop() if suffixes[-1] in _DECOMPRESSORS else None
        kind = options.input_format
        if kind == "auto":
            if suffixes[-1] in _ARCHIVES:
                raise InputError(f"{file.name} is an archive. Unpack it, and give the folder.")
            kind = _FORMATS.get(suffixes[-1], "auto" if file.size is None else "text")
        if kind == "parquet" and file.size is None:
            raise InputError(f"Parquet cannot be read from {file.name}. Give a file.")
        # In `x.parquet.gzip`, the suffix is about the pages inside.
        return cls(file, kind, None if kind == "parquet" else compression)


class Span(NamedTuple):
    """The bytes `start` up to `stop` of a file. Its reader moves both to a fitting boundary."""

    text_file: TextFile
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop >= (self.text_file.file.size or 0)


@contextlib.contextmanager
def open_raw(file: InputFile) -> Iterator[BinaryIO]:
    with storage.reporting(file.name):
        if file.url == STDIN:
            if sys.stdin is None:
                raise InputError("Standard input is closed. Name a file, or pipe text in.")
            yield sys.stdin.buffer
        else:
            # fsspec seeks in what it opens, which a pipe does not allow.
            is_pipe = file.size is None and storage.is_local(file.url)
            with open(file.url, "rb") if is_pipe else storage.open_file(file.url) as raw:
                yield raw


def byte_chunks(raw: BinaryIO, text_file: TextFile, size: int) -> Iterator[bytes]:
    """Yields the rest of an open file, decompressed."""
    if text_file.compression is None:
        yield from iter(lambda: raw.read(size), b"")
        return
    try:
        if text_file.file.size == 0:
            raise EOFError("it is empty")
        with _DECOMPRESSORS[text_file.compression](raw) as file:
            yield from iter(lambda: file.read(size), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # gzip and bz2 report bad data as an OSError with no number.
        if isinstance(error, OSError) and (error.errno or type(error) not in _BAD_DATA):
            raise
        raise InputError(
            f"{text_file.file.name} is cut short or is not .{text_file.compression} data: {error}. "
            "Fetch it again, or correct its name."
        ) from None


def byte_range(
    raw: BinaryIO, name: str, start: int, stop: int | None, size: int
) -> Iterator[bytes]:
    """Yields part of an uncompressed file, or with no `stop` the rest of it."""
    raw.seek(start)
    while stop is None or start < stop:
        chunk = raw.read(size if stop is None else min(size, stop - start))
        if not chunk:
            if stop is None:
                return
            raise InputError(f"{name} shrank while it was being read. Run the command again.")
        start += len(chunk)
        yield chunk


def text_chunks(
    chunks: Iterable[bytes], name: str, options: TextOptions, offset: int = 0, final: bool = True
) -> Iterator[str]:
    r"""Decodes bytes that begin at `offset`, with no BOM and with `\n` for every line end."""
    encoding = "utf-8" if options.is_utf8 else options.text_encoding
    characters = codecs.getincrementaldecoder(encoding)()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    at_start = offset == 0
    try:
        for chunk in chunks:
            if offset == 0:
                check_start(chunk, name, options)
            offset += len(chunk)
            if text := decoder.decode(chunk):
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = False
        yield decoder.decode(b"", final)
    except UnicodeError as error:
        place = f" ({error})"
        if isinstance(error, UnicodeDecodeError):
            position = offset - len(error.object) + error.start
            place = f": byte {position:,} is {error.object[error.start]:#04x}"
        raise InputError(f"{name} is not {encoding} text{place}. {ENCODING_REMEDY}") from None


def check_start(start: bytes, name: str, options: TextOptions) -> None:
    """Refuses what is plainly not text. UTF-16 with no BOM can even be valid UTF-8."""
    if start.startswith(_COMPRESSED_STARTS) and options.is_utf8:
        raise InputError(
            f"{name} is compressed. Give it its ending, such as .gz, or decompress it."
        )
    if options.text_encoding != DEFAULT_ENCODING or start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return
    start = start[:1024]
    few, many = sorted([start[0::2].count(0), start[1::2].count(0)])
    if many >= max(0.45 * len(start), 2) or (many >= 16 and not few):
        order = "le" if start[1::2].count(0) == many else "be"
        raise InputError(
            f"{name} has a NUL in every other byte, as UTF-16 has. Pass "
            f"--text_encoding=utf-16-{order}, or --text_encoding=utf-8 to take it as it is."
        )
