"""Noticing that an input changes while a job reads it."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from tfshards._base.errors import Error, InputError
from tfshards._inputs.files import InputFile
from tfshards._storage import outages, storage
from tfshards._storage.stores import stamp_of


class ChangedError(InputError):
    """Some inputs changed, so whatever was read from their `urls` is not to be trusted."""

    urls: Sequence[str] = ()


@contextlib.contextmanager
def unchanged(files: Sequence[InputFile]) -> Iterator[None]:
    """Raises an error, as the block ends, if a file is no longer as it was listed."""
    files = [file for file in files if file.size is not None]
    inodes = [_inode(file.url) for file in files]
    try:
        yield
    except outages.GaveUpError:
        raise
    except Error:
        # A change is the real cause of whatever else went wrong.
        with contextlib.suppress(outages.GaveUpError):
            _check(files, inodes)
        raise
    _check(files, inodes)


def _inode(url: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        if storage.is_local(url):
            return (found := os.stat(url)).st_ino, found.st_ctime_ns
    return None


def _check(files: Sequence[InputFile], inodes: Sequence[tuple[int, int] | None]) -> None:
    found = storage.infos([file.url for file in files])
    changed = []
    for file, before in zip(files, inodes, strict=True):
        now, after = found[file.url], _inode(file.url)
        # A file that is replaced by a copy can keep its size and mtime, so compare the inode number
        # and ctime too. Both must differ: a new hard link changes the ctime alone, and some mounts
        # change inode numbers.
        is_replaced = before and after and before[0] != after[0] and before[1] != after[1]
        is_same = now and (now["size"], stamp_of(file.url, now)) == (file.size, file.stamp)
        if is_replaced or not is_same:
            changed.append(file)
    if changed:
        what = "changed" if found[changed[0].url] else "was removed"
        error = ChangedError(
            f"{changed[0].name} {what} while it was being read. Run the command again once the "
            "file stays as it is."
        )
        error.urls = [file.recorded().url for file in changed]
        raise error from None
