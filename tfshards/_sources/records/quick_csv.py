"""A fast path for CSV, which splits many rows at once with numpy where the quoting is regular.

Anything irregular is left to Python's `csv`, which defines the correct result but is several times
slower.
"""

from typing import NamedTuple

import numpy as np

_QUOTE, _CR, _LF, _DROPPED = b'"\r\n\xff'
# True for a byte with which only a non-blank cell can begin. The others are ASCII space and control
# characters, and the first bytes of Unicode's spaces in UTF-8.
_IS_INK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3], invert=True)


class Rows(NamedTuple):
    """A run of whole rows.

    Attributes:
        data: The rows' bytes, as they are in the file.
        lines: The number of lines before each row, and lastly the total number of lines.
        cells: The cells in UTF-8, each followed by a NUL.
        width: The number of cells in each row, or 0 if it varies or a row may be blank.
        doubtful: The index and the bytes of each row of several lines of which most
            have as many delimiters as a whole row.
        quoted: The number of other rows that have a delimiter or a line break inside a cell.
    """

    data: bytes
    lines: np.ndarray
    cells: bytes
    width: int
    doubtful: list[tuple[int, bytes]]
    quoted: int


def first_rows(start: bytes, delimiter: str) -> Rows | None:
    """Splits the whole rows in `start`, which must begin at the start of a row.

    Returns None if there is no whole row, or if the rows are irregular.
    """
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
    # For a quote at index 0, `before` wraps around to the last byte, which is a line feed.
    before, after = raw[opening - 1], raw[closing + 1]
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
    cells, width = raw.tobytes().replace(b"\xff", b""), int(widths[0]) if is_even else 0
    is_mark = found == mark
    if lines[-1] == len(row_ends):
        return Rows(data, lines, cells, width, [], bool((is_mark & is_inside).any()))
    breaks = np.flatnonzero(is_break)
    fits = np.diff(np.searchsorted(np.flatnonzero(is_mark), breaks), prepend=0) == width - 1
    is_misfit = ~fits & (np.diff(places[breaks], prepend=-1) > 2)  # A blank line is none.
    misfits, heights = np.add.reduceat(is_misfit, lines[:-1], dtype=np.int32), np.diff(lines)
    is_doubtful = (heights > 1) & (5 * misfits <= heights)
    bounds, indexes = np.append(0, places[row_ends] + 1), np.flatnonzero(is_doubtful).tolist()
    doubtful = [(index, data[bounds[index] : bounds[index + 1]]) for index in indexes]
    return Rows(data, lines, cells, width, doubtful, int(np.count_nonzero(misfits[~is_doubtful])))


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
