"""Knowing a file by its content, whatever its name, its time and its compression."""

import contextlib
import io
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from fastcrc import crc64

from tfshards._base.errors import InputError
from tfshards._inputs import archives, compression, kinds
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage, stores

START_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
# What the stores call a checksum of an object, which stays the same when the object is moved.
_STORE_CHECKSUMS = ("crc32c", "xet_hash", "blob_id", "ETag", "etag")
_SHORTEST_PART = 64
_TELLING_ROWS = 16  # Tables from one source may share a title and a header of several lines.

# The sizes of the known files, by their `FileIdentity.start`.
Sizes = Mapping[str, Collection[int]]


class FileIdentity(NamedTuple):
    """What identifies a file's bytes, once they are decompressed.

    Attributes:
        start: The checksum of the first 2**n bytes, for the largest n that the file and
            `START_BYTES` allow. It is empty if the file is, or if it is a table of one line.
        size: The number of bytes. For a file that was not read, it is the size in the store.
        whole: The checksum of all the bytes. A large object in a store is not fetched just for
            this, and has `store:`, its `start`, its size and the store's own checksum.
        edges: The checksums of its first 2**n bytes and then of its last 2**n, with spaces between,
            wherever so many bytes hold more than a header could.
    """

    start: str
    size: int
    whole: str
    edges: str = ""

    @property
    def is_read(self) -> bool:
        return not self.whole.startswith("store:")


class Scan(NamedTuple):
    """What reading a file has shown, for comparing it with known files.

    Attributes:
        identity: That of the whole file.
        beginnings: The checksum of each beginning that has the start and the size of a known file.
        edges: The checksum of its first half or more, and those of its last 2**n bytes.
        alias: The `FileIdentity.whole` that it has as it is stored: compressed, or in a store.
        members: If it is an archive, those of its files, by name.
    """

    identity: FileIdentity
    beginnings: list[str]
    edges: str
    alias: str = ""
    members: Mapping[str, "Scan"] = {}

    @classmethod
    def from_json(cls, values: Any) -> "Scan":
        identity, beginnings, edges, alias, members = values
        members = {name: cls.from_json(each) for name, each in members.items()}
        return cls(FileIdentity(*identity), beginnings, edges, alias, members)


class Summing:
    """Passes a file's bytes on, and calls `take` with its identity when they end."""

    def __init__(
        self, file: Any, name: str, take: Callable[[FileIdentity], None] | None = None
    ) -> None:
        self._file, self._name, self._take = file, name, take
        self._head, self._tail, self._size, self._crc = b"", b"", 0, 0
        self._halves = list[str]()  # The checksums of the first 2**n bytes, from `START_BYTES` on.

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._head += data[: START_BYTES - len(self._head)]
        self._tail = (self._tail + data[-START_BYTES:])[-START_BYTES:]
        while (stop := (START_BYTES << len(self._halves)) - self._size) <= len(data):
            self._halves.append(_sum(data[:stop], self._crc))
        self._size, self._crc = self._size + len(data), crc64.xz(data, self._crc)
        if self._take and size and not data:
            self._take(self.identity())
        return data

    def identity(self) -> FileIdentity:
        head, is_table = self._head, kinds.by_name(self._name).format in ("csv", "tsv")
        is_blank = not head or (is_table and self._size < START_BYTES and _is_one_line(head))
        edges = self._halves if _varies(head) else []
        if is_table or head.startswith(b"{") or (edges and kinds.is_text(self._tail)):
            firsts = (head[:n] for n in _powers(min(len(head), START_BYTES - 1)))
            lasts = (self._tail[-n:] for n in _powers(len(head)))
            edges = [*_telling(firsts, is_table), *edges, *_telling(lasts, is_table)]
        start = "" if is_blank else _sum(head[: _powers(len(head))[-1]])
        return FileIdentity(start, self._size, f"{self._crc:016x}", " ".join(edges))

    def scan(self, sizes: Sizes) -> Scan:
        """Reads the rest of the file."""
        beginnings, stops = [], None
        while True:
            size, crc = self._size, self._crc
            if not (chunk := self.read(_CHUNK_BYTES)):
                break
            stops = _stops(self._head, sizes) if stops is None else stops
            for stop in (stop - size for stop in stops if size < stop <= self._size):
                # A few bytes that end in no line break may begin another file by chance.
                if chunk[stop - 1] == ord("\n") or (
                    size + stop >= _SHORTEST_PART and _varies(self._head[: size + stop])
                ):
                    beginnings.append(_sum(chunk[:stop], crc))
        identity, lasts = self.identity(), (self._tail[-n:] for n in _powers(len(self._tail)))
        edges = [(self._halves or [identity.start])[-1], *map(_sum, lasts)] if sizes else []
        return Scan(identity, beginnings, " ".join(edges))


def scan(
    file: InputFile, sizes: Sizes, *, in_full: bool = False, opens_archives: bool = False
) -> Scan:
    """Reads a file. A large object in a store is fetched only if it begins like a known file."""
    head, kind = head_of(file)
    is_opened = opens_archives and kind.format in kinds.ARCHIVES
    is_short, alias = len(head) < START_BYTES, ""
    if is_short and not (kind.compression or is_opened):
        return Summing(io.BytesIO(head), file.name).scan(sizes)
    if not is_short and (checksum := _store_checksum(file.url)):
        start = _sum(head)
        alias = f"store:{start}:{file.size}:{checksum}"
        if not (in_full or is_opened or _stops(head, sizes)):
            return Scan(FileIdentity(start, file.size or 0, alias), [], "")
    with storage.reporting(file.name), storage.open_file(file.url) as raw:
        stored: Any = Summing(raw, file.name) if kind.compression else raw
        content = Summing(compression.decompressed(stored, file.name, kind.compression), file.name)
        members = {}
        if is_opened and (kind.format == "tar" or not kind.compression):
            source = content if kind.format == "tar" else raw
            for name, _, member in archives.members(kind.format, source, file.name, Skipped()):
                members[name] = _scan_member(member, name, sizes)
            if source is raw:
                raw.seek(0)
        whole = content.scan(sizes)
    if kind.compression and not alias:
        alias = stored.identity().whole
    return whole._replace(alias=alias, members=members)


def head_of(file: InputFile) -> tuple[bytes, kinds.Kind]:
    """Returns a file's first decompressed bytes, and its kind if it is not plain text."""
    head, kind = storage.read(file.url, 0, START_BYTES), kinds.Kind("text")
    if compression.by_magic(head) or b"\0" in head[:512]:
        rest = kinds.peek_at(file.url)

        def peek(size: int) -> bytes:
            return head[:size] if size <= START_BYTES or len(head) < START_BYTES else rest(size)

        with contextlib.suppress(InputError):  # Whoever needs the data reports its damage.
            if (kind := kinds.identify(file.name, peek)).compression:
                return compression.peek_inside(peek, kind.compression, START_BYTES), kind
    return head, kind


def _scan_member(file: Any, name: str, sizes: Sizes) -> Scan:
    if not (packed := kinds.by_name(name).compression):
        return Summing(file, name).scan(sizes)
    stored: Any = Summing(file, name)
    found = Summing(compression.decompressed(stored, name, packed), name).scan(sizes)
    return found._replace(alias=stored.identity().whole)


def joined(parts: Iterable[FileIdentity]) -> str:
    """Returns the `whole` of some files that are laid end to end, without reading them."""
    crc = 0
    for part in parts:
        # A CRC is linear, so zeros show what becomes of the earlier bytes' share in it.
        blank = 0
        for start in range(0, part.size, _CHUNK_BYTES):
            zeros = bytes(min(_CHUNK_BYTES, part.size - start))
            crc, blank = crc64.xz(zeros, crc), crc64.xz(zeros, blank)
        crc ^= blank ^ (int(part.whole, 16) if part.is_read else 0)
    return f"{crc:016x}"


def starts_of(head: bytes) -> list[str]:
    """Returns the `FileIdentity.start` that each beginning of a file would have."""
    return [_sum(head[:n]) for n in _powers(len(head))]


def _stops(head: bytes, sizes: Sizes) -> set[int]:
    return {size for start in starts_of(head) for size in sizes.get(start, ())} if sizes else set()


def _telling(windows: Iterable[bytes], is_table: bool) -> Iterable[str]:
    """Yields the checksums of those that are long, or hold two JSON records or many rows."""
    mark, least = (b"\n", _TELLING_ROWS) if is_table else (b"\n{", 2)
    return (_sum(each) for each in windows if len(each) == START_BYTES or each.count(mark) >= least)


def _varies(data: bytes) -> bool:
    """Whether these are more than one number again and again, as a column of zeros is."""
    return data[8:] != data[:-8]


def _is_one_line(data: bytes) -> bool:
    return len(data.strip().splitlines()) < 2


def _powers(most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length())]


def _sum(data: bytes, crc: int = 0) -> str:
    return f"{crc64.xz(data, crc):016x}"


def _store_checksum(url: str) -> str | None:
    if storage.is_local(url) or stores.is_web(url):  # A web server's ETag may be a size and a time.
        return None
    return next(filter(None, map((storage.info(url) or {}).get, _STORE_CHECKSUMS)), None)
