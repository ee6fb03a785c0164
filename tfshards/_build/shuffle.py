"""A global shuffle of byte strings, in bounded memory.

Every record gets a random 64-bit key, and the result is the order of the keys. First each task
writes its records as parts sorted by key, whose table has each record's key and end. Then each
**bucket**, a range of keys, gathers its slice of every part and sorts that. The buckets are the
tasks of a new source, so the rest of the write path does not know about shuffling.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfshards._build.job import Job
from tfshards._build.parts import Context, Part, read_into
from tfshards._build.schedule import write_parts
from tfshards._build.workspace import Receipt, Workspace
from tfshards._format import storage
from tfshards._format.columns import splits_of
from tfshards._format.framing import Records
from tfshards._format.shard import SummingFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Source, Task

SORTED_BYTES = 1 << 26  # Of a part or a bucket. The order does not depend on it.
_RECORD_OVERHEAD = 48  # What sorting takes for each record.
_BATCH_BYTES = 1 << 22
_ENTRY = np.dtype([("key", "<u8"), ("end", "<i8")])

# A seed, or else the place in the output of every row of the input.
Order = int | np.ndarray


class _Keyed(NamedTuple):
    records: Records
    keys: np.ndarray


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
    order: Order,
    workspace: Workspace,
    receipts: dict[str, Receipt],
) -> Source[Records]:
    """Runs the source, and returns one that yields the same records in the new order."""
    tasks = (
        task._replace(work=(task.work, _keys(order, n, task)))
        for n, task in enumerate(source.tasks)
    )
    context = Context(workspace, functools.partial(_read_keyed, source.read), _fill_sorted)
    parts, _ = write_parts(
        job, dataclasses.replace(source, tasks=tasks), context, receipts, None, "scatter"
    )
    size = sum(part.data_bytes + part.items * _RECORD_OVERHEAD for part in parts)
    count = -(-size // SORTED_BYTES)
    # The work of a resumed run must be that of the first, so nothing here depends on the workers.
    buckets = [
        Task(f"bucket {n} of the shuffle", (2**64 * n // count, 2**64 * (n + 1) // count - 1), 1)
        for n in range(count)
    ]
    return Source(
        buckets,
        functools.partial(_read_bucket, workspace, parts),
        count,
        unit="bucket",
        label="shuffle",
        num_rows=sum(part.items for part in parts),
        num_bytes=sum(part.data_bytes for part in parts),
    )


def _keys(order: Order, number: int, task: Task) -> Callable[[np.ndarray], np.ndarray]:
    """Returns what gives the keys of a task's rows, from their numbers within the task."""
    if isinstance(order, np.ndarray):
        assert task.rows is not None
        places = order[task.rows.start : task.rows.stop].astype(np.uint64)
        return (places * np.uint64((2**64 - 1) // len(order))).take
    # Where the rows' numbers in the whole input are known, the tasks' sizes do not matter.
    stream, first = (number + 1, 0) if task.rows is None else (0, task.rows.start)
    return functools.partial(_seeded_keys, order, stream, first)


def _seeded_keys(seed: int, stream: int, first: int, rows: np.ndarray) -> np.ndarray:
    return random_keys(seed, stream, rows + first)


def _read_keyed(
    read: Callable[..., Iterator[Records]], work: Any, skipped: Skipped
) -> Iterator[_Keyed]:
    inner, keys_of = work
    done = 0
    for records in read(inner, skipped):
        yield _Keyed(records, keys_of(np.arange(done, done + len(records.sizes))))
        done += len(records.sizes)


def _fill_sorted(file: SummingFile, first: _Keyed, rest: Iterator[_Keyed]) -> tuple[int, ...]:
    data, sizes, keys, rows = bytearray(), [], [], 0
    batch: _Keyed | None = first
    while batch is not None:
        data += batch.records.data
        sizes.append(batch.records.sizes)
        keys.append(batch.keys)
        rows += len(batch.keys)
        batch = next(rest, None) if len(data) + rows * _RECORD_OVERHEAD < SORTED_BYTES else None
    all_keys, all_sizes = np.concatenate(keys), np.concatenate(sizes)
    order = np.argsort(all_keys, kind="stable")
    for records in _reordered(Records(data, all_sizes), order):
        file.write(records.data)
    table = np.empty(rows, _ENTRY)
    table["key"], table["end"] = all_keys[order], np.cumsum(all_sizes[order])
    file.write(table.tobytes())
    return rows, len(data)


def _reordered(records: Records, order: np.ndarray) -> Iterator[Records]:
    view, splits = memoryview(records.data), splits_of(records.sizes)
    step = min(max(len(order) * _BATCH_BYTES // max(len(view), 1), 1), 1 << 14)
    for first in range(0, len(order), step):
        rows = order[first : first + step]
        bounds = zip(splits[rows].tolist(), splits[rows + 1].tolist(), strict=True)
        yield Records(b"".join([view[start:stop] for start, stop in bounds]), records.sizes[rows])


def _read_bucket(
    workspace: Workspace, parts: list[Part], keys: tuple[int, int], _: Skipped
) -> Iterator[Records]:
    data, sizes, found = bytearray(), [], []
    for part in parts:
        url = workspace.part_url(part.name)
        with storage.reporting(url), storage.open_file(url, buffered=False) as file:
            entries, start = _entries(file, url, part, *keys)
            if len(entries):
                data += read_into(
                    file, url, start, np.empty(entries["end"][-1] - start, np.uint8)
                ).data
                sizes.append(np.diff(entries["end"], prepend=start))
                found.append(entries["key"].copy())
    if found:
        order = np.argsort(np.concatenate(found), kind="stable")
        yield from _reordered(Records(data, np.concatenate(sizes)), order)


def _entries(file: BinaryIO, url: str, part: Part, low: int, high: int) -> tuple[np.ndarray, int]:
    """Returns the table's entries with keys from `low` to `high`, and where their data starts.

    The keys are spread evenly, so their place is known to within about the root of their number.
    """
    margin = 2 * math.isqrt(part.items) + 1
    while True:
        first = max((part.items * low >> 64) - margin, 0)
        after = min((part.items * high >> 64) + margin, part.items)
        window = np.empty(after - first, _ENTRY)
        read_into(file, url, part.data_bytes + first * _ENTRY.itemsize, window)
        start = int(np.searchsorted(window["key"], np.uint64(low), "left"))
        stop = int(np.searchsorted(window["key"], np.uint64(high), "right"))
        if (start > 0 or first == 0) and (stop < len(window) or after == part.items):
            return window[start:stop], int(window["end"][start - 1]) if start else 0
        margin *= 4
