"""Makes a model's loss and metrics leave out whatever has weight 0.

By itself Keras divides a weighted loss by the number of all elements, averages the batches by their
rows, and gives the weights only to `weighted_metrics`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from tfshards._base.replacing import replaced


@contextlib.contextmanager
def weighted(model: keras.Model) -> Iterator[None]:
    """Corrects a compiled model's loss and metrics for as long as the block runs."""
    hooks = _Hooks(model)
    try:
        with (
            replaced(model, "compute_loss", hooks.compute_loss),
            replaced(model, "compute_metrics", hooks.compute_metrics),
            contextlib.ExitStack() as stack,
        ):
            for each in model.metrics:
                if each.name == "loss":
                    stack.enter_context(_updated_by(each, hooks.track_loss))
            model.train_function = model.test_function = None  # Keras traces them again.
            yield
    finally:
        model.train_function = model.test_function = None


class _Hooks:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._compute_loss, self._compute_metrics = model.compute_loss, model.compute_metrics
        reductions = {getattr(each, "reduction", "mean") for each in tree.flatten(model.loss)}
        self._is_mean = not reductions & {"sum", "none", None}
        # The elements that count in the latest loss. Each replica runs in a thread of its own.
        self._latest = threading.local()

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        **more: Any,
    ) -> Any:
        self._latest.counted = None
        if sample_weight is None or not self._is_mean:
            return self._compute_loss(x, y, y_pred, sample_weight, **more)
        if not tree.is_nested(sample_weight) and _differ_in_rank(y_pred):
            sample_weight = tree.map_structure(lambda _: sample_weight, y_pred)
        pairs = zip(tree.flatten(y_pred), tree.flatten(sample_weight), strict=False)
        scaled, counts = zip(*(_scaled(*pair) for pair in pairs), strict=True)
        self._latest.counted = counts[0]
        sample_weight = tree.pack_sequence_as(sample_weight, scaled)
        with _tracking_outputs(self._model._compile_loss, counts[0]):
            return self._compute_loss(x, y, y_pred, sample_weight, **more)

    def track_loss(self, update: Any, values: Any, sample_weight: Any = None) -> Any:
        counted = vars(self._latest).pop("counted", None)
        return update(values, sample_weight if counted is None else counted)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        with contextlib.ExitStack() as stack:
            if sample_weight is not None and not tree.is_nested(sample_weight):
                for metric in self._compiled_metrics(y, y_pred):
                    stack.enter_context(_updated_by(metric, _with_weights(sample_weight)))
            return self._compute_metrics(x, y, y_pred, sample_weight)

    def _compiled_metrics(self, y: Any, y_pred: Any) -> list[keras.Metric]:
        for group in self._model.metrics:
            if group.name == "compile_metrics":
                if not group.built:
                    group.build(y, y_pred)
                return list(group.metrics)
        return []


class _MaskedSum(keras.Loss):
    """Adds up `y_true`. As a loss, it leaves out what a mask of the model's output hides."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_true


@contextlib.contextmanager
def _tracking_outputs(loss: Any, counted: Any) -> Iterator[None]:
    """Weights the running mean of each output's own loss. The first call of `loss` makes those."""

    def track() -> None:
        for metric in loss.metrics:
            hook = _updated_by(metric, lambda update, values, **_: update(values, counted))
            stack.enter_context(hook)

    def build(*arguments: Any) -> None:
        type(loss).build(loss, *arguments)
        track()

    with contextlib.ExitStack() as stack:
        if loss is not None:
            stack.enter_context(replaced(loss, "build", build))
            track()
        yield


def _differ_in_rank(outputs: Any) -> bool:
    return len({len(each.shape) for each in tree.flatten(outputs)}) > 1


def _scaled(output: Any, weights: Any) -> tuple[Any, Any]:
    """Scales weights, so that Keras's mean becomes one over the elements that count.

    Also returns their number. Keras averages the replicas' losses, so it is the replicas' mean.
    """
    weights, total = _aligned(weights, output), _MaskedSum("total", "sum", "float32")
    counted, replica = total(_is_counted(weights), output), tf.distribute.get_replica_context()
    if replica and replica.num_replicas_in_sync > 1:
        counted = replica.all_reduce("MEAN", counted)
    return weights * ops.divide_no_nan(total(ops.ones_like(weights), output), counted), counted


def _aligned(weights: Any, output: Any) -> Any:
    """Gives a row's weight an axis for each one that the row's losses have."""
    for _ in range(len(weights.shape), len(output.shape) - 1):
        weights = ops.expand_dims(weights, -1)
    return ops.cast(weights, "float32")


def _is_counted(weights: Any) -> Any:
    return ops.cast(ops.not_equal(weights, 0), "float32")


def _with_weights(weights: Any) -> Callable[..., Any]:
    def updated(update: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        own = _is_counted(weights) if sample_weight is None else sample_weight
        return update(y_true, y_pred, sample_weight=_aligned(own, tree.flatten(y_pred)[0]))

    return updated


def _updated_by(metric: keras.Metric, hook: Callable[..., Any]) -> Any:
    return replaced(metric, "update_state", functools.partial(hook, metric.update_state))
