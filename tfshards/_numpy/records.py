"""Runs of records from a group's shards."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import index
from tfshards._format.columns import locate, splits_of
from tfshards._format.fetching import fetch, runs_of
from tfshards._format.index_cache import IndexCache
from tfshards._plan.groups import Group


class RecordRun(NamedTuple):
    """Consecutive records of one shard.

    Attributes:
        start: The token or row of the group at which the records begin.
        payloads: The records' contents, which have passed their checksums.
        entries: The records' index entries, and the entry after the last one.
        url: The shard's URL.
    """

    start: int
    payloads: list[memoryview]
    entries: np.ndarray
    url: str


class Records:
    def __init__(self, group: Group, hosts: int) -> None:
        self._group, self._splits = group, group.splits.tolist()
        self._index = IndexCache(group.stored, hosts)
        self._record_splits = splits_of([data.num_records for data in group.stored])

    def scattered(self, records: np.ndarray) -> list[bytes]:
        """Returns the payloads of the records with some ascending numbers.

        On a disk this is far quicker than `holding` for each of many short runs.
        """
        payloads, (datasets, inside) = list[bytes](), locate(self._record_splits, records)
        for own in runs_of(datasets):
            for fetched in fetch(self._group.stored[datasets[own.start]], inside[own]):
                payloads += fetched.payloads
        return payloads

    def holding(self, low: int, high: int) -> Iterator[RecordRun]:
        """Yields the records that hold the tokens or rows from `low` up to `high`."""
        each, high = self._group.manifest.samples_per_record, min(high, self._splits[-1])
        while low < high:
            number = bisect.bisect_right(self._splits, low) - 1
            base, stop = self._splits[number], min(high, self._splits[number + 1])
            ends = low - base, stop - 1 - base
            if self._group.has_tokens:
                first, last = (self._index.record_at(number, token) for token in ends)
            else:
                first, last = (row // each for row in ends)
            entries = self._index.entries(number, first, last + 1)
            data, shard = self._index.shards[number]
            start = int(entries[0, index.TOKENS]) if self._group.has_tokens else first * each
            if self._group.has_tokens and (start > ends[0] or entries[-1, index.TOKENS] <= ends[1]):
                raise DatasetError(f"{data.path} differs from its manifest. Run `tfshards verify`.")
            _, payloads, url = data.between(shard, entries[:, index.OFFSET])
            yield RecordRun(base + start, payloads, entries, url)
            low = stop
