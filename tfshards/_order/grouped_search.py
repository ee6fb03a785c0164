"""The inverse of an order that groups by length."""

from collections.abc import Iterator

import numpy as np

from tfshards._order.batches import Locator
from tfshards._order.grouping import Grouping, Lengths, with_grids
from tfshards._order.ops import NUMPY
from tfshards._order.search import Search
from tfshards._order.timeline import Timeline

_ROWS_AT_ONCE = 1 << 18


class GroupedSearch(Search):
    """Finds the steps that would get some rows without grouping, and works out their groups."""

    def __init__(self, timeline: Timeline, source: int, lengths: Lengths) -> None:
        super().__init__(timeline, source)
        self._lengths, self._most = lengths, timeline.settings.group_by_length or 1
        self._bases = NUMPY.before(np.array([e.stream.extent for e in timeline.sources])).tolist()

    def uses(self, starts: np.ndarray, stops: np.ndarray, steps: range) -> Iterator[np.ndarray]:
        timeline, most, number = self._timeline, self._most, self._source.number
        around = range(steps.start // most * most, -(-steps.stop // most) * most)
        found = (step // most for _, step in super().uses(starts, stops, around))
        likely = np.unique(np.concatenate([np.zeros(0, np.int64), *found]))
        index, within = NUMPY.spread(stops - starts)
        rows = starts[index] + within + self._bases[number]
        index, rows = index[np.argsort(rows)], np.sort(rows)
        for stage, own, grid in with_grids(timeline, steps.start, steps.stop):
            if number not in stage.mixture.leaves or not len(rows):
                continue
            first, last = own.start // most, own[-1] // most
            # A group that a change divides has other steps than its rows would have had.
            divided = np.arange(last if grid.is_of(stage) else first, last + 1)
            wanted = np.union1d(likely[(first <= likely) & (likely <= last)], divided)
            locator = Locator(NUMPY, timeline, [stage.mixture], self._bases)
            grouping = Grouping(NUMPY, timeline, locator, self._bases, self._lengths)
            size = stage.batch_size
            for low, high in _runs(wanted, max(_ROWS_AT_ONCE // (most * size), 1)):
                start, stop = max(low * most, own.start), min(high * most, own.stop)
                pieces, picks = grouping.locate(
                    0, grid, stage.turn_at(start), (stop - start) * size
                )
                lows, highs = np.searchsorted(rows, pieces.starts[picks] + [[0], [1]])
                place, within = NUMPY.spread(highs - lows)
                yield np.stack([index[lows[place] + within], start + place // size])


def _runs(numbers: np.ndarray, longest: int) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each run of consecutive numbers.

    >>> list(_runs(np.array([1, 2, 3, 7]), 2))
    [(1, 3), (3, 4), (7, 8)]
    """
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        for start in run[::longest].tolist():
            yield start, min(start + longest, int(run[-1]) + 1)
