"""What the stages of the collater share: a batch's mentions, and random choices."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfshards._base.errors import OptionError
from tfshards._data.graph import Batch
from tfshards._memory.hashes import as_int64

DRAWS = 1 << 28  # Random draws lie below this, so that int32 has room for a priority above them.


def require(batch: Batch, names: tuple[str, ...], remedy: str) -> None:
    for name in names:
        if name not in batch:
            raise OptionError(f'The batch has no "{name}" (found: {", ".join(batch)}). {remedy}')


def int32(values: Any) -> tf.Tensor:
    return tf.cast(values, tf.int32)


def sizes(tensor: tf.Tensor) -> list[Any]:
    """Returns the size of each axis: an int if it is static, and otherwise a tensor."""
    return [tf.shape(tensor)[n] if size is None else size for n, size in enumerate(tensor.shape)]


def as_seed(seed: Any) -> tf.Tensor:
    if seed is None:
        return tf.random.uniform([2], maxval=2**62, dtype=tf.int64)
    seed = as_int64(seed, "seed")
    if seed.shape.num_elements() not in (None, 1, 2):
        raise OptionError(f"seed must be an integer or a pair of them; got the shape {seed.shape}.")
    return tf.broadcast_to(tf.reshape(seed, [-1]), [2])


def draws(seed: tf.Tensor, stream: int, shape: Any, limit: Any = DRAWS) -> tf.Tensor:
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


class Spans(NamedTuple):
    """The first and last token of every mention, as places in the flattened batch, in order."""

    starts: tf.Tensor
    ends: tf.Tensor
    covered: tf.Tensor  # `[batch, length]`: whether a token is in a mention.


def find_spans(batch: Batch) -> Spans:
    starts, ends = (int32(batch[name] != 0) for name in ("dense_span_starts", "dense_span_ends"))
    still_open = tf.cumsum(starts - ends, 1)
    is_sound = (tf.reduce_min(still_open) >= 0) & tf.reduce_all(still_open[:, -1] == 0)
    problem = "A passage's dense_span_starts and dense_span_ends do not pair up."
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_sound, data=[problem])]):
        first, last = (int32(tf.where(tf.reshape(each, [-1]))[:, 0]) for each in (starts, ends))
    return Spans(first, last, still_open + ends > 0)


def scattered(places: tf.Tensor, values: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """Adds values into zeros of `[batch, length]`, at places in the flattened batch."""
    places, values = tf.reshape(places, [-1, 1]), tf.reshape(values, [-1])
    return tf.reshape(tf.scatter_nd(places, values, [shape[0] * shape[1]]), shape)
