"""How `tokenize` reads each input: as plain text, as records, as an archive, or not at all."""

import contextlib
import functools
import json

from tfshards._base.errors import InputError
from tfshards._inputs import compression, kinds
from tfshards._inputs.compression import Peek
from tfshards._inputs.kinds import Kind
from tfshards._sources import formats
from tfshards._sources.formats import delimited
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.reading import Reading
from tfshards._sources.text.keys import missing_key
from tfshards._sources.text.plain import Layout

_FIRST_RECORD_BYTES = (kinds.START_BYTES, 1 << 20, 1 << 26)


def is_taken(format: str) -> bool:
    return format in ("text", "unknown", *kinds.ARCHIVES) or format in formats.by_name()


def settle(kind: Kind, peek: Peek, reading: Reading, layout: Layout, among_text: bool) -> Kind:
    """Decides how to read one input, given the kind that its name and first bytes suggest.

    An input that looks like a table but has no text column may be plain text after all. It is read
    as text if, for example, other inputs are plain text (`among_text`) or a separator was given.
    """
    options, as_text = reading.options, Kind("text", kind.compression)
    if kind.format == "unknown":
        return as_text
    if not is_taken(kind.format):
        raise InputError(kinds.describe(reading.name, kind))
    is_doubtful = (kind.is_guess and not options.json_rows) or kind.format in ("csv", "tsv")
    if options.input_format != "auto" or not is_doubtful:
        return kind
    if kind.compression:
        peek = functools.partial(compression.peek_inside, peek, kind.compression)
    may_be_text = among_text or layout.separator is not None
    if kind.is_guess:
        first, has_more = _first_record(peek, options)
        holds_text = {name: isinstance(value, str) for name, value in first.items()}
        may_be_text |= not (has_more and kind.format == "jsonl" and first)
    else:
        try:
            holds_text = dict.fromkeys(delimited.header_of(peek, kind.format, reading), True)
        except InputError:
            if not may_be_text:
                raise
            holds_text = {}
    if holds_text.get(layout.text_key) or (not holds_text and not may_be_text):
        return kind
    problem = missing_key(layout.text_key, "key" if kind.is_guess else "column", holds_text)
    if not may_be_text:
        raise InputError(
            f"{reading.name} is {kinds.what(kind.format)} with {problem} To take the whole file as "
            "plain text, pass --input_format=text."
        )
    advice = f"The first: {reading.name} has {problem} --input_format=text silences this."
    reading.skipped.note("tables_read_as_plain_text", 1, advice)
    return as_text


def _first_record(peek: Peek, options: RecordOptions) -> tuple[dict[str, object], bool]:
    """Returns the first object of what may be JSON, and whether anything follows it."""
    for size in _FIRST_RECORD_BYTES:
        text = kinds.decoded_start(data := peek(size), options.text_encoding).lstrip("[ \t\r\n")
        with contextlib.suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text)
            return value, bool(text[end:].strip()) or len(data) == size
        if len(data) < size:
            break
    return {}, False
