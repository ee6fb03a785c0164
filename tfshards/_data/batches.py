"""`tfshards.train_batches` and `tfshards.eval_batches`."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError, check_int
from tfshards._data import mixture
from tfshards._data.collate import Collate, Collation
from tfshards._data.examples import Examples, Packed, packed_batches
from tfshards._data.graph import Batch, for_this_host, int64, parallel_for, traced
from tfshards._data.host import Host
from tfshards._data.order import ShuffledOrder, StoredOrder
from tfshards._data.rows import Rows
from tfshards._data.shards import Shards
from tfshards._data.shares import Share, divide
from tfshards._data.windows import Windows
from tfshards._format import storage

MAX_STEPS = 1 << 40
MAX_SEQ_LEN = 1 << 26
_PREFETCHED_BATCHES = 2


def train_batches(
    source: storage.PathLike | Mapping[Any, float],
    *,
    global_batch_size: int,
    seed: int,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int = 0,
    start_step: int = 0,
    epochs: int | None = None,
    segments: bool = False,
    collate: Collate | None = None,
    collate_size: int | None = None,
) -> tf.data.Dataset:
    """Reads this host's rows of each shuffled global batch.

    The global batch at a step depends only on the data, `seed`, `global_batch_size` and `seq_len`.
    So a job can stop on any number of hosts and go on, from `start_step`, on any other.

    Args:
        source: A dataset, or `{dataset: weight, ...}` for a mixture.
        global_batch_size: The rows of a batch, over all hosts.
        seed: Decides the order.
        seq_len: For a token dataset, the length of `inputs` and `targets`.
        stride: The number of hosts.
        offset: This host's number, from 0.
        start_step: The number of the first batch to give. It is the reader's whole state.
        epochs: Where to end, counted from step 0; by default, never. A mixture ends before any of
            its sources would go past this many.
        segments: For a token dataset, add `segment_ids` and `positions`.
        collate: Runs in the graph as `collate(batch, seed)`. The seed suits stateless random ops.
        collate_size: Run `collate` on each group of this many rows, and stack the results.
    """
    slots = Host(stride, offset).slots(global_batch_size)
    seed, start = (
        check_int("seed", seed, 0, 2**63 - 1),
        check_int("start_step", start_step, 0, MAX_STEPS),
    )
    collation = Collation(collate, collate_size, slots, seed)
    weights = mixture.checked_weights(
        source if isinstance(source, Mapping) else {storage.to_url(source): 1}
    )
    datasets = [Shards(path) for path in weights]
    mixture.check_alike(datasets)
    shares = divide(list(weights.values()), int(global_batch_size), slots)
    ingredients = [
        _ingredient(
            _examples(shards, seq_len, global_batch_size, segments),
            share,
            len(slots) * int(stride),
            slots,
            seed,
            stream,
        )
        for stream, (shards, share) in enumerate(zip(datasets, shares, strict=True))
    ]
    stop, length = MAX_STEPS, tf.data.INFINITE_CARDINALITY
    if epochs is not None:
        count = check_int("epochs", epochs, 1)
        stop = min(
            stop, *(each.share.steps_within(count * each.order.steps) for each in ingredients)
        )
        length = max(stop - start, 0)
    if len(ingredients) > 1:
        batches = mixture.mixed_batches(ingredients, start, stop)
    else:
        examples, order, _ = ingredients[0]
        packed = packed_batches(examples, order, int64(start), int64(stop))
        batches = packed.map(
            traced(lambda step, rows: (step, examples.unpack(rows))),
            **parallel_for(examples.unpacked_bytes * len(slots)),
        )
    return for_this_host(collation.apply(batches), length).prefetch(_PREFETCHED_BATCHES)


def eval_batches(
    source: storage.PathLike,
    *,
    global_batch_size: int,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int = 0,
    segments: bool = False,
    collate: Collate | None = None,
    collate_size: int | None = None,
) -> tf.data.Dataset:
    """Reads this host's rows of each global batch, once through, in stored order.

    The end is padded with zeros, so that every host takes the same number of steps. The float32
    `weights` are 1 for each row or target token, exactly once, and 0 for padding.

    The arguments are those of `train_batches`.
    """
    slots = Host(stride, offset).slots(global_batch_size)
    collation = Collation(collate, collate_size, slots, seed=0)
    if isinstance(source, Mapping):
        raise OptionError(
            "eval_batches takes one dataset. Evaluate a mixture's sources one by one."
        )
    examples = _examples(Shards(source), seq_len, global_batch_size, segments, partial=True)
    if isinstance(examples, Rows) and "weights" in examples.shards.manifest.schema:
        raise OptionError(
            f'{examples.shards.path} has a field "weights", which eval_batches would replace. '
            "Write it under another name."
        )
    round_steps = max(examples.block_size * examples.mixed_blocks // 8 // len(slots), 1)
    order = StoredOrder(examples.count, int(global_batch_size), slots, round_steps)

    @traced
    def unpack(step: tf.Tensor, packed: Packed) -> tuple[tf.Tensor, Batch]:
        return step, examples.unpack_padded(
            packed, step * order.batch_size + slots.start, len(slots)
        )

    batches = packed_batches(examples, order, int64(0), int64(order.steps))
    batches = batches.map(unpack, **parallel_for(examples.unpacked_bytes * len(slots)))
    return for_this_host(collation.apply(batches), order.steps).prefetch(_PREFETCHED_BATCHES)


def _examples(
    shards: Shards, seq_len: int | None, batch_size: int, segments: bool, *, partial: bool = False
) -> Examples:
    if shards.manifest.kind == "rows":
        if seq_len is not None or segments:
            raise OptionError(
                f"{shards.path} holds rows, which take neither seq_len nor segments. If its "
                "records "
                "are one stream of tokens, adopt or reshard it with --token_key."
            )
        return Rows(shards)
    if seq_len is None:
        raise OptionError(f"{shards.path} holds tokens, so it needs seq_len, such as seq_len=2048.")
    return Windows(
        shards,
        check_int("seq_len", seq_len, 1, MAX_SEQ_LEN),
        batch_size,
        segments=segments,
        partial=partial,
    )


def _ingredient(
    examples: Examples, share: Share, batch_size: int, slots: range, seed: int, stream: int
) -> mixture.Ingredient:
    path, count, nouns = examples.shards.path, examples.count, f"{examples.noun}s"
    if count < batch_size:
        raise DatasetError(
            f"{path} has {count:,} {nouns}, fewer than one global batch of {batch_size:,}. "
            f"Use a smaller global_batch_size{' or seq_len' if examples.noun == 'window' else ''}."
        )
    steps, left = divmod(count, batch_size)
    remainder = f" A remainder of {left:,} is left out of each epoch, and differs between epochs."
    log.info(f"{path}: {count:,} {nouns}, {steps:,} steps per epoch.{remainder if left else ''}")
    # The sources of a mixture share the blocks in the mix, and so the memory.
    blocks = math.ceil(examples.mixed_blocks * share.fraction)
    order = ShuffledOrder(count, batch_size, slots, seed, stream, examples.block_size, blocks)
    return mixture.Ingredient(examples, order, share)
