"""How a CSV or TSV file is laid out: its delimiter, and the line that names its columns."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfshards._sources.records import options
from tfshards._sources.records.reading import Reading

SAMPLE_BYTES = 1 << 16
_SAMPLE_ROWS = 50
_MOST_TITLES = 8
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
_DECLARED = re.compile(r"sep=(.)\r?[\r\n]")  # The first line with which Excel declares a delimiter.


class Dialect(NamedTuple):
    """A file's delimiter, and the number of lines before its header or its first row."""

    delimiter: str
    skipped_lines: int


class _Fit(NamedTuple):
    """How well a delimiter divides the first rows. A better fit is greater."""

    has_header: bool
    share: float
    delimiter: str


def parser(lines: Iterable[str], delimiter: str, reading: Reading) -> Any:
    """Returns Python's CSV reader, in strict mode.

    pyarrow's is quicker, but it silently drops a stray quote, or reads on from it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), options.MAX_RECORD))
    quoting: Any = csv.QUOTE_NONE if reading.options.quoting == "none" else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)


def first_rows(start: str, dialect: Dialect, reading: Reading) -> list[tuple[int, list[str]]]:
    """Returns the first rows that are not empty, each with the line on which it ends."""
    lines = itertools.islice(io.StringIO(start, newline=""), dialect.skipped_lines, None)
    reader, rows = parser(lines, dialect.delimiter, reading), []
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(filter(lambda c: "".join(c).strip(), reader), _SAMPLE_ROWS):
            rows.append((dialect.skipped_lines + reader.line_num, cells))
    return rows


def find_dialect(start: str, format: str, reading: Reading) -> Dialect:
    """Finds the dialect from `start`, the text of the file's first whole lines."""
    given, declared = reading.options, _DECLARED.match(start)
    skipped = given.header_line - 1 if given.header_line else int(bool(declared))
    candidates = given.delimiter or (declared[1] if declared else _DELIMITERS[format])
    samples = {each: first_rows(start, Dialect(each, skipped), reading) for each in candidates}
    fits = [fit for each, rows in samples.items() if (fit := _fit(each, rows))]
    best = max(fits, key=lambda fit: fit[:2], default=None)
    if format == "tsv" and fits and fits[0][::2] == (True, "\t"):
        best = fits[0]
    elif len(ties := [fit.delimiter for fit in fits if fit[:2] == (True, 1)]) > 1:
        reading.refuse(
            f"both {ties[0]!r} and {ties[1]!r} could divide the cells. Name one, as in "
            f"--delimiter={ties[0]!r}.",
            f"line {skipped + 1}",
        )
    delimiter = best.delimiter if best else candidates[0]
    if given.header_line is None:
        _refuse_titles(samples[delimiter], delimiter, reading)
    return Dialect(delimiter, skipped)


def _fit(delimiter: str, rows: list[tuple[int, list[str]]]) -> _Fit | None:
    widths = [len(cells) for _, cells in rows]
    if not widths:
        return None
    if widths[0] > 1 and 2 * widths.count(widths[0]) >= len(widths):
        return _Fit(True, widths.count(widths[0]) / len(widths), delimiter)
    width, count = collections.Counter(reversed(widths)).most_common(1)[0]
    is_table_below = widths[-count:] == [width] * count and len(widths) - count <= _MOST_TITLES
    if widths[0] > 1 or (width > 1 and count > 1 and is_table_below):
        return _Fit(False, count / len(widths), delimiter)
    return None


def _refuse_titles(rows: list[tuple[int, list[str]]], delimiter: str, reading: Reading) -> None:
    """Refuses a file that seems to have a title above its header.

    A title has text only in its first cell, and the header below it has text in several.
    """
    filled = [[bool(cell.strip()) for cell in cells] for _, cells in rows]
    if not rows or filled[0] != [True] + [False] * (len(filled[0]) - 1):
        return
    below = next((n for n, each in enumerate(filled[: _MOST_TITLES + 1]) if sum(each) > 1), None)
    if below is None or any(len(each) != len(filled[below]) for each in filled[below:]):
        return
    other = ";" if delimiter == "," else ","
    reading.refuse(
        f"it has one cell, {rows[0][1][0][:40]!r}, and line {rows[below][0]} has "
        f"{len(filled[below])}. If it is a title, pass --header_line={rows[below][0]}. If the file "
        f"has only one column, pass a delimiter that it lacks, as in --delimiter={other!r}.",
        f"line {rows[0][0]}",
    )
