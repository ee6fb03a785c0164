"""Decodes bytes to text and lines, with errors that name the likely cause."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import options
from tfshards._sources.records.options import DEFAULT_ENCODING
from tfshards._sources.records.reading import Reading

ENCODING_REMEDY = "Pass its encoding, such as --text_encoding=utf-16 or --text_encoding=latin-1."
NUL_RUN = "\0" * 16
_DAMAGE = "as a crash or an unfinished download leaves"
_WIDE_MARKS = {"utf-32": (b"\xff\xfe\0\0", b"\0\0\xfe\xff"), "utf-16": (b"\xff\xfe", b"\xfe\xff")}
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")


def text_chunks(
    chunks: Iterable[bytes],
    reading: Reading,
    offset: int = 0,
    *,
    final: bool = True,
    translate: bool = True,
) -> Iterator[str]:
    r"""Decodes chunks that begin at byte `offset` of a file, and drops a leading BOM.

    With `translate`, every line end becomes `\n`.
    """
    encoding = "utf-8" if reading.options.is_utf8 else reading.options.text_encoding
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate)
    at_start, chunk = offset == 0, b""
    try:
        for chunk in chunks:
            if offset == 0:
                check_start(chunk, reading)
            offset += len(chunk)
            if text := decoder.decode(chunk):
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = False
        yield decoder.decode(b"", final)
    except UnicodeError as error:
        place = f" ({error})"
        if isinstance(error, UnicodeDecodeError):
            position = offset - len(error.object) + error.start
            place = f": byte {position:,} is {error.object[error.start]:#04x}"
        remedy = "It seems to be binary, so leave it out." if is_binary(chunk) else ENCODING_REMEDY
        raise InputError(f"{reading.name} is not {encoding} text{place}. {remedy}") from None


def line_blocks(chunks: Iterable[bytes]) -> Iterator[list[bytes] | None]:
    """Yields whole lines, about a chunk at a time, and None for a line past the limit.

    Lines end at LF. Only in a text with no LF at all, which is held whole, do they end at CR.
    """
    held, held_size, has_lf = list[bytes](), 0, False
    for chunk in chunks:
        *lines, rest = chunk.split(b"\n")
        if held_size + len(lines[0] if lines else rest) > options.MAX_RECORD:
            yield None
        if lines:
            lines[0] = b"".join([*held, lines[0]])
            held, held_size, has_lf = [], 0, True
            yield lines
        held.append(rest)
        held_size += len(rest)
    if not has_lf and any(b"\r" in chunk for chunk in held):
        yield from line_blocks(chunk.replace(b"\r", b"\n") for chunk in held)
    elif held_size:
        yield [b"".join(held)]


def is_binary(data: bytes) -> bool:
    """Whether bytes that are not UTF-8 look like binary data, and not text in another encoding."""
    data = data[: 1 << 12]
    is_wide = data.startswith(_WIDE_MARKS["utf-16"]) or _wide_encoding(data)
    return not is_wide and 100 * len(_CONTROL.findall(data)) > len(data)


def _wide_encoding(start: bytes) -> str | None:
    """Returns the UTF-16 or UTF-32 encoding that the places of a text's NULs suggest, if any."""
    start = start[:1024].partition(NUL_RUN.encode())[0]
    if re.match(rb"(?s)([^\0].\0\0){2}", start):
        return "utf-32-le"
    if re.match(rb"(?s)(\0\0.[^\0]){2}", start):
        return "utf-32-be"
    few, many = sorted([start[0::2].count(0), start[1::2].count(0)])
    if many >= max(0.45 * len(start), 2) or (many >= 16 and not few):
        return "utf-16-le" if start[1::2].count(0) == many else "utf-16-be"
    return None


def nul_run_error() -> BadRowError:
    return BadRowError(
        f"a run of NUL bytes, {_DAMAGE}",
        "Fetch the file again. If they belong to a cell, pass --text_encoding=utf-8.",
    )


def check_start(start: bytes, reading: Reading) -> None:
    """Refuses UTF-16 and UTF-32 text, with an error that names the encoding.

    Without a BOM, such text can be valid UTF-8, so decoding alone would not notice.
    """
    if reading.options.text_encoding != DEFAULT_ENCODING:
        return
    for encoding, marks in _WIDE_MARKS.items():
        if start.startswith(marks):
            raise InputError(
                f"{reading.name} is {encoding.upper()} text. Pass --text_encoding={encoding}."
            )
    as_it_is = "If it is plain text that really has them, pass --text_encoding=utf-8."
    if start.startswith(NUL_RUN.encode()):
        raise InputError(
            f"{reading.name} begins with NUL bytes, {_DAMAGE}. Fetch it again. {as_it_is}"
        )
    if wide := _wide_encoding(start):
        raise InputError(
            f"{reading.name} has NUL bytes between its characters, as {wide[:6].upper()} has. Pass "
            f"--text_encoding={wide}. {as_it_is}"
        )
