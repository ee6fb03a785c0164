"""Batches in the form that `transformers` wants."""

from collections.abc import Mapping
from typing import Any

import torch

from tfshards._base.errors import OptionError

_IGNORED = -100


def for_transformers(batch: Mapping[str, torch.Tensor], seed: Any = None) -> dict[str, Any]:
    """A `collate` that turns token windows into the inputs of a causal model of `transformers`.

    Such a model shifts `labels` itself, so they are the `input_ids`, and a window's last target is
    not used. A label is -100 where it has weight 0, and with `segments=True` at each document's
    start. The model keeps attention within each document only if it is given `use_cache=False`.

    Returns:
        `input_ids`, `labels` and `position_ids`, each int64 `[batch, seq_len]`.
    """
    if "inputs" not in batch:
        raise OptionError(f"for_transformers needs token windows; got {', '.join(batch)}.")
    ids = batch["inputs"].long()
    # In an evaluation, the stream's last token is a target and no input.
    labels = torch.cat([ids[:, :1], batch["targets"][:, :-1].long()], 1)
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    if "positions" in batch:
        positions = batch["positions"].long()
        labels[positions == 0] = _IGNORED
    if "weights" in batch:
        labels[:, 1:][batch["weights"][:, :-1] == 0] = _IGNORED
    return {"input_ids": ids, "labels": labels, "position_ids": positions}
