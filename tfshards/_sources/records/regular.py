"""Dividing the stretches of a CSV file that leave no doubt, many rows at once.

Python's `csv` is the authority, and takes whatever is refused here. It is several times slower.
"""

from typing import NamedTuple

import numpy as np

_QUOTE, _CR, _LF, _DROPPED = b'"\r\n\xff'
# The first bytes of a cell that is surely not blank. UTF-8 has white space under the others.
_IS_INK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3], invert=True)


class Stretch(NamedTuple):
    """Whole rows.

    Attributes:
        data: Their bytes.
        lines: The lines that come before each row, and then those of all the rows.
        cells: The UTF-8 of their cells, each followed by a NUL.
        width: The cells of each row, or 0 if that varies or a row may be blank.
    """

    data: bytes
    lines: np.ndarray
    cells: bytes
    width: int


def first_stretch(start: bytes, delimiter: str) -> Stretch | None:
    """Takes the bytes from a row's start. Returns None if they show no row's end for certain."""
    raw, mark = np.frombuffer(start, np.uint8), ord(delimiter)
    places = np.flatnonzero((raw == mark) | (raw == _LF) | (raw == _QUOTE) | (raw == _CR))
    found = raw[places]
    is_inside = np.logical_xor.accumulate(found == _QUOTE)
    if not len(row_ends := np.flatnonzero((found == _LF) & ~is_inside)):
        return None
    count = row_ends[-1] + 1
    places, found, is_inside = places[:count], found[:count], is_inside[:count]
    data, raw = start[: places[-1] + 1], raw[: places[-1] + 1].copy()
    quotes, returns = places[found == _QUOTE], np.flatnonzero(found == _CR)
    opening, closing, is_alone = quotes[0::2], quotes[1::2], raw[places[returns] + 1] != _LF
    before, after = raw[opening - 1], raw[closing + 1]  # Before the first byte comes the last.
    if (
        (is_alone & ~is_inside[returns]).any()
        or ((before != mark) & (before != _LF) & (before != _QUOTE)).any()
        or ((after != mark) & (after != _LF) & (after != _CR) & (after != _QUOTE)).any()
        or b"\0" in data
        or not _is_utf8(data)
    ):
        return None
    ends = places[((found == mark) | (found == _LF)) & ~is_inside]
    last_cells, is_break = np.flatnonzero(raw[ends] == _LF), found == _LF
    is_break[returns[is_alone]] = True
    lines = np.append(0, np.cumsum(is_break, dtype=np.int32)[row_ends])
    raw[places[returns[~is_inside[returns]]]] = _DROPPED
    raw[closing] = raw[opening[before != _QUOTE]] = _DROPPED
    raw[ends] = 0
    starts, widths = np.append(0, ends[:-1] + 1), np.diff(last_cells, prepend=-1)
    firsts = raw[starts + (raw[starts] == _DROPPED)]
    has_ink = _IS_INK[firsts] & (firsts != _DROPPED)
    is_even = (widths == widths[0]).all() and has_ink.reshape(-1, widths[0]).any(1).all()
    return Stretch(data, lines, raw.tobytes().replace(b"\xff", b""), int(widths[0]) * is_even)


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
