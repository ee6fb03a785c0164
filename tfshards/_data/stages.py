"""Stages of `tf.data` whose functions run as they were traced.

TensorFlow places and optimizes the function of an ordinary stage for several devices, each time
that an iterator begins. For the readers that takes over a second, and gains nothing. It leaves that
out for a function that is marked for one device, which the methods of a dataset cannot do.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.data.util import structure

from tfshards._data.graph import Described, int64, traced

Function = Callable[..., Any]


def mapped(dataset: tf.data.Dataset, function: Function, calls: int = 0) -> tf.data.Dataset:
    """Like `map`. With a number of parallel `calls`, the results still come in order."""
    wrapped = _wrapped(function, dataset.element_spec)
    op, options = tf.raw_ops.MapDataset, {}
    if calls:
        op, options = tf.raw_ops.ParallelMapDatasetV2, _parallel(calls)
    spec = wrapped.output_structure
    return _stage(op, dataset, wrapped, spec, preserve_cardinality=True, **options)


def flat_mapped(
    dataset: tf.data.Dataset, function: Function, *, is_tiny: bool = False
) -> tf.data.Dataset:
    """Like `flat_map`. A function that `is_tiny` runs in the calling thread, which is quicker."""
    wrapped, options = _wrapped(function, dataset.element_spec), {}
    if is_tiny:
        wrapped.function.add_to_graph()
        options["f"] = named = tf.compat.v1.NameAttrList(name=wrapped.function.name)
        named.attr["_executor"].s = b"SINGLE_THREADED_EXECUTOR"
    spec = wrapped.output_structure.element_spec
    return _stage(tf.raw_ops.FlatMapDataset, dataset, wrapped, spec, **options)


def interleaved(dataset: tf.data.Dataset, function: Function, calls: int) -> tf.data.Dataset:
    """Like `interleave`, in order, with `calls` datasets read at once."""
    wrapped, auto = _wrapped(function, dataset.element_spec), int64(tf.data.AUTOTUNE)
    return _stage(
        tf.raw_ops.ParallelInterleaveDatasetV4,
        dataset,
        wrapped,
        wrapped.output_structure.element_spec,
        cycle_length=int64(calls),
        block_length=int64(1),
        buffer_output_elements=auto,
        prefetch_input_elements=auto,
        **_parallel(calls),
    )


def scanned(dataset: tf.data.Dataset, state: tf.Tensor, function: Function) -> tf.data.Dataset:
    """Like `scan`, for a state that is one tensor whose shape never changes."""
    wrapped = _wrapped(function, (tf.TensorSpec.from_tensor(state), dataset.element_spec))
    spec, options = wrapped.output_structure[1], {"preserve_cardinality": True}
    return _stage(tf.raw_ops.ScanDataset, dataset, wrapped, spec, initial_state=[state], **options)


def _parallel(calls: int) -> dict[str, Any]:
    return {"num_parallel_calls": int64(calls), "deterministic": "true"}


def _wrapped(function: Function, spec: Any) -> StructuredFunctionWrapper:
    marks = {"experimental_ints_on_device": True}
    return StructuredFunctionWrapper(
        traced(function), "tfshards", input_structure=spec, defun_kwargs=marks
    )


def _stage(
    op: Function, dataset: tf.data.Dataset, wrapped: Any, spec: Any, **options: Any
) -> tf.data.Dataset:
    variant = op(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=wrapped.function.captured_inputs,
        output_types=structure.get_flat_tensor_types(spec),
        output_shapes=structure.get_flat_tensor_shapes(spec),
        **{"f": wrapped.function} | options,
    )
    return Described(variant, spec, dataset, [wrapped])
