"""Decides which steps can run when: tasks first, and each shard once its parts exist."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from tfshards._base.errors import InputError
from tfshards._build.job import Job
from tfshards._build.parts import (
    EarlierParts,
    Part,
    PartContext,
    PartRange,
    PartWriter,
    RemoveParts,
    WriteParts,
    parts_of,
)
from tfshards._build.progress import progress_bar
from tfshards._build.receipts import Receipt
from tfshards._build.steps import Step
from tfshards._build.workspace import digest, shard_key
from tfshards._flow.flow import Flow, Task
from tfshards._format.manifest import Shard
from tfshards._format.shard import SummingFile


class ShardPlan(Protocol):
    """How the items, tokens or rows, are divided among shards."""

    def size(self, number: int) -> int | None:
        """Returns the number of items in this job's shard `number`, or None if not yet known."""

    def finish(self, parts: list[Part]) -> None:
        """Is called with all the parts, once every task is done."""

    def step(self, number: int, ranges: list[PartRange]) -> Step:
        """Returns the step that writes a shard. Here `number` counts all the dataset's shards."""


class Written(NamedTuple):
    """The results of `write_parts`. `files` has the manifest's entries for the other files."""

    parts: list[Part]
    shards: list[Shard]
    files: dict[str, Any]


def write_parts(
    job: Job,
    flow: Flow,
    new_writer: Callable[[SummingFile], PartWriter],
    form: object,
    plan: ShardPlan | None = None,
    phase: str = "task",
) -> Written:
    """Runs a flow's tasks and, with a `plan`, cuts their parts into shards as they come.

    `form` describes how the batches are stored, such as their schema. It is part of each task's
    identity, since correcting one input may change it for all tasks.
    """
    context = PartContext(job.workspace, flow.read, new_writer)
    with progress_bar(flow.label or job.command, flow.total_weight, flow.unit) as bar:
        schedule = _Schedule(job, job.scope + phase, plan, bar)
        steps = schedule.steps(flow.tasks, repr((form, flow.content.origins_root)))
        job.runner.run(steps, context, schedule.on_done, isolated=flow.runs_user_code)
    done = [receipt for _, receipt in sorted(schedule.shards.items())]
    files = {name: entry for each in done for name, entry in each.get("files", {}).items()}
    return Written(schedule.parts, [Shard(**each["shard"]) for each in done], files)


class _Schedule:
    """Lines up the parts in task order, and releases each shard as soon as its parts exist.

    A part is removed when its last item is in a shard, so with a known plan few exist at a time.
    A rerun keeps each task and shard whose identity is as it was. If it must write a shard whose
    parts are gone, it runs their tasks again first.
    """

    def __init__(self, job: Job, phase: str, plan: ShardPlan | None, bar: Any) -> None:
        self.parts: list[Part] = []
        self.shards: dict[int, Receipt] = {}
        self._phase, self._plan = phase, plan
        self._job, self._receipts, self._bar = job, job.receipts, bar
        self._earlier = EarlierParts(job.workspace)
        self._lines: dict[str, int] = {}  # Those before the next task, if it begins inside a file.
        self._early: dict[int, Receipt] = {}  # Tasks that finished before an earlier one.
        self._next_task = self._next_shard = 0
        self._task_count: int | None = None
        # The ranges of parts that are not yet assigned to a shard.
        self._waiting: collections.deque[PartRange] = collections.deque()
        self._waiting_items = 0
        # The ranges of each shard that is being written.
        self._ranges: dict[int, list[PartRange]] = {}
        # For each part, the number of its items that are in no finished shard.
        self._unwritten: dict[str, int] = {}
        # The missing parts of an earlier run, each with the task that made it.
        self._gone: dict[str, WriteParts] = {}
        self._remaking: set[int] = set()
        # Shards that wait for a task in `_remaking` to write its missing parts again.
        self._parked: dict[int, Step] = {}

    def steps(self, tasks: Iterable[Task], form: str) -> Iterator[Step]:
        count = 0
        for count, task in enumerate(tasks, 1):
            identity = digest((form, task.rows, self._job.state_of(task.reads)))
            step = WriteParts(self._phase, count - 1, task, identity)
            receipt = self._receipts.get(step.key, {})
            gone = [part.name for part in parts_of(receipt) if not self._earlier.has(part)]
            if receipt.get("identity") != identity or (gone and self._plan is None):
                yield step
                continue
            self._gone.update(dict.fromkeys(gone, step))
            # Work of an earlier run must not count towards the rate.
            self._bar.initial += task.weight
            yield from self.on_done(step, receipt)
        self._task_count = count
        yield from self._line_up()

    def on_done(self, step: Any, result: Any) -> list[Step]:
        if isinstance(step, WriteParts) and step.number in self._remaking:
            return self._remade(step, result)
        if isinstance(step, WriteParts):
            self._bar.update(step.task.weight)
            self._early[step.number] = result
            return self._line_up()
        return [] if isinstance(step, RemoveParts) else self._shard_done(step.number, result)

    def _line_up(self) -> list[Step]:
        while receipt := self._early.pop(self._next_task, None):
            self._next_task += 1
            self._job.skipped.update(receipt["skipped"])
            before, own = self._lines, receipt["skipped"]["lines"]
            self._lines = {name: before.get(name, 0) + count for name, count in own.items()}
            for part in parts_of(receipt):
                part = part._replace(shift=next(iter(before.items()), ()))
                self.parts.append(part)
                self._waiting.append(PartRange(part, 0, part.items))
                self._waiting_items += part.items
                self._unwritten[part.name] = part.items
        if self._plan is None:
            return []
        if self._next_task == self._task_count:
            self._plan.finish(self.parts)
        steps: list[Step] = []
        while (size := self._plan.size(self._next_shard)) is not None:
            if size > self._waiting_items:
                break
            number = self._job.first_shard + self._next_shard
            self._next_shard += 1
            self._ranges[number] = self._take(size)
            step = self._plan.step(number, self._ranges[number])
            receipt = self._receipts.get(shard_key(number), {})
            if receipt and receipt.get("identity") == digest(step):
                steps += self._shard_done(number, receipt)
            elif needed := self._needed_by(number):
                self._parked[number] = step
                steps += [needed[task] for task in needed.keys() - self._remaking]
                self._remaking.update(needed)
            else:
                steps.append(step)
        return steps

    def _needed_by(self, shard: int) -> dict[int, WriteParts]:
        tasks = (self._gone.get(each.part.name) for each in self._ranges[shard])
        return {task.number: task for task in tasks if task}

    def _remade(self, step: WriteParts, receipt: Receipt) -> list[Step]:
        if parts_of(receipt) != parts_of(self._receipts[step.key]):
            raise InputError(f"{step.name} gave other data than in the earlier run. Run it again.")
        for part in parts_of(receipt):
            self._gone.pop(part.name, None)
        ready = [shard for shard in self._parked if not self._needed_by(shard)]
        return list(map(self._parked.pop, ready))

    def _take(self, size: int) -> list[PartRange]:
        self._waiting_items -= size
        ranges = []
        while size:
            part, start, stop = self._waiting.popleft()
            if stop - start > size:
                self._waiting.appendleft(PartRange(part, start + size, stop))
                stop = start + size
            ranges.append(PartRange(part, start, stop))
            size -= stop - start
        return ranges

    def _shard_done(self, number: int, receipt: Receipt) -> list[Step]:
        self.shards[number] = receipt
        used_up = []
        for part, start, stop in self._ranges.pop(number):
            self._unwritten[part.name] -= stop - start
            if not self._unwritten[part.name] and not self._gone.pop(part.name, None):
                used_up.append(part.name)
        return [RemoveParts(used_up)] if used_up else []
