"""Turns text into batches: splits it into documents, applies the holdout and cuts long ones."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._format.sides import Sides
from tfshards._sources.holdout import KEY_CHARACTERS, key_of
from tfshards._sources.records.options import Reading
from tfshards._sources.text.cuts import Cut, Cutter, Piece
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.options import MAX_STRETCH, TextOptions

ITERABLE = "The iterable"
_LARGE_STRETCH = 20_000_000
_BYTES_PER_CHARACTER = 50  # Measured with GPT-2 under `tokenizers` 1.0.


@dataclasses.dataclass(frozen=True)
class Batcher(Reading):
    """Turns the text of one input into batches for the encoder.

    Attributes:
        is_midway: Whether the task begins in the middle of a file, and so does not know its true
            line numbers. It then counts from its own start and negates the numbers, and the writer
            corrects them later.
    """

    options: TextOptions
    cutter: Cutter
    is_midway: bool = False

    def sides(self, rows: Any, kept: Sequence[bytes] = ()) -> Sides:
        rows = np.asarray(rows, np.int64)
        name = "" if self.name == ITERABLE else self.name
        return Sides.of(name, -rows if self.is_midway else rows, kept)

    def end(self, next_row: int) -> TextBatch:
        return TextBatch([], Sides.unknown(0), -next_row if self.is_midway else next_row)

    def documents(
        self, texts: Sequence[str], sides: Sides, keys: Sequence[bytes] | None = None
    ) -> Iterator[TextBatch]:
        """Yields batches of complete documents. A document over the block size is cut up.

        `keys` decide the documents' splits. By default, their texts do.
        """
        is_kept = list(map(bool, texts))
        self.skipped.add("empty_documents", is_kept.count(False))
        if self.options.holdout:
            keys = self.keys_of(texts) if keys is None else keys
            wanted = iter(self.wanted(itertools.compress(keys, is_kept)))
            is_kept = [has_text and next(wanted) for has_text in is_kept]
        kept, sides = list(itertools.compress(texts, is_kept)), sides.only(is_kept)
        size, done = self.options.block_size, 0
        long = np.flatnonzero(np.fromiter(map(len, kept), np.int64, len(kept)) > size).tolist()
        for number in [*long, len(kept)]:
            if done < number:
                yield TextBatch(kept[done:number], sides.between(done, number))
            if (done := number + 1) <= len(kept):
                document = _OpenDocument(self, sides.between(number, done), is_wanted=True)
                for start in range(0, len(kept[number]), size):
                    yield from document.add(kept[number][start : start + size])
                yield from document.close()

    def stream(
        self, chunks: Iterable[str], before: Cut | None = None, after: Cut | None = None
    ) -> Iterator[TextBatch]:
        """Yields the batches of a text file, or of a range between two separators or cuts."""
        separator, held, line = self.options.separator, "", 1
        document = _OpenDocument(self, self.sides([line]), before)
        for chunk in chunks:
            if separator:
                *ended, chunk = (held + chunk).split(separator)
                if ended:
                    within = 0 if separator == "\n" else [text.count("\n") for text in ended]
                    steps = np.full(len(ended), separator.count("\n")) + within
                    lines = line + np.cumsum(steps)
                    yield from document.close(ended[0])
                    yield from self.documents(ended[1:], self.sides(lines[:-1]))
                    document = _OpenDocument(self, self.sides([line := int(lines[-1])]))
                # The last characters may be the start of a separator.
                safe = max(len(chunk) - len(separator) + 1, 0)
                chunk, held = chunk[:safe], chunk[safe:]
                line += chunk.count("\n")
            yield from document.add(chunk)
        # A file that ends in a separator has no empty document after it.
        if held or not separator or document.has_text:
            yield from document.close(held, after)
        if separator:
            yield self.end(line + held.count("\n"))

    def keys_of(self, texts: Sequence[str]) -> list[bytes]:
        if not self.options.is_split_by_text:
            raise InputError(
                f"{self.name} is plain text, which has no fields for --holdout_key. Drop that "
                "flag, and the text decides."
            )
        return list(map(key_of, texts))

    def wanted(self, keys: Iterable[bytes]) -> list[bool]:
        return self.options.holdout.wanted(keys, self.skipped, "document")


class _OpenDocument:
    """A document whose end has not been read yet. It yields pieces of itself as it grows."""

    def __init__(
        self, batcher: Batcher, sides: Sides, before: Cut | None = None, *, is_wanted: bool = False
    ) -> None:
        self.has_text = self._has_warned = False
        self._batcher, self._sides, self._before = batcher, sides, before
        self._parts: list[str] = []
        self._size = 0  # The number of characters in `_parts`.
        self._searched = 0  # The value of `_size` after the last search for a cut.
        self._wanted = True if is_wanted or not batcher.options.holdout else None
        self._key_size = 0

    def add(self, text: str) -> Iterator[TextBatch]:
        self._append(text)
        if self._wanted is None:
            self._key_size += sum(map(len, text.split()))
            if self._key_size >= KEY_CHARACTERS:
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
            whole = Piece(self._parts, self._before, after) if is_cut else ["".join(self._parts)]
            yield self._batch(whole)

    def _batch(self, texts: list[str] | Piece) -> TextBatch:
        return TextBatch(texts, Sides.unknown(0) if self._before else self._sides)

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
        self._wanted = self._batcher.wanted(self._batcher.keys_of(["".join(self._parts)]))[0]

    def _cut(self) -> Iterator[TextBatch]:
        """Yields the text up to a safe cut near its end, if there is one, and keeps the rest."""
        searched = 32 * self._batcher.cutter.window
        last = self._parts.pop()
        while self._parts and len(last) < searched:
            last = self._parts.pop() + last
        found = self._batcher.cutter.find(last, len(last) - searched)
        if found is None:
            self._parts.append(last)
            return
        position, cut = found
        yield self._batch(Piece([*self._parts, last[:position]], self._before, cut))
        self._parts, self._before, self._size = [last[position:]], cut, len(last) - position
