"""A batch's mentions in a fixed number of slots, and the entity markers around them."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfshards._collaters.graph_ops import best, draws, scattered, sizes
from tfshards._collaters.masking import DRAWS
from tfshards._data.graph import Batch
from tfshards._memory.passages import Spans, int32

START_MARKER, END_MARKER = 1, 2
_ORDER = 4  # The `stream` of `draws` that orders the mentions.


class Slots(NamedTuple):
    """The mention in each slot, as int32 vectors. All four are 0 for an empty slot."""

    mask: tf.Tensor
    passage: tf.Tensor
    start: tf.Tensor
    end: tf.Tensor


def fill_slots(batch: Batch, spans: Spans, count: Any, seed: tf.Tensor) -> Slots:
    """Puts mentions into `count` slots: the linked ones first, and otherwise in random order."""
    length = sizes(batch["text_ids"])[1]
    linked = int32(tf.gather(tf.reshape(batch["dense_mention_mask"], [-1]), spans.starts) != 0)
    scores, picks = best(linked * DRAWS + draws(seed, _ORDER, tf.shape(linked), DRAWS), count)
    picks = tf.minimum(picks, tf.size(linked))
    starts, ends = (tf.gather(tf.pad(each, [[0, 1]]), picks) for each in spans[:2])
    return Slots(int32(scores >= 0), starts // length, starts % length, ends % length)


def at_starts(dense: tf.Tensor, slots: Slots) -> tf.Tensor:
    return tf.gather(tf.reshape(dense, [-1]), slots.passage * sizes(dense)[1] + slots.start)


def starts_in_memory(batch: Batch, slots: Slots) -> tf.Tensor:
    """Returns where each slot's mention would start if all mentions had markers, slot or not.

    A mention is hashed by this position, which does not depend on the other mentions' luck.
    """
    earlier = tf.cumsum(int32(batch["dense_span_starts"] != 0), 1, exclusive=True)
    return slots.start + 2 * at_starts(earlier, slots)


def add_markers(batch: Batch, slots: Slots, new_length: int) -> tuple[Batch, Slots]:
    """Puts a marker before and after each mention that has a slot.

    Returns the features that change, and the slots, which now point at the markers.

    text_ids  a B C d        a 1 B C 2 d
    mention   1 to 2    ->   1 to 4
    """
    shape = rows, length = sizes(batch["text_ids"])
    base, new_shape = slots.passage * length, [rows, new_length]

    def moved(mask: tf.Tensor) -> tf.Tensor:
        """Returns each token's new position if the mentions in `mask` get markers."""
        before = tf.cumsum(scattered(base + slots.start, mask, shape), 1)
        after = tf.cumsum(scattered(base + slots.end, mask, shape), 1, exclusive=True)
        return tf.range(length) + before + after

    def of_slots(positions: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(positions, [-1]), base + old)

    mask = slots.mask * int32(of_slots(moved(slots.mask), slots.end) + 1 < new_length)
    positions = moved(mask)
    start, end = of_slots(positions, slots.start) - 1, of_slots(positions, slots.end) + 1
    marked = Slots(mask, slots.passage * mask, start * mask, end * mask)
    places = tf.minimum(positions, new_length - 1) + tf.range(rows)[:, None] * new_length
    marker_places = marked.passage * new_length + tf.stack([marked.start, marked.end])

    def rebuilt(old: tf.Tensor, markers: list[int]) -> tf.Tensor:
        kept = scattered(places, old * tf.cast(positions < new_length, old.dtype), new_shape)
        added = tf.cast(tf.constant(markers)[:, None] * mask, old.dtype)
        return kept + scattered(marker_places, added, new_shape)

    changed = {
        "text_ids": rebuilt(batch["text_ids"], [START_MARKER, END_MARKER]),
        "text_mask": rebuilt(batch["text_mask"], [1, 1]),
    }
    if "mlm_target_positions" in batch:
        old, weights = batch["mlm_target_positions"], batch["mlm_target_weights"]
        new = tf.gather(positions, old, batch_dims=1)
        is_kept = (new < new_length) & (weights != 0)
        changed["mlm_target_positions"] = tf.cast(tf.where(is_kept, new, 0), old.dtype)
        changed["mlm_target_weights"] = weights * tf.cast(is_kept, weights.dtype)
    return changed, marked


def slot_features(
    slots: Slots, linked: tf.Tensor, entities: tf.Tensor, masked: tf.Tensor, targets: Any
) -> Batch:
    """Returns the `mention_*` features.

    The first `targets` slots are the targets. A target that is not linked points at slot 0.
    """
    weights = (slots.mask * int32(linked != 0))[:targets]
    indices = tf.range(targets) * weights
    positions = {"batch": slots.passage, "start": slots.start, "end": slots.end}
    return {
        **{f"mention_{name}_positions": values for name, values in positions.items()},
        "mention_mask": slots.mask,
        "mention_is_masked": masked,
        **{
            f"mention_target_{name}_positions": tf.gather(values, indices)
            for name, values in positions.items()
        },
        "mention_target_indices": indices,
        "mention_target_ids": entities[:targets] * tf.cast(weights, entities.dtype),
        "mention_target_weights": weights,
        "mention_target_is_masked": masked[:targets],
    }
