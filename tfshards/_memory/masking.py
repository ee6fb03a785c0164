"""Masking whole mentions and other tokens, for all passages of a batch at once."""

import dataclasses
from collections.abc import Collection, Iterable

import tensorflow as tf

from tfshards._base.errors import OptionError, check_fraction, check_int
from tfshards._data.graph import Batch
from tfshards._memory.passages import DRAWS, Spans, best, draws, int32, scattered, sizes

_MENTIONS, _TOKENS, _FATES, _RANDOM_IDS = range(4)


@dataclasses.dataclass(frozen=True)
class Masking:
    """Masks a batch of passages. `mention_collater` describes the fields."""

    max_mlm_targets: int
    mask_rate: float
    mention_mask_rate: float
    mask_token_id: int
    vocab_size: int | None
    never_mask: Collection[int] = ()

    def __post_init__(self) -> None:
        targets = check_int("max_mlm_targets", self.max_mlm_targets, 0)
        object.__setattr__(self, "max_mlm_targets", targets)
        check_fraction("mask_rate", self.mask_rate)
        check_fraction("mention_mask_rate", self.mention_mask_rate)
        check_int("mask_token_id", self.mask_token_id, 0)
        if isinstance(self.never_mask, str) or not isinstance(self.never_mask, Iterable):
            raise OptionError(f"never_mask must be a list of token ids; got {self.never_mask!r}.")
        spared = [check_int("An id in never_mask", each, 0, 2**31 - 1) for each in self.never_mask]
        object.__setattr__(self, "never_mask", tuple(spared))
        if self.max_mlm_targets:
            if self.vocab_size is None:
                raise OptionError(
                    "Masking needs vocab_size, for the tokens that it draws at random."
                )
            check_int("vocab_size", self.vocab_size, 1, 2**31 - 1)

    def apply(self, batch: Batch, spans: Spans, seed: tf.Tensor) -> Batch:
        """Returns the new `text_ids`, `dense_is_masked` and the `mlm_target_*` features."""
        ids = batch["text_ids"]
        shape = rows, length = sizes(ids)
        is_other = (batch["text_mask"] != 0) & ~spans.covered
        in_chosen, ranks = self._mention_tokens(spans, shape, seed)
        if self.never_mask:
            may_mask = tf.reduce_all(ids[..., None] != tf.constant(self.never_mask, ids.dtype), -1)
            is_other, in_chosen = is_other & may_mask, in_chosen & may_mask
        other_scores = tf.where(is_other, draws(seed, _TOKENS, shape), -1)
        priorities = tf.where(in_chosen, DRAWS + ranks, other_scores)
        scores, positions = best(priorities, self.max_mlm_targets)
        wanted = _count(in_chosen) + _share(_count(is_other), self.mask_rate)
        is_target = tf.range(self.max_mlm_targets) < wanted
        weights, positions = tf.cast(is_target, ids.dtype), tf.where(is_target, positions, 0)
        places = positions + tf.range(rows)[:, None] * length
        targets = tf.gather(tf.reshape(ids, [-1]), places)

        fates = draws(seed, _FATES, sizes(places), 10)
        random_ids = tf.cast(draws(seed, _RANDOM_IDS, sizes(places), self.vocab_size), ids.dtype)
        mask = tf.cast(self.mask_token_id, ids.dtype)
        shown = tf.where(fates < 8, mask, tf.where(fates == 8, random_ids, targets))
        return {
            "text_ids": ids + scattered(places, (shown - targets) * weights, shape),
            "dense_is_masked": scattered(places, weights, shape),
            "mlm_target_positions": tf.cast(positions, ids.dtype),
            "mlm_target_ids": targets * weights,
            "mlm_target_weights": weights,
            "mlm_target_is_mention": tf.cast(scores >= DRAWS, ids.dtype),
        }

    def _mention_tokens(
        self, spans: Spans, shape: list[int], seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Chooses mentions. Returns which tokens lie in them, and the rank of each token's mention.

        A mention's tokens share a rank, so that `max_mlm_targets` cuts at most one mention short.
        """
        rows, length = shape
        passages, count = spans.starts // length, tf.size(spans.starts)
        # One sort shuffles the mentions within every passage, and keeps the passages in order.
        noise = tf.cast(draws(seed, _MENTIONS, [count]), tf.int64)
        keys = tf.cast(passages, tf.int64) * DRAWS + noise
        shuffled = tf.math.invert_permutation(tf.math.top_k(-keys, count).indices)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(passages), passages, rows)
        turns = shuffled - tf.gather(tf.cumsum(counts, exclusive=True), passages)
        chosen = int32(turns < tf.gather(_share(counts, self.mention_mask_rate), passages))

        def over_spans(values: tf.Tensor) -> tf.Tensor:
            opened = tf.cumsum(scattered(spans.starts, values, shape), 1)
            return opened - tf.cumsum(scattered(spans.ends, values, shape), 1, exclusive=True)

        ranks = over_spans(chosen * (length - turns))
        return ranks > 0, tf.minimum(ranks, DRAWS)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(int32(flags), 1, keepdims=True)


def _share(counts: tf.Tensor, rate: float) -> tf.Tensor:
    return int32(tf.cast(counts, tf.float32) * float(rate))
