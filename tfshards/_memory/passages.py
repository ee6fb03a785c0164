"""What the stages of the collater share: a batch's mentions."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfshards._base.errors import OptionError
from tfshards._data.graph import Batch


def require(batch: Batch, names: tuple[str, ...], remedy: str) -> None:
    for name in names:
        if name not in batch:
            raise OptionError(f'The batch has no "{name}" (found: {", ".join(batch)}). {remedy}')


def int32(values: Any) -> tf.Tensor:
    return tf.cast(values, tf.int32)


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
