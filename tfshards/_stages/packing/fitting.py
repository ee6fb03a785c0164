"""Decides which document lengths share a pack, from a histogram of the lengths alone.

A pack begins with the longest document that is left, and is filled by best fit. Plain best fit
would put documents of one length together. So where two more documents can fill a pack exactly, the
first of them is drawn at random, and so are any that come before those two.
"""

import bisect
import collections
from collections.abc import Iterator, Mapping

import numpy as np

from tfshards._order.hashing import keyed
from tfshards._order.ops import NUMPY

Pattern = tuple[int, ...]  # The lengths in a pack.

# With more documents than this, each item stands for several documents of the same length.
_MOST_ITEMS = 1 << 17
_DRAWS = 64  # The most random draws in search of a pair that fills a pack exactly.


def fit(counts: Mapping[int, int], length: int, seed: int) -> dict[Pattern, int]:
    """Returns the number of packs of each pattern, given the number of documents of each length.

    >>> fit({5: 2, 3: 2, 4: 1}, 8, 0)
    {(5, 3): 2, (4,): 1}
    """
    left, patterns = collections.Counter(counts), collections.Counter[Pattern]()
    each = -(-left.total() // _MOST_ITEMS)
    while each:
        items = {size: count // each for size, count in sorted(left.items()) if count >= each}
        for pattern in _Shelf(items, seed).packs(length):
            patterns[pattern] += each
        left = +collections.Counter({size: count % each for size, count in left.items()})
        each = min(each // 2, -(-left.total() // _MOST_ITEMS))
    return dict(patterns)


class _Shelf:
    """Items of some sizes, which can be taken by size or at random."""

    def __init__(self, counts: Mapping[int, int], seed: int) -> None:
        self._counts, self._sizes = dict(counts), sorted(counts)
        items = np.repeat(self._sizes, [counts[size] for size in self._sizes]).astype(np.int64)
        self._drawn = items[np.argsort(keyed(NUMPY, seed, np.arange(len(items))))].tolist()
        self._next, self._left = 0, len(items)

    def packs(self, length: int) -> Iterator[Pattern]:
        while self._sizes:
            pattern, room = list[int](), length
            chosen = [self._sizes[-1]]
            while chosen:
                for size in chosen:
                    self._take(size)
                pattern, room = pattern + chosen, room - sum(chosen)
                chosen = self._choose(room)
            yield tuple(pattern)

    def _choose(self, room: int) -> list[int]:
        counts, sizes = self._counts, self._sizes
        if not sizes or room < sizes[0]:
            return []
        if room in counts:
            return [room]
        if 2 * sizes[0] <= room <= 2 * sizes[-1]:
            for _ in range(_DRAWS):
                size = self._draw()
                if counts.get(room - size, 0) > (room == 2 * size):
                    return [size, room - size]
        if room > sizes[-1]:
            return [self._draw()]
        return [sizes[bisect.bisect_right(sizes, room) - 1]]

    def _draw(self) -> int:
        """Returns the size of a random remaining item. Common sizes are drawn more often."""
        while True:
            size, self._next = self._drawn[self._next], (self._next + 1) % len(self._drawn)
            if size in self._counts:
                return size

    def _take(self, size: int) -> None:
        self._counts[size] -= 1
        if not self._counts[size]:
            del self._counts[size], self._sizes[bisect.bisect_left(self._sizes, size)]
        self._left -= 1
        if self._left and 2 * self._left < len(self._drawn):
            seen, kept = collections.Counter[int](), []
            for each in self._drawn[self._next :] + self._drawn[: self._next]:
                if seen[each] < self._counts.get(each, 0):
                    seen[each] += 1
                    kept.append(each)
            self._drawn, self._next = kept, 0
