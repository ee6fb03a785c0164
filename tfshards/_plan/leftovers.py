"""The steps of a run that had what its epochs left over, in place of the plan's batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfshards._base.errors import OptionError, check_int
from tfshards._order.search import Search
from tfshards._order.timeline import Timeline
from tfshards._plan.shapes import LeftoverStep


def check(timeline: Timeline, leftovers: Sequence[LeftoverStep]) -> None:
    """Checks that the examples lie within their sources."""
    for each in leftovers:
        mixture = timeline.stage_at(each.step).mixture
        for source, start in each.examples:
            check_int("a leftover's source", source, 0, len(mixture.progress) - 1)
            last = mixture.progress[source].source.stream.extent - mixture.seq_len
            check_int("a leftover's start", start, 0, last)


def check_none_in(steps: range, leftovers: Sequence[LeftoverStep]) -> None:
    """Refuses to read steps whose batches would not be those that the plan says they had."""
    if found := [each.step for each in leftovers if each.step in steps]:
        raise OptionError(
            f"This plan was saved by a trainer, whose step {found[0]:,} had the examples that its "
            "epochs left over. `trace` shows that step, but a reader cannot give it. Pass "
            f"stop_step={found[0]} or start_step={found[-1] + 1}, or read the plan that the "
            "trainer was given."
        )


class SearchWithLeftovers(Search):
    """Finds what `planned` finds, except at the steps that had leftovers."""

    def __init__(
        self, timeline: Timeline, source: int, planned: Search, leftovers: Sequence[LeftoverStep]
    ) -> None:
        super().__init__(timeline, source)
        self._planned, self._leftovers = planned, leftovers

    def uses(self, starts: np.ndarray, stops: np.ndarray, steps: range) -> Iterator[np.ndarray]:
        replaced = [each for each in self._leftovers if each.step in steps]
        for found in self._planned.uses(starts, stops, steps):
            yield found[:, ~np.isin(found[1], [each.step for each in replaced])]
        for each in replaced:
            own = np.sort([at for source, at in each.examples if source == self._source.number])
            ends = own + self._timeline.stage_at(each.step).seq_len
            index = np.flatnonzero(ends.searchsorted(starts, "right") < own.searchsorted(stops))
            yield np.stack([index, np.full_like(index, each.step)])
