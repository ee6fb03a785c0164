"""Reading JSON Lines."""

import codecs
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import orjson

from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._sources.records import json_layouts, json_values, options
from tfshards._sources.records.decoding import (
    ENCODING_REMEDY,
    check_start,
    line_blocks,
    text_chunks,
)
from tfshards._sources.records.reading import LINE, Format, Reading
from tfshards._sources.records.streams import Span, Stream, byte_range
from tfshards._sources.records.tables import Objects

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def read_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    chunks: Iterable[bytes] = stream.chunks(reading.options.block_size)
    if not reading.options.is_utf8:
        chunks = (text.encode() for text in text_chunks(chunks, reading))
    return _read(chunks, reading, LINE, at_start=True)


def read_span(raw: BinaryIO, span: Span, reading: Reading) -> Iterator[Batch]:
    """Reads the lines that begin in the span, and numbers them from 1."""
    size, lines = reading.options.block_size, 0

    def chunks() -> Iterator[bytes]:
        nonlocal lines
        inside, ended = span.start == 0, False
        # The byte before the span shows whether a line begins at its first byte.
        stop = None if span.stop >= span.size else span.stop - 1
        for chunk in byte_range(raw, reading.name, max(span.start - 1, 0), stop, size):
            if not inside:
                _, newline, chunk = chunk.partition(b"\n")
                inside = bool(newline)
            lines += chunk.count(b"\n")
            yield chunk
        lines += inside
        while inside and not ended and (chunk := raw.read(min(size, 1 << 14))):
            chunk, newline, _ = chunk.partition(b"\n")
            ended = bool(newline)
            yield chunk

    def name_of(line: int) -> str:
        if span.start and reading.options.bad_rows == "skip":
            # Counting from the top for every task of a dirty file would take quadratic time.
            return f"a line after byte {span.start:,}"
        before = byte_range(raw, reading.name, 0, span.start - 1, size) if span.start else []
        return f"line {sum(chunk.count(10) for chunk in before) + bool(span.start) + line}"

    yield from _read(chunks(), reading, name_of, at_start=span.start == 0)
    reading.skipped.lines[reading.name] += lines


def _read(
    chunks: Iterable[bytes], reading: Reading, name_of: Callable[[int], str], *, at_start: bool
) -> Iterator[Batch]:
    done, most, layout = 0, options.MAX_JSON_VALUES, reading.options.json_rows
    for lines in line_blocks(chunks):
        if lines is None:
            reading.refuse(
                f"the line is longer than {options.MAX_RECORD:,} bytes. Put each record on a line "
                "of its own, or split this one.",
                name_of(done + 1),
            )
        if at_start and not done:
            check_start(b"\n".join(line[:1024] for line in lines[:64]), reading)
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        numbers: Sequence[int] = range(done + 1, (done := done + len(lines)) + 1)
        if not all(lines) or any(map(bytes.isspace, lines)):
            filled = list(map(bytes.strip, lines))
            numbers = list(itertools.compress(numbers, filled))
            lines = list(itertools.compress(lines, filled))
        size = sum(map(len, lines))
        if size <= most and not layout and (whole := _all_objects(lines, reading)):
            yield reading.batch(Objects(whole, may_hold_halves=False), numbers, size, name_of)
            continue
        inexact = set(range(len(lines))) if size > most else _with_long_integers(lines, reading)
        objects, kept, is_slow = list[dict[str, Any]](), list[int](), False
        for index, (number, line) in enumerate(zip(numbers, lines, strict=True)):
            try:
                value = None if index in inexact else orjson.loads(line)
            except ValueError:
                value = None
            try:
                if value is None:
                    value, is_slow = _parse_slowly(line, reading), True
                rows = json_layouts.rows_as_told(value, layout, reading) if layout else [value]
                objects += list(map(json_layouts.checked_row, rows))
                kept += [number] * len(rows)
            except BadRowError as error:
                # Yield the earlier rows first, since one of them may be the first bad row.
                if objects and reading.options.bad_rows == "fail":
                    yield reading.batch(Objects(objects), kept, size, name_of)
                reading.reject(error, name_of(number))
        if objects:
            yield reading.batch(Objects(objects, may_hold_halves=is_slow), kept, size, name_of)


def _all_objects(lines: list[bytes], reading: Reading) -> list[dict[str, Any]] | None:
    import msgspec  # Imported late, since it would slow down `--help`.

    # msgspec keeps long integers, which saves the search for them, but has no limit of ours.
    is_exact = (
        reading.needs.exact_numbers and max(map(len, lines), default=0) <= json_values.MAX_DIGITS
    )
    if not is_exact and _with_long_integers(lines, reading):
        return None
    try:
        values = list(map(msgspec.json.Decoder().decode if is_exact else orjson.loads, lines))
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    are_objects = set(map(type, values)) == {dict}
    return values if are_objects and not json_values.is_too_deep(values) else None


def _with_long_integers(lines: list[bytes], reading: Reading) -> set[int]:
    """Returns the indexes of the lines that may hold an integer of more than 64 bits.

    orjson would silently round such an integer to a float.
    """
    if not reading.needs.exact_numbers:
        return set()
    text, found = b"\n".join(lines).translate(_DIGITS_AS_ZEROS), set()
    line = counted = stop = 0
    while (start := text.find(b"0" * 19, stop)) >= 0:
        stop = start + 19
        if text[start - 1 : start] == b"-" or text[stop : stop + 1] == b"0":
            line, counted = line + text.count(b"\n", counted, start), start
            found.add(line)
    return found


def _parse_slowly(line: bytes, reading: Reading) -> Any:
    """Parses a line that orjson refused or might get wrong, with the standard library."""
    if len(line) > options.MAX_JSON_VALUES:
        json_values.check_size(line)
    try:
        return json_values.decoder(reading).decode(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        problem = f"not utf-8 text: it has the byte {line[error.start]:#04x}"
        raise BadRowError(problem, ENCODING_REMEDY) from None
    except json.JSONDecodeError as error:
        if line.startswith((b"{\0", b"\0{")):
            flag = f"--text_encoding=utf-16-{'le' if line[0] else 'be'}"
            remedy = f"Pass {flag}. If only a part of the file is UTF-16, convert that part."
            raise BadRowError("broken JSON, with NULs as in UTF-16", remedy) from None
        if b"\0" in line:
            remedy = "The file may be damaged, so fetch it again. In a string, write it as \\u0000."
            raise BadRowError("broken JSON, with a NUL byte", remedy) from None
        remedy = "JSON Lines has one whole object on each line."
        raise BadRowError(json_values.broken(error), remedy) from None
    except RecursionError:
        raise json_values.too_deep() from None


FORMATS = [Format("jsonl", read_stream, read_span, is_text=True)]
