"""Batches from several datasets in fixed proportions."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import tensorflow as tf

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._data.examples import Examples, Packed, packed_batches
from tfshards._data.graph import Batch, int64, parallel_for, traced
from tfshards._data.order import ShuffledOrder
from tfshards._data.shards import Shards
from tfshards._data.shares import MAX_SOURCES, Share
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.schema import describe

# A tf.data service hands out the elements of the outermost dataset. A mixture's sources must stay
# in step, so its outermost elements are stretches of this many steps.
_STRETCH_STEPS = 1 << 16


class Ingredient(NamedTuple):
    examples: Examples
    order: ShuffledOrder
    share: Share


def checked_weights(source: Mapping[Any, Any]) -> dict[Any, Fraction]:
    """Returns the datasets whose weight is not 0."""
    for path, weight in source.items():
        if not isinstance(weight, Real) or not math.isfinite(weight) or weight < 0:
            raise OptionError(f"The weight of {path} must be a number from 0 up; got {weight!r}.")
    weights = {path: Fraction(float(weight)) for path, weight in source.items() if weight}
    if not 0 < len(weights) <= MAX_SOURCES:
        raise OptionError(
            f"A mixture needs 1 to {MAX_SOURCES:,} datasets with a weight above 0; got "
            f"{len(weights):,}."
        )
    return weights


def check_alike(datasets: Sequence[Shards]) -> None:
    first = datasets[0]
    for other in datasets[1:]:
        holds = [
            "tokens"
            if each.manifest.kind == "tokens"
            else describe(dict(sorted(each.manifest.schema.items())))
            for each in (first, other)
        ]
        if holds[0] != holds[1]:
            raise OptionError(
                f"A mixture needs one schema, but {first.path} holds {holds[0]} and {other.path} "
                f"holds {holds[1]}."
            )
    if first.manifest.kind == "tokens" and len(datasets) > 1:
        check_same_tokenizer({each.path: each.manifest.tokenizer for each in datasets})
        for each in datasets:
            if not each.manifest.tokenizer:
                log.warning(
                    f"{each.path} names no tokenizer, so its ids cannot be checked for the mixture."
                )


def mixed_batches(ingredients: Sequence[Ingredient], start: int, stop: int) -> tf.data.Dataset:
    """Yields `(step, batch)` for each step from `start` up to `stop`."""

    @traced
    def stretch(first: tf.Tensor) -> tf.data.Dataset:
        after = tf.minimum(first + _STRETCH_STEPS, stop)
        turns = tuple(_turns(ingredient, first, after) for ingredient in ingredients)
        return tf.data.Dataset.zip(tf.data.Dataset.range(first, after), turns)

    @traced
    def merge(
        step: tf.Tensor, turns: Sequence[tuple[tf.Tensor, Packed]]
    ) -> tuple[tf.Tensor, Batch]:
        batches = [
            each.examples.unpack(turn[1]) for each, turn in zip(ingredients, turns, strict=True)
        ]
        rows = tf.math.invert_permutation(tf.concat([slots for slots, _ in turns], 0))
        return step, {
            name: _stitch([batch[name] for batch in batches], rows) for name in batches[0]
        }

    stretches = tf.data.Dataset.range(int64(start), int64(stop), int64(_STRETCH_STEPS))
    examples, order, _ = ingredients[0]
    parallel = parallel_for(examples.unpacked_bytes * len(order.slots))
    return stretches.flat_map(stretch).map(merge, **parallel)


def _stitch(parts: list[Any], rows: tf.Tensor) -> Any:
    if not isinstance(parts[0], tf.RaggedTensor) or parts[0].shape[1] is None:
        return tf.gather(tf.concat(parts, 0), rows)
    # Concatenating would forget that the axes before the free one have a fixed size.
    length = parts[0].uniform_row_length
    inner_rows = tf.reshape(rows[:, None] * length + tf.range(length), [-1])
    inner = _stitch([part.values for part in parts], inner_rows)
    return tf.RaggedTensor.from_uniform_row_length(inner, length, validate=False)


def _turns(ingredient: Ingredient, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
    """Yields, for each step, the slots whose turn it is with this source, and their examples.

    Each slot reads down its own column of the source's batches. The slots are never more than a few
    batches apart, so a sliding window of those serves them all.
    """
    examples, order, share = ingredient
    depth = len(share.forks) + 1
    batches = packed_batches(
        examples, order, share.fewest_turns(start), share.fewest_turns(stop - 1) + depth
    )

    @traced
    def steps_of(numbers: tf.Tensor, window: Packed) -> tf.data.Dataset:
        oldest = numbers[0]

        @traced
        def pick(step: tf.Tensor) -> tuple[tf.Tensor, Packed]:
            turns = share.turns(step)
            slots = tf.where(share.turns(step + 1) > turns)[:, 0]
            rows = (tf.gather(turns, slots) - oldest) * len(order.slots) + slots
            return slots, tf.nest.map_structure(lambda values: tf.gather(values, rows), flat)

        flat = tf.nest.map_structure(
            lambda values: tf.reshape(values, [depth * len(order.slots), *values.shape[2:]]), window
        )
        first = tf.maximum(share.first_step_with(oldest), start)
        return tf.data.Dataset.range(
            first, tf.minimum(share.first_step_with(oldest + 1), stop)
        ).map(pick)

    windows = batches.window(depth, shift=1, drop_remainder=True)
    stacked = windows.flat_map(traced(lambda *parts: tf.data.Dataset.zip(parts).batch(depth)))
    return stacked.flat_map(steps_of)
