"""Text to batches for the encoder: splitting, holding out, and cutting what is long."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._sources.records.options import Reading
from tfshards._sources.text.cuts import Cut, Cutter, Piece
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.options import MAX_STRETCH, TextOptions

_HASHED_BYTES = 1 << 16
_LARGE_STRETCH = 20_000_000
_BYTES_PER_CHARACTER = 50  # Measured with GPT-2 under `tokenizers` 1.0.


@dataclasses.dataclass(frozen=True)
class Batcher(Reading):
    """Turns the text of an input into batches."""

    options: TextOptions
    cutter: Cutter

    def documents(self, texts: Sequence[str]) -> Iterator[TextBatch]:
        """Takes whole documents."""
        kept = list(filter(None, texts))
        self.skipped.add("empty_documents", len(texts) - len(kept))
        if self.options.holdout:
            kept = list(filter(self.is_wanted, kept))
        size = self.options.block_size
        for is_long, group in itertools.groupby(kept, lambda text: len(text) > size):
            if not is_long:
                yield list(group)
                continue
            for text in group:
                document = _OpenDocument(self)
                for start in range(0, len(text), size):
                    yield from document.add(text[start : start + size])
                yield from document.close()

    def stream(
        self, chunks: Iterable[str], before: Cut | None = None, after: Cut | None = None
    ) -> Iterator[TextBatch]:
        """Takes a text file, or the range of it between two separators or cuts."""
        separator, held = self.options.separator, ""
        document = _OpenDocument(self, before)
        for chunk in chunks:
            if separator:
                *ended, chunk = (held + chunk).split(separator)
                if ended:
                    yield from document.close(ended[0])
                    yield from self.documents(ended[1:])
                    document = _OpenDocument(self)
                # The last characters may be the start of a separator.
                safe = max(len(chunk) - len(separator) + 1, 0)
                chunk, held = chunk[:safe], chunk[safe:]
            yield from document.add(chunk)
        # Nothing after the last separator is no document, not an empty one.
        if held or not separator or document.has_text:
            yield from document.close(held, after)

    def is_wanted(self, text: str) -> bool:
        """Whether the document that begins with `text` belongs to this run's split."""
        if self.options.holdout.wants(text[:_HASHED_BYTES].encode()[:_HASHED_BYTES]):
            return True
        self.skipped.add("documents_of_the_other_split")
        return False


class _OpenDocument:
    """A document whose end has not been seen. It gives away pieces as it grows."""

    def __init__(self, batcher: Batcher, before: Cut | None = None) -> None:
        self.has_text = self._has_warned = False
        self._batcher, self._before = batcher, before
        self._parts: list[str] = []
        self._size = 0  # Of the parts.
        self._searched = 0  # Their size when a cut was last looked for.
        self._wanted = True if before or not batcher.options.holdout else None

    def add(self, text: str) -> Iterator[TextBatch]:
        self._append(text)
        if self._wanted is None and self._size >= _HASHED_BYTES:
            self._decide()
        if self._wanted and 4 * (self._size - self._searched) >= self._batcher.options.block_size:
            yield from self._cut()
            self._searched = self._size

    def close(self, text: str = "", after: Cut | None = None) -> Iterator[TextBatch]:
        self._append(text)
        if not self.has_text:
            self._batcher.skipped.add("empty_documents")
            return
        if self._wanted is None:
            self._decide()
        if self._wanted:
            is_cut = self._before or after
            yield Piece(self._parts, self._before, after) if is_cut else ["".join(self._parts)]

    def _append(self, text: str) -> None:
        self.has_text |= bool(text)
        if text and self._wanted is not False:
            self._parts.append(text)
            self._size += len(text)
        if self._size > _LARGE_STRETCH and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._batcher.name}: a document runs for over {_LARGE_STRETCH:,} characters "
                "with no place where this tokenizer's ids allow a cut. It must be encoded at once, "
                f"in about {_BYTES_PER_CHARACTER} bytes of memory for each character. If memory "
                "runs out, split it."
            )
        if self._size > MAX_STRETCH + 2 * self._batcher.options.block_size:
            raise InputError(
                f"{self._batcher.name}: a document runs for over {MAX_STRETCH:,} characters with "
                "no place where this tokenizer's ids allow a cut. Split it, as with --separator."
            )

    def _decide(self) -> None:
        self._wanted = self._batcher.is_wanted("".join(self._parts))

    def _cut(self) -> Iterator[Piece]:
        """Gives away all but the end of the text, if there is a safe cut near the end."""
        searched = 32 * self._batcher.cutter.window
        last = self._parts.pop()
        while self._parts and len(last) < searched:
            last = self._parts.pop() + last
        found = self._batcher.cutter.find(last, len(last) - searched)
        if found is None:
            self._parts.append(last)
            return
        position, cut = found
        yield Piece([*self._parts, last[:position]], self._before, cut)
        self._parts, self._before, self._size = [last[position:]], cut, len(last) - position
