"""Brace patterns in the names of inputs, such as `web-{000..127}.tar` and `{de,en}.jsonl`."""

import glob
import math
import os
import re
from collections.abc import Iterator

from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets
from tfshards._inputs.probing import is_known_to_exist
from tfshards._storage import storage, stores

MAX_NAMES = 1_000_000
_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{},]*,[^{}]*))\}")


def is_pattern(url: str) -> bool:
    """Whether a name has the wildcards of a glob, or braces with choices in them."""
    name = without_secrets(url)
    return glob.has_magic(name) or bool(_BRACES.search(name))


def expanded(path: storage.PathLike) -> list[str]:
    """Returns the URLs that a path stands for, in the order in which a shell would give them.

    The braces of a file or a folder that exists are part of its name. So are those in a link's
    query.
    """
    url, text = storage.to_url(path), os.fspath(path)
    pattern, mark, query = text.partition("?") if stores.is_web(url) else (text, "", "")
    if not _BRACES.search(pattern) or is_known_to_exist(url):
        return [url]
    start = _existing_length(pattern)
    _check_count(math.prod(map(_count, _BRACES.finditer(pattern, start))), url)
    names = []
    for name in _names(pattern[start:]):
        names.append(pattern[:start] + name + mark + query)
        _check_count(len(names), url)
    return list(map(storage.to_url, dict.fromkeys(names)))


def _existing_length(pattern: str) -> int:
    """Returns the length of the longest folder that has braces in its name and exists."""
    folder = pattern.rpartition("/")[0]
    while _BRACES.search(folder):
        if is_known_to_exist(storage.to_url(folder)):
            return len(folder)
        folder = folder.rpartition("/")[0]
    return 0


def _names(pattern: str) -> Iterator[str]:
    """Expands the braces, of which the leftmost change slowest.

    >>> list(_names("{a,b}-{08..10}"))
    ['a-08', 'a-09', 'a-10', 'b-08', 'b-09', 'b-10']
    """
    pending = [pattern]
    while pending:
        if match := _BRACES.search(name := pending.pop()):
            before, after = name[: match.start()], name[match.end() :]
            pending += (before + choice + after for choice in reversed(_choices(match)))
        else:
            yield name


def _choices(match: re.Match[str]) -> list[str]:
    first, last, listed = match.groups()
    if listed:
        return listed.split(",")
    is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def _count(match: re.Match[str]) -> int:
    first, last, listed = match.groups()
    return listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1


def _check_count(count: int, url: str) -> None:
    if count > MAX_NAMES:
        raise InputError(
            f"{url} stands for over {MAX_NAMES:,} names. Check its braces, or name the files with "
            "a glob."
        )
