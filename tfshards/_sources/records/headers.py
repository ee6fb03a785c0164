"""Whether the first rows of a CSV file name its columns, judging by the rows below them."""

import itertools
import re
from collections.abc import Sequence

Row = Sequence[str]

MOST_ROWS = 3  # The most rows of a header that are noticed.
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "-", "?", ".", "\\n", "inf"}
_USUAL_NAMES = {"text", "label", "sentence", "prompt", "question", "instruction"}
_NAME = re.compile(r"[\w()/%$€°-]*( [\w()/%$€°-]+){0,2}")  # A short name, a unit or nothing.
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_NUMBER = "number"
_SHAPES = {
    _NUMBER: re.compile(r"[-+]?[$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?"),
    "truth": re.compile(r"true|false", re.IGNORECASE),
    "address": re.compile(r"\w+://\S+|[^\s@]+@[^\s@]+"),
    "file": re.compile(r"\S+\.(jpe?g|png|wav|mp[34]|flac|txt)", re.IGNORECASE),
    "digest": re.compile(r"[0-9a-f-]{16,}"),
    "JSON": re.compile(r"[\[{].*[\]}]", re.DOTALL),
    "prose": re.compile(r"(?!.*[?:)]$)(\S+\s.*[.!]|.*[。\uff01]|(\S+\s+){7}.*)", re.DOTALL),
}


def _shape(cell: str) -> str | None:
    """Says what kind of value a cell has, or returns None for a word that could be a name.

    >>> [_shape(each) for each in ("-1.5", "2024-01-31", "img7", "A warm film.", "label")]
    ['number', '0-0-0', 'img0', 'prose', None]
    """
    if len(cell) > 1000:
        return "prose"
    known = next((name for name, pattern in _SHAPES.items() if pattern.fullmatch(cell)), None)
    return known or (re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else None)


def _filled(cells: Row) -> list[str]:
    return [cell for cell in cells if cell.lower() not in _MISSING]


def _is_numeric(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return bool(_SHAPES[_NUMBER].fullmatch(cell) or re.fullmatch(r"\d[\d\s:/.+TZ-]*", cell))


def _is_word_over_numbers(top: str, below: Row) -> bool:
    is_word = top.lower() not in _MISSING and not _is_numeric(top)
    return is_word and bool(values := _filled(below)) and all(map(_is_numeric, values))


def _is_name(top: str, below: Row) -> bool:
    return (top.lower() in _USUAL_NAMES and top not in below) or _is_word_over_numbers(top, below)


def _columns(rows: Sequence[Row]) -> list[Row]:
    """Returns the columns of the rows that fit the first, and that do not repeat it."""
    first, *rest = rows
    fitting = [first, *(row for row in rest if len(row) == len(first) and row != first)]
    return [[cell.strip() for cell in column] for column in zip(*fitting, strict=True)]


def value_in_header(rows: Sequence[Row]) -> str | None:
    """Returns a cell of the first row that shows it to be data, unless another shows a header.

    >>> value_in_header([["1", "Good"], ["0", "Bad"]]), value_in_header([["n", "1"], ["0", "1"]])
    ('1', None)
    """
    columns = _columns(rows)
    if any(_is_name(top, below) for top, *below in columns):
        return None
    top, *index = columns[0]
    if not top and index and len({top, *index}) > len(index):  # An index, as pandas and R write it.
        return None
    numbered = [column for column in columns if _shape(column[0]) == _NUMBER]
    if numbered and _are_names(numbered, len(columns)):
        return None
    for top, *below in columns:
        shape, values = _shape(top), _filled(below)
        is_alike = shape and 2 * [*map(_shape, values)].count(shape) > len(values)
        is_class = top in values and len(columns) > 1 and 3 * len({*values}) <= 2 * len(values) + 2
        if is_alike or is_class or (shape == _NUMBER and not below):
            return top
    return None


def _are_names(columns: list[Row], width: int) -> bool:
    """Whether the numbers at the top of these columns are years or a count, unlike those below."""
    tops, below = [c[0] for c in columns], _filled([cell for c in columns for cell in c[1:]])
    if all(map(_YEAR.fullmatch, tops)) and len(set(tops)) == len(tops):
        return 2 * len(list(filter(_YEAR.fullmatch, below))) < len(below) or len(tops) > 2
    is_count = tops in ([str(first + n) for n in range(len(tops))] for first in (0, 1))
    if len(tops) > 3:
        return is_count
    if not (is_count and len(tops) == width > 1 and tops[0] == "0"):
        return False
    if width == 2:
        return any(_shape(cell) != _NUMBER for cell in below)
    return not all(cell.isdigit() for cell in below)


def header_height(rows: Sequence[Row]) -> int:
    """Returns the number of rows that seem to be names or units.

    >>> header_height([["name", "weight"], ["", "kg"], ["fig", "3"], ["pear", "4"]])
    2
    """
    columns = _columns(rows)
    if len(columns) < 2:
        return 1
    if {column[1] for column in columns if column[1:]} - {""} == {"-"}:  # A row of no units.
        return 2
    # The header ends before the first row that has a number above another.
    heights = range(1, min(MOST_ROWS + 1, len(columns[0])))
    height = next((n for n in heights if any(_has_numbers(c[n:]) for c in columns)), 2)
    if height == 1 or height not in heights or any(_are_alike(c[1], c[height]) for c in columns):
        return 1
    under_words = [c[height:] for c in columns if _is_word_over_numbers(c[1], c[height:])]
    # One word above numbers may be a label such as `unknown`, so the whole row must be names.
    has_names = len(under_words) > 1 or all(_NAME.fullmatch(column[1]) for column in columns)
    is_tall = has_names and sum(len(_filled(cells)) for cells in under_words) > 1
    return height if is_tall or _has_merged_cells(columns) else 1


def _are_alike(upper: str, lower: str) -> bool:
    return bool(_shape(upper)) and _shape(upper) == _shape(lower) and not _YEAR.fullmatch(upper)


def _has_numbers(cells: Row) -> bool:
    """Whether cells begin with a number and go on with more. A year above others is a name."""
    top, *below = cells
    if _YEAR.fullmatch(top) and not all(map(_YEAR.fullmatch, _filled(below))):
        return False
    return _is_numeric(top) and all(map(_is_numeric, _filled(below[:3])))


def _has_merged_cells(columns: list[Row]) -> bool:
    """Whether a name of the first row spans columns that the second row names."""
    return any(
        all([left[0], left[1], *right[1:3]]) and right[0] in ("", left[0]) and left[1] != right[1]
        for left, right in itertools.pairwise(columns)
    )


def joined(rows: Sequence[Row]) -> list[str]:
    """Makes one row of a header's rows. A merged cell has its text only in its first column.

    >>> joined([["id", "score", ""], ["", "math", "art"]])
    ['id', 'score/math', 'score/art']
    """
    names, before = [], [""] * len(rows)
    for column in itertools.zip_longest(*rows, fillvalue=""):
        parts = [cell.strip() for cell in column]
        first = next((number for number, part in enumerate(parts) if part), 0)
        before = before[:first] + parts[first:]
        names.append("/".join(filter(None, before)))
    return names
