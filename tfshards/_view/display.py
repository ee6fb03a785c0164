"""Numbers and users' text, made fit to print."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

# Control characters other than newline and tab, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Listing(list[Any]):
    """A list that prints as its command does."""

    def __init__(self, items: Iterable[Any], lines: Iterable[str]) -> None:
        super().__init__(items)
        self._text = printable("\n".join(lines))

    def __repr__(self) -> str:
        return self._text


def printable(text: str) -> str:
    r"""Escapes what a terminal would obey instead of showing.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def byte_size(count: float) -> str:
    """Formats a size in decimal units.

    >>> byte_size(12), byte_size(1_234_567)
    ('12 B', '1.2 MB')
    """
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000 or unit == "TB":
            break
        count /= 1000
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def fact_table(rows: dict[str, str]) -> str:
    """Aligns labels and values, and leaves out the empty ones."""
    width = max(map(len, rows))
    lines = (f"{label:<{width}}  {value}" for label, value in rows.items() if value)
    return printable("\n".join(lines))


def field_texts(row: Mapping[str, Any], limit: int, classes: Mapping[str, Any]) -> dict[str, str]:
    return {name: short(value, limit, classes.get(name, ())) for name, value in row.items()}


def row_text(number: int, texts: Mapping[str, str]) -> str:
    lines = (f"{name}: {text}" for name, text in texts.items())
    return "\n".join([f"--- record {number} ---", *lines])


def short(value: Any, limit: int, class_names: Sequence[str] = ()) -> str:
    """Shows a value in about `limit` characters. An array shows as many whole values as fit.

    >>> short(np.arange(1000, 1009), 16), short(np.int64(1), 16, ["cat", "dog"])
    ('[1000 1001 1002 ...] int64[9]', '1 (dog)')
    """
    if isinstance(value, str | bytes):
        return repr(value[:limit]) + (f"... ({len(value):,} long)" if len(value) > limit else "")
    if not isinstance(value, np.ndarray):
        is_named = class_names and 0 <= value < len(class_names)
        return f"{value} ({class_names[int(value)]})" if is_named else str(value)
    shown, room = list[str](), limit + 1
    for each in value.flat:
        text = short(each, limit, class_names)
        if (room := room - len(text) - 1) < 0 and shown:
            shown.append("...")
            break
        shown.append(text)
    return f"[{' '.join(shown)}] {value.dtype.name}{list(value.shape)}"
