"""`build_memory`: from passages and an encoder to the sharded arrays of a memory."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.choices import HashBits
from tfshards._base.errors import OptionError, check_int
from tfshards._build.progress import progress_bar
from tfshards._data.batches import eval_batches
from tfshards._data.graph import Batch
from tfshards._format.selection import Selection, opened
from tfshards._memory.collaters import mention_collater
from tfshards._memory.hashes import mention_hash
from tfshards._memory.making import check_passages, passage_fields
from tfshards._memory.sharded import save_sharded_array
from tfshards._order.host import checked_offset
from tfshards._storage import storage

_CONFIG_KEYS = {
    "values": ("memory_pattern", "memory_key_pattern"),
    "hashes": ("memory_hash_pattern",),
    "entity_ids": ("memory_entity_pattern", "memory_entity_id_pattern"),
    "text_identifiers": ("memory_id_pattern",),
}


def build_memory(
    dataset: storage.PathLike | Selection,
    encoder: Callable[[Batch], Any],
    out_dir: storage.PathLike,
    *,
    batch_size: int = 32,
    max_mentions: int | None = None,
    max_length_with_entity_tokens: int | None = None,
    hash_bits: HashBits = 64,
    num_shards: int | None = None,
    stride: int = 1,
    offset: int | None = None,
    shard_size_divisible: int = 1,
) -> dict[str, str]:
    """Encodes every linked mention, and saves values, hashes, entity ids and text identifiers.

    This process's share of the arrays is held in RAM until it is saved, and each array needs twice
    its size while its batches are joined.

    Args:
        dataset: A dataset of passages, or a selection of one.
        encoder: A function that gets an unmasked batch from `mention_collater`, as numpy arrays,
            and returns an array with one row for each mention slot.
        out_dir: The folder for the sharded arrays.
        batch_size: The number of passages in each batch that the encoder gets.
        max_mentions: The number of mention slots per passage. By default there are as many as a
            passage has tokens, so that no mention is left out.
        max_length_with_entity_tokens: The value that training gives `mention_collater`. The two
            must agree, since entity markers move the mentions and so change their hashes.
        hash_bits: The size of the hashes: 64, or 32 for code that expects int32.
        num_shards: The number of files for each array, over all processes. By default it is
            `stride`.
        stride: The number of processes that share the work.
        offset: This process's number, from 0. It is required if `stride` is above 1.
        shard_size_divisible: Each file is padded with rows of zeros to a multiple of this many
            rows, as in `save_sharded_array`.

    Returns:
        The arrays' file patterns, under the config keys of `make_collater_fn` and `load_memory`.
    """
    data, folder = opened(dataset), storage.to_url(out_dir)
    passage_fields(data.path, data.manifest.schema)
    stride, offset = check_int("stride", stride, 1), checked_offset(stride, offset)
    count = stride if num_shards is None else check_int("num_shards", num_shards, 1)
    if count % stride:
        raise OptionError(f"num_shards is {count:,}, which stride {stride:,} does not divide.")
    slots = data.manifest.schema["text_ids"].size if max_mentions is None else max_mentions
    collate = mention_collater(
        max_mentions=slots,
        max_mention_targets=slots,
        max_length_with_entity_tokens=max_length_with_entity_tokens,
    )
    if not offset:  # One check is enough, since no memory loads without this process's files.
        log.info(check_passages(dataset))
    size = check_int("batch_size", batch_size, 1) * stride
    batches = eval_batches(
        dataset, global_batch_size=size, stride=stride, offset=offset, collate=collate
    )
    parts, left_out = collections.defaultdict(list), 0
    with progress_bar("build_memory", len(batches), "batch") as bar:
        for batch in batches.as_numpy_iterator():
            rows = _linked_rows(batch, np.asarray(encoder(dict(batch))), hash_bits)
            for name, values in rows.items():
                parts[name].append(values)
            linked = np.count_nonzero(batch["dense_span_starts"] * batch["dense_mention_mask"])
            left_out += int(linked) - len(rows["hashes"])
            bar.update()
    if not parts:
        raise OptionError(f"{data.path} holds no passages.")
    if left_out:
        log.warning(
            f"Skipped linked mentions: {left_out:,}. They had no room within max_mentions or "
            "max_length_with_entity_tokens."
        )
    patterns: dict[str, str] = {}
    for name, keys in _CONFIG_KEYS.items():
        prefix, array = storage.join(folder, name), np.concatenate(parts.pop(name))
        save_sharded_array(array, prefix, count, stride, offset, shard_size_divisible)
        patterns |= dict.fromkeys(keys, f"{prefix}-*-of-{count:05d}")
    return patterns


def _linked_rows(batch: Batch, values: np.ndarray, bits: HashBits) -> dict[str, np.ndarray]:
    """Returns the linked mentions in the order of the text."""
    starts: Any = batch.get("mention_memory_positions", batch["mention_start_positions"])
    identifiers = batch["text_identifiers"]
    if values.shape[:1] != starts.shape:
        raise OptionError(
            f"The encoder must return a row for each of the {len(starts):,} mention slots; got "
            f"the shape {list(values.shape)}."
        )
    order = np.lexsort([starts, batch["mention_batch_positions"]])
    kept = order[batch["mention_target_weights"][order] != 0]
    return {
        "values": values[kept],
        "hashes": mention_hash(starts[kept], identifiers[kept], bits=bits).numpy(),
        "entity_ids": batch["mention_target_ids"][kept],
        "text_identifiers": identifiers[kept],
    }
