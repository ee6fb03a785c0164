"""Batches of token ids, whose records are documents."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfshards._flow.batch import Batch, Table
from tfshards._format.columns import Ragged, ranges, splits_of
from tfshards._format.marks import TARGET
from tfshards._format.origins import Origins


@dataclasses.dataclass(frozen=True)
class Tokens(Table):
    """A stretch of the token stream. Its columns are `ids` and `marks`.

    Attributes:
        starts: The positions in `ids` at which documents start. Any ids before the first continue
            the last document of the batch before.
        marks: If there is a loss mask, the mark of each id. See `_format/marks.py`.
    """

    ids: np.ndarray
    starts: np.ndarray
    marks: np.ndarray | None = None

    @property
    def bounds(self) -> np.ndarray:
        return np.append(self.starts, len(self.ids))

    def column(self, name: str) -> Ragged:
        return Ragged(getattr(self, name), self.bounds)

    def take(self, indexes: list[int]) -> "Tokens":
        lengths = np.diff(self.bounds)[indexes]
        places = ranges(self.starts[indexes], lengths)
        marks = None if self.marks is None else self.marks[places]
        return Tokens(self.ids[places], splits_of(lengths)[:-1], marks)


def between(batch: Batch[Tokens], start: int, stop: int) -> Batch[Tokens]:
    """Returns a range of a batch's tokens."""
    tokens = batch.columns
    first, after = np.searchsorted(tokens.starts, [start, stop]).tolist()
    marks = None if tokens.marks is None else tokens.marks[start:stop]
    part = Tokens(tokens.ids[start:stop], tokens.starts[first:after] - start, marks)
    return Batch(part, batch.origins.between(first, after))


def joined(batches: Sequence[Batch[Tokens]]) -> Batch[Tokens]:
    """Joins one or more batches. All or none must have marks."""
    if len(batches) == 1:
        return batches[0]
    parts = [batch.columns for batch in batches]
    offsets = splits_of([len(part.ids) for part in parts])
    marks = [part.marks for part in parts if part.marks is not None]
    whole = Tokens(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.starts + at for part, at in zip(parts, offsets, strict=False)]),
        np.concatenate(marks) if marks else None,
    )
    return Batch(whole, Origins.joined([batch.origins for batch in batches]))


def with_marks(batch: Batch[Tokens]) -> Batch[Tokens]:
    """Gives a batch that has no loss mask one in which every token is a target."""
    if (tokens := batch.columns).marks is not None:
        return batch
    marks = np.full(len(tokens.ids), TARGET, np.uint8)
    return batch.with_columns(Tokens(tokens.ids, tokens.starts, marks))


def narrowest_dtype(max_id: int | None) -> np.dtype:
    """Returns the dtype in which temporary files hold ids, given any known bound on them."""
    return np.dtype("<u2" if max_id is not None and max_id < 2**16 else "<u4")
