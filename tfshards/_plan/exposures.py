"""The steps at which a plan trains on some documents or rows."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._format import documents
from tfshards._format.stored import Stored
from tfshards._order.search import NEVER, Search
from tfshards._order.shuffle import Source
from tfshards._order.timeline import Timeline
from tfshards._plan.exclusions import Exclusion, merged

MAX_EXPOSURES = 20_000_000


def bounds_of(data: Stored, numbers: np.ndarray) -> np.ndarray:
    """Returns `[2, n]`: the token or row at which each document or row starts and stops."""
    bounds = np.stack([numbers, numbers + 1])
    if data.manifest.kind == "rows":
        return bounds
    wanted, places = np.unique(bounds.ravel(), return_inverse=True)
    return documents.starts_of(data, wanted)[places].reshape(2, -1)


def sources_with(
    timeline: Timeline, data: Stored, bounds: np.ndarray
) -> Iterator[tuple[Source, np.ndarray]]:
    """Yields each source that reads a dataset, with where some bounds lie in its entry's stream."""
    for source in timeline.sources:
        if (stream := source.stream).name == data.path:
            is_selection = data.manifest.kind == "tokens" and stream.where
            yield source, stream.where.tokens.before(bounds) if is_selection else bounds


class _Held(NamedTuple):
    """The ranges of one source that hold some of the documents, and when each is excluded."""

    search: Search
    owners: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    excluded: np.ndarray


class Schedule:
    """Says when a run trains on some documents or rows, which are known by their `numbers`.

    For each of the run's datasets, `copies` has `[2, n]`: one of those numbers, and the number that
    it or a piece of it has in that dataset. With `tokens`, only those of each document count.
    """

    def __init__(
        self,
        timeline: Timeline,
        search_of: Callable[[int], Search],
        exclusions: Sequence[Exclusion],
        numbers: np.ndarray,
        copies: dict[Stored, np.ndarray],
        tokens: range | None,
    ) -> None:
        self.numbers, self._timeline, self._held = numbers, timeline, list[_Held]()
        for data, (own, theirs) in copies.items():
            bounds, owners = bounds_of(data, theirs), numbers.searchsorted(np.asarray(own))
            firsts, _, steps = np.hstack([merged(exclusions, data), np.full((3, 1), NEVER)])
            after = np.searchsorted(firsts, bounds[0])
            excluded = np.where(firsts[after] == bounds[0], steps[after], NEVER)
            if tokens:
                bounds = bounds[0] + np.array([[tokens.start], [tokens.stop]])
            for source, placed in sources_with(timeline, data, bounds):
                starts, stops = np.clip(placed - source.stream.start, 0, source.stream.extent)
                if (is_held := starts < stops).any():
                    columns = (each[is_held] for each in (owners, starts, stops, excluded))
                    self._held.append(_Held(search_of(source.number), *columns))

    def next_steps(self, first_step: int) -> np.ndarray:
        """Returns the first step from `first_step` on that trains on each, or `NEVER`."""
        result = np.full(len(self.numbers), NEVER)
        for search, owners, starts, stops, excluded in self._held:
            steps = search.next_steps(starts, stops, first_step)
            np.minimum.at(result, owners, np.where(steps < excluded, steps, NEVER))
        return result

    def steps_before(self, stop_step: int) -> list[list[int]]:
        self._check_size(stop_step)
        found = [np.zeros((2, 0), np.int64)]
        for search, owners, starts, stops, excluded in self._held:
            for index, steps in search.uses(starts, stops, range(stop_step)):
                found.append(np.stack([owners[index], steps])[:, steps < excluded[index]])
        pairs = np.hstack(found)
        pairs = pairs[:, np.lexsort(pairs[::-1])]
        owners, steps = pairs[:, np.diff(pairs, prepend=-1).any(axis=0)]
        splits, listed = np.searchsorted(owners, np.arange(len(self.numbers) + 1)), steps.tolist()
        return [listed[start:stop] for start, stop in itertools.pairwise(splits.tolist())]

    def _check_size(self, stop_step: int) -> None:
        shortest = min(stage.seq_len for stage, _ in self._timeline.between(0, stop_step + 1))
        expected = sum(
            search.epochs_in(range(stop_step)) * ((stops - starts - 1) / shortest + 1).sum()
            for search, _, starts, stops, _ in self._held
        )
        if expected > MAX_EXPOSURES:
            raise OptionError(
                f"These come in about {expected:,.0f} rows before step {stop_step:,}, and at most "
                f"{MAX_EXPOSURES:,} can be listed. Ask about fewer of them at a time, or about "
                "fewer steps."
            )


class Exposures(dict[int, list[int]]):
    """The steps that trained on each document or row, by its number."""

    def __init__(self, schedule: Schedule, stop_step: int) -> None:
        steps = schedule.steps_before(stop_step)
        super().__init__(zip(schedule.numbers.tolist(), steps, strict=True))
        self._schedule, self._stop_step = schedule, stop_step

    @functools.cached_property
    def next_steps(self) -> dict[int, int | None]:
        """The first later step that trains on each, or None."""
        steps = self._schedule.next_steps(self._stop_step).tolist()
        pairs = zip(self._schedule.numbers.tolist(), steps, strict=True)
        return {number: None if step == NEVER else step for number, step in pairs}
