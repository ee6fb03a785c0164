"""Reads files that TensorFlow has no file system for, by calling fsspec from the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import Decode, Find, traced
from tfshards._format import index
from tfshards._format.stored import Stored

_CALLS = 32  # They wait for the network, so their number has nothing to do with the cores.
_STREAMED_CALLS = 16
_STREAMED_BYTES = 1 << 22


def _waiting(calls: int) -> dict[str, Any]:
    return {"num_parallel_calls": calls, "deterministic": True, "use_unbounded_threadpool": True}


class RangedReader:
    """A run of records costs two requests: one to the index, and one for just its bytes."""

    load_bytes = 1  # Each run then has a call of its own, and they wait together.

    def __init__(self, datasets: Sequence[Stored]) -> None:
        self._first = datasets[0]
        self._shards = [(data, n) for data in datasets for n in range(len(data.manifest.shards))]

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        def fetch(shard_number: np.ndarray, page: np.ndarray) -> np.ndarray:
            data, own = self._shards[shard_number]
            shard, first = data.manifest.shards[own], int(page) * index.PAGE_ENTRIES
            return data.entries(shard, first, min(first + index.PAGE_ENTRIES - 1, shard.records))

        return _call(fetch, [shard, number], tf.int64, [None, self._first.manifest.index_width])

    def read(self, loads: tf.data.Dataset, find: Find, decode: Decode) -> tf.data.Dataset:
        @traced
        def read_load(*load: Any) -> Any:
            runs, rest = find(*load)
            return decode(self._records(*runs), rest)

        return loads.map(read_load, **_waiting(_CALLS))

    def _records(self, shards: tf.Tensor, starts: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
        def fetch(*runs: np.ndarray) -> np.ndarray:
            records: list[bytes] = []
            for shard, start, stop in np.column_stack(runs).tolist():
                data, own = self._shards[shard]
                base = int(data.record_splits[own])
                for _, batch, _ in data.records(base + start, base + stop):
                    records += map(bytes, batch)
            return np.array(records, object)

        return _call(fetch, [shards, starts, stops], tf.string, [None])

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        step = max(_STREAMED_BYTES // max(self._first.record_bytes, 1), 1)

        @traced
        def pieces(shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            piece = traced(lambda first: (shard, first, tf.minimum(first + step, stop)))
            return tf.data.Dataset.range(start, stop, step).map(piece)

        def fetch(pieces: tf.data.Dataset) -> tf.data.Dataset:
            calls = max(_STREAMED_CALLS // cycle_length, 1)
            return pieces.map(traced(lambda *run: self._records(*run)), **_waiting(calls)).unbatch()

        if cycle_length == 1:  # Reads ahead across runs, which in a query's result are tiny.
            return fetch(runs.flat_map(pieces))
        return runs.interleave(traced(lambda *run: fetch(pieces(*run))), cycle_length)


def _call(
    function: Callable[..., np.ndarray], numbers: list[tf.Tensor], dtype: tf.DType, shape: list[Any]
) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(function, numbers, dtype, stateful=False), shape)
