"""Sorting byte strings by a 64-bit key, in bounded memory.

First each task writes its records as sorted parts. Then each **bucket**, a range of keys, gathers
its slice of every part and sorts that. The buckets are the tasks of a new flow, so the rest of the
write path does not know about sorting.

With many parts those slices would be tiny, and their number would grow with the square of the size.
So a **pass** first merges groups of parts into new ones, which each cover a narrower range of keys.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfshards._build import sorted_parts
from tfshards._build.job import Job
from tfshards._build.parts import EarlierParts, Part
from tfshards._build.receipts import Receipt
from tfshards._build.schedule import write_parts
from tfshards._build.sorted_parts import RECORD_OVERHEAD, Keyed, SortedPartWriter
from tfshards._build.workspace import Workspace, digest
from tfshards._flow.flow import Flow, Reads, Task
from tfshards._format.columns import splits_of
from tfshards._inputs.skipped import Skipped

_SLICE_BYTES = 1 << 18  # A pass is worth its time where slices would be smaller than this.
_FEWEST_SLICES = 16
_MERGED = "merged"  # The key of the receipt that lists the parts after the last pass.


class _Range(NamedTuple):
    """Parts that hold all the records with keys from `low` to `high`, both included."""

    low: int
    high: int
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(p.data_bytes + p.items * (RECORD_OVERHEAD + p.largest) for p in self.parts)

    def divided(self, count: int) -> list[tuple[int, int]]:
        width = self.high + 1 - self.low
        cuts = [self.low + width * n // count for n in range(count + 1)] if count else []
        return [(low, after - 1) for low, after in itertools.pairwise(cuts)]


class _Slices(NamedTuple):
    """The records with keys from `low` to `high` in `ranges[number].parts[first:after]`."""

    number: int
    first: int
    after: int
    low: int
    high: int


def sorted_by_key(job: Job, flow: Flow, form: object) -> Flow:
    """Runs a flow of `Keyed` records, and returns one of them in the order of their keys.

    Records with one key keep their order. `form` describes the records, as for `write_parts`.
    """
    if not (ranges := _merged_earlier(job)):
        whole = _Range(0, 2**64 - 1, _sorted_parts(job, flow, form, "scatter"))
        ranges = _narrowed(job, flow, whole)
    # A resumed run must have the same tasks as the first, so nothing here depends on the number of
    # workers.
    buckets = [
        _Slices(number, 0, len(each.parts), *keys)
        for number, each in enumerate(ranges)
        for keys in each.divided(-(-each.size // sorted_parts.SORTED_BYTES))
    ]
    parts = [part for each in ranges for part in each.parts]
    return dataclasses.replace(
        _flow_of(job.workspace, flow, ranges, buckets),
        num_rows=sum(part.items for part in parts),
        num_bytes=sum(part.data_bytes for part in parts),
    )


def _sorted_parts(job: Job, flow: Flow, form: object, phase: str) -> list[Part]:
    new_writer = functools.partial(SortedPartWriter, flow.content.origins_root or "")
    return write_parts(job, flow, new_writer, form, phase=phase).parts


def _narrowed(job: Job, flow: Flow, whole: _Range) -> list[_Range]:
    """Makes as many passes as it takes for a bucket to read only a few slices."""
    size = sorted_parts.SORTED_BYTES
    buckets, most = whole.size / size, max(size // _SLICE_BYTES, _FEWEST_SLICES)
    if buckets <= most:
        return [whole]
    passes = math.ceil(math.log(buckets, most)) - 1
    ways, ranges, used = math.ceil(buckets ** (1 / (passes + 1))), [whole], list[str]()
    for number in range(passes):
        used += [part.name for each in ranges for part in each.parts]
        ranges = _merged(job, flow, ranges, ways, f"merge{number}")
    if job.options.runner == "local":  # On Beam, a step that runs twice needs its parts again.
        saved = Receipt(identity=digest(job.state_of(None)), skipped=job.skipped.to_json())
        job.workspace.save_receipt(job.scope + _MERGED, {**saved, "ranges": ranges, "reads": None})
        job.workspace.remove_parts(used)
    return ranges


def _merged(job: Job, flow: Flow, ranges: list[_Range], ways: int, phase: str) -> list[_Range]:
    """Runs one pass, which divides each range of keys into `ways` narrower ranges.

    Each task reads one narrow range from a group of parts, and usually writes a single part.
    """
    slices, targets, narrower = [], [], []
    group_bytes = ways * sorted_parts.SORTED_BYTES * 3 // 4
    for number, each in enumerate(ranges):
        sizes = splits_of([each._replace(parts=[part]).size for part in each.parts])
        starts = np.unique(sizes[:-1] // group_bytes, return_index=True)[1]
        for keys in each.divided(ways):
            narrower.append(_Range(*keys, []))
            for group in itertools.pairwise([*starts.tolist(), len(each.parts)]):
                slices.append(_Slices(number, *group, *keys))
                targets.append(narrower[-1])
    for part in _sorted_parts(job, _flow_of(job.workspace, flow, ranges, slices), None, phase):
        targets[part.task_number].parts.append(part)
    return narrower


def _merged_earlier(job: Job) -> list[_Range] | None:
    saved = job.receipts.get(job.scope + _MERGED, {})
    if saved.get("identity") != digest(job.state_of(None)):
        return None
    ranges = [_Range(low, high, [Part(*p[:-1]) for p in own]) for low, high, own in saved["ranges"]]
    if not all(map(EarlierParts(job.workspace).has, (p for each in ranges for p in each.parts))):
        return None
    job.skipped.take()
    job.skipped.update(saved["skipped"])
    return ranges


def _flow_of(workspace: Workspace, flow: Flow, ranges: list[_Range], slices: list[_Slices]) -> Flow:
    state, content, label = digest(ranges), flow.content, flow.label or "shuffle"
    tasks = [
        Task(f"bucket {n} of the sort", each, 1, reads=Reads((), f"{state} {each}"))
        for n, each in enumerate(slices)
    ]
    read = functools.partial(_read, workspace, content.origins_root or "", ranges)
    return Flow(tasks, read, len(tasks), "bucket", content, label=label)


def _read(
    workspace: Workspace, root: str, ranges: list[_Range], slices: _Slices, _: Skipped
) -> Iterator[Keyed]:
    low, high, parts = ranges[slices.number]
    own = [(part, workspace.part_url(part.name)) for part in parts[slices.first : slices.after]]
    return sorted_parts.read_slices(own, (low, high), (slices.low, slices.high), root)
