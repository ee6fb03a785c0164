"""Giving every document its place in a pack, with no list of all the documents.

A first pass takes a **census** of each task: a histogram of its documents' lengths. From the sum of
the histograms, `fitting` decides which lengths share a pack. That gives a list of **slots** for
each length, one for every document of that length.

A keyed permutation maps a document's rank among those of its length to one of the slots, and a
second permutation shuffles the packs. The pack and the position in it form the document's sort key,
and the write path's shuffle then sorts the documents by key.
"""

import base64
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._base.words import counted
from tfshards._format.columns import splits_of
from tfshards._format.marks import MARK_OF_KEY
from tfshards._format.origins import origin_of
from tfshards._inputs.skipped import Skipped
from tfshards._order.hashing import keyed, permute
from tfshards._order.ops import NUMPY
from tfshards._sources.datasets import with_marks
from tfshards._sources.packing.fitting import Pattern, fit
from tfshards._sources.packing.pieces import Pieces
from tfshards._sources.source import Source, Task, Tokens

# One task's histogram of lengths in base64, and the origin of its first document that is too long.
Census = tuple[str, str]


def joined_censuses(lists: Iterable[list[Census]]) -> list[Census]:
    return list(itertools.chain.from_iterable(lists))


def _histogram(census: Census) -> np.ndarray:
    return np.frombuffer(base64.b64decode(census[0]), "<i4").reshape(2, -1).astype(np.int64)


class Packer:
    """Assigns documents to packs. Each batch of its source must hold whole documents."""

    def __init__(self, documents: Source[Tokens], seq_len: int, too_long: str, seed: int) -> None:
        self.source = dataclasses.replace(
            documents.mapped(with_marks, None),
            tasks=list(documents.tasks),
            span_keys=tuple(MARK_OF_KEY),
        )
        self._cutting, self._seed = _Cutting(self.source.read, seq_len, too_long), seed

    @property
    def censuses(self) -> Source[list[Census]]:
        return Source(
            self.source.tasks, self._cutting.census, self.source.total_weight, label="lengths"
        )

    def placed(self, censuses: Sequence[Census]) -> Source[Tokens]:
        """Returns the source with a sort key for each document, and with padding.

        A pack's padding follows its last document.
        """
        counts, seq_len = collections.Counter[int](), self._cutting.seq_len
        for census in censuses:
            counts.update(dict(_histogram(census).T.tolist()))
        if long := sum(count for length, count in counts.items() if length > seq_len):
            first = next((f" The first is {origin}." for _, origin in censuses if origin), "")
            raise InputError(
                f"{counted(long, 'document')} of {counts.total():,} will not fit into "
                f"{seq_len:,} tokens, and the longest has {max(counts):,}.{first} Raise --seq_len, "
                "or pass --too_long=split, truncate or skip."
            )
        slots = _Slots(fit(counts, seq_len, self._seed), seq_len, self._seed)
        read = _Placing(self._cutting, slots)
        return dataclasses.replace(self.source, tasks=self._tasks(censuses), read=read)

    def _tasks(self, censuses: Sequence[Census]) -> Iterator[Task]:
        """Adds to each task its distinct lengths, and each one's count in the earlier tasks."""
        earlier = np.zeros(self._cutting.seq_len + 1, np.int64)
        for task, census in zip(self.source.tasks, censuses, strict=True):
            lengths, counts = _histogram(census)
            yield task._replace(work=(task.work, lengths, earlier[lengths]))
            earlier[lengths] += counts


@dataclasses.dataclass(frozen=True)
class _Cutting:
    read: Callable[[Any, Skipped], Iterator[Tokens]]
    seq_len: int
    too_long: str

    def pieces(self, work: Any, skipped: Skipped) -> Iterator[tuple[Tokens, Pieces]]:
        for batch in self.read(work, skipped):
            if len((pieces := Pieces.of(batch, self.seq_len, self.too_long, skipped)).lengths):
                yield batch, pieces

    def census(self, work: Any, skipped: Skipped) -> Iterator[list[Census]]:
        lengths, first = [np.zeros(0, np.int64)], ""
        for batch, pieces in self.pieces(work, skipped):
            lengths.append(pieces.lengths)
            for number in pieces.documents[pieces.lengths > self.seq_len][: not first]:
                origin = batch.sides and origin_of(batch.sides, number)
                first = f"{origin['file']}:{origin['row']}" if origin and origin["file"] else ""
        histogram = np.array(np.unique(np.concatenate(lengths), return_counts=True), "<i4")
        yield [(base64.b64encode(histogram.tobytes()).decode(), first)]


class _Slots:
    """The positions in all the patterns, sorted by the length of document that each takes.

    A position stands for one slot in every pack that has its pattern.
    """

    def __init__(self, patterns: dict[Pattern, int], seq_len: int, seed: int) -> None:
        copies = np.array(list(patterns.values()), np.int64)
        sizes = np.array(list(map(len, patterns)), np.int64)
        lengths = np.fromiter(itertools.chain.from_iterable(patterns), np.int64)
        pattern, position = NUMPY.spread(sizes)
        room = seq_len - np.array(list(map(sum, patterns)), np.int64)
        order, firsts = np.argsort(lengths, kind="stable"), splits_of(copies)
        self._seed, self._packs = seed, int(firsts[-1])
        self._lengths, self._positions = lengths[order], position[order]
        self._first_packs, self._before = firsts[pattern][order], splits_of(copies[pattern][order])
        self._padding = np.where(position == sizes[pattern] - 1, room[pattern], 0)[order]

    def find(self, lengths: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each document's key, and the padding that follows it."""
        low = self._before[np.searchsorted(self._lengths, lengths, "left")]
        high = self._before[np.searchsorted(self._lengths, lengths, "right")]
        drawn = low + permute(NUMPY, ranks, high - low, keyed(NUMPY, self._seed, lengths))
        slot = np.searchsorted(self._before, drawn, "right") - 1
        pack = self._first_packs[slot] + drawn - self._before[slot]
        pack = permute(NUMPY, pack, self._packs, keyed(NUMPY, self._seed, 0))
        keys = pack.astype(np.uint64) * np.uint64((2**64 - 1) // self._packs)
        return keys + self._positions[slot].astype(np.uint64), self._padding[slot]


@dataclasses.dataclass(frozen=True)
class _Placing:
    cutting: _Cutting
    slots: _Slots

    def __call__(self, work: Any, skipped: Skipped) -> Iterator[Tokens]:
        inner, lengths, earlier = work
        earlier = earlier.copy()
        for batch, pieces in self.cutting.pieces(inner, skipped):
            kinds = np.searchsorted(lengths, pieces.lengths)
            ranks = earlier[kinds] + NUMPY.repeats_before(kinds)
            earlier += np.bincount(kinds, minlength=len(earlier))
            keys, padding = self.slots.find(pieces.lengths, ranks)
            yield pieces.tokens(batch, padding)._replace(keys=keys)
