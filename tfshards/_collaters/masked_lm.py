"""`tfshards.masked_lm_collater`: BERT's masking, for token windows."""

import dataclasses
import math
import sys
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from tfshards._base.errors import OptionError, check_int
from tfshards._collaters import array_ops
from tfshards._collaters.masking import Masking
from tfshards._collaters.readers import ForEveryReader, is_tensorflows


def masked_lm_collater(
    *,
    vocab_size: int,
    mask_token_id: int,
    mask_rate: float = 0.15,
    never_mask: Collection[int] = (),
    max_predictions: int | None = None,
) -> Callable[..., dict[str, Any]]:
    """Returns a `collate` that hides some of each window's tokens, for a model to predict.

    Of the chosen tokens, 80% become the mask token, 10% a random id, and 10% stay as they are.
    It suits every reader, and gives the same masks in all of them.

    Args:
        vocab_size: The size of the vocabulary. The random ids lie below it.
        mask_token_id: The id of `[MASK]`.
        mask_rate: The share of each row's tokens to choose, rounded down. Padding and the ids in
            `never_mask` are not counted.
        never_mask: Ids that are never chosen, such as those of `[CLS]` and `[SEP]`.
        max_predictions: The most tokens to choose in a row. By default, as many as the rate needs.

    Returns:
        A collater. In its batches, `inputs` are the masked ids, `targets` are the original ids, and
        the float32 `weights` are 1 at the chosen tokens. `masked_lm_positions`, `masked_lm_ids` and
        `masked_lm_weights`, each `[batch, max_predictions]`, list the chosen tokens. Other fields
        are unchanged.
    """
    most = None if max_predictions is None else check_int("max_predictions", max_predictions, 1)
    return _MaskedLm(Masking(1, mask_rate, mask_token_id, vocab_size, never_mask), most)


@dataclasses.dataclass(frozen=True, eq=False)
class _MaskedLm(ForEveryReader):
    masking: Masking
    most: int | None

    def __call__(self, batch: Mapping[str, Any], seed: Any = None) -> dict[str, Any]:
        if "inputs" not in batch:
            raise OptionError(
                f'The batch has no "inputs" (found: {", ".join(batch)}). Read a token dataset, '
                "with seq_len."
            )
        if is_tensorflows(batch):
            from tfshards._collaters import graph_ops

            return {**batch, **self._masked(graph_ops, batch, seed)}
        masked, torch = self._masked(array_ops, batch, seed), sys.modules.get("torch")
        if torch and torch.is_tensor(batch["inputs"]):
            masked = {name: torch.from_numpy(values) for name, values in masked.items()}
        return {**batch, **masked}

    def _masked(self, ops: ModuleType, batch: Mapping[str, Any], seed: Any) -> dict[str, Any]:
        ids = ops.array(batch["inputs"])
        if self.most is None and ids.shape[1] is None:
            raise OptionError("The length changes in this run, so pass max_predictions.")
        count = self.most or max(math.ceil(ids.shape[1] * self.masking.mask_rate), 1)
        masking = dataclasses.replace(self.masking, max_mlm_targets=count)
        zeros = ops.cast(ids, "int32") * 0
        is_real = (
            _may_choose(ops, ops.array(batch["weights"])) if "weights" in batch else zeros == 0
        )
        masked = masking.apply(ops, ids, is_real, zeros, ops.as_seed(seed))
        return {
            "inputs": masked["text_ids"],
            "targets": ids,
            "weights": ops.cast(masked["dense_is_masked"], "float32"),
            "masked_lm_positions": masked["mlm_target_positions"],
            "masked_lm_ids": masked["mlm_target_ids"],
            "masked_lm_weights": ops.cast(masked["mlm_target_weights"], "float32"),
        }


def _may_choose(ops: ModuleType, weights: Any) -> Any:
    """A weight belongs to the next token, so the weight before a token says if it is a target.

    The weight at the token itself must also be set, since an evaluation blanks the other inputs.
    """
    is_set = ops.cast(weights, "bool")
    return is_set & ops.concatenate([is_set[:, :1], is_set[:, :-1]], 1)
