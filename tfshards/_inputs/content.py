"""Knowing a file by its content, whatever its name, its time and its compression."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from fastcrc import crc64

from tfshards._base.errors import InputError
from tfshards._inputs import compression, kinds
from tfshards._inputs.input_file import InputFile
from tfshards._storage import storage, stores

START_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
# What the stores call a checksum of an object, which stays the same when the object is moved.
_STORE_CHECKSUMS = ("crc32c", "xet_hash", "blob_id", "ETag", "etag")
_SHORTEST_PART = 64


class FileIdentity(NamedTuple):
    """What identifies a file's bytes, once they are decompressed.

    Attributes:
        start: The checksum of the first 2**n bytes, for the largest n that the file and
            `START_BYTES` allow. It is empty if the file is, or if it is a table of one line.
        size: The number of bytes. For a file that was not read, it is the size in the store.
        whole: The checksum of all the bytes. A large object in a store is not fetched just for
            this, and has the store's own checksum, after `store:`.
    """

    start: str
    size: int
    whole: str

    @property
    def is_read(self) -> bool:
        return not self.whole.startswith("store:")


class Scan(NamedTuple):
    """What reading a file has shown.

    Attributes:
        identity: That of the whole file.
        starts: The `FileIdentity.start` that each of its beginnings would have.
        beginnings: The identity of each beginning that has the start and the size of a known file.
    """

    identity: FileIdentity
    starts: list[str]
    beginnings: list[FileIdentity]


def scan(file: InputFile, sizes: Mapping[str, Collection[int]], *, in_full: bool = False) -> Scan:
    """Reads a file. `sizes` has the sizes of the known files, by their `FileIdentity.start`."""
    head = storage.read(file.url, 0, START_BYTES)
    if compression.by_magic(head):
        peek = kinds.peek_at(file.url)
        # Damaged data is reported by whoever needs it unpacked.
        with contextlib.suppress(InputError):
            if packed := kinds.identify(file.name, peek).compression:
                inside = compression.peek_inside(peek, packed, START_BYTES)
                return _scan(file, inside, packed, sizes, in_full)
    return _scan(file, head, None, sizes, in_full)


def _scan(
    file: InputFile,
    head: bytes,
    packed: str | None,
    sizes: Mapping[str, Collection[int]],
    in_full: bool,
) -> Scan:
    starts = [_start(head[: 1 << n]) for n in range(len(head).bit_length()) if sizes or in_full]
    stops = {size: start for start in starts for size in sizes.get(start, ())}
    is_short = len(head) < START_BYTES
    if not (is_short or stops or in_full) and (checksum := _store_checksum(file.url)):
        return Scan(FileIdentity(_start(head), file.size or 0, f"store:{checksum}"), starts, [])
    size, crc, beginnings = 0, 0, []
    for chunk in [head] if is_short and not packed else _chunks(file, packed):
        for stop in (stop for stop in stops if size < stop <= size + len(chunk)):
            # A few bytes that end in no line break may begin another file by chance.
            if stop >= _SHORTEST_PART or chunk[stop - size - 1] == ord("\n"):
                part = _text(crc64.xz(chunk[: stop - size], crc))
                beginnings.append(FileIdentity(stops[stop], stop, part))
        size, crc = size + len(chunk), crc64.xz(chunk, crc)
    return Scan(_identity(file.name, head, size, crc), starts, beginnings)


class Summing:
    """Passes a file's bytes on, and calls `take` with its identity when they end."""

    def __init__(self, file: BinaryIO, name: str, take: Callable[[FileIdentity], None]) -> None:
        self._file, self._name, self._take = file, name, take
        self._head, self._size, self._crc = b"", 0, 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._head += data[: START_BYTES - len(self._head)]
        self._size, self._crc = self._size + len(data), crc64.xz(data, self._crc)
        if size and not data:
            self._take(_identity(self._name, self._head, self._size, self._crc))
        return data


def _identity(name: str, head: bytes, size: int, crc: int) -> FileIdentity:
    is_table = size < START_BYTES and kinds.by_name(name).format in ("csv", "tsv")
    is_blank = not head or (is_table and len(head.strip().splitlines()) < 2)
    return FileIdentity("" if is_blank else _start(head), size, _text(crc))


def _start(head: bytes) -> str:
    return _text(crc64.xz(head[: 1 << len(head).bit_length() - 1]))


def _store_checksum(url: str) -> str | None:
    if storage.is_local(url) or stores.is_web(url):  # A web server's ETag may be a size and a time.
        return None
    return next(filter(None, map((storage.info(url) or {}).get, _STORE_CHECKSUMS)), None)


def _chunks(file: InputFile, packed: str | None) -> Iterator[bytes]:
    with storage.reporting(file.name), storage.open_file(file.url) as raw:
        stream = compression.decompressed(raw, file.name, packed)
        yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _text(crc: int) -> str:
    return f"{crc:016x}"
