"""The inverse of the order: finds the steps that get given places in a source."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfshards._order import shares
from tfshards._order.hashing import keyed, permute
from tfshards._order.lanes import ranks, turns_taken
from tfshards._order.ops import NUMPY
from tfshards._order.shuffle import Rounds, Shuffles, layout_of, ring_start
from tfshards._order.timeline import Stage, Timeline

# The lengths, in epochs, of the successive looks ahead. One epoch is not enough, since each leaves
# out a different remainder, and a plan may skip data.
_LOOKS_AHEAD = (1, 2, 4, 8, 16)
_PLACES_AT_ONCE = 1 << 18
_CACHED_VALUES = 1 << 15  # Arrays of this length stay in the CPU's cache.
NEVER = 2**63 - 1


class _Reach(NamedTuple):
    """Some steps of a stage, with the piece at which each lane stands before and after them."""

    stage: Stage
    steps: range
    before: np.ndarray
    after: np.ndarray


class Search:
    """Finds when ranges of one source's tokens or rows are used in a run.

    A token counts only where it is one of a row's inputs. A **slot** is `position * lanes + lane`,
    and a source with no blocks has one lane.
    """

    def __init__(self, timeline: Timeline, source: int) -> None:
        self._timeline, self._source = timeline, timeline.sources[source]
        self._lanes = timeline.settings.lanes if self._source.blocks else 1
        self._layout = layout_of(self._source, self._lanes, timeline.settings.seed)
        widenings = timeline.stages[-1].mixture.progress[source].widenings
        self._shuffles = Shuffles(NUMPY, self._lanes, [self._layout], [widenings])

    def uses(self, starts: np.ndarray, stops: np.ndarray, steps: range) -> Iterator[np.ndarray]:
        """Yields arrays of `[2, n]`: the index of a range, and a step that gets some of it."""
        window, reaches = self._source.window, list(self._reaches(steps))
        if choice := self._source.stream.choice:
            starts, stops = np.searchsorted(choice.rows, [starts, stops])
        starts, stops = np.clip([starts, stops], 0, self._source.count * window)
        owner, example = _cut(starts, stops, window)
        if not len(owner):
            return
        order = np.argsort(example, kind="stable")
        owner, example = owner[order], example[order]
        low, high = np.clip([starts[owner], stops[owner]] - example * window, 0, window)
        epochs = self._epochs(reaches)
        for first in range(0, len(owner), _PLACES_AT_ONCE):
            own = example[first : first + _PLACES_AT_ONCE]
            for some in _chunks(epochs, _PLACES_AT_ONCE // (len(own) + 2 * self._lanes)):
                index, slots = self._slots(own, some)
                for reach in reaches:
                    held, slot = self._held(reach, slots)
                    part = first + index[held]
                    found, step = self._steps_of(reach, slot, low[part], high[part])
                    yield np.stack([owner[part[found]], step])

    def next_steps(self, starts: np.ndarray, stops: np.ndarray, first_step: int) -> np.ndarray:
        """Returns the first step from `first_step` on that gets some of each range, or `NEVER`."""
        result = np.full(len(starts), NEVER)
        for epochs in _LOOKS_AHEAD:
            steps = range(first_step, first_step := self._step_after(first_step, epochs))
            left = np.flatnonzero(result == NEVER)
            for owner, step in self.uses(starts[left], stops[left], steps):
                np.minimum.at(result, left[owner], step)
        return result

    def epochs_in(self, steps: range) -> float:
        """Returns about how many epochs some steps go through."""
        return sum(len(own) * self._pace(stage) for stage, own in self._stages(steps))

    def _stages(self, steps: range) -> Iterator[tuple[Stage, range]]:
        for stage, own in self._timeline.between(steps.start, steps.stop):
            if self._source.number in stage.mixture.leaves:
                yield stage, own

    def _pace(self, stage: Stage) -> float:
        """Returns the epochs in one step."""
        units = stage.mixture.share(self._source.number) * stage.batch_size * stage.seq_len
        return float(units / (self._layout.steps * self._lanes * self._source.window))

    def _step_after(self, start: int, epochs: float) -> int:
        for stage, steps in self._stages(range(start, last := self._timeline.last_step())):
            if (needed := math.ceil(epochs / self._pace(stage))) <= len(steps):
                return steps.start + needed
            epochs -= len(steps) * self._pace(stage)
        return last

    def _reaches(self, steps: range) -> Iterator[_Reach]:
        for stage, own in self._stages(steps):
            progress = stage.mixture.progress[self._source.number]
            counts = self._counts(stage, np.array([own.start, own.stop]))
            yield _Reach(stage, own, *(progress.after(each).positions for each in counts))

    def _counts(self, stage: Stage, steps: np.ndarray) -> np.ndarray:
        """Returns `[steps, lanes]`: the pieces taken since the stage's mixture began."""
        mixture, ends = stage.mixture, stage.turn + (steps[:, None] - stage.step) * stage.batch_size
        turns = turns_taken(NUMPY, self._timeline.settings.lanes, mixture.first_turn, ends)
        return shares.count_of(mixture.tree, mixture.leaves[self._source.number], turns)

    def _epochs(self, reaches: list[_Reach]) -> np.ndarray:
        """Returns the epochs of which the steps may get examples."""
        found, size = [np.zeros(0, np.int64)], self._layout.steps
        for stage, _, before, after in reaches:
            progress = stage.mixture.progress[self._source.number]
            first, last = np.array([before.min(), after.max() - 1]) // progress.pieces // size
            borrowed = np.array([position for _, position in progress.borrowed.values()], np.int64)
            found += [np.arange(first, last + 1), borrowed // size]
        return np.unique(np.concatenate(found))

    def _slots(self, examples: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots that hold some examples, in order, each with its example's index.

        The examples ascend, and may repeat.
        """
        layout = self._layout
        distinct, firsts, repeats = np.unique(examples, return_index=True, return_counts=True)
        if self._source.blocks:
            index, slots = np.hstack([np.zeros((2, 0), np.int64), *self._dealt(distinct, epochs)])
        else:
            keys = keyed(NUMPY, layout.blocks_key, epochs[:, None])
            draws = permute(NUMPY, distinct, layout.count, keys, undo=True)
            index = np.tile(np.arange(len(distinct)), len(epochs))
            slots = (draws + epochs[:, None] * layout.count).ravel()
        order = np.argsort(slots)
        own, within = NUMPY.spread(repeats[index[order]])
        return firsts[index[order]][own] + within, slots[order][own]

    def _dealt(self, examples: np.ndarray, epochs: np.ndarray) -> Iterator[np.ndarray]:
        """Deals out the rounds that hold some examples. Yields their indexes and their slots."""
        layout, lanes = self._layout, self._lanes
        epoch, lane, block = np.hstack(
            [self._in_blocks(examples, epochs), self._in_leftovers(examples, epochs)]
        )
        position = epoch * layout.steps + (block * layout.length - layout.stagger) % layout.steps
        rounds, _ = self._shuffles.rounds(lane * 0, lane, position)
        _, distinct = np.unique(rounds.number * lanes + lane, return_index=True)
        longest = int((rounds.after - rounds.first).max(initial=1)) * layout.length
        is_wanted = np.zeros(size := 1 << (16 * len(examples)).bit_length(), bool)
        is_wanted[examples % size] = True  # This spares most of the binary searches.
        for some in _chunks(distinct, 4 * _CACHED_VALUES // longest):
            dealt = self._shuffles.deal(NUMPY.rows(rounds, some))
            likely = np.flatnonzero(is_wanted[dealt.example & (size - 1)])
            index = np.searchsorted(examples, dealt.example[likely]) % len(examples)
            slots = dealt.position[likely] * lanes + lane[some][dealt.round[likely]]
            yield np.stack([index, slots])[:, examples[index] == dealt.example[likely]]

    def _in_blocks(self, examples: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """Returns `[3, n]`: the epoch, the lane and the number of each block with an example."""
        layout, lanes = self._layout, self._lanes
        offsets = (examples - ring_start(NUMPY, layout, epochs[:, None])) % layout.count
        # An aligned stretch may begin a little early.
        stretch = offsets // layout.steps + np.arange(2)[:, None, None]
        block = (
            offsets - stretch * layout.steps // layout.aligned * layout.aligned
        ) // layout.length
        is_inside = (stretch < lanes) & (block >= 0) & (block < layout.blocks)
        size = layout.blocks * lanes
        numbered = epochs[:, None] * size + stretch * layout.blocks + block
        epoch, dealt = np.divmod(np.unique(numbered[is_inside]), size)
        drawn = permute(NUMPY, dealt, size, keyed(NUMPY, layout.blocks_key, epoch), undo=True)
        return np.stack([epoch, drawn % lanes, drawn // lanes])

    def _in_leftovers(self, examples: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """Like `_in_blocks`, for the leftovers. A leftover goes with its lane's last block."""
        layout = self._layout
        epoch, lane, part = map(np.ravel, np.meshgrid(epochs, np.arange(self._lanes), [0, 1]))
        zero, leftover = lane * 0, layout.steps - layout.blocks * layout.length
        ends = Rounds(zero, lane, epoch, zero + layout.blocks, zero + layout.blocks, zero)
        begins, lengths = self._shuffles.blocks(ends, part, zero + leftover)
        around = np.concatenate([examples, examples + layout.count])
        has_any = np.searchsorted(around, begins) < np.searchsorted(around, begins + lengths)
        return np.stack([epoch, lane, zero + layout.blocks - 1])[:, has_any]

    def _held(self, reach: _Reach, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indexes of the slots that may be reached, and where their examples now stand.

        That is elsewhere if another lane has taken them over.
        """
        progress, lanes = reach.stage.mixture.progress[self._source.number], self._lanes
        ends = np.array([reach.before.min(), reach.after.max() + progress.pieces - 1])
        own = np.arange(*np.searchsorted(slots, ends // progress.pieces * lanes))
        if not progress.borrowed:
            return own, slots[own]
        holders, taken = (np.array(list(progress.borrowed.items())) @ [1, lanes]).T
        own = own[~np.isin(slots[own], holders)]
        holder, moved = _cut(np.searchsorted(slots, taken), np.searchsorted(slots, taken + 1), 1)
        return np.concatenate([own, moved]), np.concatenate([slots[own], holders[holder]])

    def _steps_of(
        self, reach: _Reach, slots: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps that get the tokens from `low` up to `high` of some slots' examples.

        Each comes with the index of its slot.
        """
        stage, number = reach.stage, self._source.number
        mixture, progress = stage.mixture, stage.mixture.progress[number]
        index, piece = _cut(low, high, stage.seq_len)
        position, lane = np.divmod(slots[index], self._lanes)
        piece += position * progress.pieces
        is_reached = (reach.before[lane] <= piece) & (piece < reach.after[lane])
        index, lane = index[is_reached], lane[is_reached]
        earlier = piece[is_reached] - progress.positions[lane]
        if not self._source.blocks:
            return index, self._steps_of_draws(reach, earlier)
        own = shares.turn_of(mixture.tree, mixture.leaves[number], lane, earlier)
        first = mixture.first_turn + (ranks(self._lanes)[lane] - mixture.first_turn) % self._lanes
        return index, stage.step + (first + own * self._lanes - stage.turn) // stage.batch_size

    def _steps_of_draws(self, reach: _Reach, earlier: np.ndarray) -> np.ndarray:
        """For a source with no blocks, bisects for the step of the draw after `earlier` others."""
        stage, mixture, lanes = reach.stage, reach.stage.mixture, self._timeline.settings.lanes
        # Each fork rounds each lane's count by less than one, and the floats are rounded too.
        errors = np.array([[-1], [1]]) * (lanes * mixture.tree.depth + 0.5 + earlier * 1e-14)
        turns = (earlier + 0.5 + errors) / float(mixture.share(self._source.number))
        steps = stage.step + (turns - (stage.turn - mixture.first_turn)) // stage.batch_size
        low, high = np.clip(steps, reach.steps.start, reach.steps.stop - 1).astype(np.int64)
        while len(unsettled := np.flatnonzero(low < high)):
            middle = (low[unsettled] + high[unsettled] + 1) // 2
            distinct, index = np.unique(middle, return_inverse=True)
            chunks = _chunks(distinct, _CACHED_VALUES // lanes)
            totals = np.concatenate([self._counts(stage, each).sum(axis=1) for each in chunks])
            is_past = totals[index] > earlier[unsettled]
            high[unsettled[is_past]] = middle[is_past] - 1
            low[unsettled[~is_past]] = middle[~is_past]
        return low


def _cut(starts: np.ndarray, stops: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Lists the parts of one `size` that each range touches: the range's index, and the part's.

    >>> [each.tolist() for each in _cut(np.array([3, 9, 21]), np.array([12, 9, 22]), 10)]
    [[0, 0, 2], [0, 1, 2]]
    """
    index, within = NUMPY.spread(np.where(starts < stops, -(-stops // size) - starts // size, 0))
    return index, starts[index] // size + within


def _chunks(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (values[start : start + max(size, 1)] for start in range(0, len(values), max(size, 1)))
