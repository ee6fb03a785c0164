"""A global shuffle of byte strings, in bounded memory.

Every record gets a random 64-bit key, and the result is the order of the keys. First each task
writes its records as parts sorted by key, whose table has each record's key and end. Then each
**bucket**, a range of keys, gathers its slice of every part and sorts that. The buckets are the
tasks of a new source, so the rest of the write path does not know about shuffling.

With many parts those slices would be tiny, and their number would grow with the square of the size.
So a **pass** first merges groups of parts into new ones, which each cover a narrower range of keys.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfshards._build.job import Job
from tfshards._build.parts import EarlierParts, Part, PartContext, read_into
from tfshards._build.receipts import Receipt, Receipts
from tfshards._build.schedule import write_parts
from tfshards._build.workspace import Workspace, digest
from tfshards._format.columns import splits_of
from tfshards._format.framing import Records
from tfshards._format.shard import SummingFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Reads, Source, Task
from tfshards._storage import storage

SORTED_BYTES = 1 << 26  # The size of a part or a bucket. The order does not depend on it.
_SLICE_BYTES = 1 << 18  # A pass is worth its time where slices would be smaller than this.
_FEWEST_SLICES = 16
_MERGED = "merged"  # The key of the receipt that lists the parts after the last pass.
_RECORD_OVERHEAD = 48  # The bytes of memory that sorting takes for each record.
_BATCH_BYTES = 1 << 22
_ENTRY = np.dtype([("key", "<u8"), ("end", "<i8")])

# What decides the order: a seed, or an array with each input row's position in the output.
Placing = int | np.ndarray


class Keyed(NamedTuple):
    """Records, each with a uint64 key. The keys must be spread about evenly."""

    records: Records
    keys: np.ndarray


class _Range(NamedTuple):
    """Parts that hold all the records with keys from `low` to `high`, both included."""

    low: int
    high: int
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(part.data_bytes + part.items * _RECORD_OVERHEAD for part in self.parts)

    def divided(self, count: int) -> list[tuple[int, int]]:
        cuts = (
            [self.low + (self.high + 1 - self.low) * n // count for n in range(count + 1)]
            if count
            else []
        )
        return [(low, after - 1) for low, after in itertools.pairwise(cuts)]


class _Slices(NamedTuple):
    """The records with keys from `low` to `high` in `ranges[number].parts[first:after]`."""

    number: int
    first: int
    after: int
    low: int
    high: int


def random_keys(seed: int, stream: int, rows: np.ndarray) -> np.ndarray:
    """Hashes with SplitMix64's mixer. Different rows of one stream never get the same key."""
    keys = np.zeros(1, np.uint64)
    for number in (np.array([seed]), np.array([stream]), rows):
        keys = keys + (number.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        keys ^= keys >> np.uint64(31)
    return keys


def shuffled(
    job: Job,
    source: Source[Records],
    order: Placing,
    workspace: Workspace,
    receipts: Receipts,
) -> Source[Records]:
    """Runs the source, and returns one that yields the same records in the new order."""
    tasks = (
        task._replace(
            work=(task.work, _keys(order, n, task)),
            reads=None if isinstance(order, np.ndarray) else task.reads,
        )
        for n, task in enumerate(source.tasks)
    )
    read: Any = functools.partial(_read_keyed, source.read)
    keyed: Any = dataclasses.replace(source, tasks=tasks, read=read)
    return sorted_by_key(job, keyed, workspace, receipts)


def sorted_by_key(
    job: Job, source: Source[Keyed], workspace: Workspace, receipts: Receipts
) -> Source[Records]:
    """Runs the source, and returns one that yields its records in the order of their keys."""
    if not (ranges := _merged_earlier(job, source, workspace, receipts)):
        context = PartContext(workspace, source.read, SortedPartWriter)
        scattered = write_parts(job, source, context, receipts, None, "scatter").parts
        whole = _Range(0, 2**64 - 1, scattered)
        ranges = _narrowed(job, source, whole, workspace, receipts)
    # A resumed run must have the same tasks as the first, so nothing here depends on the number of
    # workers.
    buckets = [
        _Slices(number, 0, len(each.parts), *keys)
        for number, each in enumerate(ranges)
        for keys in each.divided(-(-each.size // SORTED_BYTES))
    ]
    parts = [part for each in ranges for part in each.parts]
    return dataclasses.replace(
        _slices_source(workspace, ranges, buckets).mapped(operator.itemgetter(0), Records),
        num_rows=sum(part.items for part in parts),
        num_bytes=sum(part.data_bytes for part in parts),
    )


def _narrowed(
    job: Job,
    source: Source[Keyed],
    whole: _Range,
    workspace: Workspace,
    receipts: Receipts,
) -> list[_Range]:
    """Makes as many passes as it takes for a bucket to read only a few slices."""
    buckets, most = whole.size / SORTED_BYTES, max(SORTED_BYTES // _SLICE_BYTES, _FEWEST_SLICES)
    if buckets <= most:
        return [whole]
    passes = math.ceil(math.log(buckets, most)) - 1
    ways, ranges, used = math.ceil(buckets ** (1 / (passes + 1))), [whole], list[str]()
    for number in range(passes):
        used += [part.name for each in ranges for part in each.parts]
        ranges = _merged(job, ranges, ways, f"merge{number}", workspace, receipts)
    if job.options.runner == "local":  # On Beam, a step that runs twice needs its parts again.
        saved = Receipt(identity=digest(job.state_of(None)), skipped=source.skipped.to_json())
        workspace.save_receipt(_MERGED, {**saved, "ranges": ranges, "reads": None})
        workspace.remove_parts(used)
    return ranges


def _merged(
    job: Job,
    ranges: list[_Range],
    ways: int,
    stage: str,
    workspace: Workspace,
    receipts: Receipts,
) -> list[_Range]:
    """Runs one pass, which divides each range of keys into `ways` narrower ranges.

    Each task reads one narrow range from a group of parts, and usually writes a single part.
    """
    slices, targets, narrower = [], [], []
    for number, each in enumerate(ranges):
        sizes = splits_of([each._replace(parts=[part]).size for part in each.parts])
        starts = np.unique(sizes[:-1] // (ways * SORTED_BYTES * 3 // 4), return_index=True)[1]
        for keys in each.divided(ways):
            narrower.append(_Range(*keys, []))
            for group in itertools.pairwise([*starts.tolist(), len(each.parts)]):
                slices.append(_Slices(number, *group, *keys))
                targets.append(narrower[-1])
    source = _slices_source(workspace, ranges, slices)
    context = PartContext(workspace, source.read, SortedPartWriter)
    for part in write_parts(job, source, context, receipts, None, stage)[0]:
        targets[part.task_number].parts.append(part)
    return narrower


def _merged_earlier(
    job: Job, source: Source[Keyed], workspace: Workspace, receipts: Receipts
) -> list[_Range] | None:
    saved = receipts.get(_MERGED, {})
    if saved.get("identity") != digest(job.state_of(None)):
        return None
    ranges = [_Range(low, high, [Part(*p) for p in parts]) for low, high, parts in saved["ranges"]]
    if not all(map(EarlierParts(workspace).has, (part for each in ranges for part in each.parts))):
        return None
    source.skipped.take()
    source.skipped.update(saved["skipped"])
    return ranges


def _slices_source(
    workspace: Workspace, ranges: list[_Range], slices: list[_Slices]
) -> Source[Keyed]:
    state = digest(ranges)
    tasks = [
        Task(f"bucket {n} of the shuffle", each, 1, reads=Reads((), f"{state} {each}"))
        for n, each in enumerate(slices)
    ]
    read = functools.partial(_read_slices, workspace, ranges)
    return Source(tasks, read, len(tasks), unit="bucket", label="shuffle")


def _keys(order: Placing, number: int, task: Task) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that maps row numbers within a task to the rows' keys."""
    if isinstance(order, np.ndarray):
        assert task.rows is not None
        places = order[task.rows.start : task.rows.stop].astype(np.uint64)
        return (places * np.uint64((2**64 - 1) // len(order))).take
    # If the rows' numbers in the whole input are known, the keys come from them, and so do not
    # depend on how the input was divided into tasks.
    stream, first = (number + 1, 0) if task.rows is None else (0, task.rows.start)
    return functools.partial(_seeded_keys, order, stream, first)


def _seeded_keys(seed: int, stream: int, first: int, rows: np.ndarray) -> np.ndarray:
    return random_keys(seed, stream, rows + first)


def _read_keyed(
    read: Callable[..., Iterator[Records]], work: Any, skipped: Skipped
) -> Iterator[Keyed]:
    inner, keys_of = work
    done = 0
    for records in read(inner, skipped):
        yield Keyed(records, keys_of(np.arange(done, done + len(records.sizes))))
        done += len(records.sizes)


class SortedPartWriter:
    """Holds a part's records in memory, and writes them in the order of their keys."""

    def __init__(self, file: SummingFile) -> None:
        self._file, self._data, self._rows = file, bytearray(), 0
        self._sizes, self._keys = list[np.ndarray](), list[np.ndarray]()

    def add(self, batch: Keyed) -> None:
        self._data += batch.records.data
        self._sizes.append(batch.records.sizes)
        self._keys.append(batch.keys)
        self._rows += len(batch.keys)

    @property
    def is_full(self) -> bool:
        return len(self._data) + self._rows * _RECORD_OVERHEAD >= SORTED_BYTES

    def finish(self) -> tuple[int, ...]:
        keys, sizes = np.concatenate(self._keys), np.concatenate(self._sizes)
        order = np.argsort(keys, kind="stable")
        for records in _reordered(Records(self._data, sizes), order):
            self._file.write(records.data)
        table = np.empty(self._rows, _ENTRY)
        table["key"], table["end"] = keys[order], np.cumsum(sizes[order])
        self._file.write(table.tobytes())
        return self._rows, len(self._data)


def _reordered(records: Records, order: np.ndarray) -> Iterator[Records]:
    view, splits = memoryview(records.data), splits_of(records.sizes)
    step = min(max(len(order) * _BATCH_BYTES // max(len(view), 1), 1), 1 << 14)
    for first in range(0, len(order), step):
        rows = order[first : first + step]
        bounds = zip(splits[rows].tolist(), splits[rows + 1].tolist(), strict=True)
        yield Records(b"".join([view[start:stop] for start, stop in bounds]), records.sizes[rows])


def _read_slices(
    workspace: Workspace, ranges: list[_Range], slices: _Slices, _: Skipped
) -> Iterator[Keyed]:
    data, sizes, found, own = bytearray(), [], [], ranges[slices.number]
    for part in own.parts[slices.first : slices.after]:
        url = workspace.part_url(part.name)
        with storage.reporting(url), storage.open_file(url, buffered=False) as file:
            entries, start = _entries(file, url, part, own, slices.low, slices.high)
            if len(entries):
                size = entries["end"][-1] - start
                data += read_into(file, url, start, np.empty(size, np.uint8)).data
                sizes.append(np.diff(entries["end"], prepend=start))
                found.append(entries["key"].copy())
    if found:
        order = np.argsort(keys := np.concatenate(found), kind="stable")
        for records in _reordered(Records(data, np.concatenate(sizes)), order):
            rows, order = np.split(order, [len(records.sizes)])
            yield Keyed(records, keys[rows])


def _entries(
    file: BinaryIO, url: str, part: Part, own: _Range, low: int, high: int
) -> tuple[np.ndarray, int]:
    """Returns the table's entries with keys from `low` to `high`, and where their data starts.

    The keys are spread evenly, so a key's position in a table of n entries can be predicted to
    within about sqrt(n). Only that window is read, and it is widened if it misses.
    """
    margin, width = 2 * math.isqrt(part.items) + 1, own.high + 1 - own.low
    while True:
        first = max(part.items * (low - own.low) // width - margin, 0)
        after = min(part.items * (high - own.low) // width + margin, part.items)
        window = np.empty(after - first, _ENTRY)
        read_into(file, url, part.data_bytes + first * _ENTRY.itemsize, window)
        start = int(np.searchsorted(window["key"], np.uint64(low), "left"))
        stop = int(np.searchsorted(window["key"], np.uint64(high), "right"))
        if (start > 0 or first == 0) and (stop < len(window) or after == part.items):
            return window[start:stop], int(window["end"][start - 1]) if start else 0
        margin *= 4
