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
from tfshards._sources.records import dialects, headers, options, quick_csv
from tfshards._sources.records.decoding import ENCODING_REMEDY, NUL_RUN, check_start, nul_run_error
from tfshards._sources.records.reading import LINE, Format, Reading
from tfshards._sources.records.stray_quotes import StrayQuotes
from tfshards._sources.records.streams import Stream
from tfshards._sources.records.tables import Cells

UNNAMED = "Unnamed: "  # A column with no name is called this and its index from 0, as in pandas.
MAX_COLUMNS = 1_000_000
_READ_CHARACTERS = 1 << 14
_LONG_TEXT = 1 << 20
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum)[\s:]*", re.IGNORECASE)


def _layout(peek: Peek, format: str, reading: Reading) -> tuple[dialects.Dialect, str]:
    check_start(data := peek(dialects.SAMPLE_BYTES), reading)
    start = decoded_start(data, reading.options.text_encoding)
    if len(data) == dialects.SAMPLE_BYTES:
        start = start[: max(start.rfind("\n"), start.rfind("\r")) + 1] or start
    return dialects.find_dialect(start, format, reading), start


def header_of(peek: Peek, format: str, reading: Reading) -> list[str]:
    """Returns the names of the columns, from a look at the file's start."""
    dialect, start = _layout(peek, format, reading)
    rows = dialects.first_rows(start, dialect, reading)[: reading.options.header_rows or 1]
    return _names([cells for _, cells in rows], reading) if rows else []


def _names(header: list[list[str]], reading: Reading) -> list[str]:
    if reading.options.header_line == 0:
        return [str(number + 1) for number in range(len(header[0]))]
    cells = headers.joined(header)
    names = [" ".join(cell.split()) or f"{UNNAMED}{n}" for n, cell in enumerate(cells)]
    # A column `Text` serves as `text`, if that is asked for and missing.
    reads, present = reading.needs.reads, set(names)
    lowered = (name.lower() for name in names)
    return [
        lower if lower not in present and reads(lower) and not reads(name) else name
        for name, lower in zip(names, lowered, strict=True)
    ]


def read_stream(format: str, stream: Stream, reading: Reading) -> Iterator[Batch]:
    last = None
    for batch in _batches(format, stream, reading):
        last = batch if batch.count else last
        yield batch
    # Such a row stays, since nothing tells a spreadsheet's totals from a row about that word.
    if (
        last
        and len(names := last.columns.names) > 1
        and _TOTAL.fullmatch(last.column(names[0])[-1])
    ):
        advice = f"{last.place(last.count - 1)} is kept. If it sums up the others, delete it."
        reading.skipped.note("last_rows_called_total", 1, advice)


def _batches(format: str, stream: Stream, reading: Reading) -> Iterator[Batch]:
    dialect, given = _layout(stream.start, format, reading)[0], reading.options
    table, delimiter, skipped = _Table(dialect, reading), dialect.delimiter, dialect.skipped_lines
    if given.is_utf8 and stream.start(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
        stream.read(len(codecs.BOM_UTF8))
    is_regular = given.quoting != "none" and delimiter.isascii() and not dialect.is_spaced
    if given.is_utf8 and is_regular and not skipped:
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
    table.quotes.finish()


class _Table:
    """Turns a file's rows into batches, in order. `line` is the line of the next row."""

    def __init__(self, dialect: dialects.Dialect, reading: Reading) -> None:
        self._dialect, self._delimiter, self._reading = dialect, dialect.delimiter, reading
        self.line = dialect.skipped_lines + 1
        self.quotes = StrayQuotes(dialect.delimiter, dialect.is_spaced, reading)
        self._checks_quotes, self._has_nuls = reading.options.quoting == "auto", False
        self._names, self._header = list[str](), list[list[str]]()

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
            if NUL_RUN in block and self._reading.options.text_encoding == options.DEFAULT_ENCODING:
                self._has_nuls = True
            if len(rest) < _READ_CHARACTERS or rest.endswith("\n"):
                yield _lines_of(held)
        yield _lines_of(held)

    def quickly(self, rows: quick_csv.Rows) -> Iterator[Batch]:
        header = ("\0".join(row).encode() for row in self._header)
        if not 0 < rows.width == len(self._names) or any(row in rows.cells for row in header):
            yield from self.parsed(io.StringIO(rows.data.decode(), newline=""))
            return
        *numbers, self.line = (rows.lines + self.line).tolist()
        if self._checks_quotes and rows.width > 1:
            self.quotes.quoted += rows.quoted
            texts = (data.decode() for _, data in rows.doubtful)
            parsed = dialects.parser(texts, self._dialect, self._reading)
            for (index, _), cells in zip(rows.doubtful, parsed, strict=True):
                self.quotes.see(cells, rows.width, numbers[index])
        yield self._batch(numbers, len(rows.data), rows.cells)

    def parsed(self, lines: Iterable[str]) -> Iterator[Batch]:
        try:
            yield from self._batches(dialects.parser(lines, self._dialect, self._reading))
        except csv.Error as error:
            remedy = (
                "Mend its quotes or, if a quote is plain text in this file, pass --quoting=none."
            )
            remedy = "Split it." if "limit" in str(error) else remedy
            self._reading.refuse(f"the row is broken ({error}). {remedy}", f"line {self.line}")

    def _batch(self, numbers: list[int], size: int, cells: list[str] | bytes) -> Batch:
        return self._reading.batch(Cells(self._names, cells, self._delimiter), numbers, size, LINE)

    def _needs_quotes(self, cells: list[str], lines: int) -> bool:
        """Whether a row can tell anything new about the file's quotes."""
        return lines > 1 or (not self.quotes.is_explained and self._delimiter in "".join(cells))

    def _takes_as_header(self, cells: list[str]) -> bool:
        """Names the columns once the header is whole. Returns False if the file has none."""
        given = self._reading.options
        self._header.append(cells)
        if len(self._header) == (given.header_rows or 1):
            self._names += _checked_names(self._header, self._reading)
            if given.header_line == 0 or len(cells) == 1:  # No row can then be the header again.
                self._header.clear()
        return given.header_line != 0

    def _batches(self, reader: Any) -> Iterator[Batch]:
        first, reading, names = self.line, self._reading, self._names
        held, numbers, size, empty = list[str](), list[int](), 0, 0
        for cells in reader:
            line, self.line = self.line, first + reader.line_num
            if not cells and len(names) != 1:  # In a single column, a blank line is counted.
                continue
            is_null = cells == [""] and len(names) == 1  # Written as `""`, which is no blank line.
            if not (is_null or any(map(str.strip, cells))):
                empty += 1
                continue
            if self._dialect.is_padded:
                cells = [cell.rstrip(" ") for cell in cells]
            if self._checks_quotes and self._needs_quotes(cells, self.line - line):
                self.quotes.see(cells, len(names or cells), line)
            if not names and self._takes_as_header(cells):
                continue
            has_nuls = self._has_nuls and NUL_RUN in "".join(cells)
            if (
                cells in self._header
                or len(cells) < len(names)
                or any(cells[len(names) :])
                or has_nuls
            ):
                # Yield the earlier rows first, since one of them may be the first bad row.
                if held and reading.options.bad_rows == "fail":
                    yield self._batch(numbers, size, held)
                error = nul_run_error() if has_nuls else _misfit(cells, names, self._delimiter)
                reading.reject(error, f"line {line}")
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


def _checked_names(header: list[list[str]], reading: Reading) -> list[str]:
    if max(map(len, header)) > MAX_COLUMNS:
        reading.refuse(f"it has over {MAX_COLUMNS:,} columns. Check --delimiter.", "the header")
    names = _names(header, reading)
    reading.check_columns(names, ["text"] * len(names))
    return names


def _misfit(cells: list[str], names: list[str], delimiter: str) -> BadRowError:
    if len(cells) == len(names):
        return BadRowError("the header again", "Remove it.")
    return BadRowError(
        f"it has {len(cells)} cells, and the header has {len(names)}",
        f"A cell that holds {delimiter!r} or a line end needs quotes. If quotes are plain text in "
        "this file, pass --quoting=none. If a title comes before the header, pass --header_line.",
    )


FORMATS = [Format(n, functools.partial(read_stream, n), is_text=True) for n in ("csv", "tsv")]
