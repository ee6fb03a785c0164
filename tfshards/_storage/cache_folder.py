"""The folder of the disk cache: pieces of remote files, which the processes of a user share.

Pieces lie end to end in **packs**, which are written once and evicted whole. An SQLite file lists
both. A pack is listed before it has any bytes, and its pieces only after it has them all. So a
killed process leaves at most a pack with no pieces, which counts and is evicted like any other.
"""

import array
import contextlib
import functools
import math
import os
import re
import shutil
import sqlite3
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import fastcrc

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._storage import storage
from tfshards._storage.storage import Buffer

_FOLDER, _SIZE = "TFSHARDS_CACHE_DIR", "TFSHARDS_CACHE_GB"
_LEAST_GB = 0.001
# The shares of the disk's free space that the cache takes by default, and at most.
_DEFAULT_SHARE, _LARGEST_SHARE = 0.5, 0.9
PIECE_BYTES, _PACK_BYTES = 1 << 19, 1 << 22
_CHUNK_BYTES = 1 << 14  # A piece is read and checked in whole chunks.
# Upper bounds of what the disk holds besides the pieces: in all, for a pack, and for a piece.
_FIXED_COST, _PACK_COST, _PIECE_COST = 1 << 17, 1 << 13, 512
_WAIT_SECONDS, _PAUSE_SECONDS = 5, 60
_PACK_NAME = re.compile(r"tfshards-\d+\.pack")
# Any other error of SQLite's means that its file is damaged.
_NO_DAMAGE = re.compile("locked|readonly|is full|unable to open|I/O error")
_TABLES = (
    "CREATE TABLE packs (id INTEGER PRIMARY KEY AUTOINCREMENT, cost, used)",
    "CREATE INDEX packs_by_use ON packs (used)",
    """CREATE TABLE pieces (key, start, stop, pack INTEGER REFERENCES packs ON DELETE CASCADE,
        position, checksums, PRIMARY KEY (key, start, stop)) WITHOUT ROWID""",
    "CREATE INDEX pieces_by_pack ON pieces (pack)",
    "CREATE TABLE total AS SELECT 0 AS cost",
    "CREATE TRIGGER added AFTER INSERT ON packs BEGIN UPDATE total SET cost = cost + new.cost; END",
    "CREATE TRIGGER gone AFTER DELETE ON packs BEGIN UPDATE total SET cost = cost - old.cost; END",
    "PRAGMA user_version = 1",
)
_OLDEST = "SELECT id, cost FROM packs ORDER BY used LIMIT 1"
# Pieces that were fetched at the same time may lie inside one another, so it looks back over some.
_OVERLAPPING = """
    SELECT * FROM pieces WHERE key = ?1 AND start < ?3 AND stop > ?2 AND start >= ifnull((
        SELECT start FROM pieces WHERE key = ?1 AND start <= ?2 ORDER BY start DESC LIMIT 15, 1
    ), 0) ORDER BY start"""

_crc = fastcrc.crc32.iscsi
_lock = threading.Lock()
_connections: dict[str, sqlite3.Connection] = {}


def _before_fork() -> None:
    """Closes the connections, since SQLite's must not cross a fork."""
    _lock.acquire()
    while _connections:
        _connections.popitem()[1].close()


os.register_at_fork(
    before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Fetched(NamedTuple):
    """Bytes from `start` on of the remote file that `key` stands for."""

    key: bytes
    start: int
    data: Buffer

    def checksums(self) -> bytes:
        """Returns the running CRC at each chunk's edge. Any two check the chunks between them."""
        edges, view = [0], memoryview(self.data)
        for first in range(0, len(view), _CHUNK_BYTES):
            edges.append(_crc(view[first : first + _CHUNK_BYTES], edges[-1]))
        mask = _mask(self.key, self.start)
        return array.array("I", [edge ^ mask for edge in edges]).tobytes()


def _mask(key: bytes, start: int) -> int:
    """Ties checksums to their place, so that sound bytes from elsewhere fail them."""
    return _crc(b"%s%d" % (key, start))


class Piece(NamedTuple):
    """Where a pack holds some bytes of a remote file."""

    key: bytes
    start: int
    stop: int
    pack: int
    position: int
    checksums: bytes


def is_wanted() -> bool:
    return bool(os.environ.get(_FOLDER))


def configured() -> "CacheFolder | None":
    """Returns the cache that the environment asks for, if any."""
    folder, gigabytes = os.environ.get(_FOLDER), os.environ.get(_SIZE)
    if gigabytes and not folder:
        with _lock:  # Or each of the threads of a first read would warn.
            _warn_of_size(gigabytes)
    return _folder_at(folder, gigabytes) if folder else None


@functools.cache
def _warn_of_size(gigabytes: str) -> None:
    log.warning(
        f"{_SIZE} is {gigabytes!r}, but {_FOLDER} is not set, so nothing is cached. To keep remote "
        "data on a disk, set that to a folder."
    )


@functools.cache
def _folder_at(folder: str, gigabytes: str | None) -> "CacheFolder":
    path = storage.to_url(folder)
    if not storage.is_local(path) or os.path.isfile(path):
        raise OptionError(f"{_FOLDER} must name a folder on a local disk; got {folder!r}.")
    if not gigabytes:
        return CacheFolder(path, None)
    with contextlib.suppress(ValueError):
        if _LEAST_GB * 1e9 <= (limit := float(gigabytes) * 1e9) < math.inf:
            return CacheFolder(path, int(limit))
    raise OptionError(
        f"{_SIZE} must be a number of gigabytes, at least {_LEAST_GB}; got {gigabytes!r}. To read "
        f"with no cache, unset {_FOLDER}."
    )


class CacheFolder:
    """No method raises an error of the disk. It is logged once, and the cache then holds less."""

    def __init__(self, parent: str, limit: int | None) -> None:
        self._path = os.path.join(parent, f"tfshards-cache-{os.getuid()}")
        self._index, self._limit = os.path.join(self._path, "tfshards.sqlite"), limit
        self._used: dict[int, float] = {}  # When packs were read, which the index has yet to hear.
        self._paused_until, self._has_warned = 0.0, False
        self.pack_bytes = min(_PACK_BYTES, limit // 32) if limit else _PACK_BYTES

    def read_into(self, key: bytes, start: int, out: memoryview) -> list[tuple[int, int]]:
        """Fills `out` with a file's bytes from `start` on, and returns the ranges that it lacks."""
        rows, gaps, done, stop = [], [], start, start + len(out)
        with self._tolerating(), self._connection() as index:
            rows = index.execute(_OVERLAPPING, (key, start, stop)).fetchall()
        for piece in map(Piece._make, rows):
            try:
                low, high = max(piece.start, done), min(piece.stop, stop)
                if low < high and self._read(piece, low, out[low - start : high - start]):
                    gaps.append((done, low))
                    done, self._used[piece.pack] = high, time.time()
            except (OSError, TypeError, ValueError, OverflowError, IndexError):
                continue  # Its pack is evicted, or a damaged index holds values of any type.
        return [(low, high) for low, high in [*gaps, (done, stop)] if low < high]

    def _read(self, piece: Piece, start: int, out: memoryview) -> bool:
        """Reads a part of a piece, and returns whether it is sound."""
        low, high = start - piece.start, start - piece.start + len(out)
        first, after = low // _CHUNK_BYTES, -(-high // _CHUNK_BYTES)
        head = bytearray(low % _CHUNK_BYTES)
        tail = bytearray(min(after * _CHUNK_BYTES, piece.stop - piece.start) - high)
        descriptor = os.open(self._pack_path(piece.pack), os.O_RDONLY)
        try:
            os.preadv(descriptor, [head, out, tail], piece.position + first * _CHUNK_BYTES)
        finally:
            os.close(descriptor)
        edges, mask = array.array("I", piece.checksums), _mask(piece.key, piece.start)
        return _crc(tail, _crc(out, _crc(head, edges[first] ^ mask))) == edges[after] ^ mask

    def write(self, fetched: Sequence[Fetched]) -> list[Piece]:
        """Writes a pack. Nobody finds its pieces until they are given to `publish`."""
        cost = _PACK_COST + sum(len(each.data) + _PIECE_COST for each in fetched)
        with self._tolerating(), contextlib.ExitStack() as stack:
            with self._transaction() as index:
                self._make_room(index, cost)
                sql = "INSERT INTO packs (cost, used) VALUES (?, ?)"
                pack = index.execute(sql, (cost, time.time())).lastrowid or 0
                # If it were created later, it could be evicted first, and then never be removed.
                file = stack.enter_context(open(self._pack_path(pack), "wb", opener=_private))
            pieces, position = [], 0
            for each in fetched:
                stop = each.start + len(each.data)
                pieces.append(Piece(each.key, each.start, stop, pack, position, each.checksums()))
                position += file.write(each.data)
            file.flush()
            return pieces
        return []

    def publish(self, pieces: Sequence[Piece]) -> None:
        """Lists pieces, unless their packs have been evicted, and records which packs were read."""
        if not pieces and not self._used:
            return
        with self._tolerating(), self._transaction() as index:
            sql = "DELETE FROM pieces WHERE key = ? AND start >= ? AND start < ? AND stop <= ?"
            index.executemany(sql, [(p.key, p.start, p.stop, p.stop) for p in pieces])
            sql = "REPLACE INTO pieces SELECT ?, ?, ?, id, ?, ? FROM packs WHERE id = ?"
            rows = [(p.key, p.start, p.stop, p.position, p.checksums, p.pack) for p in pieces]
            index.executemany(sql, rows)
            self._make_room(index, 0)

    def forget(self, keys: Iterable[bytes]) -> None:
        with self._tolerating(), self._transaction() as index:
            index.executemany("DELETE FROM pieces WHERE key = ?", zip(keys))

    def _make_room(self, index: sqlite3.Connection, cost: int) -> None:
        """Evicts the packs that were used longest ago, until `cost` more bytes fit."""
        used, self._used = self._used.copy(), {}
        sql = "UPDATE packs SET used = max(used, ?) WHERE id = ?"
        index.executemany(sql, [(when, pack) for pack, when in used.items()])
        (total,) = index.execute("SELECT cost FROM total").fetchone()
        space = total + shutil.disk_usage(self._path).free
        limit = min(self._limit or space * _DEFAULT_SHARE, space * _LARGEST_SHARE) - _FIXED_COST
        if cost > limit:
            raise OSError("it has too little room")
        while total + cost > limit:
            if not (oldest := index.execute(_OLDEST).fetchone()):
                raise sqlite3.DatabaseError("its total is wrong")
            index.execute("DELETE FROM packs WHERE id = ?", oldest[:1])
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._pack_path(oldest[0]))
            total -= oldest[1]

    def _pack_path(self, pack: int) -> str:
        return f"{self._path}/tfshards-{pack:d}.pack"

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                self._has_warned, reason = True, getattr(error, "strerror", None) or error
                log.warning(f"The cache {self._path} failed: {reason}. What it lacks is fetched.")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as index, index:
            index.execute("BEGIN IMMEDIATE")
            yield index

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Lends the process's connection to one thread. After an error, it is opened anew."""
        with _lock:
            if time.monotonic() < self._paused_until:
                raise TimeoutError("it is locked")
            try:
                yield _connections.get(self._index) or self._connect()
            except (OSError, sqlite3.Error, TypeError, UnicodeError) as error:
                if index := _connections.pop(self._index, None):
                    index.close()
                if "is locked" in str(error):  # A suspended process may hold it for long.
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
                if isinstance(error, OSError) or _NO_DAMAGE.search(str(error)):
                    raise
                os.truncate(self._index, 0)
                raise sqlite3.DatabaseError("its index was damaged, so it starts afresh") from None

    def _connect(self) -> sqlite3.Connection:
        os.makedirs(self._path, 0o700, exist_ok=True)
        found = os.lstat(self._path)
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError("it is a link, or belongs to another user")
        if found.st_mode & 0o077:
            os.chmod(self._path, 0o700)
        with contextlib.suppress(FileExistsError):
            open(self._index, "xb", opener=_private).close()
        index = _connections[self._index] = sqlite3.connect(
            self._index, _WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Syncing guards only against a power cut, whose damage is noticed like any other.
        index.executescript("PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON")
        if _is_blank(index):
            index.executescript("PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE")
            with index:
                if _is_blank(index):  # Another process may have come first.
                    self._start_afresh(index)
        return index

    def _start_afresh(self, index: sqlite3.Connection) -> None:
        for name in filter(_PACK_NAME.fullmatch, os.listdir(self._path)):
            os.remove(os.path.join(self._path, name))
        for statement in _TABLES:
            index.execute(statement)


def _is_blank(index: sqlite3.Connection) -> bool:
    return index.execute("PRAGMA user_version").fetchone() == (0,)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
