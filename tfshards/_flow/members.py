"""Names such as `metadata/domain`, which stand for a member of a column's objects."""

from collections.abc import Iterator
from typing import Any


class Absent:
    """A sentinel for the value of a key that a record lacks. The class itself is the value."""


def divisions(name: str) -> Iterator[tuple[str, str]]:
    """Yields each way to read a name as a key and a path below it, since a key may have a slash.

    >>> list(divisions("a/b/c"))
    [('a/b', 'c'), ('a', 'b/c')]
    """
    return ((name[:at], name[at + 1 :]) for at in reversed(range(len(name))) if name[at] == "/")


def member(value: Any, path: str) -> Any:
    """Returns the member at a path, or `Absent`. That of a list is the list of its items' members.

    >>> member({"a": [{"b": 1}, {}, None]}, "a/b"), member({"a": "text"}, "a/b") is Absent
    ([1, None, None], True)
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)  # An Arrow map.
    if isinstance(value, list):
        found = [member(item, path) for item in value]
        if found and all(each is Absent for each in found):
            return Absent
        return [None if each is Absent else each for each in found]
    if not isinstance(value, dict):
        return None if value is None else Absent
    if path in value:
        return value[path]
    inner = (member(value[key], rest) for key, rest in divisions(path) if key in value)
    return next((each for each in inner if each is not Absent), Absent)
