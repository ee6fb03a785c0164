"""Reading a JSON array, or objects that take several lines each, one item at a time.

The parser is the standard library's. ijson silently turns a lone surrogate into `?`, and refuses
NaN and large integers, so its results would differ from those for JSON Lines.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._sources.records import json_layouts, json_values, options
from tfshards._sources.records.decoding import text_chunks
from tfshards._sources.records.reading import Format, Reading
from tfshards._sources.records.streams import Stream
from tfshards._sources.records.tables import Objects

_ITEM = "item {}".format
_SPACE = re.compile(r"[ \t\r\n]*")
# An error or a value this close to the end of the buffer may be a number, `-Infinity` or an escape
# that was cut off. More text is then read.
_LONGEST_WORD = 16
_UNWRAP = "If it wraps the rows, make JSON Lines of them, as with `jq -c '.data[]'`."


class _Text:
    """The part of a file's text that is being parsed."""

    def __init__(self, stream: Stream, reading: Reading) -> None:
        self._chunks = text_chunks(stream.chunks(reading.options.block_size), reading)
        self._reading, self._text, self._at, self._lines = reading, "", 0, 1
        self._dropped = 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def _grow(self) -> bool:
        """Reads more text, and returns False if the file has ended.

        It at least doubles the unparsed text, so that a long item is parsed only a few times.
        """
        left, more = len(self._text) - self._at, [""]
        size = 0
        while size <= left and (chunk := next(self._chunks, None)) is not None:
            more.append(chunk)
            size += len(chunk)
        if not size:
            return False
        if left > options.MAX_RECORD:
            problem = f"an item is longer than {options.MAX_RECORD:,} characters. Split it."
            self.refuse(f"{problem} {_UNWRAP}")
        self._lines += self._text.count("\n", 0, self._at)
        more[0], self._dropped = self._text[self._at :], self.position
        self._text, self._at = "".join(more), 0
        if left + size > options.MAX_JSON_VALUES:
            try:
                json_values.check_size(self._text.encode(errors="replace"))
            except BadRowError as error:
                self.refuse(f"{error} {_UNWRAP}")
        return True

    def refuse(self, problem: object, at: int | None = None) -> None:
        line = self._lines + self._text.count("\n", 0, self._at if at is None else at)
        self._reading.refuse(problem, f"line {line}")

    def next_is(self, mark: str) -> bool:
        """Consumes `mark` and returns True if it is the next character after white space.

        The empty string matches the end of the file.
        """
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                found = self._text[self._at : self._at + 1] == mark
                self._at += len(mark) if found else 0
                return found

    def value(self) -> Any:
        self.next_is("")
        while True:
            try:
                value, end = json_values.decoder(self._reading).raw_decode(self._text, self._at)
                if end + _LONGEST_WORD < len(self._text) or not self._grow():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _LONGEST_WORD > len(self._text)
                if not ((is_near_end or "Unterminated" in error.msg) and self._grow()):
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    self.refuse(f"broken JSON ({problem}). Mend it, or fetch it again.", error.pos)
            except RecursionError:
                self.refuse(json_values.too_deep())
            except BadRowError as error:
                self.refuse(error)


def _items(text: _Text) -> Iterator[tuple[Any, bool]]:
    """Yields each value, and whether it is the whole file."""
    is_first = True
    while not text.next_is(""):
        if not text.next_is("["):
            yield text.value(), is_first and text.next_is("")
        elif not text.next_is("]"):
            yield text.value(), False
            while text.next_is(","):
                yield text.value(), False
            if not text.next_is("]"):
                text.refuse("the array is cut short, or lacks a comma. Mend it, or fetch it again.")
        is_first = False


def _rows(text: _Text, reading: Reading) -> Iterator[tuple[Any, int]]:
    """Yields each row, or the error in its place, with its share of the text."""
    layout, start = reading.options.json_rows, 0
    for value, is_whole in _items(text):
        size = text.position - start
        start += size
        if not (layout or (is_whole and isinstance(value, dict))):
            yield value, size
            continue
        try:
            rows = (
                json_layouts.rows_as_told(value, layout, reading)
                if layout
                else json_layouts.rows_of_file(value, reading)
            )
        except BadRowError as error:
            rows = [error]
        yield from ((row, size // len(rows)) for row in rows)


def read_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    objects, numbers, size = list[dict[str, Any]](), list[int](), 0
    for number, (row, own_size) in enumerate(_rows(_Text(stream, reading), reading), 1):
        size += own_size
        try:
            if isinstance(row, BadRowError):
                raise row
            objects.append(json_layouts.checked_row(row))
        except BadRowError as error:
            reading.reject(error, _ITEM(number))
            continue
        numbers.append(number)
        if size >= reading.options.block_size:
            yield reading.batch(Objects(objects), numbers, size, _ITEM)
            objects, numbers, size = [], [], 0
    if objects:
        yield reading.batch(Objects(objects), numbers, size, _ITEM)


FORMATS = [Format("json", read_stream, is_text=True)]
