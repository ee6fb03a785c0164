"""How a CSV or TSV file is laid out: its delimiter, its spacing and its header."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfshards._sources.records import headers, options
from tfshards._sources.records.reading import Reading

SAMPLE_BYTES = 1 << 16
_SAMPLE_ROWS = 50
_MOST_TITLES = 8
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
_DECLARED = re.compile(r"sep=(.)\r?[\r\n]")  # The first line with which Excel declares a delimiter.
_SPACED_NUMBER = re.compile(r" +-?[\d.]+")


class Dialect(NamedTuple):
    """How a file is laid out.

    Attributes:
        delimiter: What divides its cells.
        skipped_lines: The number of lines before its header or its first row.
        is_spaced: Whether spaces follow each delimiter, and are no part of the cells.
        is_padded: Whether the same goes for spaces before a delimiter.
    """

    delimiter: str
    skipped_lines: int
    is_spaced: bool = False
    is_padded: bool = False


class _Fit(NamedTuple):
    """How well a delimiter divides the first rows. A better fit is greater."""

    has_header: bool
    share: float
    delimiter: str


def parser(lines: Iterable[str], dialect: Dialect, reading: Reading) -> Any:
    """Returns Python's CSV reader, in strict mode.

    pyarrow's is quicker, but it silently drops a stray quote, or reads on from it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), options.MAX_RECORD))
    quoting: Any = csv.QUOTE_NONE if reading.options.quoting == "none" else csv.QUOTE_MINIMAL
    delimiter, is_spaced = dialect.delimiter, dialect.is_spaced
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )


def first_rows(start: str, dialect: Dialect, reading: Reading) -> list[tuple[int, list[str]]]:
    """Returns the first rows that are not empty, each with the line on which it ends."""
    lines = itertools.islice(io.StringIO(start, newline=""), dialect.skipped_lines, None)
    reader, rows = parser(lines, dialect, reading), []
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(filter(lambda c: "".join(c).strip(), reader), _SAMPLE_ROWS):
            rows.append((dialect.skipped_lines + reader.line_num, cells))
    return rows


def find_dialect(start: str, format: str, reading: Reading) -> Dialect:
    """Finds the dialect from `start`, the text of the file's first whole lines."""
    given, declared = reading.options, _DECLARED.match(start)
    if start.startswith("```"):
        reading.refuse("it has a code fence of Markdown. Remove both fences.", "line 1")
    skipped = given.header_line - 1 if given.header_line else int(bool(declared))
    candidates = given.delimiter or (declared[1] if declared else _DELIMITERS[format])
    dialects = {each: _with_spacing(start, Dialect(each, skipped), reading) for each in candidates}
    samples = {each: first_rows(start, dialects[each], reading) for each in candidates}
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
    if (rows := samples[delimiter]) and given.header_line != 0 and given.header_rows is None:
        if given.header_line is None:
            _refuse_titles(rows, delimiter, reading)
            _refuse_data_as_header(rows, skipped + 1, reading)
        _refuse_tall_header(rows, reading)
    return dialects[delimiter]


def _with_spacing(start: str, dialect: Dialect, reading: Reading) -> Dialect:
    """Finds whether the spaces around delimiters are layout.

    A text may begin with a space, as completions often do. So the header must have the spaces too,
    or else they must come before quotes, or throughout before several columns of numbers and one of
    words. A writer that uses tabs adds no spaces, so there only the header counts.
    """
    text = start if reading.options.quoting == "none" else re.sub(r'"[^"]*"', '"', start)
    lines = itertools.islice(io.StringIO(text, newline=""), dialect.skipped_lines, None)
    lines = itertools.islice((line for line in lines if line.strip()), _SAMPLE_ROWS)
    rows = [row for line in lines if len(row := line.rstrip("\r\n").split(dialect.delimiter)) > 1]
    rows = [row for row in rows if any(row[1:])]
    spaced = [row for row in rows if all(cell[:1] in " " for cell in row[1:])]
    if not spaced or 2 * len(spaced) <= len(rows) - 1:
        return dialect
    header = rows[0]
    if spaced[0] is header and reading.options.header_line != 0:
        is_padded = any(cell.endswith(" ") and cell.strip() for cell in header[:-1])
        return dialect._replace(is_spaced=True, is_padded=is_padded)
    if dialect.delimiter == "\t" or len(spaced) < len(rows) - (reading.options.header_line != 0):
        return dialect
    columns = list(zip(*spaced, strict=False))[1:]
    has_quotes = any(cell.lstrip(" ").startswith('"') for column in columns for cell in column)
    numeric = sum(all(map(_SPACED_NUMBER.fullmatch, column)) for column in columns)
    return dialect._replace(is_spaced=has_quotes or 1 < numeric < len(columns))


def _refuse_data_as_header(rows: list[tuple[int, list[str]]], line: int, reading: Reading) -> None:
    if (value := headers.value_in_header([cells for _, cells in rows])) is not None:
        reading.refuse(
            f"it has {value[:40]!r}, and looks like a row and not like the columns' names. If the "
            "file has no header, pass --header_line=0, which calls the columns 1, 2 and so on. If "
            f"this is the header, pass --header_line={line}.",
            f"line {rows[0][0]}",
        )


def _refuse_tall_header(rows: list[tuple[int, list[str]]], reading: Reading) -> None:
    if (height := headers.header_height([cells for _, cells in rows])) > 1:
        reading.refuse(
            f"it has {', '.join(filter(None, rows[1][1]))[:60]!r}, and looks like more of the "
            f"header. If the header has {height} rows, pass --header_rows={height}, which joins "
            "their names with slashes. If this is a row of data, pass --header_rows=1.",
            f"line {rows[1][0]}",
        )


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
    if filled[0] != [True] + [False] * (len(filled[0]) - 1):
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
