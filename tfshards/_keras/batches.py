"""Turns batches into what Keras takes: inputs, targets and weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfshards._base.errors import OptionError
from tfshards._data.batches import batches_of
from tfshards._data.collate import Collate
from tfshards._data.graph import converted, traced
from tfshards._numpy.batches import train_batches
from tfshards._plan.collate import check_collate
from tfshards._plan.plan import Plan
from tfshards._plan.spans import Run

_PROBED_STEPS = 8


def keras_batches(
    runs: Sequence[Run], collate: Collate | None, class_weight: Mapping[int, float] | None = None
) -> tf.data.Dataset:
    """Reads runs one after the other, and adds the weights to what the user's `collate` returns."""
    check_collate(collate, None, runs[0])
    function = None if collate is None else converted(collate)
    data = next(iter(runs[0].datasets.values()))
    has_rows = data.manifest.kind == "rows"
    if has_rows and "weights" in data.manifest.schema:
        raise OptionError(
            f'{data.path} has a field "weights", which would be taken for the weights of the '
            "loss. Write it under another name."
        )

    @traced
    def with_weights(batch: Any, seed: Any) -> Any:
        inputs, targets, weights = _parts(function(batch, seed) if function else batch, batch)
        # A collate that weights tokens itself may have moved them. The reader then checks that it
        # has looked at the batch's weights, so they must not be looked up here.
        if (weights is None or has_rows) and "weights" in batch:
            _check_shapes(batch["weights"], targets if weights is None else weights)
            weights = _times(weights, batch["weights"])
        if class_weight:
            weights = _times(weights, _of_classes(class_weight, targets))
        return (inputs, targets) if weights is None else (inputs, targets, weights)

    parts = (batches_of(run, with_weights) for run in runs)
    return functools.reduce(tf.data.Dataset.concatenate, parts)


def _parts(result: Any, batch: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    if isinstance(result, Mapping) and "inputs" in result and "targets" in result:
        return result["inputs"], result["targets"], result.get("weights")
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise OptionError(
            "Pass a collate that returns (inputs, targets), such as lambda batch, seed: "
            f'(batch["x"], batch["y"]). The batches have {", ".join(batch)}.'
        )
    return result[0], result[1], result[2] if len(result) == 3 else None


def _check_shapes(weights: tf.Tensor, values: Any) -> None:
    for each in keras.tree.flatten(values):
        if not each.shape[: weights.shape.rank].is_compatible_with(weights.shape):
            raise OptionError(
                f"collate gives values of shape {each.shape}, which the batch's weights of shape "
                f'{weights.shape} do not fit. Begin it with batch.pop("weights", None), and return '
                "(inputs, targets, weights) with those weights made to fit."
            )


def _times(weights: Any, factors: tf.Tensor) -> Any:
    """Multiplies any weights by some factors. The first axes of the two belong together."""

    def product(each: Any) -> tf.Tensor:
        low, high = sorted([tf.cast(each, tf.float32), factors], key=lambda one: one.shape.rank)
        return high * low[(...,) + (None,) * (high.shape.rank - low.shape.rank)]

    return factors if weights is None else keras.tree.map_structure(product, weights)


def _of_classes(class_weight: Mapping[int, float], targets: Any) -> tf.Tensor:
    """Returns the weight of each target's class. Keras's own refuses a batch that has weights."""
    if keras.tree.is_nested(targets):
        raise OptionError("class_weight needs one target. Return (inputs, targets, weights).")
    if targets.shape.rank > 1 and targets.shape[-1] == 1:
        targets = targets[..., 0]
    elif targets.shape.rank > 1:  # As in Keras, the last axis has a one-hot class.
        targets = tf.argmax(targets, -1)
    classes = tf.round(tf.cast(targets, tf.float64))[..., None]
    known = tf.constant(list(map(int, class_weight)), tf.float64)
    values = tf.constant(list(map(float, class_weight.values())))
    return tf.reduce_prod(tf.where(classes == known, values, 1.0), -1)


def check_keeps_documents_apart(model: keras.Model, plan: Plan, step: int) -> None:
    """Refuses a model that gets only the ids of packs, and lets one document see another."""
    if not any(data.manifest.is_packed for data in plan._datasets.values()):
        return
    for batch in train_batches(plan, start_step=step, stop_step=step + _PROBED_STEPS):
        inputs, segments = batch["inputs"], batch["segment_ids"]
        if (is_later := segments > 1).any():
            others = np.where(segments == 1, np.where(inputs > 0, inputs - 1, 1), inputs)
            row = is_later.any(axis=1).argmax()
            outputs = (keras.tree.flatten(model(ids[row, None]))[0] for ids in (inputs, others))
            before, after = (keras.ops.convert_to_numpy(e)[0, is_later[row]] for e in outputs)
            if not np.allclose(before, after, rtol=1e-6, atol=1e-8):
                raise OptionError(
                    "This model lets the documents of a pack see each other. Pass a collate that "
                    'gives it batch["segment_ids"] and batch["positions"] to keep them apart, or '
                    "train on data that is not packed."
                )
            return
