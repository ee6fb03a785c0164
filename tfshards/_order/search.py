"""The inverse of the order: finds the steps that get a given place in a source."""

import bisect
import functools
from collections.abc import Iterator

import numpy as np

from tfshards._order import shares
from tfshards._order.hashing import keyed, permute
from tfshards._order.lanes import turns_taken
from tfshards._order.ops import NUMPY
from tfshards._order.progress import Place
from tfshards._order.shuffle import Rounds, Shuffles, layout_of, ring_start
from tfshards._order.timeline import Stage, Timeline

# How many epochs to search after the last change. One is not enough, since each epoch leaves out a
# different remainder.
_SPARE_EPOCHS = 8


class Search:
    """Finds when parts of one source are used in a run, from `first_step` on."""

    def __init__(self, timeline: Timeline, source: int, first_step: int) -> None:
        self._source, self._lanes = timeline.sources[source], timeline.settings.lanes
        self._layout = layout_of(self._source, self._lanes, timeline.settings.seed)
        self._epoch_size = self._layout.steps if self._source.blocks else self._source.count
        widenings = timeline.stages[-1].mixture.progress[source].widenings
        self._shuffles = Shuffles(NUMPY, self._lanes, [self._layout], [widenings])
        self._stages = [
            (stage, steps)
            for stage, steps in timeline.between(first_step, timeline.last_step())
            if source in stage.mixture.leaves
        ]
        self._reached = functools.lru_cache(2 * len(self._stages) + 64)(self._positions)

    def steps(self, start: int, stop: int) -> list[int]:
        """Returns the steps at which the tokens or rows from `start` up to `stop` are next used.

        A token counts only where it is one of a row's inputs.
        """
        if choice := self._source.stream.choice:
            start, stop = np.searchsorted(choice.rows, [start, stop]).tolist()
        window, found = self._source.window, dict[int, list[int]]()
        wanted = np.arange(start // window, min(-(-stop // window), self._source.count))
        for epoch in self._epochs():
            for example, place in self._places(wanted, epoch).items():
                low, high = max(start - example * window, 0), min(stop - example * window, window)
                if steps := sorted(self._steps_of(place, low, high)):
                    found[example] = min(steps, found.get(example, steps))
            # A lane that is ahead may get an example of a later epoch sooner.
            settled = [n for n, steps in found.items() if self._last_epoch_at(steps[0]) <= epoch]
            wanted = np.setdiff1d(wanted, settled)
            if not len(wanted):
                break
        return sorted({step for steps in found.values() for step in steps})

    def _last_epoch_at(self, step: int) -> int:
        """Returns an epoch that no lane has gone past by the end of a step."""
        stage = next(stage for stage, steps in self._stages if step in steps)
        used = stage.mixture.progress[self._source.number].used
        reached = int(self._reached(stage, step + 1).max()) // self._source.window
        return max(reached, used) // self._epoch_size

    def _epochs(self) -> range:
        if not self._stages:
            return range(0)
        first, last = (
            self._reached(stage, steps.start) // (self._epoch_size * self._source.window)
            for stage, steps in (self._stages[0], self._stages[-1])
        )
        # A lane may still hold an example that it took over from the epoch before.
        return range(max(int(first.min()) - 1, 0), int(last.max()) + _SPARE_EPOCHS)

    def _positions(self, stage: Stage, step: int) -> np.ndarray:
        """Returns how many tokens or rows each lane has gone through before a step."""
        mixture, number = stage.mixture, self._source.number
        turns = turns_taken(NUMPY, self._lanes, mixture.first_turn, stage.turn_at(step))
        counts = shares.count_of(mixture.tree, mixture.leaves[number], turns)
        return mixture.progress[number].after(counts).positions * mixture.seq_len

    def _places(self, examples: np.ndarray, epoch: int) -> dict[int, Place]:
        """Returns the place of each example in an epoch, except those that the epoch leaves out."""
        layout, count = self._layout, self._source.count
        if not self._source.blocks:
            key = keyed(NUMPY, layout.blocks_key, epoch)
            draws = permute(NUMPY, examples, count, key, undo=True) + epoch * count
            return {e: (0, draw) for e, draw in zip(examples.tolist(), draws.tolist(), strict=True)}
        candidates = self._in_blocks(examples, epoch), self._in_leftovers(examples, epoch)
        lane, block = np.unique(np.hstack(candidates), axis=1)
        position = epoch * layout.steps + (block * layout.length - layout.stagger) % layout.steps
        dealt = self._shuffles.deal(self._shuffles.rounds(lane * 0, lane, position)[0])
        own = np.isin(dealt.example, examples)
        places = zip(lane[dealt.round[own]].tolist(), dealt.position[own].tolist(), strict=True)
        return dict(zip(dealt.example[own].tolist(), places, strict=True))

    def _in_blocks(self, examples: np.ndarray, epoch: int) -> np.ndarray:
        """Returns `[2, n]`: the lane and the number of each block that may hold these examples."""
        layout = self._layout
        offsets = (examples - ring_start(NUMPY, layout, epoch)) % layout.count
        stretch = np.minimum(offsets // layout.steps + np.arange(2)[:, None], self._lanes - 1)
        within = offsets - stretch * layout.steps // layout.aligned * layout.aligned
        dealt = stretch * layout.blocks + np.clip(within // layout.length, 0, layout.blocks - 1)
        size, key = layout.blocks * self._lanes, keyed(NUMPY, layout.blocks_key, epoch)
        drawn = permute(NUMPY, dealt.ravel(), size, key, undo=True)
        return np.stack([drawn % self._lanes, drawn // self._lanes])

    def _in_leftovers(self, examples: np.ndarray, epoch: int) -> np.ndarray:
        """Like `_in_blocks`, for the leftovers. A leftover goes with its lane's last block."""
        layout, (lane, part) = self._layout, np.divmod(np.arange(2 * self._lanes), 2)
        zero, leftover = lane * 0, layout.steps - layout.blocks * layout.length
        ends = Rounds(zero, lane, zero + epoch, zero + layout.blocks, zero + layout.blocks, zero)
        begins, lengths = self._shuffles.blocks(ends, part, zero + leftover)
        around = np.concatenate([examples, examples + layout.count])
        lane = lane[np.searchsorted(around, begins) < np.searchsorted(around, begins + lengths)]
        return np.stack([lane, lane * 0 + layout.blocks - 1])

    def _steps_of(self, place: Place, low: int, high: int) -> Iterator[int]:
        """Yields the steps that get the tokens from `low` up to `high` of a place's example."""
        for stage, steps in self._stages:
            borrowed = stage.mixture.progress[self._source.number].borrowed
            holders = [holder for holder, other in borrowed.items() if other == place]
            for lane, position in holders if place in borrowed else [place, *holders]:
                base = position * self._source.window
                yield from self._steps_in_lane(stage, steps, lane, base + low, base + high)

    def _steps_in_lane(
        self, stage: Stage, steps: range, lane: int, start: int, stop: int
    ) -> Iterator[int]:
        def after(step: int) -> int:
            return int(self._reached(stage, step + 1)[lane])

        start = max(start, after(steps.start - 1))
        while start < min(stop, after(steps[-1])):
            step = steps[bisect.bisect_right(steps, start, key=after)]
            yield step
            start = after(step)
