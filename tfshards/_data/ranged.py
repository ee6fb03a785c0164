"""Reads files that TensorFlow has no file system for, by calling fsspec from the graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import traced
from tfshards._format import index
from tfshards._format.stored import Stored

_CALLS = 32  # They wait for the network, so their number has nothing to do with the cores.
_STREAMED_CALLS = 16
_STREAMED_BYTES = 1 << 22


def _waiting(calls: int) -> dict[str, Any]:
    return {"num_parallel_calls": calls, "deterministic": True, "use_unbounded_threadpool": True}


class RangedReader:
    """A run of records costs two requests: one to the index, and one for just its bytes."""

    parallel = _waiting(_CALLS)

    def __init__(self, data: Stored) -> None:
        self._data = data

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        def fetch(shard_number: int, page: int) -> np.ndarray:
            shard, first = self._data.manifest.shards[shard_number], page * index.PAGE_ENTRIES
            return self._data.entries(
                shard, first, min(first + index.PAGE_ENTRIES - 1, shard.records)
            )

        return _call(fetch, [shard, number], tf.int64, [None, self._data.manifest.index_width])

    def read(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        def fetch(shard: int, start: int, stop: int) -> np.ndarray:
            base = int(self._data.record_splits[shard])
            batches = self._data.records(base + start, base + stop)
            return np.array([bytes(each) for _, batch, _ in batches for each in batch], object)

        return _call(fetch, [shard, start, stop], tf.string, [None])

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        step = max(_STREAMED_BYTES // max(self._data.record_bytes, 1), 1)

        @traced
        def pieces(shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            piece = traced(lambda first: (shard, first, tf.minimum(first + step, stop)))
            return tf.data.Dataset.range(start, stop, step).map(piece)

        def fetch(pieces: tf.data.Dataset) -> tf.data.Dataset:
            calls = max(_STREAMED_CALLS // cycle_length, 1)
            return pieces.map(traced(lambda *run: self.read(*run)), **_waiting(calls)).unbatch()

        if cycle_length == 1:  # Reads ahead across runs, which in a query's result are tiny.
            return fetch(runs.flat_map(pieces))
        return runs.interleave(traced(lambda *run: fetch(pieces(*run))), cycle_length)


def _call(
    function: Callable[..., np.ndarray], numbers: list[tf.Tensor], dtype: tf.DType, shape: list[Any]
) -> tf.Tensor:
    result = tf.numpy_function(
        lambda *values: function(*map(int, values)), numbers, dtype, stateful=False
    )
    return tf.ensure_shape(result, shape)
