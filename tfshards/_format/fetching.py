"""Fetching many scattered records by their numbers, in few reads and few round trips.

Every round is one call of `read_pieces`: first the pages of the indexes, and then the records.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import framing, index
from tfshards._format.columns import locate, splits_of
from tfshards._format.manifest import Shard
from tfshards._format.stored import REMEDY, Stored, read_bytes
from tfshards._storage import storage

# Reading through a gap of this size is cheaper than another read.
NEAR_BYTES, _LOCAL_NEAR_BYTES = 1 << 16, 1 << 12
_LONGEST_READ_BYTES = 1 << 22
_LEAST_RECORD_BYTES = 128  # What a smaller record counts for in the size of a batch.
_RECORDS_AT_ONCE = 1 << 16
_INDEXES_AT_ONCE = 1 << 8

Parsed = TypeVar("Parsed")


class Fetched(NamedTuple):
    """Some records that have passed their checksums.

    Attributes:
        payloads: Their contents.
        entries: Their index entries. Tokens and documents count from the start of the dataset.
        name: Their shard's URL, or the dataset's if they come from several shards.
    """

    payloads: list[bytes]
    entries: np.ndarray
    name: str


def fetch(data: Stored, records: np.ndarray) -> Iterator[Fetched]:
    """Yields the records with some numbers, in batches. The numbers ascend, with none repeated."""
    for first in range(0, len(records), _RECORDS_AT_ONCE):
        shards, inside = locate(data.record_splits, records[first : first + _RECORDS_AT_ONCE])
        entries, stops = _entries(data, shards, inside)
        starts = entries[:, index.OFFSET]
        before = splits_of(np.maximum(stops - starts, _LEAST_RECORD_BYTES))[:-1]
        url = data.url(data.manifest.shards[shards[0]].name)
        for own in runs_of(before // read_bytes(url)):
            places = shards[own], starts[own], stops[own]
            payloads = _read_framed(data, lambda shard: shard.name, *places)
            data.check_fetched()
            low, high = (data.manifest.shards[number] for number in shards[own][[0, -1]])
            yield Fetched(payloads, entries[own], data.url(low.name) if low is high else data.path)


def runs_of(values: Any) -> list[slice]:
    """Divides an ascending list or array into runs of equal values.

    >>> runs_of([4, 4, 7])
    [slice(0, 2, None), slice(2, 3, None)]
    """
    runs, start = list[slice](), 0
    while start < len(values):
        runs.append(slice(start, bisect.bisect_right(values, values[start], start)))
        start = runs[-1].stop
    return runs


def records_holding(data: Stored, column: int, numbers: np.ndarray) -> np.ndarray:
    """Returns the record that holds each of some ascending tokens, or starts of documents."""
    splits = data.token_splits if column == index.TOKENS else data.document_splits
    shards, inside = locate(splits, numbers)
    records = data.record_splits[shards]
    for own, entries in _whole_indexes(data, shards):
        records[own] += entries[:, column].searchsorted(inside[own], "right") - 1
    return records


def _whole_indexes(data: Stored, shards: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    runs = runs_of(shards)
    for first in range(0, len(runs), _INDEXES_AT_ONCE):
        some = runs[first : first + _INDEXES_AT_ONCE]
        yield from zip(some, data.whole_indexes([int(shards[r.start]) for r in some]), strict=True)


def _entries(data: Stored, shards: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index entries of some records, and the byte at which each record ends."""
    if data.manifest.kind == "rows":
        offsets = _offsets(data, shards.repeat(2), np.stack([inside, inside + 1], 1).ravel())
        return offsets[::2, None], offsets[1::2]
    # The index of a shard of tokens is small, and finding a token has usually read it already.
    entries, stops = np.empty((len(inside), 3), np.int64), np.empty(len(inside), np.int64)
    for own, whole in _whole_indexes(data, shards):
        entries[own], stops[own] = whole[inside[own]], whole[inside[own] + 1, index.OFFSET]
    entries[:, index.TOKENS] += data.token_splits[shards]
    entries[:, index.DOCUMENTS] += data.document_splits[shards]
    return entries, stops


def _offsets(data: Stored, shards: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Reads some entries from the indexes of a dataset of rows."""
    pages, places = np.divmod(inside, index.PAGE_ENTRIES)
    is_new = np.ones(len(pages), bool)
    is_new[1:] = (pages[1:] != pages[:-1]) | (shards[1:] != shards[:-1])
    firsts, ranks = np.flatnonzero(is_new), is_new.cumsum() - 1
    starts, size = pages[firsts] * index.page_bytes(1), index.page_bytes(1)
    ends = index.file_bytes(np.diff(data.record_splits)[shards[firsts]], 1)
    stops = np.minimum(starts + size, ends)
    found = _read_framed(data, lambda shard: shard.index, shards[firsts], starts, stops)
    splits = splits_of((stops - starts - framing.FRAMING_BYTES) // 8)
    return np.frombuffer(b"".join(found), "<i8")[splits[ranks] + places]


def _read_framed(
    data: Stored,
    name_of: Callable[[Shard], str],
    shards: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> list[bytes]:
    def payloads(block: bytes, lows: Any, highs: Any, url: str, own: slice) -> list[bytes]:
        if (found := framing.payloads_at(block, lows, highs)) is None:
            for low, high, start in zip(lows, highs, starts[own].tolist(), strict=True):
                framing.unframe(block[low:high], url, start)  # It says where the damage lies.
            raise DatasetError(f"{url} does not hold the records that its index lists. {REMEDY}")
        return found

    return read_pieces(data, name_of, shards, starts, stops, payloads)


def read_pieces(
    data: Stored,
    name_of: Callable[[Shard], str],
    shards: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    parse: Callable[[bytes, np.ndarray, np.ndarray, str, slice], list[Parsed]],
) -> list[Parsed]:
    """Reads ranges of bytes, in stored order, from one kind of file of some shards.

    Neighbouring ranges are read together, and a store gets the reads side by side. `parse` checks
    and converts some pieces of one file. It gets a block of bytes, where the pieces start and stop
    in it, the file's URL, and which of the ranges they are.
    """
    if not len(shards):
        return []
    listed = data.manifest.shards
    files = runs_of(shards)
    urls = {n: data.url(name_of(listed[n])) for n in (int(shards[own.start]) for own in files)}
    remote = next((url for url in urls.values() if not storage.is_local(url)), "")
    begins = np.ones(len(starts), bool)
    begins[1:] = (
        (shards[1:] != shards[:-1])
        | (starts[1:] - stops[:-1] > (NEAR_BYTES if remote else _LOCAL_NEAR_BYTES))
        | (starts[1:] // _LONGEST_READ_BYTES != starts[:-1] // _LONGEST_READ_BYTES)
    )
    firsts, reads = begins.nonzero()[0], begins.cumsum() - 1
    lows, highs = np.minimum.reduceat(starts, firsts), np.maximum.reduceat(stops, firsts)
    ranges = list(zip(lows.tolist(), highs.tolist(), strict=True))
    befores = splits_of(highs - lows)
    shifts = (befores[:-1] - lows)[reads]  # From a file to all the reads, end to end.

    def read_some(own: slice) -> list[Parsed]:
        number, first = int(shards[own.start]), reads[own.start]
        url, wanted = urls[number], ranges[first : reads[own.stop - 1] + 1]
        with data.reading(), data.files.fetching(listed[number].crc32c) as read:
            blocks = [read(url, *wanted[0])] if remote else storage.read_local(url, wanted)
            if sum(map(len, blocks)) != sum(high - low for low, high in wanted):
                raise DatasetError(f"{url} is cut short. {REMEDY}")
            shift = shifts[own] - befores[first]
            return parse(b"".join(blocks), starts[own] + shift, stops[own] + shift, url, own)

    # A local file is opened once for all its reads.
    groups = runs_of(reads) if remote else files
    found = storage.for_each(read_some, groups, remote if len(groups) > 1 else "")
    return list(itertools.chain.from_iterable(found))
