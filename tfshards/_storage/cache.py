"""Reading ranges of a dataset's remote files through the disk cache.

Fetched bytes enter the cache only when two things are known: the reader has found them sound, and
the dataset was still the same after they had arrived.
"""

import concurrent.futures
import contextlib
import dataclasses
import datetime
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.cores import usable_cores
from tfshards._base.errors import DatasetError
from tfshards._storage import cache_folder, storage, stores
from tfshards._storage.cache_folder import PIECE_BYTES, CacheFolder, Fetched, Piece
from tfshards._storage.storage import Buffer

Read = Callable[[str, int, int], Buffer]  # As `storage.read`, for a range.

_MOST_GAPS = 3  # With more, one request that covers them all is quicker.
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "mtime")
_FEW_THREADS, _MANY_REQUESTS, _LOOK_SECONDS = min(usable_cores(), 4), 8, 0.005

_requests = 0  # How often this process has asked a store for a range of a dataset.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Version(NamedTuple):
    """What a store says of a file. A file that is put back gets its old stamp, but a new time."""

    size: int | None
    stamp: str
    time: str


def _version_of(url: str, details: Mapping[str, Any] | None) -> _Version:
    if not details:
        return _Version(None, "", "")
    when = next(filter(None, map(details.get, _TIME_KEYS)), "")
    if isinstance(when, datetime.datetime):
        when = int(when.timestamp())  # Only listings have fractions of a second.
    return _Version(details["size"], stores.stamp_of(url, details), str(when))


class _File(NamedTuple):
    checksum: str
    url: str
    version: _Version


@dataclasses.dataclass
class _Unconfirmed:
    """Sound bytes that wait for a check of their dataset. Few of them are still in memory."""

    held: list[Fetched] = dataclasses.field(default_factory=list)
    held_bytes: int = 0
    written: list[Piece] = dataclasses.field(default_factory=list)

    def add(self, folder: CacheFolder, fetched: Fetched) -> None:
        with _lock:
            self.held.append(fetched)
            self.held_bytes += len(fetched.data)
            is_full = self.held_bytes >= folder.pack_bytes
        if is_full:
            self._write(folder)

    def _write(self, folder: CacheFolder) -> None:
        with _lock:
            held, self.held, self.held_bytes = self.held, [], 0
        pieces = folder.write(held) if held else []
        with _lock:
            self.written += pieces

    def take(self, folder: CacheFolder) -> list[Piece]:
        self._write(folder)
        with _lock:
            pieces, self.written = self.written, []
        return pieces


class CachedFiles:
    """The files of one opened dataset. With no cache, they are simply read.

    Args:
        content: A digest of the dataset's content.
        are_foreign: Whether the files may be replaced with no sign of it in the dataset's manifest.
    """

    def __init__(self, content: str, are_foreign: bool) -> None:
        self._content, self._are_foreign = content, are_foreign
        self._versions: dict[str, _Version] = {}
        self._files: dict[bytes, _File] = {}  # By their keys in the cache.
        self._unconfirmed = _Unconfirmed()
        self._fetches = self._confirmed_fetches = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unconfirmed": _Unconfirmed(), "_files": {}}

    def infos(self, urls: Iterable[str]) -> dict[str, dict[str, Any] | None]:
        """Returns `storage.infos`, and remembers them, which later saves a request for each."""
        found = storage.infos(urls)
        remote = [url for url in found if not storage.is_local(url)]
        if remote and cache_folder.configured():
            self._versions |= {url: _version_of(url, found[url]) for url in remote}
        return found

    @contextlib.contextmanager
    def fetching(self, checksum: str) -> Iterator[Read]:
        """Yields a function that reads ranges of the files that go with a checksum.

        Check the bytes within the block. They are kept only if it ends with no error.
        """
        unconfirmed, fetched = self._unconfirmed, list[Fetched]()
        try:
            yield functools.partial(self._read, checksum, fetched)
        except DatasetError:
            # The fault may lie in an earlier answer that looked sound, such as another index.
            keys = [key for key, file in self._files.copy().items() if file.checksum == checksum]
            if keys and (folder := cache_folder.configured()):
                self._unconfirmed = _Unconfirmed()
                folder.forget(keys)
            raise
        if fetched and (folder := cache_folder.configured()):
            for each in fetched:
                unconfirmed.add(folder, each)

    @contextlib.contextmanager
    def confirming(self) -> Iterator[None]:
        """Keeps what was fetched before the block, which must raise if the dataset has changed."""
        fetches = self._fetches
        folder = cache_folder.configured() if self._files else None
        pieces = self._unconfirmed.take(folder) if folder else []
        try:
            yield
        except BaseException:
            self._unconfirmed, self._versions = _Unconfirmed(), {}
            raise
        if folder:
            folder.publish(self._of_unchanged_files(pieces) if self._are_foreign else pieces)
            self._confirmed_fetches = fetches

    def confirm_hits(self) -> bool:
        """Confirms what was read, if it all came from the cache, and returns whether it did."""
        folder = cache_folder.configured() if self._files else None
        is_waiting = self._unconfirmed.held or self._unconfirmed.written
        if not folder or is_waiting or self._fetches != self._confirmed_fetches:
            return False
        folder.publish([])
        return True

    def _of_unchanged_files(self, pieces: list[Piece]) -> list[Piece]:
        files = {piece.key: self._files[piece.key] for piece in pieces}
        urls = [file.url for file in files.values()]
        now = dict(zip(urls, storage.for_each(self._look_up, urls, "".join(urls[:1])), strict=True))
        unchanged = {key for key, file in files.items() if now[file.url] == file.version}
        return [piece for piece in pieces if piece.key in unchanged]

    def _look_up(self, url: str) -> _Version:
        version = self._versions[url] = _version_of(url, storage.info(url))
        return version

    def _fetch(self, url: str, start: int, stop: int) -> bytes:
        global _requests
        if not storage.is_local(url):
            _requests += 1
        data = storage.read(url, start, stop)
        with _lock:
            self._fetches += 1
        return data

    def _read(
        self, checksum: str, fetched: list[Fetched], url: str, start: int, stop: int
    ) -> Buffer:
        if storage.is_local(url) or not (folder := cache_folder.configured()):
            return self._fetch(url, start, stop)
        version = self._versions.get(url) or self._look_up(url)
        if self._are_foreign and not version.stamp:
            return self._fetch(url, start, stop)
        key = _key_of(self._content, checksum, storage.base_name(url), *version)
        self._files[key] = _File(checksum, url, version)
        stop = max(min(stop, version.size or stop), start)
        found = np.empty(stop - start, np.uint8).data  # A `bytearray` would first write zeros.
        gaps = folder.read_into(key, start, found)
        for low, high in gaps if len(gaps) <= _MOST_GAPS else [(gaps[0][0], gaps[-1][1])]:
            data = self._fetch(url, low, high)
            if len(data) < high - low:  # The file is cut short, which the reader will report.
                return bytes(found[: low - start]) + data
            for first in range(0, len(data), PIECE_BYTES):
                fetched.append(Fetched(key, low + first, memoryview(data)[first:][:PIECE_BYTES]))
            if len(data) == stop - start:
                return data
            found[low - start : high - start] = data
        return found


def run_reads(reads: Sequence[Callable[[], None]], threads: concurrent.futures.Executor) -> None:
    """Runs reads on threads. With a cache it begins with a few, and adds two for each request.

    Threads that do not wait for a network only get in each other's way.
    """
    waiting, before = iter(reads), _requests
    workers = list[concurrent.futures.Future[None]]()

    def work() -> None:
        for read in waiting:
            read()

    while cache_folder.is_wanted() and (requests := _requests - before) < _MANY_REQUESTS:
        workers += [threads.submit(work) for _ in range(len(workers), _FEW_THREADS + 2 * requests)]
        if concurrent.futures.wait(workers, _LOOK_SECONDS, "FIRST_COMPLETED").done:
            break
    list(threads.map(lambda read: read(), waiting))
    for worker in workers:
        worker.result()


@functools.lru_cache(1 << 12)
def _key_of(*identity: object) -> bytes:
    return hashlib.sha256(ascii(identity).encode()).digest()[:16]
