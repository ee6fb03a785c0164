"""Finding the row of totals that a spreadsheet has below its data."""

import contextlib
import csv
import io
import itertools
import math
import re

from tfshards._inputs.compression import Peek
from tfshards._inputs.kinds import decoded_start
from tfshards._sources.records import dialects
from tfshards._sources.records.reading import Reading

MAX_BYTES = 1 << 22  # A larger file is not looked at, since it would have to be read twice.
_LAST_LINE = re.compile(r"(?i)[\r\n][ \t\",;|]*(grand )?(totals?|sum)[ :\"]*[\t,;|].*[\s,;|]*\Z")


def line_of_totals(peek: Peek, dialect: dialects.Dialect, reading: Reading) -> int | None:
    """Returns the line of the last row, if it is called a total and has the sum of a column."""
    if len(data := peek(MAX_BYTES)) == MAX_BYTES:
        return None
    text = decoded_start(data, reading.options.text_encoding)
    if not _LAST_LINE.search(text[-4096:]):
        return None
    lines = itertools.islice(io.StringIO(text, newline=""), dialect.skipped_lines, None)
    reader = dialects.parser(lines, dialect, reading)
    try:
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error:  # The reader reports it.
        return None
    header_rows = 0 if reading.options.header_line == 0 else reading.options.header_rows or 1
    columns = zip(*(cells for _, cells in rows[header_rows:]), strict=False)
    for *above, total in ([_number(cell, dialect) for cell in column] for column in columns):
        if total and len(above) > 1 and math.isclose(sum(above), total, rel_tol=1e-6):
            return dialect.skipped_lines + rows[-1][0]
    return None


def _number(cell: str, dialect: dialects.Dialect) -> float:
    with contextlib.suppress(ValueError):
        return float(cell.replace(",", "." if dialect.delimiter == ";" else ""))
    return 0.0
