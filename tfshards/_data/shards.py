"""A dataset's shards as a graph sees them: runs of records, found through the index."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tfshards._data.graph import Decode, Find, Runs, int64
from tfshards._data.native import NativeReader, can_read
from tfshards._data.ops import GRAPH
from tfshards._data.ranged import RangedReader
from tfshards._format.stored import Stored
from tfshards._storage import cache_folder, storage


def split_at_shards(splits: np.ndarray | tf.Tensor, starts: tf.Tensor, stops: tf.Tensor) -> Runs:
    """Divides ranges of a whole dataset among shards that begin at `splits`. No run is empty."""
    bounds = int64(splits)
    first = GRAPH.count_to(bounds, starts) - 1
    origin, shard = GRAPH.spread(tf.maximum(GRAPH.count_to(bounds, stops - 1) - first, 0))
    shard += GRAPH.take(first, origin)
    base, end = GRAPH.take(bounds, shard), GRAPH.take(bounds, shard + 1)
    start = tf.maximum(GRAPH.take(starts, origin), base) - base
    stop = tf.minimum(GRAPH.take(stops, origin), end) - base
    kept = tf.where(start < stop)[:, 0]
    return Runs(*(GRAPH.take(column, kept) for column in (shard, start, stop)))


class Reader(Protocol):
    """Graph ops that read some datasets' shards, which are numbered one after another.

    Records are numbered from their shard's start.
    """

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        """Returns one page of a shard's index, as `[entries, width]`."""

    def read(self, loads: tf.data.Dataset, find: Find, decode: Decode) -> tf.data.Dataset:
        """Reads loads in parallel, each a few runs of records, and yields them decoded in order."""

    def unchanged(self, datasets: tf.data.Dataset) -> tf.data.Dataset:
        """Takes vectors of the datasets' numbers, and yields one element for each.

        It raises an error instead if one of those datasets has been replaced by then.
        """

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        """Interleaves the records of `(shard, start, stop)` runs.

        `size` is a good number of records for the reader to handle at once.
        """


def reader_of(datasets: Sequence[Stored], hosts: int, gcs_client: str | None) -> Reader:
    urls = [url for data in datasets for url in data.places]
    # TensorFlow's file systems would go around the disk cache.
    is_cached = cache_folder.is_wanted() and not all(map(storage.is_local, urls))
    if can_read(urls, gcs_client) and not is_cached:
        return NativeReader(datasets)
    return RangedReader(datasets, hosts)
