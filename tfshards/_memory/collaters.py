"""From raw passages to a model's batch. Each collater is `fn(batch, seed=None) -> batch`."""

from collections.abc import Collection
from typing import Any, Protocol

import tensorflow as tf

from tfshards._base.errors import OptionError, check_fraction, check_int
from tfshards._collaters.graph_ops import as_seed, best, draws, sizes
from tfshards._collaters.masking import DRAWS, Masking
from tfshards._data.graph import Batch, traced
from tfshards._memory import mentions, passages
from tfshards._memory.config import ENCODER, Config
from tfshards._memory.hashes import as_int64, mention_hash, text_hash
from tfshards._memory.making import FEATURES
from tfshards._memory.masking import with_masks
from tfshards._memory.passages import int32
from tfshards._memory.table import MemoryTable

_RETRIEVALS = 5  # The `stream` of `draws` that picks the retrievals.
_RETRIEVAL_NEEDS = ("mention_target_weights", "mention_start_positions", "text_identifiers")


class Collater(Protocol):
    """A function from a batch and a seed to a new batch.

    The seed is an int or a pair of ints. If it is given, the result depends only on it and on the
    batch.
    """

    def __call__(self, batch: Batch, seed: Any = None) -> Batch: ...


def mention_collater(
    *,
    max_mentions: int,
    max_mention_targets: int,
    max_mlm_targets: int = 0,
    mask_rate: float = 0.0,
    mention_mask_rate: float = 0.0,
    mask_token_id: int = 103,
    vocab_size: int | None = None,
    max_length_with_entity_tokens: int | None = None,
    per_device_batch_size: int | None = None,
    never_mask: Collection[int] = (),
) -> Collater:
    """Returns a collater that hashes and masks passages, and lists their mentions in slots.

    A batch has a fixed number of mention slots, which its passages share. A batch that already has
    `text_identifiers` is not hashed or masked again.

    Args:
        max_mentions: The number of slots per passage.
        max_mention_targets: How many of the slots per passage are targets.
        max_mlm_targets: The most positions to mask in a passage. 0 turns masking off.
        mask_rate: The share of the tokens outside mentions to mask.
        mention_mask_rate: The share of the mentions to mask.
        mask_token_id: The id that 80% of the masked tokens become.
        vocab_size: Another 10% of the masked tokens become a random id below this number. Masking
            requires it.
        max_length_with_entity_tokens: If given, the ids 1 and 2 are put around each mention that
            has a slot, and the passages are padded or cut to this length.
        per_device_batch_size: The number of passages in a batch. If given, it is checked, and the
            shapes are static even if the batch's own size is not.
        never_mask: Ids that are never masked, such as those of `[CLS]` and `[SEP]`.
    """
    slots_each = check_int("max_mentions", max_mentions, 1)
    targets_each = check_int("max_mention_targets", max_mention_targets, 0, slots_each)
    masking = Masking(max_mlm_targets, mask_rate, mask_token_id, vocab_size, never_mask)
    check_fraction("mention_mask_rate", mention_mask_rate)
    new_length, batch_size = max_length_with_entity_tokens, per_device_batch_size
    if new_length is not None:
        new_length = check_int("max_length_with_entity_tokens", new_length, 1)
    if batch_size is not None:
        batch_size = check_int("per_device_batch_size", batch_size, 1)

    @traced
    def collate(batch: Batch, seed: Any = None) -> Batch:
        batch, seed = _checked(batch, batch_size), as_seed(seed)
        spans, dtype = passages.find_spans(batch), batch["text_ids"].dtype
        rows = sizes(batch["text_ids"])[0]
        if "text_identifiers" not in batch:
            batch["text_identifiers"] = text_hash(batch["text_ids"])
            if masking.max_mlm_targets:
                batch |= with_masks(batch, spans, masking, mention_mask_rate, seed)
        batch.setdefault("dense_is_masked", tf.zeros_like(batch["text_ids"]))
        slots = mentions.fill_slots(batch, spans, rows * slots_each, seed)
        linked, entities, masked = (
            mentions.at_starts(batch[name], slots)
            for name in ("dense_mention_mask", "dense_mention_ids", "dense_is_masked")
        )
        if new_length:
            starts = mentions.starts_in_memory(batch, slots)
            batch["mention_memory_positions"] = tf.cast(starts, dtype)
            changed, slots = mentions.add_markers(batch, slots, new_length)
            batch |= changed
        shape = sizes(batch["text_ids"])
        plain = {
            "position_ids": tf.broadcast_to(tf.range(shape[1], dtype=dtype), shape),
            "segment_ids": tf.zeros(shape, dtype),
        }
        batch = batch | plain if new_length else plain | batch
        found = mentions.slot_features(slots, linked, entities, masked, rows * targets_each)
        identifiers = tf.reshape(as_int64(batch["text_identifiers"], "text_identifiers"), [rows])
        return {
            **batch,
            **{name: tf.cast(values, dtype) for name, values in found.items()},
            "text_identifiers": tf.gather(identifiers, slots.passage),
        }

    return collate


def _checked(batch: Batch, batch_size: int | None) -> Batch:
    """Returns a new dict, in which the passages' features are int32 or int64 tensors."""
    passages.require(batch, FEATURES, f"A passage has {', '.join(FEATURES)}.")
    batch = {
        name: value if tf.is_tensor(value) else tf.convert_to_tensor(value)
        for name, value in batch.items()
    }
    first = batch["text_ids"]
    dtype = tf.int32 if first.dtype == tf.int32 else tf.int64
    for name in FEATURES:
        shape = batch[name].shape
        is_dense = not isinstance(batch[name], tf.RaggedTensor)
        if not (is_dense and shape.rank == 2 and shape.is_compatible_with(first.shape)):
            raise OptionError(
                f'"{name}" has the shape {shape}. A batch of passages has [batch, length] in '
                "every feature, with one fixed length."
            )
        if not shape[:1].is_compatible_with([batch_size]):
            raise OptionError(
                f"The batch has {shape[0]:,} passages, but per_device_batch_size is "
                f"{batch_size:,}. Pass collate_size={batch_size}."
            )
        batch[name] = tf.ensure_shape(tf.cast(batch[name], dtype), [batch_size, None])
    return batch


def retrieval_collater(
    table: MemoryTable, *, max_retrieval_indices: int, retrieve_masked: bool = False
) -> Collater:
    """Returns a collater that adds some targets' memory rows to a batch of `mention_collater`.

    Args:
        table: The memory in which to look the mentions up.
        max_retrieval_indices: How many targets of the whole batch to pick, at random. Linked
            targets are preferred, and among those the unmasked ones.
        retrieve_masked: Whether masked mentions get their rows too.
    """
    if not isinstance(table, MemoryTable):
        raise OptionError(f"table must be a MemoryTable; got a {type(table).__name__}.")
    count = check_int("max_retrieval_indices", max_retrieval_indices, 1)

    @traced
    def collate(batch: Batch, seed: Any = None) -> Batch:
        passages.require(batch, _RETRIEVAL_NEEDS, "Run mention_collater on it first.")
        weights = tf.convert_to_tensor(batch["mention_target_weights"])
        if weights.shape[0] is not None and weights.shape[0] < count:
            raise OptionError(
                f"max_retrieval_indices is {count:,}, but a batch has only {weights.shape[0]:,} "
                "targets (max_mention_targets for each passage)."
            )
        allowed = int32(tf.equal(batch["mention_target_is_masked"], 0) | bool(retrieve_masked))
        noise = draws(as_seed(seed), _RETRIEVALS, tf.shape(weights), DRAWS)
        # A short last batch may have fewer targets than are asked for. The rest get mask 0.
        scores, picks = best((2 * int32(weights) + allowed) * DRAWS + noise, count)
        picks *= int32(scores >= 0)
        indices = tf.gather(batch["mention_target_indices"], picks)
        positions = ("mention_batch_positions", "mention_start_positions", "mention_end_positions")
        added = {f"retrieval_{name}": tf.gather(batch[name], indices) for name in positions}
        identifiers = tf.gather(batch["text_identifiers"], indices)
        starts = batch.get("mention_memory_positions", batch["mention_start_positions"])
        hashes = mention_hash(tf.gather(starts, indices), identifiers, bits=64)
        hashes = tf.cast(hashes, table.hash_dtype)
        values, found = table.lookup(hashes)
        is_retrieved = tf.gather(allowed, picks) * int32(found & (scores >= 0))
        mask = tf.gather(weights, picks) * tf.cast(is_retrieved, weights.dtype)
        if table.has_entity_ids:
            entities = tf.cast(tf.gather(batch["mention_target_ids"], picks), tf.int64)
            differs = table.lookup_entity_ids(hashes)[0] != entities
            added["entity_does_not_match"] = differs & (mask != 0)
        return {
            **batch,
            **added,
            "mention_retrieval_indices": indices,
            "retrieval_mention_values": values,
            "retrieval_mention_mask": mask,
            "retrieval_mention_scores": tf.ones_like(mask),
        }

    return collate


def make_collater_fn(config: Any) -> Collater:
    """Returns a collater that runs `mention_collater` and then `retrieval_collater`.

    It loads the memory that the config names. String features are dropped from the batches, since
    no model takes them.

    Args:
        config: Nested dicts, or an `ml_collections.ConfigDict`. `docs/memory.md` lists its keys.
    """
    config = Config(config)
    masking = {}
    if targets := config.get("max_mlm_targets", 0):
        masking = {
            "max_mlm_targets": targets,
            "mask_rate": config.get("mask_rate"),
            "mention_mask_rate": config.get("mention_mask_rate"),
            "mask_token_id": config.get("mask_token_id", 103),
            "vocab_size": config.get(f"{ENCODER}.vocab_size"),
            "never_mask": config.get("never_mask", ()),
        }
    stages = [
        mention_collater(
            max_mentions=config.get("max_mentions"),
            max_mention_targets=config.get("max_mention_targets"),
            max_length_with_entity_tokens=config.get("max_length_with_entity_tokens", None),
            per_device_batch_size=config.get("per_device_batch_size", None),
            **masking,
        )
    ]
    if not config.get(f"{ENCODER}.no_retrieval", False):
        count, masked = config.count("max_retrieval_indices"), config.get("retrieve_masked", False)
        table = MemoryTable.load(
            config.get("memory_pattern"),
            config.get("memory_hash_pattern"),
            config.get("memory_entity_pattern", None),
            stride=config.count("memory_reduction", 1),
            offset=0,
            on_collision=config.get("on_collision", "miss"),
        )
        retrieve = retrieval_collater(table, max_retrieval_indices=count, retrieve_masked=masked)
        stages.append(retrieve)

    @traced
    def collate(batch: Batch, seed: Any = None) -> Batch:
        for stage in stages:
            batch = stage(batch, seed)
        return {name: values for name, values in batch.items() if values.dtype != tf.string}

    return collate
