"""The checks and arithmetic that come before any reader's first batch."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from tfshards._base import log
from tfshards._base.choices import Padding
from tfshards._base.errors import DatasetError, OptionError, check_choice, check_int
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.selection import Selection, opened
from tfshards._format.stored import Stored
from tfshards._order.grouping import Lengths
from tfshards._order.host import Host
from tfshards._order.ops import NUMPY, Array, Ops
from tfshards._order.timeline import MAX_SEQ_LEN, MAX_STEPS, Stage, Timeline, check_pack_length
from tfshards._plan import datasets, leftovers, messages, saved
from tfshards._plan.datasets import Sources
from tfshards._plan.exclusions import Exclusion
from tfshards._plan.plan import Plan
from tfshards._plan.resuming import Unpinned, check_resumable, note_started
from tfshards._storage import storage

ID_FIELDS = ("source_id", "example_start")
_UNREADABLE_RECORD_TOKENS = 1 << 20
_SLOW_RECORD_TOKENS = 1 << 14
_LARGE_BATCH = 32  # A smaller batch is as varied under the coarse shuffle as under a full one.


class Leftovers(NamedTuple):
    """The examples of a run's steps from `step` on. Repeats with weight 0 fill the last batch.

    Each is given by its source's number, and its first token or row in that source.
    """

    step: int
    batch_size: int
    sources: Array
    starts: Array


@dataclasses.dataclass(frozen=True)
class Training:
    """One host's part in some steps of a plan.

    Attributes:
        datasets: The data of each source that these steps draw from, by the source's number.
        steps: The steps to read. There may be none.
        is_endless: Whether the user set no end, so that the steps run to `Timeline.last_step`.
        stages: The stages that the steps lie in. With no steps, it is the stage of `steps.start`.
        segments: Whether batches get `segment_ids` and `positions`.
        with_ids: Whether batches get `source_id` and `example_start`.
        has_masks: Whether any dataset of the plan has a loss mask, so that batches have `weights`.
        unpinned: The datasets whose extent neither a version nor the run's saved plan fixes.
        lengths: The lengths of the rows in `datasets`, if the plan groups by them.
        leftovers: What takes the place of the plan's batches at the end, if anything does. Batches
            then have `weights`. The steps lie all before the leftovers, or all within them.
    """

    timeline: Timeline
    datasets: dict[int, Stored]
    exclusions: tuple[Exclusion, ...]
    host: Host
    steps: range
    is_endless: bool
    stages: list[Stage]
    segments: bool
    with_ids: bool
    has_masks: bool
    unpinned: list[Unpinned]
    lengths: Lengths
    leftovers: Leftovers | None = dataclasses.field(default=None, kw_only=True)

    @property
    def seed(self) -> int:
        return self.timeline.settings.seed

    @property
    def host_rows(self) -> list[int]:
        """The distinct numbers of rows that this host's batches have, in ascending order."""
        return sorted({stage.batch_size // self.host.stride for stage in self.stages})

    @property
    def seq_lens(self) -> list[int]:
        return sorted({stage.mixture.seq_len for stage in self.stages})

    @property
    def unweighted(self) -> str | None:
        """Says what can have weight 0 in these steps, if anything can."""
        paths = {data.path for data in self.datasets.values()}
        for each in self.exclusions:
            if each.step < self.steps.stop and each.dataset in paths and len(each.numbers):
                return f"what the plan excludes from {each.dataset}"
        if self.leftovers and len(self.leftovers.starts) % self.leftovers.batch_size:
            return _non_targets(self.datasets.values()) or "the padding of the last batch"
        return _non_targets(self.datasets.values())


def _non_targets(used: Iterable[Stored]) -> str | None:
    for data in used:
        if data.manifest.has_mask and data.manifest.totals()["num_targets"] < data.whole.num_tokens:
            return f"the tokens of {data.path} that are no targets"
    return None


def training(
    source: Plan | Sources,
    *,
    global_batch_size: int | None,
    seed: int | None,
    seq_len: int | None,
    host: Host,
    start_step: int,
    stop_step: int | None,
    epochs: int | None,
    segments: bool | None,
    with_ids: bool,
) -> Training:
    """Checks the arguments of `train_batches`, and works out which steps and data to read."""
    start = check_int("start_step", start_step, 0, MAX_STEPS)
    stop = MAX_STEPS if stop_step is None else check_int("stop_step", stop_step, 0, MAX_STEPS)
    epochs = None if epochs is None else check_int("epochs", epochs, 1)
    plan = _as_plan(source, global_batch_size=global_batch_size, seed=seed, seq_len=seq_len)
    timeline = plan._timeline
    unpinned = [each for each in plan._unpinned if not (each.files and each.is_the_runs_own)]
    check_resumable(unpinned, start)
    if segments is None:
        segments = any(data.manifest.is_packed for data in plan._datasets.values())
    start = check_int("start_step", start, 0, timeline.last_step())
    end = timeline.last_step() if epochs is None else timeline.steps_within(epochs)
    if not end:
        raise OptionError(
            f"With epochs={epochs} there would be no batch, since the first one alone takes a "
            "small source further than that. Use stop_step instead."
        )
    stop = min(stop, end)
    leftovers.check_none_in(range(start, stop), plan._leftovers)
    stages = [stage for stage, _ in timeline.between(start, max(stop, start + 1))]
    for stage in stages:
        host.rows(stage.batch_size, stage.step)
    numbers = sorted({n for mixture in {each.mixture for each in stages} for n in mixture.leaves})
    sources = timeline.sources
    streams = {number: sources[number].stream for number in numbers}
    used = {
        number: datasets.selected_documents(plan._datasets[stream.name], stream.entry)
        or plan._datasets[stream.name].part(stream.shards)
        for number, stream in streams.items()
    }
    for data in map(plan._datasets.__getitem__, dict.fromkeys(s.name for s in streams.values())):
        if plan is source:  # The plan may be old, so check that its data has not changed.
            datasets.reopened(data)
        datasets.check_token_options(data, plan._has_tokens, segments)
        added = dict.fromkeys(ID_FIELDS if with_ids else (), "with_ids")
        _check_dataset(data, segments, added | ({"weights": "exclude"} if plan._exclusions else {}))

    note_started(unpinned, start)
    is_endless = epochs is None and stop_step is None
    if not is_endless:
        messages.log_end(timeline, stop)
    steps = range(start, max(stop, start))
    has_masks = any(data.manifest.has_mask for data in plan._datasets.values())
    flags = bool(segments), bool(with_ids), has_masks, unpinned, plan._lengths(numbers)
    return Training(timeline, used, plan._exclusions, host, steps, is_endless, stages, *flags)


def _as_plan(source: Plan | Sources, **settings: Any) -> Plan:
    is_alone = settings["global_batch_size"] is None
    if is_alone and isinstance(source, str | os.PathLike) and saved.is_plan(storage.to_url(source)):
        source = Plan.load(source)
    if isinstance(source, Plan):
        if given := [name for name, value in settings.items() if value is not None]:
            raise OptionError(f"A plan has its own {given[0]}. Leave that argument out.")
        return source
    plan = Plan(source, shuffle="coarse", **settings)
    (first, *others), size = plan._timeline.sources, settings["global_batch_size"]
    if not others and first.count < size:
        noun, other = ("windows", " or seq_len") if plan._has_tokens else ("rows", "")
        noun, other = ("packs", "") if first.stream.pack_length else (noun, other)
        raise DatasetError(
            f"{first.stream.entry} has {first.count:,} {noun}, fewer than one global batch of "
            f"{size:,}. Use a smaller global_batch_size{other}, or a tfshards.Plan, which repeats "
            "examples within a batch."
        )
    if plan._has_tokens or size < _LARGE_BATCH:
        return plan
    for each in plan._timeline.sources:
        data = plan._datasets[each.stream.name].first_version_with(each.stream.shards.stop)
        writes: list[Any] = [data.manifest.recipe, *data.manifest.appends]
        seeds = [write.get("options", {}).get("seed") for write in writes]
        if messages.mixes_poorly(each, size) and None in seeds:
            sizes = ", ".join(f"{k}={v}" for k, v in settings.items() if v is not None)
            raise OptionError(
                f"The rows of {data.path} were not shuffled when they were written, and without a "
                "plan each row of a batch would get neighbouring ones for many steps. For a new "
                f"run, pass tfshards.Plan(source, {sizes}) in place of those arguments. To go on "
                f'with a run that has begun, pass tfshards.Plan(source, {sizes}, shuffle="coarse").'
            )
    return plan


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One host's part in a pass through a dataset. `seq_len` is 1 for rows."""

    data: Stored
    host: Host
    batch_size: int
    seq_len: int
    segments: bool
    padding: str

    seed: ClassVar[int] = 0
    is_endless: ClassVar[bool] = False

    @property
    def datasets(self) -> dict[int, Stored]:
        """What the reader fetches from. It finds selected rows by their numbers in the dataset."""
        return {0: self.data if self.data.manifest.kind == "tokens" else self.data.whole}

    @property
    def has_masks(self) -> bool:
        return self.data.manifest.has_mask

    @property
    def size(self) -> int:
        """The number of rows, or for a token dataset the number of tokens that are inputs."""
        if self.data.manifest.kind == "rows":
            return self.data.num_rows
        return max(self.data.num_tokens - (not self.data.manifest.is_packed), 0)

    @property
    def examples(self) -> int:
        return -(-self.size // self.seq_len)

    @property
    def steps(self) -> range:
        return range(-(-self.examples // self.batch_size))

    @property
    def host_rows(self) -> list[int]:
        """The numbers of rows that this host's batches have.

        If the last global batch is short, every host lists its part of it first, even a full part.
        """
        rows = self.batch_size // self.host.stride
        is_short = self.padding == "none" and self.examples % self.batch_size
        return [int(self.real_rows(NUMPY, self.steps[-1])), rows] if is_short else [rows]

    @property
    def unweighted(self) -> str | None:
        """Says what has weight 0 on some host, if anything has."""
        has_padding_rows = self.padding != "none" and self.examples % self.batch_size
        if has_padding_rows or self.size % self.seq_len:
            return _non_targets([self.data]) or "the padding of the last batch"
        return _non_targets([self.data])

    def real_rows(self, ops: Ops, step: Any) -> Any:
        """Returns how many of this host's rows at a step hold data rather than padding."""
        rows = self.host.rows(self.batch_size)
        left = ops.int64(self.examples - step * self.batch_size - rows.start)
        return ops.minimum(ops.maximum(left, 0), len(rows))

    def padded(
        self, ops: Ops, step: Any, starts: Any, batch: dict[str, Any], zeroed: Callable[..., Any]
    ) -> dict[str, Any]:
        """Pads a batch whose missing rows repeat the last real one, and adds its `weights`.

        `zeroed(batch, kept)` puts zeros for each row or token that is not `kept`.
        """
        real = self.real_rows(ops, step)
        is_real = ops.arange(self.host_rows[-1]) < real
        if self.data.manifest.kind == "tokens":
            is_target = ops.arange(self.seq_len) < (self.size - starts)[:, None]
            is_real = is_real[:, None] & is_target
            batch = zeroed(batch, is_target if self.padding == "repeat" else is_real)
        elif self.padding == "zeros":
            batch = zeroed(batch, is_real)
        if self.has_masks:
            is_real = is_real & (batch["weights"] > 0)
        batch["weights"] = ops.float32(is_real)
        return {name: v[:real] for name, v in batch.items()} if self.padding == "none" else batch


def evaluation(
    source: storage.PathLike | Selection,
    *,
    global_batch_size: int,
    seq_len: int | None,
    host: Host,
    segments: bool | None,
    padding: str,
) -> Evaluation:
    """Checks the arguments of `eval_batches`, and opens the dataset."""
    host.rows(global_batch_size)
    check_choice("padding", padding, Padding)
    if isinstance(source, Mapping | list | Plan):
        raise OptionError(
            "eval_batches takes one dataset. Evaluate a mixture's sources one by one."
        )
    packs = (data := opened(source)).manifest.pack_length
    data.check_has_copy()
    seq_len = packs if seq_len is None else seq_len
    segments = data.manifest.is_packed if segments is None else segments
    datasets.check_token_options(data, seq_len is not None, segments)
    length = 1 if seq_len is None else check_int("seq_len", seq_len, 1, MAX_SEQ_LEN)
    check_pack_length(data.path, packs, length)
    _check_dataset(data.whole, segments, {"weights": "eval_batches"})
    return Evaluation(data, host, int(global_batch_size), length, bool(segments), padding)


def _check_dataset(data: Stored, segments: bool, added: Mapping[str, str]) -> None:
    """Checks that a batch reader can read a dataset.

    `added` maps each field that the reader adds to the option or function that adds it.
    """
    data.check_readable()
    schema = data.manifest.schema
    if data.manifest.kind == "rows":
        if name := next((name for name in added if name in schema), None):
            raise OptionError(
                f'{data.path} has a field "{name}", which {added[name]} would replace. Write it '
                "under another name."
            )
        return
    size = 0 if data.manifest.is_packed else data.num_tokens // max(data.num_records, 1)
    problem = f"{data.path} has records of {size:,} tokens, and each is read whole"
    remedy = "Run `tfshards reshard` on it, which writes small ones."
    if size > _UNREADABLE_RECORD_TOKENS:
        raise DatasetError(f"{problem}. {remedy}")
    if size > _SLOW_RECORD_TOKENS:
        log.warning(f"{problem}, so reading is slow. {remedy}")
    if segments and STARTS_KEY not in schema:
        log.warning(f"{data.path} records no documents, so each row is one segment.")
