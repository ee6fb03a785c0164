"""Pads the fields of the `tf.data` readers, which are ragged tensors."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfshards._collaters.array_rows import TOO_LONG


class GraphRows:
    def __init__(self, name: str, rows: tf.RaggedTensor) -> None:
        self._name, self._rows, self.dtype = name, rows, rows.dtype.name

    def padded(self, value: int, multiple: int, length: int | None) -> tuple[Any, Any]:
        rows, free = self._rows, self._rows.ragged_rank
        lengths, flat = rows.nested_row_lengths()[-1], rows.flat_values
        longest = tf.maximum(tf.reduce_max(lengths), 1)
        width = tf.constant(length, tf.int64) if length else -(-longest // multiple) * multiple
        problem = [f'A row of "{self._name}" has the length', longest, TOO_LONG]
        with tf.control_dependencies([tf.raw_ops.Assert(condition=longest <= width, data=problem)]):
            mask = tf.range(width) < lengths[:, None]
        # `to_tensor` lacks some dtypes, and gathering has them all. The padding comes first.
        padding = tf.cast(tf.fill([1, *flat.shape[1:]], tf.constant(value, tf.int64)), flat.dtype)
        places = tf.cumsum(lengths, exclusive=True)[:, None] + tf.range(1, width + 1)
        values = tf.gather(tf.concat([padding, flat], 0), tf.where(mask, places, 0))
        shape = [rows.nrows(), *rows.shape[1:free], width]
        values, mask = tf.reshape(values, [*shape, *flat.shape[1:]]), tf.reshape(mask, shape)
        static = rows.shape[:free].concatenate([length])
        return tf.ensure_shape(values, static + flat.shape[1:]), tf.ensure_shape(mask, static)

    def blanked(self, padded: Any, weights: Any, value: int) -> Any:
        is_kept = tf.reshape(tf.not_equal(weights, 0), [-1] + [1] * (padded.shape.rank - 1))
        blank = tf.cast(tf.constant(value, tf.int64), padded.dtype)
        return tf.ensure_shape(tf.where(is_kept, padded, blank), padded.shape)


def uneven_fields(batch: Mapping[str, Any]) -> dict[str, GraphRows]:
    return {
        name: GraphRows(name, rows)
        for name, rows in batch.items()
        if isinstance(rows, tf.RaggedTensor) and rows.dtype != tf.string
    }
