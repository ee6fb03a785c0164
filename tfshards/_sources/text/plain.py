"""Plain text as documents: a whole file, or the stretches between its separators."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._flow.batch import Batch
from tfshards._sources.records.reading import LINE, Reading
from tfshards._sources.records.tables import Texts

MAX_SEPARATOR = 1000
HEAD_CHARACTERS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the documents are: under a record's `text_key`, or between plain text's separators."""

    text_key: str = "text"
    separator: str | None = None

    def __post_init__(self) -> None:
        if (separator := self.separator) is None:
            return
        if not isinstance(separator, str) or not 0 < len(separator) <= MAX_SEPARATOR:
            raise OptionError(
                f"separator must be text of 1 to {MAX_SEPARATOR:,} characters; got {separator!r}."
            )
        # Line ends in the text become "\n" before the search, so the separator's must too.
        object.__setattr__(self, "separator", separator.replace("\r\n", "\n").replace("\r", "\n"))


@dataclasses.dataclass
class LongText:
    """A document that is too long to hold, or that two tasks share. It is alone in its batch.

    Attributes:
        head: At least its first `HEAD_CHARACTERS` characters, or all that this task has.
        rest: The others, in chunks. They can be read only until the next batch is asked for.
        before: If an earlier task has its start, what `Needs.find_cut` gave for that place.
        after: The same for its end. This is known only once `rest` has ended.
    """

    head: str
    rest: Iterator[str]
    before: Any = None
    after: Any = None


def documents(
    chunks: Iterable[str], reading: Reading, layout: Layout, before: Any = None, after: Any = None
) -> Iterator[Batch]:
    """Yields the documents of a text, or of a range of it between two separators or cuts."""
    text = _Text(chunks, layout.separator)

    def rest(pieces: Iterator[str], document: LongText) -> Iterator[str]:
        yield from pieces
        document.after = None if text.waiting else after

    while text.waiting:
        line, pieces = text.line, text.pieces()
        head = _head(pieces)
        if before or len(head) >= HEAD_CHARACTERS or (after and not text.waiting):
            long, before = LongText(head, iter(()), before), None
            long.rest = rest(pieces, long)
            yield reading.batch(Texts(layout.text_key, [long]), [line], len(head), LINE)
            collections.deque(long.rest, 0)
        # A file that ends in a separator has no empty document after it.
        elif head or text.waiting or not layout.separator:
            whole, lines = text.whole_documents()
            texts = Texts(layout.text_key, [head, *whole])
            yield reading.batch(texts, [line, *lines], sum(map(len, texts.values)), LINE)
    reading.skipped.lines[reading.name] += text.line - 1


def _head(pieces: Iterator[str]) -> str:
    parts, size = [], 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) >= HEAD_CHARACTERS:
            break
    return "".join(parts)


class _Text:
    """A text that is being divided at its separators.

    Attributes:
        waiting: The texts between the separators of the current chunk that are not yet taken. The
            last may go on in the next chunk. It is empty once the text has ended.
        line: If there is a separator, the line at which `waiting` begins.
    """

    def __init__(self, chunks: Iterable[str], separator: str | None) -> None:
        self._separator, self._runs = separator, self._split(chunks, separator)
        self.waiting, self.line = next(self._runs), 1

    @staticmethod
    def _split(chunks: Iterable[str], separator: str | None) -> Iterator[list[str]]:
        held = ""
        for chunk in chunks:
            *ended, chunk = (held + chunk).split(separator) if separator else [chunk]
            # The last characters may be the start of a separator.
            safe = max(len(chunk) - len(separator or " ") + 1, 0)
            held = chunk[safe:]
            yield [*ended, chunk[:safe]]
        yield [held]

    def pieces(self) -> Iterator[str]:
        """Takes the next document, a chunk at a time."""
        has_ended = False
        while self.waiting and not has_ended:
            piece, *others = self.waiting
            self.waiting, has_ended = others or next(self._runs, []), bool(others)
            if self._separator:
                self.line += piece.count("\n") + (self._separator.count("\n") if others else 0)
            yield piece

    def whole_documents(self) -> tuple[list[str], list[int]]:
        """Takes the documents that end in the current chunk, with the line of each."""
        if len(self.waiting) < 2 or not self._separator:
            return [], []
        whole, self.waiting = self.waiting[:-1], self.waiting[-1:]
        within = 0 if self._separator == "\n" else [text.count("\n") for text in whole]
        steps = np.full(len(whole), self._separator.count("\n")) + within
        *lines, self.line = np.append(self.line, self.line + np.cumsum(steps)).tolist()
        return whole, lines
