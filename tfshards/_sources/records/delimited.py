"""Reading CSV and TSV. A cell keeps its text exactly, with any line ends inside its quotes."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tfshards._inputs.compression import Peek
from tfshards._inputs.kinds import decoded_start
from tfshards._sources.records import dialects, options
from tfshards._sources.records.batches import Cells
from tfshards._sources.records.decoding import ENCODING_REMEDY, check_start
from tfshards._sources.records.options import BadRowError, Reading
from tfshards._sources.records.streams import Stream

UNNAMED = "Unnamed: "  # And the column's number from 0, as pandas has it.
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


def read_stream(format: str, stream: Stream, reading: Reading) -> Iterator[Cells]:
    (delimiter, skipped), given = _layout(stream.start, format, reading)[0], reading.options
    encoding = "utf-8-sig" if given.is_utf8 else given.text_encoding
    text = io.TextIOWrapper(io.BufferedReader(stream, 1 << 18), encoding, newline="")
    lines = iter(lambda: text.readline(2 * options.MAX_RECORD), "")
    reader = dialects.parser(itertools.islice(lines, skipped, None), delimiter, reading)
    progress = [skipped + 1]  # The line on which the next row begins.
    try:
        yield from _batches(reader, delimiter, progress, reading)
    except csv.Error as error:
        remedy = (
            "Split it."
            if "limit" in str(error)
            else "Mend its quotes or, if a quote is plain text in this file, pass --quoting=none."
        )
        reading.refuse(f"the row is broken ({error}). {remedy}", f"line {progress[0]}")
    except UnicodeError as error:
        is_placed = isinstance(error, UnicodeDecodeError)
        found = f": it has the byte {error.args[1][error.args[2]]:#04x}" if is_placed else ""
        problem = f"it is not {encoding.removesuffix('-sig')} text{found}. {ENCODING_REMEDY}"
        reading.refuse(problem, f"at or after line {progress[0]}")


def _batches(reader: Any, delimiter: str, progress: list[int], reading: Reading) -> Iterator[Cells]:
    first, name_of, limit = progress[0], "line {}".format, reading.options.block_size
    names, header = list[str](), list[str]()
    rows, numbers, size = list[list[str]](), list[int](), 0
    for cells in reader:
        line, progress[0] = progress[0], first + reader.line_num
        length = sum(map(len, cells))
        if len(cells) != len(names) or length <= len(cells) or cells == header:
            if not "".join(cells).strip():
                reading.skipped.add("empty_rows", int(bool(cells) or len(names) == 1))
                continue
            if not names:
                names = _checked_names(cells, reading)
                if reading.options.header_line != 0:
                    header = cells if len(cells) > 1 else []
                    continue
            if cells == header or len(cells) < len(names) or any(cells[len(names) :]):
                if rows and reading.options.bad_rows == "fail":  # They may hold an error too.
                    yield Cells(numbers, name_of, size, names, rows, delimiter)
                reading.reject(_misfit(cells, names, delimiter), name_of(line))
                continue
        rows.append(cells)
        numbers.append(line)
        if (size := size + length + 16 * len(cells)) >= limit:
            yield Cells(numbers, name_of, size, names, rows, delimiter)
            rows, numbers, size = [], [], 0
    if names:
        yield Cells(numbers, name_of, size, names, rows, delimiter)


def _checked_names(cells: list[str], reading: Reading) -> list[str]:
    names = _names(cells, reading)
    reading.options.check_columns(reading.name, dict.fromkeys(names, "text"))
    reading.check_names(names)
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
