"""What masking is written in, as graph ops. `array_ops` gives the same results in numpy."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfshards._base.errors import OptionError
from tfshards._collaters import array_ops

array, arange, concatenate, where, cast = (
    tf.convert_to_tensor,
    tf.range,
    tf.concat,
    tf.where,
    tf.cast,
)


def is_among(ids: tf.Tensor, others: Collection[int]) -> tf.Tensor:
    return tf.reduce_any(ids[..., None] == tf.constant(others, ids.dtype), -1)


def sizes(tensor: tf.Tensor) -> list[Any]:
    """Returns the size of each axis: an int if it is static, and otherwise a tensor."""
    return [tf.shape(tensor)[n] if size is None else size for n, size in enumerate(tensor.shape)]


def take(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Returns the values at places in the flattened batch."""
    return tf.gather(tf.reshape(values, [-1]), places)


def count(flags: tf.Tensor) -> tf.Tensor:
    """Returns `[batch, 1]`: how many flags are set in each row."""
    return tf.reduce_sum(tf.cast(flags, tf.int32), 1, keepdims=True)


def as_seed(seed: Any) -> tf.Tensor:
    """Returns a pair of int64 values, from one or two integers, or at random for None."""
    if seed is None:
        return tf.random.uniform([2], maxval=2**62, dtype=tf.int64)
    if not any(map(tf.is_tensor, tf.nest.flatten(seed))):
        return tf.constant(array_ops.as_seed(seed))
    seed = tf.convert_to_tensor(seed)
    if not seed.dtype.is_integer or seed.shape.num_elements() not in (None, 1, 2):
        raise OptionError(
            f"seed must be an integer or a pair of them; got {seed.dtype.name} of the shape "
            f"{seed.shape}."
        )
    return tf.broadcast_to(tf.reshape(tf.cast(seed, tf.int64), [-1]), [2])


def draws(seed: tf.Tensor, stream: int, shape: Any, limit: Any) -> tf.Tensor:
    """Returns random int32 values below `limit`. Each use of one seed needs its own `stream`."""
    return tf.random.stateless_uniform(shape, tf.add(seed, [0, stream << 32]), 0, limit, tf.int32)


def best(scores: tf.Tensor, count: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the `count` highest scores on the last axis, and their indices.

    If there are too few scores, the rest are -1.
    """
    if not (isinstance(count, int) and count <= (scores.shape[-1] or 0)):
        padding = [[0, 0]] * (scores.shape.rank - 1) + [[0, count]]
        scores = tf.pad(scores, padding, constant_values=-1)
    return tuple(tf.math.top_k(scores, count))


def scattered(places: tf.Tensor, values: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """Adds values into zeros of `[batch, length]`, at places in the flattened batch."""
    places, values = tf.reshape(places, [-1, 1]), tf.reshape(values, [-1])
    return tf.reshape(tf.scatter_nd(places, values, [shape[0] * shape[1]]), shape)
