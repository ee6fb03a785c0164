"""Grouping by length, which permutes the turns of a run within **groups** of steps.

A group's examples are sorted by length and cut into batches, and those are shuffled. A group ends
at each multiple of `group_by_length` steps, and wherever a source begins a new epoch.

A change cannot undo what the earlier steps took from the group that is under way. So the next steps
go on through that group's order, at their own batch size, and new groups begin once it is used up.
A skip passes over the batches that its steps would have had, and so may end inside a group too.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._order.batches import Locator, Pieces
from tfshards._order.hashing import GROUPING_STREAM, keyed
from tfshards._order.ops import NUMPY, Array, Ops
from tfshards._order.timeline import MAX_STEPS, Stage, Timeline

# By source number, the length of each row in the source's shards.
Lengths = Mapping[int, np.ndarray]


class Grid(NamedTuple):
    """The batches of which one stage makes its groups. From `stop_step` on, it makes no more."""

    first_step: Any
    first_turn: Any
    batch_size: Any
    stop_step: Any = MAX_STEPS

    def turn_at(self, step: Any) -> Any:
        return self.first_turn + (step - self.first_step) * self.batch_size

    def step_of(self, turn: Any) -> Any:
        return self.first_step + (turn - self.first_turn) // self.batch_size

    def steps_to_finish(self, turn: int, batch_size: int) -> int:
        """Returns how many batches from `turn` on it takes to use up the last group."""
        return max(-(-(self.turn_at(self.stop_step) - turn) // batch_size), 0)

    def is_of(self, stage: Stage) -> bool:
        """Whether its batches are a stage's own, rather than those of earlier or skipped steps."""
        return self.first_step >= stage.step and self.first_turn == stage.turn_at(self.first_step)


def with_grids(timeline: Timeline, start: int, stop: int) -> Iterator[tuple[Stage, range, Grid]]:
    """Like `Timeline.between`, with the grid of the groups that the steps take their rows from."""
    if not timeline.settings.group_by_length:
        for stage, steps in timeline.between(start, stop):
            yield stage, steps, Grid(stage.step, stage.turn, stage.batch_size)
        return
    grid = Grid(0, 0, 1, 0)
    for stage, steps in timeline.between(0, stop):
        if skip := stage.change.skip:
            turn = stage.turn - skip * stage.batch_size
            grid = _grid_after(timeline, stage, grid, turn, skip)
        first = min(stage.step + grid.steps_to_finish(stage.turn, stage.batch_size), steps.stop)
        if finishing := range(max(stage.step, start), first):
            yield stage, finishing, grid
        grid = _grid_after(timeline, stage, grid, stage.turn, len(steps))
        if own := range(max(first, start), steps.stop):
            yield stage, own, grid


def first_free_step(timeline: Timeline, step: int) -> int:
    """Returns the first step from `step` on before which no group is left partly used."""
    while step < MAX_STEPS:
        ((before, _, grid),) = with_grids(timeline, step - 1, step)
        if not grid.steps_to_finish(before.turn_at(step), before.batch_size):
            break
        stage = timeline.stage_at(step)
        needed = max(grid.steps_to_finish(stage.turn_at(step), stage.batch_size), 1)
        step = next(timeline.between(step, step + needed))[1].stop
    return step


def _grid_after(timeline: Timeline, stage: Stage, grid: Grid, turn: int, count: int) -> Grid:
    """Returns the grid that holds once a stage has given `count` batches from `turn` on."""
    if (finishing := grid.steps_to_finish(turn, stage.batch_size)) >= count:
        return grid
    grid = Grid(stage.step + finishing, turn + finishing * stage.batch_size, stage.batch_size)
    most, last = timeline.settings.group_by_length or 1, stage.step + count - 1
    if (rest := most - last % most) > 1:
        locator = Locator(NUMPY, timeline, [stage.mixture], range(len(stage.mixture.progress)))
        rest = int(_group_sizes(NUMPY, locator, 0, most, grid, last, rest)[0])
    return grid._replace(stop_step=last + rest)


def _group_sizes(
    ops: Ops, locator: Locator, mixture: Any, most: int, grid: Grid, first: Any, count: Any
) -> Array:
    """Divides `count` steps from `first` on into groups, and returns the steps in each."""
    steps, size = first + ops.arange(count), grid.batch_size
    turns = locator.new_epochs(mixture, grid.turn_at(first), count * size)
    # A step that has examples of two epochs is a group of its own.
    cuts = ops.concatenate([ops.int64([0]), turns // size, -(-turns // size)])
    is_cut = ops.group_max(cuts, cuts, count + 1)[:-1] >= 0
    firsts = ops.nonzero(is_cut | ops.equal(steps % most, 0) | (steps >= grid.stop_step))
    return ops.concatenate([firsts[1:], [count]]) - firsts


class Grouping:
    """Finds the rows of a run that groups by length. `bases` are those of the `locator`."""

    def __init__(
        self, ops: Ops, timeline: Timeline, locator: Locator, bases: Sequence[int], lengths: Lengths
    ) -> None:
        self._ops, self._locator, self._settings = ops, locator, timeline.settings
        # Selections of one dataset share its lengths.
        distinct = {id(each): each for each in lengths.values()}
        sizes = np.array(list(map(len, distinct.values())))
        firsts = dict(zip(distinct, NUMPY.before(sizes), strict=True))
        placed = sorted((bases[n], firsts[id(own)] - bases[n]) for n, own in lengths.items())
        self._bases, self._shifts = map(ops.int64, np.array(placed).T)
        self._lengths = ops.int64(np.concatenate(list(distinct.values())))

    def locate(self, mixture: Any, grid: Grid, first_turn: Any, count: Any) -> tuple[Pieces, Array]:
        """Returns some pieces, and the index there of each of `count` rows from `first_turn` on."""
        ops, size, most = self._ops, grid.batch_size, self._settings.group_by_length or 1
        first = ops.maximum(grid.step_of(first_turn) // most * most, grid.first_step)
        steps = (grid.step_of(first_turn + count - 1) // most + 1) * most - first
        begins, rows = grid.turn_at(first), ops.arange(steps * size)
        pieces, picks = self._locator.locate(mixture, begins, begins + rows, rows)

        groups = _group_sizes(ops, self._locator, mixture, most, grid, first, steps)
        starts = ops.take(pieces.starts, picks)
        shifts = ops.take(self._shifts, ops.count_to(self._bases, starts) - 1)
        # A group of one step keeps its order, since a batch of another size may take a part of it.
        is_sorted = ops.repeat(ops.int64(groups > 1), groups * size)
        lengths = ops.take(self._lengths, starts + shifts) * is_sorted
        by_length = ops.reshape(ops.argsort_within(lengths, groups * size), [-1, size])
        draws = keyed(ops, self._settings.seed, GROUPING_STREAM, first + ops.arange(steps))
        order = ops.reshape(ops.take(by_length, ops.argsort_within(draws, groups)), [-1])
        picks = ops.take(picks, order)[first_turn - begins :]

        # Any piece may come up to two groups later than its lane would have given it.
        delay = 2 * most * size // self._settings.lanes + 1
        waits = ops.where(pieces.waits < 0, -1, pieces.waits + delay)
        waits = ops.put(waits, picks[count:], picks[count:] * 0 + delay)
        return pieces._replace(waits=waits), picks[:count]
