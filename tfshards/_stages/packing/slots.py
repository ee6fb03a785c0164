"""Each document's place in a pack, from its length and its rank among those of that length.

`fitting` decides which lengths share a pack. That gives a list of **slots** for each length, one
for every document of that length. A keyed permutation maps a document's rank to one of the slots,
and a second permutation shuffles the packs.
"""

import itertools

import numpy as np

from tfshards._format.columns import splits_of
from tfshards._order.hashing import keyed, permute
from tfshards._order.ops import NUMPY
from tfshards._stages.packing.fitting import Pattern


class Slots:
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
