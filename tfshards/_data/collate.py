"""The last stage of both batch readers: static shapes, and the user's `collate`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfshards._data.graph import Batch, collate_calls, converted, int64, traced
from tfshards._data.ops import GRAPH
from tfshards._data.pipeline import Step
from tfshards._order.hashing import collate_seed
from tfshards._plan.collate import WatchedCollate, check_collate
from tfshards._plan.spans import Run

Collate = Callable[[Batch, tf.Tensor], Any]


class Collation:
    """Runs `function` on each group of `size` rows of a batch, or on the whole batch.

    `function` and `size` are the user's `collate` and `collate_size`.
    """

    def __init__(self, function: Collate | None, size: int | None, run: Run) -> None:
        self._function, self._size = function, check_collate(function, size, run)
        if function is not None and run.unweighted:
            watched = WatchedCollate(converted(function), run.unweighted, dict)
            self._function = traced(watched.__call__)
        self._rows = run.host_rows[0] if len(run.host_rows) == 1 else None
        self._offset, self._seed, self._most_rows = run.host.offset, run.seed, max(run.host_rows)

    def prepare(self, step: Step, batch: Batch) -> Any:
        """Returns one element of the dataset that `apply` takes.

        Call it in the `map` that makes the batch, which saves the pipeline a stage.
        """
        rows = GRAPH.size(step.starts)
        if self._size:
            return step.number, rows, batch
        return self._group(step.number, batch, self._offset * rows, self._rows)

    def apply(self, batches: tf.data.Dataset, batch_bytes: int) -> tf.data.Dataset:
        """Turns a dataset of the results of `prepare` into the batches that the user gets."""
        size, function = self._size, self._function
        calls = collate_calls(batch_bytes * (size or self._most_rows) // self._most_rows)

        def collated(groups: tf.data.Dataset) -> tf.data.Dataset:
            return groups.map(function, calls, deterministic=True) if function else groups

        if size is None:
            return collated(batches)

        @traced
        def groups(step: tf.Tensor, rows: tf.Tensor, batch: Batch) -> tf.data.Dataset:
            def group(row: tf.Tensor) -> Any:
                part = {name: values[row : row + size] for name, values in batch.items()}
                prepared = self._group(step, part, self._offset * rows + row, size)
                return prepared if self._rows else (rows // size, prepared)

            return tf.data.Dataset.range(int64(0), rows, size).map(traced(group))

        if self._rows:
            return collated(batches.flat_map(groups)).batch(self._rows // size, True)
        # The batch size changes within this run, so each group carries the number of groups in its
        # batch.
        counted = batches.flat_map(groups)
        if function:
            counted = counted.map(
                lambda count, pair: (count, function(*pair)), calls, deterministic=True
            )
        return counted.group_by_window(
            traced(lambda count, _: count),
            traced(lambda count, own: own.map(traced(lambda _, result: result)).batch(count)),
            window_size_func=traced(lambda count: count),
        )

    def _group(self, step: tf.Tensor, batch: Batch, first_row: tf.Tensor, rows: int | None) -> Any:
        if rows:
            batch = {name: _with_rows(values, rows) for name, values in batch.items()}
        if self._function is None:
            return batch
        return batch, tf.ensure_shape(collate_seed(GRAPH, self._seed, step, first_row), [2])


def _with_rows(values: Any, rows: int) -> Any:
    """Declares the size of the first axis."""
    if not isinstance(values, tf.RaggedTensor):
        return tf.ensure_shape(values, [rows, *values.shape[1:]])
    if (length := values.shape[1]) is not None:
        inner = _with_rows(values.values, rows * length)
        return tf.RaggedTensor.from_uniform_row_length(inner, length, nrows=rows, validate=False)
    splits = tf.ensure_shape(values.row_splits, [rows + 1])
    return tf.RaggedTensor.from_row_splits(values.values, splits, validate=False)
