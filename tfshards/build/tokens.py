"""Writing a token dataset: which step can run when."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards.build import local
from tfshards.build.job import Job
from tfshards.build.progress import progress_bar
from tfshards.build.steps import Step
from tfshards.build.token_steps import (
    Context,
    Part,
    PartRange,
    RemoveParts,
    WriteParts,
    WriteShard,
    task_key,
)
from tfshards.build.workspace import PARTS, Receipt, Workspace, shard_key
from tfshards.errors import check_int
from tfshards.format import storage
from tfshards.format.dataset import Dataset
from tfshards.format.manifest import TOKEN_KEY, Manifest, Shard, token_schema
from tfshards.format.verify import checksum_problem
from tfshards.sources.source import Skipped, Source, Tokens

SHARD_TOKENS = 1 << 24
RECORD_TOKENS = 1 << 13
MAX_RECORD_TOKENS = 200_000_000  # Up to 5 bytes for an id and 4 for a start, in under 2 GiB.


@dataclasses.dataclass(frozen=True)
class TokenSizes:
    shard_tokens: int
    record_tokens: int

    def __post_init__(self) -> None:
        shard = check_int("shard_tokens", self.shard_tokens, 1, 2**60)
        record = check_int("record_tokens", self.record_tokens, 1, MAX_RECORD_TOKENS)
        object.__setattr__(self, "shard_tokens", shard)
        object.__setattr__(self, "record_tokens", record)


def write_tokens(
    job: Job,
    source: Source[Tokens],
    sizes: TokenSizes,
    *,
    max_id: int,
    tokenizer: dict[str, Any] | None,
    check: Callable[[int, Skipped], None] | None = None,
) -> Dataset:
    """Writes a source's ids, which go up to `max_id`.

    `check` sees the number of tokens and what was skipped, and can still refuse the dataset.
    """
    schema = token_schema(job.options.store_as, max_id)
    part_dtype = np.dtype("<u2" if max_id < 2**16 else "<u4")

    def writer(workspace: Workspace, receipts: dict[str, Receipt]) -> Manifest:
        context = Context(workspace, source.read, schema, sizes.record_tokens, part_dtype)
        with progress_bar(job.recipe["command"], source.total_weight, source.unit) as bar:
            schedule = _Schedule(source, sizes.shard_tokens, workspace, receipts, bar)
            local.run_steps(schedule.steps(), context, schedule.on_done, job.options.processes)
        shards = [shard for _, shard in sorted(schedule.shards.items())]
        if check:
            check(sum(shard.tokens for shard in shards), source.skipped)
        skipped = source.skipped.report()
        return Manifest(
            "tokens",
            schema,
            shards,
            TOKEN_KEY,
            tokenizer,
            vocab_size=max_id + 1,
            record_tokens=sizes.record_tokens,
            skipped=skipped,
        )

    return job.run(writer, source.total_weight)


class _Schedule:
    """Lines up the parts in task order, and releases each shard as soon as its parts exist.

    A part is removed when its last token is in a shard, so few exist at a time.
    """

    def __init__(
        self,
        source: Source[Tokens],
        shard_tokens: int,
        workspace: Workspace,
        receipts: dict[str, Receipt],
        bar: Any,
    ) -> None:
        self.shards: dict[int, Shard] = {}
        self._source, self._shard_tokens, self._bar = source, shard_tokens, bar
        self._receipts = _usable(receipts, workspace, shard_tokens)
        self._early: dict[int, Receipt] = {}  # Tasks that finished before an earlier one.
        self._next_task = 0
        self._task_count: int | None = None
        self._tokens = 0  # In the tasks that are lined up.
        self._open_ranges: list[PartRange] = []  # Of the shard that is not yet full.
        self._unwritten: dict[str, int] = {}  # Tokens of each part that are in no shard yet.

    def steps(self) -> Iterator[Step]:
        count = 0
        for count, task in enumerate(self._source.tasks, 1):
            step = WriteParts(count - 1, task)
            if receipt := self._receipts.get(task_key(step.number)):
                self._bar.initial += task.weight  # Leaves the rate to the work of this run.
                yield from self.on_done(step, receipt)
            else:
                yield step
        self._task_count = count
        yield from self._line_up()

    def on_done(self, step: Step, result: Any) -> list[Step]:
        if isinstance(step, WriteParts):
            self._bar.update(step.task.weight)
            self._early[step.number] = result
            return self._line_up()
        return self._shard_done(step, result) if isinstance(step, WriteShard) else []

    def _line_up(self) -> list[Step]:
        steps: list[Step] = []
        while receipt := self._early.pop(self._next_task, None):
            self._next_task += 1
            self._source.skipped.update(receipt["skipped"], receipt["examples"])
            for part in receipt["parts"]:
                steps += self._add_part(Part(*part))
        if self._next_task == self._task_count and self._open_ranges:
            steps += self._close_shard()
        return steps

    def _add_part(self, part: Part) -> Iterator[Step]:
        self._unwritten[part.name] = part.tokens
        start = 0
        while start < part.tokens:
            count = min(part.tokens - start, self._shard_tokens - self._tokens % self._shard_tokens)
            self._open_ranges.append(PartRange(part, start, start + count))
            start += count
            self._tokens += count
            if self._tokens % self._shard_tokens == 0:
                yield from self._close_shard()

    def _close_shard(self) -> list[Step]:
        step = WriteShard((self._tokens - 1) // self._shard_tokens, self._open_ranges)
        self._open_ranges = []
        if receipt := self._receipts.get(shard_key(step.number)):
            return self._shard_done(step, Shard(**receipt["shard"]))
        return [step]

    def _shard_done(self, step: WriteShard, shard: Shard) -> list[Step]:
        self.shards[step.number] = shard
        used_up = []
        for part, start, stop in step.ranges:
            self._unwritten[part.name] -= stop - start
            if not self._unwritten[part.name]:
                used_up.append(part.name)
                del self._unwritten[part.name]
        return [RemoveParts(used_up)] if used_up else []


def _usable(
    receipts: dict[str, Receipt], workspace: Workspace, shard_tokens: int
) -> dict[str, Receipt]:
    """Drops the receipt of each task that has lost a part which some shard still needs."""
    spent: set[str] = set()
    number = position = 0
    while receipt := receipts.get(task_key(number)):
        for name, tokens, *_ in receipt["parts"]:
            shards = range(position // shard_tokens, (position + tokens - 1) // shard_tokens + 1)
            if all(shard_key(shard) in receipts for shard in shards):
                spent.add(name)
            position += tokens
        number += 1
    present = storage.sizes(workspace.url(PARTS)) if receipts else {}

    def is_usable(part: Part) -> bool:
        url = workspace.part_url(part.name)
        # Local parts are not synced, so a power cut can leave their names without their content.
        return part.name in spent or (
            part.name in present
            and not (storage.is_local(url) and checksum_problem(url, part.crc32c))
        )

    return {
        key: receipt
        for key, receipt in receipts.items()
        if all(is_usable(Part(*part)) for part in receipt.get("parts", ()))
    }
