"""Reading one span of a plain text file.

Neighbouring tasks do not communicate. Both look at the same bytes after the offset that divides
them, and so find the same boundary: the end of a separator, or a safe cut. If there is no boundary,
the earlier task reads on and the later one has nothing to do.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from tfshards._sources.records.decoding import text_chunks
from tfshards._sources.records.streams import Span, byte_range
from tfshards._sources.text.cuts import Cut
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import TextBatch

_PROBE_BYTES = (1 << 13, 1 << 20)
_MAX_OVERLAPS = 1 << 12


class _Boundary(NamedTuple):
    """A boundary between tasks. It lies after the text `lead`, which begins at byte `offset`."""

    offset: int
    lead: str
    cut: Cut | None


def read_span(raw: BinaryIO, span: Span, batcher: Batcher) -> Iterator[TextBatch]:
    size, step = span.size, span.stop - span.start
    first = _find_boundary(raw, span.start, span.stop, batcher)
    if first is None:
        return
    later = (
        _find_boundary(raw, at, at + step, batcher) for at in range(span.stop, size, step or 1)
    )
    last = next(filter(None, later), None)
    options = batcher.options
    chunks = byte_range(raw, batcher.name, first.offset, last and last.offset, options.block_size)
    text = _without_first(len(first.lead), text_chunks(chunks, batcher, first.offset))
    if last is None:
        yield from batcher.stream(text, first.cut)
    else:
        yield from batcher.stream(itertools.chain(text, [last.lead]), first.cut, last.cut)


def _find_boundary(raw: BinaryIO, start: int, stop: int, batcher: Batcher) -> _Boundary | None:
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
        text = "".join(text_chunks([data[skip:]], batcher, offset, final=False))
        if found := _boundary_in(text, batcher):
            return _Boundary(offset, text[: found[0]], found[1])
    return None


def _boundary_in(text: str, batcher: Batcher) -> tuple[int, Cut | None] | None:
    start = 0
    if separator := batcher.options.separator:
        # Occurrences of a separator can overlap: in "\n\n\n", which two characters are "\n\n"
        # depends on where the search began. So start at a place that no occurrence crosses. From
        # there, a search finds the same separators as one from the start of the file.
        reach = len(separator) - 1
        places = range(reach, min(len(text) - reach, _MAX_OVERLAPS))
        start = next((at for at in places if separator not in text[at - reach : at + reach]), -1)
        if start < 0:
            return None
        if (position := text.find(separator, start)) >= 0:
            return position + len(separator), None
        text = text[: len(text) - reach]
    # A document's start decides its split, so a later task could not tell whether to keep the rest.
    if batcher.options.holdout:
        return None
    return batcher.cutter.find(text, start + batcher.cutter.window)


def _without_first(count: int, chunks: Iterable[str]) -> Iterator[str]:
    for chunk in chunks:
        yield chunk[count:]
        count = max(count - len(chunk), 0)
