"""Reading JSON Lines."""

import codecs
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import orjson

from tfshards._base.errors import InputError
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.options import MAX_JSON_VALUES, MAX_STRETCH
from tfshards._sources.text.reading import (
    ENCODING_REMEDY,
    Span,
    byte_range,
    check_start,
    text_chunks,
)
from tfshards._sources.text.rows import BadRowError, checked_text, missing_key, reject

# Names a line for a message, given its number among the lines read, from 1.
_Place = Callable[[int], str]


def read_stream(chunks: Iterable[bytes], batcher: Batcher) -> Iterator[TextBatch]:
    """Reads a whole file."""
    if not batcher.options.is_utf8:
        chunks = (text.encode() for text in text_chunks(chunks, batcher.name, batcher.options))
    return _read(chunks, batcher, lambda line: f"line {line}", at_start=True)


def read_span(raw: BinaryIO, span: Span, batcher: Batcher) -> Iterator[TextBatch]:
    """Reads the lines that begin in the span."""
    size = batcher.options.block_size

    def chunks() -> Iterator[bytes]:
        inside, ended = span.start == 0, False
        # The byte before the span shows whether a line begins at its first byte.
        stop = None if span.is_last else span.stop - 1
        for chunk in byte_range(raw, batcher.name, max(span.start - 1, 0), stop, size):
            if not inside:
                _, newline, chunk = chunk.partition(b"\n")
                inside = bool(newline)
            yield chunk
        while inside and not ended and (chunk := raw.read(min(size, 1 << 14))):
            chunk, newline, _ = chunk.partition(b"\n")
            ended = bool(newline)
            yield chunk

    def place(line: int) -> str:
        if span.start and batcher.options.bad_rows == "skip":
            # Counting from the top for every task of a dirty file would take quadratic time.
            return f"a line after byte {span.start:,}"
        before = byte_range(raw, batcher.name, 0, span.start - 1, size) if span.start else []
        return f"line {sum(chunk.count(10) for chunk in before) + bool(span.start) + line}"

    return _read(chunks(), batcher, place, at_start=span.start == 0)


def _read(
    chunks: Iterable[bytes], batcher: Batcher, place: _Place, *, at_start: bool
) -> Iterator[TextBatch]:
    key, lines_read = batcher.options.text_key, 0
    for lines in _line_blocks(chunks):
        if lines is None:
            raise InputError(
                f"{batcher.name}, {place(lines_read + 1)}: the line is longer than "
                f"{MAX_STRETCH:,} bytes. Put each document on a line of its own, or split this one."
            )
        if at_start and not lines_read:
            check_start(
                b"\n".join(line[:1024] for line in lines[:64]), batcher.name, batcher.options
            )
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        texts = []
        for number, line in enumerate(lines, lines_read + 1):
            if len(line) > MAX_JSON_VALUES and _has_too_many_values(line):
                problem = f"a line of over {MAX_JSON_VALUES:,} JSON values"
                error = BadRowError(problem, "They would not fit in memory. Drop the unused keys.")
                reject(error, batcher, functools.partial(place, number))
                continue
            try:
                text = orjson.loads(line)[key]
            except (ValueError, LookupError, TypeError):
                text = None
            if type(text) is str:
                texts.append(text)
            elif line.strip():
                try:
                    texts.append(_parse_slowly(line, key))
                except BadRowError as error:
                    reject(error, batcher, functools.partial(place, number))
        lines_read += len(lines)
        yield from batcher.documents(texts)


def _has_too_many_values(line: bytes) -> bool:
    """Counts the commas and opening brackets outside strings, in little memory."""
    plain = np.frombuffer(line.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, in_string = 0, False
    for start in range(0, len(plain), 1 << 20):
        piece = plain[start : start + (1 << 20)]
        inside = np.logical_xor.accumulate(piece == ord('"')) ^ in_string
        marks = (piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))
        count, in_string = count + int(np.count_nonzero(marks & ~inside)), bool(inside[-1])
        if count > MAX_JSON_VALUES:
            return True
    return False


def _line_blocks(chunks: Iterable[bytes]) -> Iterator[list[bytes] | None]:
    """Yields whole lines, about a chunk at a time, and None for a line past the limit."""
    held: list[bytes] = []
    held_size = 0
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        if held_size + len(lines[0] if lines else rest) > MAX_STRETCH:
            yield None
        if lines:
            lines[0] = b"".join([*held, lines[0]])
            held, held_size = [], 0
            yield lines
        held.append(rest)
        held_size += len(rest)
    if held_size:
        yield b"".join(held).splitlines()  # A file with only CR for line ends arrives here whole.


def _parse_slowly(line: bytes, key: str) -> str:
    """Decides on a line that orjson refused. Python's own `json` writes NaN, and reads it too."""
    try:
        row: Any = json.loads(line.decode("utf-8-sig"), parse_int=float)
    except UnicodeDecodeError as error:
        problem = f"not utf-8 text: it has the byte {line[error.start]:#04x}"
        raise BadRowError(problem, ENCODING_REMEDY) from None
    except json.JSONDecodeError as error:
        if b"\0" in line:
            raise BadRowError("broken JSON, with NULs as in UTF-16", ENCODING_REMEDY) from None
        if line.lstrip().startswith(b"["):
            raise BadRowError(
                "a JSON array begins here", "`jq -c '.[]'` makes JSON Lines of one."
            ) from None
        problem = f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise BadRowError(problem, "JSON Lines has one whole object on each line.") from None
    except RecursionError:
        raise BadRowError("JSON nested more than 1,024 deep") from None
    if not isinstance(row, dict):
        kind = "array" if isinstance(row, list) else "value"
        raise BadRowError(
            f"a JSON {kind}, not an object", "JSON Lines has one object on each line."
        )
    if key not in row:
        raise missing_key(key, "key", {name: isinstance(row[name], str) for name in row})
    return checked_text(row[key], f'"{key}"')
