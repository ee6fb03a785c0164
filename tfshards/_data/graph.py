"""Small things that every pipeline here needs."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])
Batch = dict[str, Any]


class Runs(NamedTuple):
    """Stretches of the shards, as vectors. `start` and `stop` count from the shard's start."""

    shard: Any
    start: Any
    stop: Any


Find = Callable[..., tuple[Runs, Any]]  # Gives a load's records, and tensors to hand to `Decode`.
Decode = Callable[[tf.Tensor, Any], Any]  # Takes those records as a vector, and those tensors.

# AUTOTUNE starts each new stage at one call, and a round is over before it has raised that.
_CALLS = 8  # Faster than 2 or 4, even on two cores.
_BYTES_UNDER_WAY = 1 << 26
PARALLEL: dict[str, Any] = {"num_parallel_calls": _CALLS, "deterministic": True}


def parallel_for(result_bytes: int) -> dict[str, Any]:
    """Like `PARALLEL`, with fewer calls where their results are large."""
    calls = min(max(_BYTES_UNDER_WAY // max(result_bytes, 1), 1), _CALLS)
    return {**PARALLEL, "num_parallel_calls": calls}


def traced(function: Function) -> Function:
    """Marks a function as plain graph ops. AutoGraph would take seconds to find that out."""
    return tf.autograph.experimental.do_not_convert(function)


def int64(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(value, tf.int64)


def unless(has_failed: tf.Tensor, message: list[Any], value: tf.Tensor) -> tf.Tensor:
    """Returns a value, or raises an error with the words of a message."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=~has_failed, data=message)]):
        return tf.identity(value)


def paths(urls: Iterable[str]) -> tf.Tensor:
    """A file's name need not be UTF-8."""
    return tf.constant(list(map(os.fsencode, urls)), tf.string)


def for_this_host(dataset: tf.data.Dataset, cardinality: int | None) -> tf.data.Dataset:
    """Declares a pipeline's length, and that `tf.distribute` must not divide it again."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Modelling the many short-lived stages here costs a fifth of the speed.
    options.autotune.enabled = False
    # They find nothing to improve here, and take a third of a second for each iterator.
    options.experimental_optimization.apply_default_optimizations = False
    if cardinality is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    return dataset.with_options(options)
