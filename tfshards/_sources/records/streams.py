"""An input's bytes: whole, in spans, or from a stream that cannot go back."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from tfshards._base.errors import InputError
from tfshards._inputs import compression
from tfshards._inputs.content import Summing
from tfshards._inputs.files import STDIN, InputFile
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

MAX_HELD_BYTES = 1 << 30


class KnownFile(NamedTuple):
    """An input and its kind. A pipe's kind is None, since it is known only once it is read."""

    file: InputFile
    kind: Kind | None

    @property
    def format(self) -> str:
        return self.kind.format if self.kind else "auto"

    @property
    def compression(self) -> str | None:
        return self.kind and self.kind.compression


class Span(NamedTuple):
    """The bytes `start` up to `stop` of a file. The reader moves both to boundaries of records."""

    known: KnownFile
    start: int
    stop: int

    @property
    def size(self) -> int:
        """The size of the whole file."""
        return self.known.file.size or 0

    def has_part(self, number: int, count: int) -> bool:
        """Whether this span reads part `number` of the file's `count` parts, such as row groups."""
        return self.start <= number * self.size // count < self.stop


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


class Stream(io.RawIOBase):
    """A stream that is read once. `start` peeks ahead.

    Attributes:
        end: The last 8 bytes that were read.
        ran_out: Whether a read has asked for more than was left.
    """

    def __init__(self, file: Any) -> None:
        self._file, self._held, self.end, self.ran_out = file, b"", b"", False

    def start(self, size: int) -> bytes:
        while len(self._held) < size and (more := self._file.read(size - len(self._held))):
            self._held += more
        return self._held[:size]

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Returns fewer bytes only at the end."""
        if size < 0:
            return self.readall()
        data, self._held = self.start(size), self._held[size:]
        self.end = (self.end + data[-8:])[-8:]
        self.ran_out |= len(data) < size
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def chunks(self, size: int) -> Iterator[bytes]:
        return iter(lambda: self.read(size), b"")

    def in_memory(self, name: str) -> BinaryIO:
        """Reads the whole stream into memory, for formats that are read from their end."""
        held = io.BytesIO()
        for chunk in self.chunks(1 << 20):
            if held.write(chunk) and held.tell() > MAX_HELD_BYTES:
                raise InputError(
                    f"{name} must be held in memory, and is over {MAX_HELD_BYTES:,} bytes. Unpack "
                    "it, and give the file."
                )
        held.seek(0)
        return held


def content_of(raw: Any, name: str, kind: Kind, skipped: Skipped | None = None) -> Stream:
    """Returns a file's decompressed bytes. If they are read to their end, `skipped` learns so."""
    stream: Any = Stream(raw)
    if kind.compression and not stream.start(1):
        raise compression.damaged(name, kind.compression, "it is empty")
    file = compression.decompressed(stream, name, kind.compression)
    if skipped is None:
        return Stream(file)
    return Stream(Summing(file, name, functools.partial(skipped.identities.__setitem__, name)))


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
