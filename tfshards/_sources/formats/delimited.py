"""Reading CSV and TSV. A cell keeps its text exactly, with any line ends inside its quotes."""

import codecs
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._inputs.compression import Peek
from tfshards._inputs.kinds import decoded_start
from tfshards._sources.records import dialects, options, quick_csv
from tfshards._sources.records.decoding import ENCODING_REMEDY, check_start
from tfshards._sources.records.reading import LINE, Format, Reading
from tfshards._sources.records.streams import Stream
from tfshards._sources.records.tables import Cells

UNNAMED = "Unnamed: "  # A column with no name is called this and its index from 0, as in pandas.
MAX_COLUMNS = 1_000_000
_READ_CHARACTERS = 1 << 14
_LONG_TEXT = 1 << 20
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def _layout(peek: Peek, format: str, reading: Reading) -> tuple[dialects.Dialect, str]:
    check_start(data := peek(dialects.SAMPLE_BYTES), reading)
    start = decoded_start(data, reading.options.text_encoding)
    if len(data) == dialects.SAMPLE_BYTES:
        start = start[: max(start.rfind("\n"), start.rfind("\r")) + 1] or start
    return dialects.find_dialect(start, format, reading), start


def header_of(peek: Peek, format: str, reading: Reading) -> list[str]:
    """Returns the names of the columns, from a look at the file's start."""
    dialect, start = _layout(peek, format, reading)
    rows = dialects.first_rows(start, dialect, reading)
    return _names(rows[0][1], reading) if rows else []


def _names(cells: list[str], reading: Reading) -> list[str]:
    if reading.options.header_line == 0:
        return [str(number + 1) for number in range(len(cells))]
    return [" ".join(cell.split()) or f"{UNNAMED}{n}" for n, cell in enumerate(cells)]


def read_stream(format: str, stream: Stream, reading: Reading) -> Iterator[Batch]:
    (delimiter, skipped), given = _layout(stream.start, format, reading)[0], reading.options
    table = _Table(delimiter, reading, skipped + 1)
    if given.is_utf8 and stream.start(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
        stream.read(len(codecs.BOM_UTF8))
    if given.is_utf8 and given.quoting == "double" and delimiter.isascii() and not skipped:
        size = given.block_size // 16  # The first rows have the header, and take the slow way.
        while rows := quick_csv.first_rows(stream.start(size), delimiter):
            yield from table.quickly(rows)
            stream.read(len(rows.data))
            size = given.block_size
    encoding = "utf-8" if given.is_utf8 else given.text_encoding
    text = io.TextIOWrapper(io.BufferedReader(stream, 1 << 18), encoding, newline="")
    lines = itertools.chain.from_iterable(table.line_blocks(text))
    try:
        yield from table.parsed(itertools.islice(lines, skipped, None))
    except UnicodeError as error:
        is_placed = isinstance(error, UnicodeDecodeError)
        found = f": it has the byte {error.args[1][error.args[2]]:#04x}" if is_placed else ""
        problem = f"it is not {encoding} text{found}. {ENCODING_REMEDY}"
        reading.refuse(problem, f"at or after line {table.line}")


class _Table:
    """Turns a file's rows into batches, in order. `line` is the line of the next row."""

    def __init__(self, delimiter: str, reading: Reading, line: int) -> None:
        self._delimiter, self._reading, self.line = delimiter, reading, line
        self._names, self._header = list[str](), list[str]()

    def line_blocks(self, text: io.TextIOWrapper) -> Iterator[Iterable[str]]:
        """Yields runs of whole lines, and refuses a row past the limits before it is parsed."""
        held, row, size, delimiters = list[str](), 0, 0, 0
        while block := text.read(_READ_CHARACTERS):
            block += (rest := text.readline(_READ_CHARACTERS))
            if row != self.line:
                row, size, delimiters = self.line, 0, 0
            else:  # No row has ended since the last block.
                size, delimiters = size + len(block), delimiters + block.count(self._delimiter)
            if size > options.MAX_RECORD or delimiters > options.MAX_JSON_VALUES:
                self._reading.refuse(
                    f"the row has over {options.MAX_RECORD:,} characters or "
                    f"{options.MAX_JSON_VALUES:,} delimiters. Split it, or close its quotes.",
                    f"line {self.line}",
                )
            held.append(block)
            if len(rest) < _READ_CHARACTERS or rest.endswith("\n"):
                yield _lines_of(held)
        yield _lines_of(held)

    def quickly(self, rows: quick_csv.Rows) -> Iterator[Batch]:
        header = "\0".join(self._header).encode()
        if not 0 < rows.width == len(self._names) or (header and header in rows.cells):
            yield from self.parsed(io.StringIO(rows.data.decode(), newline=""))
            return
        *numbers, self.line = (rows.lines + self.line).tolist()
        yield self._batch(numbers, len(rows.data), rows.cells)

    def parsed(self, lines: Iterable[str]) -> Iterator[Batch]:
        try:
            yield from self._batches(dialects.parser(lines, self._delimiter, self._reading))
        except csv.Error as error:
            remedy = (
                "Mend its quotes or, if a quote is plain text in this file, pass --quoting=none."
            )
            remedy = "Split it." if "limit" in str(error) else remedy
            self._reading.refuse(f"the row is broken ({error}). {remedy}", f"line {self.line}")

    def _batch(self, numbers: list[int], size: int, cells: list[str] | bytes) -> Batch:
        return self._reading.batch(Cells(self._names, cells, self._delimiter), numbers, size, LINE)

    def _batches(self, reader: Any) -> Iterator[Batch]:
        first, reading, names = self.line, self._reading, self._names
        held, numbers, size, empty = list[str](), list[int](), 0, 0
        for cells in reader:
            line, self.line = self.line, first + reader.line_num
            if not cells and len(names) != 1:  # In a single column, a blank line is an empty cell.
                continue
            if not any(map(str.strip, cells)):
                empty += 1
                continue
            if not names:
                names += _checked_names(cells, reading)
                if reading.options.header_line != 0:
                    self._header = cells if len(cells) > 1 else []
                    continue
            if cells == self._header or len(cells) < len(names) or any(cells[len(names) :]):
                # Yield the earlier rows first, since one of them may be the first bad row.
                if held and reading.options.bad_rows == "fail":
                    yield self._batch(numbers, size, held)
                reading.reject(_misfit(cells, names, self._delimiter), f"line {line}")
                continue
            held += cells[: len(names)]
            numbers.append(line)
            size += sum(map(len, cells)) + 16 * len(cells)
            if size >= reading.options.block_size:
                yield self._batch(numbers, size, held)
                held, numbers, size = [], [], 0
        reading.skipped.add("empty_rows", empty)
        if names:
            yield self._batch(numbers, size, held)


def _lines_of(blocks: list[str]) -> Iterable[str]:
    """Takes the blocks out of their list, and returns their lines."""
    text = "".join(blocks)
    blocks.clear()
    # `StringIO` is quicker, but it takes four bytes for each character.
    is_short = len(text) <= _LONG_TEXT
    return io.StringIO(text, newline="") if is_short else _LINE.findall(text)


def _checked_names(cells: list[str], reading: Reading) -> list[str]:
    if len(cells) > MAX_COLUMNS:
        reading.refuse(f"it has over {MAX_COLUMNS:,} columns. Check --delimiter.", "the header")
    names = _names(cells, reading)
    reading.check_columns(names, ["text"] * len(names))
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    is_counted = numbers == list(map(str, range(len(numbers)))) and len(numbers) > 1
    if numbers and not is_counted and reading.options.header_line is None:
        reading.skipped.note(
            "headers_that_look_like_rows",
            1,
            f'{reading.name} has a column called "{numbers[0]}". If its first line is a row, pass '
            "--header_line=0. If not, --header_line=1 silences this.",
        )
    return names


def _misfit(cells: list[str], names: list[str], delimiter: str) -> BadRowError:
    if len(cells) == len(names):
        return BadRowError("the header again", "Remove it.")
    return BadRowError(
        f"it has {len(cells)} cells, and the header has {len(names)}",
        f"A cell that holds {delimiter!r} or a line end needs quotes. If a title comes before the "
        "header, pass --header_line.",
    )


FORMATS = [Format(n, functools.partial(read_stream, n), is_text=True) for n in ("csv", "tsv")]
