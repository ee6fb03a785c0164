"""Reading one span of a plain text file.

Neighbouring tasks do not communicate. Both look at the same bytes after the offset that divides
them, and so find the same boundary: the end of a separator, or a safe cut. If there is no boundary,
the earlier task reads on and the later one has nothing to do.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tfshards._flow.batch import Batch
from tfshards._flow.needs import Needs
from tfshards._sources.records.decoding import text_chunks
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.streams import Span, byte_range
from tfshards._sources.text.plain import Layout, documents

_PROBE_BYTES = (1 << 13, 1 << 20)
_MAX_OVERLAPS = 1 << 12


class _Boundary(NamedTuple):
    """A boundary between tasks. It lies after the text `lead`, which begins at byte `offset`."""

    offset: int
    lead: str
    cut: Any


def read_span(raw: BinaryIO, span: Span, reading: Reading, layout: Layout) -> Iterator[Batch]:
    size, step = span.size, span.stop - span.start
    if (first := _find_boundary(raw, span.start, span.stop, reading, layout)) is None:
        return
    starts = range(span.stop, size, step or 1)
    later = (_find_boundary(raw, start, start + step, reading, layout) for start in starts)
    last, block_size = next(filter(None, later), None), reading.options.block_size
    chunks = byte_range(raw, reading.name, first.offset, last and last.offset, block_size)
    text = _without_first(len(first.lead), text_chunks(chunks, reading, first.offset))
    if last:
        text = itertools.chain(text, [last.lead])
    yield from documents(text, reading, layout, first.cut, last and last.cut)


def _find_boundary(
    raw: BinaryIO, start: int, stop: int, reading: Reading, layout: Layout
) -> _Boundary | None:
    if start == 0:
        return _Boundary(0, "", None)
    for size in _PROBE_BYTES:
        raw.seek(start - 1)
        data = raw.read(min(size, stop - start) + 1)
        skip = 1
        # Move on to an offset that is neither inside a character nor between CR and LF.
        while skip < min(len(data), 4) and (
            data[skip] >> 6 == 2 or data[skip - 1 : skip + 1] == b"\r\n"
        ):
            skip += 1
        offset = start - 1 + skip
        text = "".join(text_chunks([data[skip:]], reading, offset, final=False))
        if found := _boundary_in(text, reading.needs, layout.separator):
            return _Boundary(offset, text[: found[0]], found[1])
    return None


def _boundary_in(text: str, needs: Needs, separator: str | None) -> tuple[int, Any] | None:
    start = 0
    if separator:
        # Occurrences of a separator can overlap: in "\n\n\n", which two characters are "\n\n"
        # depends on where the search began. So start at a place that no occurrence crosses. From
        # there, a search finds the same separators as one from the start of the file.
        overlap = len(separator) - 1
        places = range(overlap, min(len(text) - overlap, _MAX_OVERLAPS))
        uncrossed = (at for at in places if separator not in text[at - overlap : at + overlap])
        start = next(uncrossed, -1)
        if start < 0:
            return None
        if (position := text.find(separator, start)) >= 0:
            return position + len(separator), None
        text = text[: len(text) - overlap]
    return needs.find_cut(text, start) if needs.find_cut and not needs.whole_documents else None


def _without_first(count: int, chunks: Iterable[str]) -> Iterator[str]:
    for chunk in chunks:
        yield chunk[count:]
        count = max(count - len(chunk), 0)
