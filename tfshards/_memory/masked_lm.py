"""`tfshards.masked_lm_collater`: BERT's masking, for token windows."""

import math
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfshards._base.errors import OptionError, check_fraction, check_int
from tfshards._data.graph import Batch, traced
from tfshards._memory import passages
from tfshards._memory.collaters import Collater
from tfshards._memory.masking import Masking


def masked_lm_collater(
    *,
    vocab_size: int,
    mask_token_id: int,
    mask_rate: float = 0.15,
    never_mask: Collection[int] = (),
    max_predictions: int | None = None,
) -> Collater:
    """Returns a `collate` that hides some of each window's tokens, for a model to predict.

    Of the chosen tokens, 80% become the mask token, 10% a random id, and 10% stay as they are.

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
    check_fraction("mask_rate", mask_rate)
    most = None if max_predictions is None else check_int("max_predictions", max_predictions, 1)
    checked = Masking(1, mask_rate, 0.0, mask_token_id, vocab_size, never_mask)

    @traced
    def collate(batch: Batch, seed: Any = None) -> Batch:
        passages.require(batch, ("inputs",), "Read a token dataset, with seq_len.")
        ids = tf.convert_to_tensor(batch["inputs"])
        if most is None and ids.shape[1] is None:
            raise OptionError("The length changes in this run, so pass max_predictions.")
        count = most or max(math.ceil(ids.shape[1] * mask_rate), 1)
        masking = Masking(count, mask_rate, 0.0, mask_token_id, vocab_size, checked.never_mask)
        is_real = _may_choose(batch["weights"]) if "weights" in batch else tf.ones_like(ids)
        no_places = tf.zeros([0], tf.int32)
        spans = passages.Spans(no_places, no_places, tf.zeros_like(ids, tf.bool))
        passage = {"text_ids": ids, "text_mask": passages.int32(is_real)}
        masked = masking.apply(passage, spans, passages.as_seed(seed))
        return {
            **batch,
            "inputs": masked["text_ids"],
            "targets": ids,
            "weights": tf.cast(masked["dense_is_masked"], tf.float32),
            "masked_lm_positions": masked["mlm_target_positions"],
            "masked_lm_ids": masked["mlm_target_ids"],
            "masked_lm_weights": tf.cast(masked["mlm_target_weights"], tf.float32),
        }

    return collate


def _may_choose(weights: tf.Tensor) -> tf.Tensor:
    """A weight belongs to the next token, so the weight before a token says if it is a target.

    The weight at the token itself must also be set, since an evaluation blanks the other inputs.
    """
    is_set = tf.not_equal(weights, 0)
    return is_set & tf.concat([is_set[:, :1], is_set[:, :-1]], 1)
