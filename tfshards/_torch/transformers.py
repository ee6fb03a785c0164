"""Batches in the form that `transformers` wants."""

from collections.abc import Mapping
from typing import Any

import torch

from tfshards._base.errors import OptionError
from tfshards._format.token_columns import IGNORED_LABEL


def for_transformers(batch: Mapping[str, torch.Tensor], seed: Any = None) -> dict[str, Any]:
    """Turns a batch of token windows into the inputs of a causal model of `transformers`.

    Pass this function as `collate`. Such a model shifts `labels` itself, so the labels are the
    `input_ids`, and a window's last target is not used. A label is -100 (ignored) where its weight
    is 0, and at each document's start if the batch has `positions`. The model keeps attention
    within each document only if it is given `use_cache=False`.

    Args:
        batch: A batch of a token dataset, from `train_batches` or `eval_batches`.
        seed: Not used. It is accepted because every `collate` is called with a seed.

    Returns:
        `input_ids`, `labels` and `position_ids`, each int64 `[batch, seq_len]`.
    """
    if "inputs" not in batch:
        raise OptionError(f"for_transformers needs token windows; got {', '.join(batch)}.")
    ids = batch["inputs"].long()
    # The labels come from `targets`, since in an evaluation the stream's last token is a target but
    # is not among the inputs.
    labels = torch.cat([ids[:, :1], batch["targets"][:, :-1].long()], 1)
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    if "positions" in batch:
        positions = batch["positions"].long()
        labels[positions == 0] = IGNORED_LABEL
    if "weights" in batch:
        labels[:, 1:][batch["weights"][:, :-1] == 0] = IGNORED_LABEL
    return {"input_ids": ids, "labels": labels, "position_ids": positions}
