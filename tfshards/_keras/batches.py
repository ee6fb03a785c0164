"""Turns batches into what Keras takes: inputs, targets and weights."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfshards._base.errors import OptionError
from tfshards._data.collate import Collate
from tfshards._data.graph import converted, traced
from tfshards._numpy.batches import train_batches
from tfshards._plan.plan import Plan

_PROBED_STEPS = 8


def for_keras(collate: Collate | None) -> Collate:
    """Returns a `collate` that adds a batch's weights to the inputs and targets of the user's."""

    function = None if collate is None else converted(collate)

    @traced
    def with_weights(batch: Any, seed: Any) -> Any:
        result: Any = batch if function is None else function(batch, seed)
        weights = batch.get("weights")
        if isinstance(result, Mapping) and "inputs" in result and "targets" in result:
            weights = result.get("weights", weights)
            result = result["inputs"], result["targets"]
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise OptionError(
                "Pass a collate that returns (inputs, targets), such as lambda batch, seed: "
                f'(batch["x"], batch["y"]). The batches have {", ".join(batch)}.'
            )
        if len(result) == 3 and result[2] is not None:
            return result
        if weights is None:
            return result[:2]
        _check_shapes(weights, result[1])
        return *result[:2], weights

    return with_weights


def _check_shapes(weights: Any, targets: Any) -> None:
    for each in keras.tree.flatten(targets):
        if not each.shape[: weights.shape.rank].is_compatible_with(weights.shape):
            raise OptionError(
                f"collate gives targets of shape {each.shape}, which the batch's weights of shape "
                f"{weights.shape} do not fit. Return (inputs, targets, weights)."
            )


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
