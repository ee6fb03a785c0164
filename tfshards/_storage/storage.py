"""File access by URL, through fsspec.

A URL here is an absolute local path, or `protocol://...`. Workers get URLs and never file system
objects, whose connections do not survive a fork. Only calls that take a name literally are used:
fsspec's `rm`, `cat` and `copy` would read `[1]` in a user's folder name as a pattern.
"""

import concurrent.futures
import contextlib
import errno
import functools
import glob
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

import numpy as np
from fsspec.spec import AbstractBufferedFile

from tfshards._base.errors import OptionError, StorageError
from tfshards._storage import stores
from tfshards._storage.outages import GaveUpError, is_absence, patiently
from tfshards._storage.outages import reporting as reporting
from tfshards._storage.stores import filesystem as filesystem

PathLike = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview

_READ_AHEAD_BYTES = 1 << 22
_REQUIRED = object()
REMOTE_THREADS = 32  # They wait for the network, so their number does not depend on the cores.
_UNLINKING_THREADS, _UNLINKED_AT_ONCE = 8, 256

Item = TypeVar("Item")
Result = TypeVar("Result")


def to_url(path: PathLike) -> str:
    """Makes a user's path absolute, so that it means the same in every process.

    >>> to_url("s3://bucket/data/"), to_url("file:///data/./wiki/")
    ('s3://bucket/data', '/data/wiki')
    """
    if not isinstance(path, str | os.PathLike) or not (name := os.fspath(path)) or "\0" in name:
        raise OptionError(f"Expected a path or a URL; got {path!r}.")
    name = stores.without_fsspec_caches(name).removeprefix("file://")
    if not is_local(name):
        return name if stores.is_web(name) and "?" in name else name.rstrip("/")
    name = os.path.expanduser(name)
    # `abspath` would take `link/..` for the folder that holds the link.
    return os.path.realpath(name) if ".." in name.split("/") else os.path.abspath(name)


def is_local(url: str) -> bool:
    return "://" not in url


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def resolve(folder: str, name: str) -> str:
    """Returns the URL of a file that a manifest names. An adopted one may lie elsewhere."""
    if not is_local(name):
        return stores.without_fsspec_caches(name)
    if name.startswith("../") and is_local(folder):
        return os.path.normpath(join(real_url(folder), name))
    return join(folder, name)


def relative(url: str, folder: str) -> str:
    """Returns the name that `resolve` turns into `url`. An object store has no `..`."""
    if is_local(url) and is_local(folder):
        return os.path.relpath(join(real_url(parent(url)), base_name(url)), real_url(folder))
    return url.removeprefix(f"{folder}/")


def real_url(url: str) -> str:
    return os.path.realpath(url) if is_local(url) else url


def base_name(url: str) -> str:
    return url.rpartition("/")[2]


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def for_each(function: Callable[[Item], Result], items: Iterable[Item], near: str) -> list[Result]:
    """Maps a function over items, on many threads if the URL `near` is in a remote store."""
    if is_local(near):
        return list(map(function, items))
    pool = concurrent.futures.ThreadPoolExecutor(REMOTE_THREADS)
    try:
        return list(pool.map(function, items))
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        # Ctrl-C must not have to wait for threads that are retrying.
        pool.shutdown(wait=False, cancel_futures=True)


def _ask(url: str, call: Callable[[Any], Result], absent: Any = _REQUIRED) -> Result:
    """Makes a repeatable call on a URL's file system. Returns `absent` for a missing file."""

    def attempt() -> Result:
        with reporting(url):
            try:
                return call(filesystem(url))
            except OSError as error:
                if absent is _REQUIRED or not is_absence(error):
                    raise
                return absent

    return patiently(attempt)


def info(url: str) -> dict[str, Any] | None:
    """Returns fsspec's details of a file or folder, or None if there is none."""
    # Without `expand_info`, the hub's client drops the file's hash.
    fresh = {"refresh": True, "expand_info": True} if stores.protocol_of(url) == "hf" else {}
    return _ask(url, lambda fs: fs.info(url, **fresh), None)


def listing(folder: str) -> dict[str, dict[str, Any]]:
    """Returns the details of each entry of a folder, by name. A missing folder is empty."""

    def entries(fs: Any) -> dict[str, dict[str, Any]]:
        fs.invalidate_cache(folder)
        # A store may list the empty object that marks the folder itself.
        own = fs._strip_protocol(folder).rstrip("/")
        named = ((entry["name"].rstrip("/"), entry) for entry in fs.ls(folder, detail=True))
        return {base_name(name): entry for name, entry in named if name != own}

    return _ask(folder, entries, {})


def sizes(folder: str) -> dict[str, int]:
    """Returns the size of each entry of a folder, by name."""
    return {name: entry["size"] for name, entry in listing(folder).items()}


def listing_if_allowed(folder: str) -> dict[str, dict[str, Any]] | None:
    """Returns a folder's `listing`, or None if it cannot be listed.

    A web server has no listings with sizes, and a bucket may allow reading but not listing.
    """
    try:
        return None if stores.is_web(folder) else listing(folder)
    except GaveUpError:
        raise
    except StorageError:
        return None


def infos(urls: Iterable[str]) -> dict[str, dict[str, Any] | None]:
    """Returns `info` of many files, in few requests."""
    by_folder: dict[str, list[str]] = {}
    for url in urls:
        by_folder.setdefault(parent(url), []).append(url)
    found, single = {}, list[str]()
    for folder, own in by_folder.items():
        should_list = not is_local(folder) and len(own) > 1
        if should_list and (listed := listing_if_allowed(folder)) is not None:
            found.update({url: listed.get(base_name(url)) for url in own})
        else:
            single += own
    near = next((url for url in single if not is_local(url)), "")
    return found | dict(zip(single, for_each(info, single, near), strict=True))


def open_file(url: str, *, buffered: bool = True) -> BinaryIO:
    """Opens a file for reading. The caller wraps its use in `reporting`.

    Without `buffered`, an object store is asked for no more than each read wants.
    """
    if is_local(url):
        return stores.LOCAL.open(url, "rb")
    options = {"block_size": _READ_AHEAD_BYTES, "cache_type": "readahead" if buffered else "none"}
    file = _ask(url, lambda fs: fs.open(url, "rb", **options))
    if isinstance(file, AbstractBufferedFile) and hasattr(file, "cache"):
        # Failures are reported here, so that a parser does not mistake them for a damaged file.
        file.cache.fetcher = functools.partial(patiently, reporting(url)(file.cache.fetcher))
    return file


def read_into(file: Any, offset: int, out: np.ndarray) -> bool:
    """Fills a contiguous array from byte `offset`, and returns whether the file had enough."""
    if not out.nbytes:
        return True
    file.seek(offset)
    return file.readinto(out.reshape(-1).view(np.uint8).data) == out.nbytes


def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    """Reads a file, or a byte range of it. A range past the end comes back short."""
    if start is None or stop is None:
        return _ask(url, functools.partial(_whole, url))[start:]
    if start == stop:
        return b""
    if is_local(url):
        return read_local(url, [(start, stop)])[0]
    try:
        data = patiently(reporting(url)(stores.read_range), url, start, stop)
    except GaveUpError:
        raise
    except StorageError:
        # A store refuses a range that lies wholly past the end.
        if not (found := info(url)) or found["size"] is None or found["size"] > start:
            raise
        return b""
    if len(data) > stop - start:
        raise StorageError(f"{url}: the server sends whole files instead of ranges of them.")
    return data


def read_local(path: str, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
    """Reads ranges with `os.pread`, since fsspec is too slow for thousands of calls a second."""
    with reporting(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return [_pread(descriptor, start, stop) for start, stop in ranges]
        finally:
            os.close(descriptor)


def _pread(descriptor: int, start: int, stop: int) -> bytes:
    parts = []
    while start < stop and (part := os.pread(descriptor, min(stop - start, 1 << 30), start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def _whole(url: str, fs: Any) -> bytes:
    if stores.protocol_of(url) == "hf":
        # With a cached size, the client would read as many bytes as the file once had.
        fs.invalidate_cache(url)
    return fs.cat_file(url)


def read_if_present(url: str) -> bytes | None:
    return _ask(url, functools.partial(_whole, url), None)


@contextlib.contextmanager
def create(url: str, *, scratch: str | None = None, sync: bool = True) -> Iterator[BinaryIO]:
    """Writes a file that appears under its name only when whole, even with two writers at once.

    There is one exception: SeaweedFS keeps an empty object if the writer dies between a request's
    header and its body. So code that reads a job's files treats an empty file as missing.

    Args:
        url: The file's name.
        scratch: Where a local file lies until it is whole; by default, beside `url`.
        sync: Whether a local file must reach the disk before it gets its name.
    """
    fs = filesystem(url)
    with reporting(url):
        if not is_local(url):
            # An object appears when its upload is completed, so no rename is needed.
            upload = fs.open(url, "wb")
            try:
                yield upload
                upload.close()
            except BaseException:
                with contextlib.suppress(Exception):
                    upload.closed = True  # Closing it would complete the upload.
                    upload.discard()
                raise
            return
        partial = join(scratch or parent(url), f".tfshards-{uuid.uuid4().hex}.partial")
        try:
            with fs.open(partial, "w+b") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
                    _drop_from_cache(file.fileno())
            os.replace(partial, url)
        except BaseException:
            with contextlib.suppress(OSError):
                fs.rm_file(partial)
            raise


def _drop_from_cache(descriptor: int) -> None:
    """Lets the next file reuse these pages, which is quicker than claiming new ones."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write(url: str, data: Buffer, *, scratch: str | None = None, sync: bool = True) -> None:
    def attempt() -> None:
        with create(url, scratch=scratch, sync=sync) as file:
            file.write(data)

    patiently(attempt)


def move(source: str, target: str) -> None:
    """Moves a file over `target`. In an object store this is a copy, and then a removal."""
    if is_local(source):
        with reporting(source):
            os.replace(source, target)
    else:
        _ask(source, lambda fs: fs.cp_file(source, target))
        remove(source)


def remove(url: str) -> None:
    """Removes a file, if it is there."""
    _ask(url, lambda fs: fs.rm_file(url), None)


def remove_files_in(folder: str) -> None:
    if is_local(folder):
        with reporting(folder), contextlib.suppress(FileNotFoundError):
            _unlink_all([each.path for each in sorted(os.scandir(folder), key=os.DirEntry.inode)])
        return
    urls = [join(folder, name) for name in sizes(folder)]
    if urls and filesystem(folder).async_impl and not any(map(glob.has_magic, urls)):
        # A store removes many objects in one request, but may not report those it failed to remove.
        _ask(folder, lambda fs: fs.rm(urls), None)
        urls = [join(folder, name) for name in sizes(folder)]
    for_each(remove, urls, folder)


def _unlink_all(paths: list[str]) -> None:
    """Removes local files on several threads, since a large job leaves a million of them."""

    def unlink_some(start: int) -> None:
        for path in paths[start : start + _UNLINKED_AT_ONCE]:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)

    if len(paths) <= _UNLINKED_AT_ONCE:
        return unlink_some(0)
    with concurrent.futures.ThreadPoolExecutor(_UNLINKING_THREADS) as pool:
        list(pool.map(unlink_some, range(0, len(paths), _UNLINKED_AT_ONCE)))


def make_folder(url: str) -> None:
    # An object store has no folders, and there `makedirs` would try to create the bucket.
    if not (fs := filesystem(url)).async_impl:
        with reporting(url):
            fs.makedirs(url, exist_ok=True)


def remove_empty_folder(url: str) -> None:
    if not (fs := filesystem(url)).async_impl:
        with contextlib.suppress(OSError):
            fs.rmdir(url)


def sync_folder(url: str) -> None:
    """Makes the names in a local folder survive a power cut."""
    if is_local(url):
        with reporting(url):
            descriptor = os.open(url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Network and FUSE mounts, such as Google Drive, cannot sync a folder.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                    raise
            finally:
                os.close(descriptor)
