"""The groups that links make of documents or rows. It does no I/O."""

from collections.abc import Iterable, Iterator

import numpy as np

from tfshards._format.ranges import Ranges

_BLOCK = 1 << 20


class Groups:
    """Has, for each position, the earliest one that it is linked to, or else the position itself.

    >>> groups = Groups(5)
    >>> groups.link([np.array([[3, 1], [4, 3]])])
    >>> groups.firsts().rows().tolist(), groups.largest(0, 9), groups.members(1, 0, 9)
    ([0, 1, 2], [(1, 2)], [3, 4])
    """

    def __init__(self, count: int) -> None:
        self._earliest = np.arange(count, dtype=np.min_scalar_type(count))

    def link(self, links: Iterable[np.ndarray]) -> None:
        """Takes rows of a position and an earlier one, and leads each to its group's first."""
        earliest = self._earliest
        for pairs in links:
            np.minimum.at(earliest, pairs[:, 0], pairs[:, 1].astype(earliest.dtype))
        for _, block in self._blocks(0):
            while ((further := earliest[block]) != block).any():
                block[:] = further

    def firsts(self) -> Ranges:
        """Returns the positions that are linked to no earlier one."""
        is_first = np.zeros(len(self._earliest) + 2, bool)
        for positions, block in self._blocks(0):
            is_first[positions + 1] = block == positions
        return Ranges(np.flatnonzero(np.diff(is_first)))

    def count_linked_before(self, start: int) -> int:
        """Counts the positions from `start` on whose group begins before `start`."""
        return sum(int((block < start).sum()) for _, block in self._blocks(start))

    def count_repeats(self, start: int, among: Ranges) -> int:
        """Counts those `among` some positions that are not the first of a group from `start` on."""
        return sum(
            int(among.has(positions[(block >= start) & (block != positions)]).sum())
            for positions, block in self._blocks(start)
        )

    def largest(self, start: int, count: int) -> list[tuple[int, int]]:
        """Returns the firsts that have the most repeats from `start` on, each with their number."""
        sizes, found = np.zeros_like(self._earliest), list[tuple[int, int]]()
        for positions, block in self._blocks(start):
            firsts, counts = np.unique(block[block != positions], return_counts=True)
            sizes[firsts] += counts.astype(sizes.dtype)
        for low in range(0, len(sizes), _BLOCK):
            firsts = np.flatnonzero(sizes[low : low + _BLOCK]) + low
            firsts = firsts[np.argsort(-sizes[firsts].astype(np.int64), kind="stable")[:count]]
            found += zip(firsts.tolist(), sizes[firsts].tolist(), strict=True)
        return sorted(found, key=lambda each: -each[1])[:count]

    def members(self, first: int, start: int, count: int) -> list[int]:
        """Returns the earliest repeats of a group, from `start` on."""
        found = list[int]()
        for positions, block in self._blocks(max(start, first + 1)):
            found += positions[block == first][: count - len(found)].tolist()
            if len(found) == count:
                break
        return found

    def _blocks(self, start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for low in range(start, len(self._earliest), _BLOCK):
            block = self._earliest[low : low + _BLOCK]
            yield np.arange(low, low + len(block)), block
