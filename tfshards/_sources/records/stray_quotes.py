"""Noticing quotes that are plain text, and that join several rows of a CSV file into one cell."""

import re
from typing import NoReturn

from tfshards._sources.records.reading import LINE, Reading

_NUMBER = re.compile(r" *-?\d+(\.\d+)?")
_QUOTED_FOR_EACH = 20


class StrayQuotes:
    """Looks at the rows that take several lines, and refuses a file whose lines are rows too.

    Such a row may be right by chance. So it counts only if no other row shows that the file's
    writer quotes or, where its lines also have their numbers in the right places, if few do.

    Attributes:
        quoted: The number of other rows that have needed their quotes.
    """

    def __init__(self, delimiter: str, is_spaced: bool, reading: Reading) -> None:
        self._delimiter, self._reading = delimiter, reading
        self._may_be_prose = delimiter in ",;" and not is_spaced
        self._first: tuple[int, int] | None = None
        self.quoted = self._with_numbers = 0

    @property
    def is_explained(self) -> bool:
        """Whether enough rows have needed their quotes for the doubtful ones to be chance."""
        return self.quoted > _QUOTED_FOR_EACH * self._with_numbers

    def see(self, cells: list[str], width: int, line: int) -> None:
        """Takes a row that begins at `line`, in a table of `width` columns."""
        if self._may_be_prose and f"{self._delimiter} " in "\0".join(cells):
            self.quoted += len(cells) == width
            return
        lines = [each for each in re.split(r"[\r\n]", self._delimiter.join(cells)) if each.strip()]
        rows = [row for each in lines if len(row := each.split(self._delimiter)) == width]
        begins_as_row = bool(rows) and rows[0] == lines[0].split(self._delimiter)
        if width < 2 or len(rows) < 2 or 5 * len(rows) < 4 * len(lines) or not begins_as_row:
            self.quoted += len(cells) == width and (len(lines) > 1 or not rows)
            return
        has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))
        if len(cells) != width:
            self._refuse(line, len(lines))
        self._with_numbers += has_numbers and len(rows) > 2
        self._first = self._first or (line, len(lines))

    def finish(self) -> None:
        if self._first and not self.is_explained:
            self._refuse(*self._first)

    def _refuse(self, line: int, count: int) -> NoReturn:
        self._reading.refuse(
            f"a quote here joins {count:,} lines into one row, and each of them could be a row. If "
            "quotes are plain text in this file, pass --quoting=none. If the cell really has line "
            "breaks, pass --quoting=double.",
            LINE(line),
        )
