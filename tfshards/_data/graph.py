"""Small things that every pipeline here needs."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tfshards._base.cores import usable_cores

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
_BYTES_UNDER_WAY, _COLLATED_BYTES = 1 << 26, 1 << 30
PARALLEL: dict[str, Any] = {"num_parallel_calls": _CALLS, "deterministic": True}


def calls_for(result_bytes: int) -> int:
    """Returns the number of parallel calls, which is smaller where their results are large."""
    return min(max(_BYTES_UNDER_WAY // max(result_bytes, 1), 1), _CALLS)


def collate_calls(batch_bytes: int) -> int:
    """Returns the number of parallel calls of a user's function, which may be slow."""
    return max(min(usable_cores(), _COLLATED_BYTES // max(batch_bytes, 1)), _CALLS)


def traced(function: Function) -> Function:
    """Marks a function as plain graph ops. AutoGraph would take seconds to find that out."""
    return tf.autograph.experimental.do_not_convert(function)


def converted(function: Function) -> Function:
    """Lets AutoGraph convert a user's function, as `map` would, though a `traced` one calls it."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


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
        if cardinality != tf.data.INFINITE_CARDINALITY:
            dataset = _ending_after(dataset, cardinality)
    return dataset.with_options(options)


def _ending_after(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Ends after `count` elements, including those that failed.

    Once an element has failed, `assert_cardinality` fails for ever at the end, on which
    `ignore_errors` would hang.
    """

    def stored(spec: Any) -> Any:
        # `map` would turn one row of a ragged batch into a dense tensor, so it gets the encoding.
        return tf.TensorSpec(None, tf.variant) if isinstance(spec, tf.RaggedTensorSpec) else spec

    encoded = _retyped(dataset, tf.nest.map_structure(stored, dataset.element_spec))
    counted = tf.data.Dataset.zip(tf.data.Dataset.range(count), encoded)
    return _retyped(counted.map(traced(lambda _, element: element)), dataset.element_spec)


def _retyped(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    return Described(tf.data.experimental.to_variant(dataset), spec, dataset)


class Described(tf.data.Dataset):
    """The dataset of a raw op: its tensor, the `spec` of its elements, its input and functions."""

    def __init__(
        self, variant: tf.Tensor, spec: Any, dataset: tf.data.Dataset, functions: Sequence[Any] = ()
    ) -> None:
        self._dataset, self._spec, self._own_functions = dataset, spec, list(functions)
        super().__init__(variant)

    def _functions(self) -> list[Any]:
        return self._own_functions

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._spec
