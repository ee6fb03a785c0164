"""Checks each record's text, and cuts a long document into pieces that can be encoded apart."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Absent, Batch
from tfshards._format.origins import Origins
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.tables import Texts
from tfshards._sources.text.keys import already_ids, missing_from
from tfshards._sources.text.plain import LongText
from tfshards._stages.text.cuts import Cut, Cutter, Piece

TEXT = "text"  # The one column of the result: a list of whole documents, or of one `Piece`.
MAX_STRETCH = 300_000_000  # The most characters that a document may have with no safe cut.
_LARGE_STRETCH = 20_000_000
_BYTES_PER_CHARACTER = 50  # Measured with GPT-2 under `tokenizers` 1.0.
_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", list: "a list"}


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f"{what} is {_KINDS.get(type(value), type(value).__name__)}, not text")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise BadRowError(f"{what} holds {half}, which is half of a character") from None
    return value


def text_batch(texts: list[str] | list[Piece], origins: Origins) -> Batch:
    parts: Any = texts[0].parts if texts and isinstance(texts[0], Piece) else texts
    return Batch({TEXT: texts}, origins, sum(map(len, parts)) + len(origins.kept.values))


@dataclasses.dataclass(frozen=True)
class Documents:
    """Turns records into batches of text that is not empty, each of about `block_size`."""

    text_key: str
    cutter: Cutter
    block_size: int
    bad_rows: str

    def __call__(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            values = batch.column(self.text_key)
            if values and isinstance(values[0], LongText):
                yield from self._pieces(values[0], batch.origins)
                continue
            origins = batch.origins
            if batch.columns.may_hold_halves or not set(map(type, values)) <= {str}:
                values = [self._checked(batch, *each, skipped) for each in enumerate(values)]
            if not all(values):
                skipped.add("empty_documents", values.count(""))
                values, origins = list(filter(None, values)), origins.only(list(map(bool, values)))
            yield from self._blocks(values, origins)

    def _checked(self, batch: Batch, index: int, value: Any, skipped: Skipped) -> str | None:
        what = "it" if isinstance(batch.columns, Texts) else f'"{self.text_key}"'
        if what != "it" and value in (None, []):  # An optional field has an empty list for a null.
            skipped.add("null_texts", example=f"{what} in {batch.origins.names[0]}.")
            return None
        try:
            if value is Absent:
                raise missing_from(batch.columns.take([index]).records()[0], self.text_key)
            if what != "it" and isinstance(value, list) and set(map(type, value)) == {int}:
                raise already_ids(self.text_key)
            return checked_text(value if what == "it" else _decoded(value, what), what)
        except BadRowError as error:
            reject(error, batch.place(index), self.bad_rows, skipped)
            return None

    def _blocks(self, texts: list[str], origins: Origins) -> Iterator[Batch]:
        lengths, done = np.fromiter(map(len, texts), np.int64, len(texts)), 0
        for number in [*np.flatnonzero(lengths > self.block_size).tolist(), len(texts)]:
            if done < number:
                yield text_batch(texts[done:number], origins.between(done, number))
            if (done := number + 1) <= len(texts):
                long = LongText(texts[number], iter(()))
                yield from self._pieces(long, origins.between(number, done))

    def _pieces(self, text: LongText, origins: Origins) -> Iterator[Batch]:
        document, step = _OpenDocument(self, origins, text.before), self.block_size
        head = (text.head[start : start + step] for start in range(0, len(text.head), step))
        for chunk in filter(None, itertools.chain(head, text.rest)):
            yield from document.add(chunk)
        yield document.close(text.after)


def _decoded(value: Any, what: str) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise BadRowError(f"{what} is not utf-8 text") from None


class _OpenDocument:
    """A document whose end has not been read yet. It yields pieces of itself as it grows."""

    def __init__(self, documents: Documents, origins: Origins, before: Cut | None) -> None:
        self._cutter, self._block_size = documents.cutter, documents.block_size
        self._origins, self._before, self._has_warned = origins, before, False
        self._parts: list[str] = []
        self._size = 0  # The number of characters in `_parts`.
        self._searched = 0  # The value of `_size` after the last search for a cut.

    def add(self, text: str) -> Iterator[Batch]:
        self._parts.append(text)
        self._size += len(text)
        self._check_size()
        if 4 * (self._size - self._searched) >= self._block_size:
            yield from self._cut()
            self._searched = self._size

    def close(self, after: Cut | None) -> Batch:
        if self._before or after:
            return self._batch(Piece(self._parts, self._before, after))
        return text_batch(["".join(self._parts)], self._origins)

    def _batch(self, piece: Piece) -> Batch:
        # A piece that continues a document is no record of its own.
        return text_batch([piece], Origins.unknown(0) if self._before else self._origins)

    def _check_size(self) -> None:
        name = self._origins.names[self._origins.files[0]] or "The iterable"
        if self._size > _LARGE_STRETCH and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{name}: a document runs for over {_LARGE_STRETCH:,} characters with no place "
                "where this tokenizer's ids allow a cut. It must be encoded at once, in about "
                f"{_BYTES_PER_CHARACTER} bytes of memory for each character. If memory runs out, "
                "split it."
            )
        if self._size > MAX_STRETCH + 2 * self._block_size:
            raise InputError(
                f"{name}: a document runs for over {MAX_STRETCH:,} characters with no place where "
                "this tokenizer's ids allow a cut. Split it, as with --separator."
            )

    def _cut(self) -> Iterator[Batch]:
        """Yields the text up to a safe cut near its end, if there is one, and keeps the rest."""
        searched, last = 32 * self._cutter.window, self._parts.pop()
        while self._parts and len(last) < searched:
            last = self._parts.pop() + last
        if (found := self._cutter.find(last, len(last) - searched)) is None:
            self._parts.append(last)
            return
        position, cut = found
        yield self._batch(Piece([*self._parts, last[:position]], self._before, cut))
        self._parts, self._before, self._size = [last[position:]], cut, len(last) - position


def gathered(batches: Iterable[Batch], block_size: int) -> Iterator[Batch]:
    """Joins small batches, such as those of many small files, which encode faster together."""
    texts, origins, size = list[str](), list[Origins](), 0
    for batch in batches:
        is_piece = isinstance(batch.columns[TEXT][0], Piece)
        if texts and (is_piece or 4 * size >= block_size):
            yield Batch({TEXT: texts}, Origins.joined(origins))
            texts, origins, size = [], [], 0
        if is_piece:
            yield batch
        else:
            texts += batch.columns[TEXT]
            origins.append(batch.origins)
            size += batch.size
    if texts:
        yield Batch({TEXT: texts}, Origins.joined(origins))
