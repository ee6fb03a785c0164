"""A dataset's shards as a graph sees them: runs of records, found through the index."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._data.graph import int64
from tfshards._data.native import NativeReader, can_read
from tfshards._data.ranged import RangedReader
from tfshards._format import storage
from tfshards._format.stored import Stored


class Runs(NamedTuple):
    """Stretches of the shards, as vectors. `start` and `stop` count from the shard's start.

    Attributes:
        origin: The number of the range that a run is a part of.
    """

    shard: Any
    start: Any
    stop: Any
    origin: Any


def split_at_shards(splits: np.ndarray, starts: tf.Tensor, stops: tf.Tensor) -> Runs:
    """Divides ranges of a whole dataset among shards that begin at `splits`. No run is empty."""
    bounds = int64(splits)
    first = tf.searchsorted(bounds, starts, "right", tf.int64) - 1
    after = tf.maximum(tf.searchsorted(bounds, stops, "left", tf.int64), first)
    shards = tf.ragged.range(first, after)
    shard, origin = shards.values, shards.value_rowids()
    base, end = tf.gather(bounds, shard), tf.gather(bounds, shard + 1)
    start = tf.maximum(tf.gather(starts, origin), base) - base
    stop = tf.minimum(tf.gather(stops, origin), end) - base
    kept = tf.where(start < stop)[:, 0]
    return Runs(*(tf.gather(column, kept) for column in (shard, start, stop, origin)))


class Reader(Protocol):
    """Graph ops that read a dataset's files. Records are numbered from their shard's start.

    Attributes:
        parallel: The arguments for a `Dataset.map` that calls `read`.
    """

    parallel: dict[str, Any]

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        """Returns one page of a shard's index, as `[entries, width]`."""

    def read(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        """Returns a few records as one vector."""

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        """Interleaves the records of `(shard, start, stop)` runs. `size` of them suit a batch."""


class Shards(Stored):
    """An open dataset, whose files are all there and of the right size."""

    def __init__(self, path: storage.PathLike) -> None:
        super().__init__(path)
        self.check_sizes()
        if self.manifest.adopted:
            self._mention_other_files()
        files = [self.url(shard.name) for shard in self.manifest.shards]
        indexes = [self.url(shard.index) for shard in self.manifest.shards]
        self.reader: Reader = (
            NativeReader(self, files, indexes) if can_read(files + indexes) else RangedReader(self)
        )

    def _mention_other_files(self) -> None:
        listed = {shard.name for shard in self.manifest.shards}
        others = sorted(n for n in storage.sizes(self.path) if ".tfrec" in n and n not in listed)
        if others:
            log.warning(
                f"{self.path} has {len(others):,} TFRecord files that were not adopted, such as "
                f"{others[0]}. They are not read."
            )
