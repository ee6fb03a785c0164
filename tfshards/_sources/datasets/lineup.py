"""The source of the members of several selections, one selection after another."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts
from tfshards._flow.flow import Flow, Task
from tfshards._format.columns import splits_of
from tfshards._format.origins import Origins
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Selection
from tfshards._inputs.skipped import Skipped
from tfshards._sources.datasets.members import TASK_BATCHES, Members

_BYTES_FOR_LARGER_TASKS = 1 << 25


class Lineup(Source):
    """Gives each member a **position** among them all, as the row of its origin in a batch.

    Attributes:
        splits: The position at which each selection begins, and then the number of positions.
    """

    def __init__(self, selections: Sequence[Selection]) -> None:
        self.selections, self.splits = selections, splits_of(list(map(len, selections)))

    def open(self, job: Job) -> Flow:
        flows, inputs = [], list[Any]()
        for each in self.selections:
            # A small dataset needs small tasks to keep all cores busy, and a large one few parts.
            batches = min(1 + each._stored.size // _BYTES_FOR_LARGER_TASKS, TASK_BATCHES)
            flows.append(Members(each, batches).open(job))
            inputs += job.inputs or ()
        job.inputs = inputs
        read = functools.partial(_read, [flow.read for flow in flows])
        return Flow(_tasks(flows), read, int(self.splits[-1]), flows[-1].unit)

    def at(self, position: int) -> tuple[Selection, int]:
        """Returns the selection that has a position, and the number in its dataset."""
        own = int(np.searchsorted(self.splits, position, "right")) - 1
        selection = self.selections[own]
        return selection, int(selection._numbers.at(position - self.splits[own]))

    def only(self, positions: Ranges) -> "Lineup":
        narrowed, cuts = [], positions.before(self.splits).tolist()
        for own, each in enumerate(self.selections):
            indexes = Ranges(positions.part(cuts[own], cuts[own + 1]).edges - self.splits[own])
            ends = each._numbers.at(indexes.starts), each._numbers.at(indexes.stops - 1) + 1
            numbers = each._numbers.combined(Ranges(np.stack(ends, 1).ravel()), operator.and_)
            narrowed.append(each._narrowed(numbers, None, [], each._draws))
        return Lineup(narrowed)


def _tasks(flows: list[Flow]) -> Iterator[Task]:
    position = 0
    for number, flow in enumerate(flows):
        for task in flow.tasks:
            rows = range(position, position := position + task.weight)
            yield task._replace(work=(number, task.work, rows.start), rows=rows)


def _read(
    reads: list[Callable[..., Iterator[Batch[Facts]]]], work: tuple[int, Any, int], skipped: Skipped
) -> Iterator[Batch[Facts]]:
    number, inner, position = work
    for batch in reads[number](inner, skipped):
        positions = range(position, position := position + batch.count)
        yield dataclasses.replace(batch, origins=Origins.of("", positions))
