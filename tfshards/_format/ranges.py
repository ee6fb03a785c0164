"""Sets of whole numbers, as ascending ranges."""

import dataclasses
import functools
import struct
import zlib
from collections.abc import Callable

import numpy as np

from tfshards._format.columns import locate, ranges, splits_of

_HEAD = struct.Struct("<QB")  # The number of values, and the number of bytes in each.


@dataclasses.dataclass(frozen=True, eq=False)
class Ranges:
    """The **members** of `[start, stop, start, stop, ...]`. A member's **index** is its rank.

    >>> some = Ranges.of(np.array([2, 3, 7]))
    >>> some.edges.tolist(), some.at(np.array([2])).tolist(), some.before(np.array([7])).tolist()
    ([2, 4, 7, 8], [7], [2])
    """

    edges: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Ranges":
        """Joins numbers that ascend, with none repeated."""
        is_cut = np.ones(len(numbers) + 1, bool)
        is_cut[1:-1] = numbers[1:] != numbers[:-1] + 1
        edges = numbers[is_cut[:-1]].repeat(2)
        edges[1::2] = numbers[is_cut[1:]] + 1
        return cls(edges)

    @classmethod
    def covering(cls, starts: np.ndarray, stops: np.ndarray) -> "Ranges":
        """Joins ranges that may come in any order, and may overlap.

        >>> Ranges.covering(np.array([7, 0, 2]), np.array([9, 4, 3])).edges.tolist()
        [0, 4, 7, 9]
        """
        starts, stops = np.sort(starts), np.sort(stops)
        begins = starts > np.append(-1, stops[:-1])
        return cls(np.stack([starts[begins], stops[np.roll(begins, -1)]], 1).ravel())

    @classmethod
    def below(cls, count: int) -> "Ranges":
        return cls(np.array([0, count] if count else [], np.int64))

    @property
    def starts(self) -> np.ndarray:
        return self.edges[::2]

    @property
    def stops(self) -> np.ndarray:
        return self.edges[1::2]

    @functools.cached_property
    def splits(self) -> np.ndarray:
        """The index at which each range begins, and then the number of members."""
        return splits_of(self.stops - self.starts)

    @functools.cached_property
    def count(self) -> int:
        return int(self.stops.sum() - self.starts.sum())

    @property
    def shifts(self) -> np.ndarray:
        """For each range, what must be added to an index to get the member."""
        return self.starts - self.splits[:-1]

    def at(self, indexes: np.ndarray) -> np.ndarray:
        """Returns the members at some indexes."""
        own, inside = locate(self.splits, indexes)
        return self.edges[2 * own] + inside

    def before(self, numbers: np.ndarray) -> np.ndarray:
        """Counts the members below each number."""
        passed = self.edges.searchsorted(numbers, "right")
        if not len(self.edges):
            return passed
        return self.splits[passed // 2] + passed % 2 * (numbers - self.edges[passed - 1])

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(numbers, "right") % 2 > 0

    def part(self, start: int, stop: int) -> "Ranges":
        """Returns the members with the indexes from `start` up to `stop`."""
        if start >= (stop := min(stop, self.count)):
            return Ranges.below(0)
        first, last = self.splits.searchsorted([start, stop - 1], "right") - 1
        edges = self.edges[2 * first : 2 * last + 2].copy()
        edges[0] += start - self.splits[first]
        edges[-1] -= self.splits[last + 1] - stop
        return Ranges(edges)

    def rows(self, wanted: range | None = None) -> np.ndarray:
        """Lists the members, or those with the `wanted` indexes."""
        if wanted is None:
            return ranges(self.starts, self.stops - self.starts)
        if wanted.step == 1:
            return self.part(wanted.start, wanted.stop).rows()
        return self.at(np.arange(wanted.start, wanted.stop, wanted.step))

    @property
    def span(self) -> tuple[int, int]:
        """The first member, and the number after the last."""
        return int(self.edges[0]), int(self.edges[-1])

    def combined(self, other: "Ranges", keep: Callable[..., np.ndarray]) -> "Ranges":
        """Returns the numbers that pass `keep(is in this, is in the other)`."""
        edges = np.sort(np.concatenate([self.edges, other.edges]), kind="stable")
        is_kept = keep(self.has(edges), other.has(edges))
        return Ranges(edges[np.diff(is_kept, prepend=False)])


def packed(numbers: np.ndarray) -> bytes:
    """Compresses numbers that mostly ascend in small steps.

    The steps' lowest bytes come first, then their second bytes, and so on, since those are alike.

    >>> unpacked(packed(np.array([5, 300, 2])), 3).tolist()
    [5, 300, 2]
    """
    steps = numbers.astype("<u8")
    np.subtract(numbers[1:], numbers[:-1], out=steps[1:], casting="unsafe")
    width = -(-int(steps.max(initial=1)).bit_length() // 8)
    planes = steps.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return _HEAD.pack(len(steps), width) + deflater.compress(planes) + deflater.flush()


def unpacked(data: bytes, most: int) -> np.ndarray:
    """Undoes `packed`. Raises ValueError for damaged data, or for over `most` numbers."""
    try:
        count, width = _HEAD.unpack_from(data)
        if count > most or not 0 < width <= 8:
            raise ValueError("it has too many numbers")
        planes = zlib.decompressobj().decompress(data[_HEAD.size :], count * width + 1)
    except (struct.error, zlib.error) as error:
        raise ValueError(str(error)) from None
    steps = np.zeros((count, 8), np.uint8)
    for byte, plane in enumerate(np.frombuffer(planes, np.uint8).reshape(width, count)):
        steps[:, byte] = plane
    return np.cumsum(whole := steps.view("<i8").ravel(), out=whole)
