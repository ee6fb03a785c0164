"""How `tokenize` reads each input: as plain text, as records, as an archive, or not at all."""

import collections
import contextlib
import functools
import json
from collections.abc import Sequence

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._base.words import counted
from tfshards._inputs import compression, kinds
from tfshards._inputs.compression import Peek
from tfshards._inputs.files import InputFile
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records import delimited, readers
from tfshards._sources.records.options import Reading
from tfshards._sources.records.streams import KnownFile
from tfshards._sources.text.options import TextOptions, missing_key

_FIRST_RECORD_BYTES = (kinds.START_BYTES, 1 << 20, 1 << 26)
TAKEN = ("text", *readers.FORMATS, *kinds.ARCHIVES)


def settled(files: Sequence[InputFile], options: TextOptions, skipped: Skipped) -> list[KnownFile]:
    """Decides how to read each file, and refuses any file that holds no text."""
    found = readers.identified(files, options)
    among_text = any(known.format in ("text", "unknown") for known in found)
    for number, (file, kind) in enumerate(found):
        if kind is not None:
            reading = Reading(file.name, options, skipped)
            peek = kinds.peek_at(file.url) if kind.format not in ("text", "unknown") else bytes
            found[number] = KnownFile(file, settle(kind, peek, reading, among_text))
    readers.require_libraries(found)
    _mention_formats(found)
    _warn_of_unused_flags({known.format for known in found}, options)
    return found


def settle(kind: Kind, peek: Peek, reading: Reading, among_text: bool) -> Kind:
    """Decides how to read one input, given the kind that its name and first bytes suggest.

    An input that looks like a table but has no text column may be plain text after all. It is read
    as text if, for example, other inputs are plain text (`among_text`) or a separator was given.
    """
    options, as_text = reading.options, Kind("text", kind.compression)
    assert isinstance(options, TextOptions)
    if kind.format == "unknown":
        return as_text
    if kind.format not in TAKEN:
        raise InputError(kinds.describe(reading.name, kind))
    if options.input_format != "auto" or not (kind.is_guess or kind.format in ("csv", "tsv")):
        return kind
    if kind.compression:
        peek = functools.partial(compression.peek_inside, peek, kind.compression)
    may_be_text = among_text or options.separator is not None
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
    if holds_text.get(options.text_key) or (not holds_text and not may_be_text):
        return kind
    problem = missing_key(options.text_key, "key" if kind.is_guess else "column", holds_text)
    if not may_be_text:
        raise InputError(
            f"{reading.name} is {kinds.what(kind.format)} with {problem} To take the whole file as "
            "plain text, pass --input_format=text."
        )
    advice = f"The first: {reading.name} has {problem} --input_format=text silences this."
    reading.skipped.note("tables_read_as_plain_text", 1, advice)
    return as_text


def _first_record(peek: Peek, options: TextOptions) -> tuple[dict[str, object], bool]:
    """Returns the first object of what may be JSON, and whether anything follows it."""
    for size in _FIRST_RECORD_BYTES:
        text = kinds.decoded_start(data := peek(size), options.text_encoding).lstrip("[ \t\r\n")
        with contextlib.suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text)
            return value, bool(text[end:].strip()) or len(data) == size
        if len(data) < size:
            break
    return {}, False


def _mention_formats(files: Sequence[KnownFile]) -> None:
    counts = collections.Counter(known.format for known in files if known.kind)
    if len(counts) > 1 or any(known.kind and known.kind.is_guess for known in files):
        listed = ", ".join(f"{counted(count, 'file')} as {name}" for name, count in counts.items())
        log.info(f"Reading {listed}. --input_format can say otherwise.")


def _warn_of_unused_flags(formats: set[str], options: TextOptions) -> None:
    # The formats inside a pipe or an archive are not known yet.
    if formats & {"auto", *kinds.ARCHIVES}:
        return
    has_keys = formats & {*kinds.TABLES, "tfrecord"}
    unused = {
        "text_key": options.text_key != "text" and not has_keys and "no input has keys or columns",
        "separator": options.separator and "text" not in formats and "no input is plain text",
        "keep": options.keep and formats <= {"text"} and "no input has keys or columns",
        "bad_rows": options.bad_rows != "fail" and formats <= {"text"} and "no input has rows",
    }
    readers.warn_of_unused_flags(formats, options, unused)
