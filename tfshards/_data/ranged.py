"""Reads files that TensorFlow has no file system for, by calling Python from the graph."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base.errors import Error
from tfshards._data.exiting import called_by_graph
from tfshards._data.graph import Decode, Find, traced, unless
from tfshards._format import index
from tfshards._format.index_cache import IndexCache
from tfshards._format.stored import Stored
from tfshards._storage.storage import REMOTE_THREADS

_LOADS = 8
_STREAMED_CALLS = 16
_STREAMED_BYTES = 1 << 22


def _waiting(calls: int) -> dict[str, Any]:
    return {"num_parallel_calls": calls, "deterministic": True, "use_unbounded_threadpool": True}


class RangedReader:
    """A `Reader` that fetches each run of records with one range request, and caches the index."""

    def __init__(self, datasets: Sequence[Stored], hosts: int) -> None:
        self._datasets, self._index = datasets, IndexCache(list(datasets), hosts)
        self._threads = functools.cache(
            lambda pid: concurrent.futures.ThreadPoolExecutor(REMOTE_THREADS, "tfshards")
        )

    def _for_each(self, function: Callable[..., Any], items: Iterable[Any]) -> Iterable[Any]:
        try:
            return self._threads(os.getpid()).map(function, items)
        except RuntimeError as error:  # As when Python is ending, which deserves no traceback.
            raise Error(f"Reading ahead has stopped: {error}.") from None

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        def fetch(shard: np.ndarray, page: np.ndarray) -> np.ndarray:
            first, records = int(page) * index.PAGE_ENTRIES, self._index.shards[shard][1].records
            last = min(first + index.PAGE_ENTRIES - 1, records)
            return self._index.entries(int(shard), first, last)

        width = self._datasets[0].manifest.index_width
        return _call(fetch, [shard, number], tf.int64, [None, width])

    def read(self, loads: tf.data.Dataset, find: Find, decode: Decode) -> tf.data.Dataset:
        @traced
        def read_load(*load: Any) -> Any:
            runs, rest = find(*load)
            return decode(self._records(*runs), rest)

        return loads.map(read_load, **_waiting(_LOADS))

    def _records(self, shards: tf.Tensor, starts: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
        def fetch_run(run: list[int]) -> list[memoryview]:
            data, shard = self._index.shards[run[0]]
            return data.between(shard, self._index.entries(*run)[:, index.OFFSET])[1]

        def fetch(*runs: np.ndarray) -> np.ndarray:
            fetched = self._for_each(fetch_run, np.column_stack(runs).tolist())
            return np.array([bytes(record) for run in fetched for record in run], object)

        return _call(fetch, [shards, starts, stops], tf.string, [None])

    def unchanged(self, datasets: tf.data.Dataset) -> tf.data.Dataset:
        def check(numbers: np.ndarray) -> np.ndarray:
            list(self._for_each(Stored.check_fetched, (self._datasets[n] for n in numbers)))
            return numbers

        return datasets.map(traced(lambda numbers: _call(check, [numbers], tf.int64, [None])))

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        return _streamed(self._records, self._datasets[0], runs, cycle_length)


def made_records(
    data: Stored, runs: tf.data.Dataset, cycle_length: int, size: int
) -> tf.data.Dataset:
    """Like `Reader.stream`, for a selection whose records must be made in Python."""

    def make(shard: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        base = int(data.record_splits[shard])
        batches = data.records(base + int(start), base + int(stop))
        return np.array([bytes(record) for _, batch, _ in batches for record in batch], object)

    return _streamed(
        lambda *run: _call(make, list(run), tf.string, [None]), data, runs, cycle_length
    )


def _streamed(
    records: Callable[..., tf.Tensor], data: Stored, runs: tf.data.Dataset, cycle_length: int
) -> tf.data.Dataset:
    step = max(_STREAMED_BYTES // max(data.record_bytes, 1), 1)

    @traced
    def pieces(shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        piece = traced(lambda first: (shard, first, tf.minimum(first + step, stop)))
        return tf.data.Dataset.range(start, stop, step).map(piece)

    def fetch(pieces: tf.data.Dataset) -> tf.data.Dataset:
        calls = max(_STREAMED_CALLS // cycle_length, 1)
        return pieces.map(traced(lambda *run: records(*run)), **_waiting(calls)).unbatch()

    if cycle_length == 1:  # Read ahead across runs, since a selection's runs are tiny.
        return fetch(runs.flat_map(pieces))
    return runs.interleave(traced(lambda *run: fetch(pieces(*run))), cycle_length)


def _call(
    function: Callable[..., np.ndarray], numbers: list[tf.Tensor], dtype: tf.DType, shape: list[Any]
) -> tf.Tensor:
    @called_by_graph()
    def call(*values: np.ndarray) -> tuple[np.ndarray, bytes]:
        try:
            return function(*values), b""
        except Error as error:  # TensorFlow would wrap it in pages of tracebacks.
            return np.empty(0, dtype.as_numpy_dtype), os.fsencode(str(error))

    result, problem = tf.numpy_function(call, numbers, [dtype, tf.string], stateful=False)
    return tf.ensure_shape(unless(tf.not_equal(problem, ""), [problem], result), shape)
