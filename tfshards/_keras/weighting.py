"""Makes a model's loss and metrics leave out whatever has weight 0.

By itself Keras divides a weighted loss by the number of all elements, averages the batches by their
rows, and gives the weights only to `weighted_metrics`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops, tree


@contextlib.contextmanager
def weighted(model: keras.Model) -> Iterator[None]:
    """Corrects a compiled model's loss and metrics for as long as the block runs."""
    hooks = _Hooks(model)
    try:
        with (
            _replaced(model, "compute_loss", hooks.compute_loss),
            _replaced(model, "compute_metrics", hooks.compute_metrics),
            _replaced(hooks.tracker, "update_state", hooks.track_loss),
        ):
            model.train_function = model.test_function = None  # Keras traces them again.
            yield
    finally:
        model.train_function = model.test_function = None


class _Hooks:
    def __init__(self, model: keras.Model) -> None:
        self.tracker = next(each for each in model.metrics if each.name == "loss")
        self._model, self._track = model, self.tracker.update_state
        self._compute_loss, self._compute_metrics = model.compute_loss, model.compute_metrics
        reductions = {getattr(each, "reduction", "mean") for each in tree.flatten(model.loss)}
        self._is_mean = not reductions & {"sum", "none", None}
        self._counted: Any = None  # The elements that count in the latest loss.

    def compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, **options: Any) -> Any:
        self._counted = None
        if sample_weight is not None and self._is_mean:
            outputs, weights = tree.flatten(y_pred), tree.flatten(sample_weight)
            scaled = [self._scaled(*pair) for pair in zip(outputs, weights, strict=False)]
            sample_weight = tree.pack_sequence_as(sample_weight, scaled)
        return self._compute_loss(x, y, y_pred, sample_weight, **options)

    def _scaled(self, output: Any, weights: Any) -> Any:
        """Scales weights, so that Keras's mean becomes one over the elements that count."""
        weights, total = _aligned(weights, output), _MaskedSum("total", "sum", "float32")
        counted = total(_is_counted(weights), output)
        if self._counted is None:
            self._counted = counted
        return weights * ops.divide_no_nan(total(ops.ones_like(weights), output), counted)

    def track_loss(self, values: Any, sample_weight: Any = None) -> Any:
        counted, self._counted = self._counted, None
        return self._track(values, sample_weight if counted is None else counted)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        with contextlib.ExitStack() as stack:
            if sample_weight is not None and not tree.is_nested(sample_weight):
                sample_weight = _aligned(sample_weight, tree.flatten(y_pred)[0])
                for metric in self._compiled_metrics(y, y_pred):
                    update = _with_weights(metric.update_state, _is_counted(sample_weight))
                    stack.enter_context(_replaced(metric, "update_state", update))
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


def _aligned(weights: Any, output: Any) -> Any:
    """Gives a row's weight an axis for each one that the row's losses have."""
    for _ in range(len(weights.shape), len(output.shape) - 1):
        weights = ops.expand_dims(weights, -1)
    return ops.cast(weights, "float32")


def _is_counted(weights: Any) -> Any:
    return ops.cast(ops.not_equal(weights, 0), "float32")


def _with_weights(update: Callable[..., Any], weights: Any) -> Callable[..., Any]:
    def updated(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return update(y_true, y_pred, weights if sample_weight is None else sample_weight)

    return updated


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = vars(owner).get(name)
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
        if before:
            vars(owner)[name] = before
