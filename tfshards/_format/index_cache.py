"""Index entries that a reader keeps, so that most runs of records cost it one read and not two."""

import bisect
import functools
import threading

import numpy as np

from tfshards._format import index
from tfshards._format.stored import Stored

_WHOLE_BYTES = 1 << 26
_PAGES_AT_ONCE = 1 << 10
_KEPT_PARTS = 1 << 14
_LOCKS = 1 << 8


class IndexCache:
    """Reads the indexes of some datasets, whose shards are numbered one after another.

    Indexes that are small compared with a host's share of the data are read in large parts, which
    all fit in memory. Larger indexes are read a page at a time.
    """

    def __init__(self, datasets: list[Stored], hosts: int) -> None:
        self.shards = [(data, shard) for data in datasets for shard in data.manifest.shards]
        size = sum(data.num_records * data.manifest.index_width * 8 for data in datasets)
        is_small = size <= min(_WHOLE_BYTES, sum(data.size for data in datasets) // hosts // 32)
        self._entries = index.PAGE_ENTRIES * (_PAGES_AT_ONCE if is_small else 1)
        self._kept = functools.lru_cache(_KEPT_PARTS)(self._read_part)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def _part(self, number: int, part: int) -> np.ndarray:
        # Threads that want the same part wait, so that it is read once.
        with self._locks[(number * 31 + part) % _LOCKS]:
            return self._kept(number, part)

    def _read_part(self, number: int, part: int) -> np.ndarray:
        (data, shard), first = self.shards[number], part * self._entries
        return data.entries(shard, first, min(first + self._entries - 1, shard.records))

    def entries(self, shard: int, first: int, last: int) -> np.ndarray:
        """Returns the entries of records `first` to `last`, both included."""
        low, high = first // self._entries, last // self._entries
        if high > low + 1:
            return self.shards[shard][0].entries(self.shards[shard][1], first, last)
        found = self._part(shard, low)
        if high > low:
            found = np.concatenate([found, self._part(shard, high)])
        return found[first - low * self._entries :][: last + 1 - first]

    def record_at(self, shard: int, token: int) -> int:
        """Returns the record of a shard that holds a token."""
        data, about = self.shards[shard]
        if size := data.manifest.record_tokens:
            return token // size
        later = range(1, about.records // self._entries + 1)
        part = bisect.bisect(later, token, key=lambda n: self._part(shard, n)[0, index.TOKENS])
        starts = self._part(shard, part)[:, index.TOKENS]
        return part * self._entries + int(np.searchsorted(starts, token, "right")) - 1
