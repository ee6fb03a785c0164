"""How many steps a trainer takes, so that a run of whole epochs has every example."""

import bisect
import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._format.columns import locate, splits_of
from tfshards._order.hashing import keyed
from tfshards._order.host import Host
from tfshards._order.ops import NUMPY
from tfshards._order.spans import TrainingSpans
from tfshards._plan import reading
from tfshards._plan.plan import Plan
from tfshards._plan.shapes import LeftoverStep

_MAX_COUNTED = 1 << 25  # A run of more examples than this goes without its leftovers.


class Position(NamedTuple):
    """The step that comes next, and the `endings` that `Epochs` needs to go on from there."""

    step: int = 0
    endings: Sequence[Sequence[int]] = ()


class Epochs:
    """A run of some steps or epochs of a plan.

    A plan's epoch rarely fills whole batches, and it may leave out a remainder. So a run of whole
    epochs takes the plan's steps while no example comes too often, and ends with the **leftovers**:
    the examples that have come too seldom. That needs sources that keep pace with each other, and
    no skip. Any other run ends before a source would go past its epochs.

    Args:
        plan: The plan.
        steps: The number of steps, or None if `epochs` decides it.
        epochs: The number of epochs.
        endings: `(epochs, step)` for each earlier attempt that was saved within or after its
            leftovers. With these, a run that goes on for more epochs repeats none of them.

    Attributes:
        leftover_step: The step at which the plan's batches give way to the leftovers.
        stop_step: The number of steps in all.
    """

    def __init__(
        self, plan: Plan, steps: int | None, epochs: float, endings: Sequence[Sequence[int]] = ()
    ) -> None:
        self._plan, self._timeline = copy.copy(plan), plan._timeline
        self._plan._leftovers = ()  # Those are of the run that saved the plan.
        self._endings, self._epochs = list(endings), math.inf
        self._leftovers: reading.Leftovers | None = None
        self._size = 0
        if steps is not None:
            self.leftover_step = self.stop_step = steps
            return
        whole = self._timeline.steps_within(math.ceil(epochs)) if epochs > 0 else 0
        self._size, more = self._epoch_size(whole), 0
        if epochs % 1:
            whole = bisect.bisect_left(range(whole), epochs, key=self._passed)
        elif 0 < self._size * epochs <= _MAX_COUNTED:
            self._epochs = int(epochs)
            self._endings = [each for each in endings if each[0] != epochs]
            left = self._counted()
            whole, more = left.step, math.ceil(len(left.starts) / left.batch_size)
            self._leftovers = left if more else None
        self.leftover_step, self.stop_step = whole, whole + more
        if not self.stop_step:
            raise OptionError(
                f"A run of {epochs} epochs would have no step, since the first one alone takes a "
                "source further than that. Give the run a number of steps instead."
            )

    def before(self, step: int) -> float:
        """Returns the number of epochs before a step. It never falls from one step to the next."""
        if step >= self.stop_step and self._epochs < math.inf:
            return float(self._epochs)
        return min(self._passed(step), math.nextafter(self._epochs, 0))

    def endings(self, step: int) -> list[Sequence[int]]:
        """Returns the `endings` for an attempt that resumes at this step."""
        if step <= self.leftover_step or not self._leftovers:
            return self._endings
        return [*self._endings, (int(self._epochs), step)]

    def traced(self, steps: range, earlier: Plan) -> Plan:
        """Returns the plan to save after some steps, in which tracing finds their leftovers.

        `earlier` is the plan that was saved after the steps before those.
        """
        found = [each for each in earlier._leftovers if each.step < steps.start]
        if left := self._leftovers:
            pairs = list(zip(left.sources.tolist(), left.starts.tolist(), strict=True))
            for step, first in enumerate(range(0, len(pairs), left.batch_size), left.step):
                if step in steps:
                    found.append(LeftoverStep(step, tuple(pairs[first : first + left.batch_size])))
        plan = copy.copy(self._plan)
        plan._leftovers = tuple(found)
        return plan

    def runs(self, start: int, host: Host, segments: bool | None) -> list[reading.Training]:
        """Returns a host's part in the steps from `start` on. Read the runs one after the other.

        Their batches have the same fields. The first may have no steps, and is then the only one.
        """
        run = reading.training(
            self._plan,
            global_batch_size=None,
            seed=None,
            seq_len=None,
            host=host,
            start_step=min(start, self.leftover_step),
            stop_step=self.leftover_step,
            epochs=None,
            segments=segments,
            with_ids=False,
        )
        steps = range(max(start, self.leftover_step), self.stop_step)
        if not (steps and self._leftovers):
            return [run]
        left = counted(len(self._leftovers.starts), "example")
        log.info(
            f"From step {self.leftover_step:,} on, the run takes the {left} that its epochs have "
            "left over, in place of the plan's batches. To trace those steps, use the plan that "
            "the run saves after them."
        )
        run = dataclasses.replace(run, leftovers=self._leftovers)
        last = dataclasses.replace(
            run, steps=steps, stages=[self._timeline.stage_at(self.leftover_step)]
        )
        return [run, last] if run.steps else [last]

    def _passed(self, step: int) -> float:
        if self._size:
            return self._timeline.stage_at(step).turn_at(step) / self._size
        return max(each.epochs for each in self._timeline.progress_before(step))

    def _epoch_size(self, step: int) -> int:
        """Counts an epoch's examples, or returns 0 unless the sources keep pace up to a step."""
        stages = [stage for stage, _ in self._timeline.between(0, step + 1)]
        mixture = stages[0].mixture
        paces = [float(weight / stream.size) for stream, weight in mixture.weights]
        if any(stage.mixture is not mixture or stage.change.skip for stage in stages):
            return 0
        if not math.isclose(min(paces), max(paces)):
            return 0
        return sum(each.source.count * each.pieces for each in mixture.progress)

    def _counted(self) -> reading.Leftovers:
        """Finds the leftovers, by going through the order. It reads no example."""
        timeline, mixture = self._timeline, self._timeline.stages[0].mixture
        bases = splits_of([each.source.stream.extent for each in mixture.progress])
        about = bases.tolist(), [1] * len(bases), self._plan._lengths(mixture.leaves)
        places = self._places(bases)
        counts, step = np.zeros(len(places), np.int32), 0

        def count(starts: np.ndarray) -> None:
            np.add.at(counts, np.searchsorted(places, np.sort(starts, None)), np.int32(1))

        for epochs, until in [*self._endings, (int(self._epochs), 0)]:
            stop = max(timeline.steps_within(epochs), step)
            if steps := range(step, stop):
                spans = TrainingSpans(NUMPY, timeline, Host(1, 0), steps, *about)
                for span in map(spans.__getitem__, np.arange(spans.count)):
                    count(span.pieces.starts[span.picks])
            is_short, size = counts < epochs, timeline.stage_at(stop).batch_size
            left = np.repeat(places[is_short], epochs - counts[is_short])
            draws = keyed(NUMPY, timeline.settings.seed, stop, np.arange(len(left)))
            left = left[np.argsort(draws, kind="stable")]
            count(left[: max(until - stop, 0) * size])
            step = until
        return reading.Leftovers(stop, size, *locate(bases, left))

    def _places(self, bases: np.ndarray) -> np.ndarray:
        """Returns where each example begins, in ascending order."""
        places = []
        for each in self._timeline.stages[0].mixture.progress:
            source, choice = each.source, each.source.stream.choice
            own = choice.rows if choice else np.arange(source.count * each.pieces) * each.seq_len
            places.append(np.asarray(own, np.int64) + bases[source.number])
        return np.concatenate(places)
