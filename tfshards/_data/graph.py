"""Small things that every pipeline here needs."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

Function = TypeVar("Function", bound=Callable[..., Any])
Batch = dict[str, Any]


class Runs(NamedTuple):
    """Ranges within shards, as vectors. `start` and `stop` count from each shard's start."""

    shard: Any
    start: Any
    stop: Any


# Takes a load (some runs that are decoded together), and returns the runs of records to read and
# the tensors that `Decode` will need.
Find = Callable[..., tuple[Runs, Any]]
# Takes the records that were read, as a vector, and the tensors that `Find` returned.
Decode = Callable[[tf.Tensor, Any], Any]

# AUTOTUNE starts each new stage at one parallel call, and the stages here end before it has raised
# that number. So the number is fixed.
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
    """Returns `value`, unless `has_failed` is true, which raises an error with `message`."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=~has_failed, data=message)]):
        return tf.identity(value)


def paths(urls: Iterable[str]) -> tf.Tensor:
    """Returns the paths as a tensor of bytes, since a file's name need not be UTF-8."""
    return tf.constant(list(map(os.fsencode, urls)), tf.string)


def for_this_host(dataset: tf.data.Dataset, cardinality: int | None) -> tf.data.Dataset:
    """Declares a pipeline's length, and that `tf.distribute` must not divide it again."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Autotuning the many short-lived stages here would cost a fifth of the speed.
    options.autotune.enabled = False
    # The default optimizations improve nothing here, and take a third of a second per iterator.
    options.experimental_optimization.apply_default_optimizations = False
    if cardinality is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    if cardinality not in (None, tf.data.INFINITE_CARDINALITY):
        # After an element has failed, the assertion fails for ever, on which `ignore_errors` would
        # hang. The range counts failures too, and so ends the dataset before that.
        counted = tf.data.Dataset.zip(tf.data.Dataset.range(cardinality), dataset)
        dataset = counted.map(traced(lambda _, element: element))
    return dataset.with_options(options)
