"""BERT's masking, in any library. `ops` is the module `array_ops` or `graph_ops`."""

import dataclasses
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

from tfshards._base.errors import OptionError, check_fraction, check_int

DRAWS = 1 << 28  # Random draws lie below this, so that int32 has room for a priority above them.
MENTIONS, _TOKENS, _FATES, _RANDOM_IDS = range(4)  # The streams of random draws.


@dataclasses.dataclass(frozen=True)
class Masking:
    """Masks a batch of ids. `mention_collater` describes the fields."""

    max_mlm_targets: int
    mask_rate: float
    mask_token_id: int
    vocab_size: int | None
    never_mask: Collection[int] = ()

    def __post_init__(self) -> None:
        targets = check_int("max_mlm_targets", self.max_mlm_targets, 0)
        object.__setattr__(self, "max_mlm_targets", targets)
        check_fraction("mask_rate", self.mask_rate)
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
            size = check_int("vocab_size", self.vocab_size, 1, 2**31 - 1)
            object.__setattr__(self, "vocab_size", size)

    def apply(
        self, ops: ModuleType, ids: Any, is_other: Any, ranks: Any, seed: Any
    ) -> dict[str, Any]:
        """Returns the new `text_ids`, `dense_is_masked` and the `mlm_target_*` features.

        The tokens with int32 `ranks` above 0 are masked first, and then a share of `is_other`.
        """
        shape = rows, length = ops.sizes(ids)
        is_ranked = ranks > 0
        if self.never_mask:
            may_mask = ~ops.is_among(ids, self.never_mask)
            is_other, is_ranked = is_other & may_mask, is_ranked & may_mask
        other_scores = ops.where(is_other, ops.draws(seed, _TOKENS, shape, DRAWS), -1)
        priorities = ops.where(is_ranked, DRAWS + ranks, other_scores)
        scores, positions = ops.best(priorities, self.max_mlm_targets)
        wanted = ops.count(is_ranked) + share(ops, ops.count(is_other), self.mask_rate)
        is_target = ops.arange(self.max_mlm_targets) < wanted
        weights, positions = ops.cast(is_target, ids.dtype), ops.where(is_target, positions, 0)
        places = positions + ops.arange(rows)[:, None] * length
        targets = ops.take(ids, places)

        fates = ops.draws(seed, _FATES, ops.sizes(places), 10)
        random_ids = ops.draws(seed, _RANDOM_IDS, ops.sizes(places), self.vocab_size)
        mask, random_ids = ops.cast(self.mask_token_id, ids.dtype), ops.cast(random_ids, ids.dtype)
        shown = ops.where(fates < 8, mask, ops.where(fates == 8, random_ids, targets))
        return {
            "text_ids": ids + ops.scattered(places, (shown - targets) * weights, shape),
            "dense_is_masked": ops.scattered(places, weights, shape),
            "mlm_target_positions": ops.cast(positions, ids.dtype),
            "mlm_target_ids": targets * weights,
            "mlm_target_weights": weights,
            "mlm_target_is_mention": ops.cast(scores >= DRAWS, ids.dtype),
        }


def share(ops: ModuleType, counts: Any, rate: float) -> Any:
    return ops.cast(ops.cast(counts, "float32") * float(rate), "int32")
