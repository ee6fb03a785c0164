"""Noticing that an input changes while a job reads it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfshards._base.errors import Error, InputError
from tfshards._inputs.files import InputFile
from tfshards._storage import outages, storage
from tfshards._storage.stores import stamp_of

# Maps a function over items that concern files near a URL, as `storage.for_each` does.
ForEach = Callable[[Callable[[Any], Any], Sequence[Any], str], list[Any]]


class ChangedError(InputError):
    """Some inputs changed, so whatever was read from their `urls` is not to be trusted."""

    urls: Sequence[str] = ()


@contextlib.contextmanager
def unchanged(files: Sequence[InputFile], for_each: ForEach) -> Iterator[None]:
    """Raises an error, as the block ends, if a file is no longer as it was listed."""
    files = [file for file in files if file.size is not None]
    inodes = for_each(_inode, files, "")
    try:
        yield
    except outages.GaveUpError:
        raise
    except Error:
        # A change is the real cause of whatever else went wrong.
        with contextlib.suppress(outages.GaveUpError):
            _check(files, inodes, storage.for_each)
        raise
    _check(files, inodes, for_each)


def _inode(file: InputFile) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        if storage.is_local(file.url):
            return (found := os.stat(file.url)).st_ino, found.st_ctime_ns
    return None


def _check(
    files: Sequence[InputFile], inodes: Sequence[tuple[int, int] | None], for_each: ForEach
) -> None:
    remote = storage.infos(file.url for file in files if not storage.is_local(file.url))

    def change_of(number: int) -> str:
        file, before = files[number], inodes[number]
        now = remote[file.url] if file.url in remote else storage.info(file.url)
        if not now:
            return "was removed"
        # A file that is replaced by a copy can keep its size and mtime, so compare the inode number
        # and ctime too. Both must differ: a new hard link changes the ctime alone, and some mounts
        # change inode numbers.
        after = _inode(file)
        is_replaced = before and after and before[0] != after[0] and before[1] != after[1]
        is_same = (now["size"], stamp_of(file.url, now)) == (file.size, file.stamp)
        return "changed" if is_replaced or not is_same else ""

    changes = for_each(change_of, range(len(files)), "")
    changed = list(itertools.compress(files, changes))
    if changed:
        what = next(filter(None, changes))
        error = ChangedError(
            f"{changed[0].name} {what} while it was being read. Run the command again once the "
            "file stays as it is."
        )
        error.urls = [file.recorded().url for file in changed]
        raise error from None
