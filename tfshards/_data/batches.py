"""`tfshards.train_batches` and `tfshards.eval_batches`."""

import tensorflow as tf

from tfshards._base.choices import GcsClient, Padding
from tfshards._data.collate import Collate, Collation
from tfshards._data.graph import Batch, for_this_host
from tfshards._data.native import can_read
from tfshards._data.ops import GRAPH
from tfshards._data.pipeline import Examples, Pipeline, Step
from tfshards._data.row_ops import Rows, padded
from tfshards._data.shards import reader_of
from tfshards._data.windows import Windows
from tfshards._format.selection import Selection
from tfshards._order.host import Host, checked_offset
from tfshards._plan import reading
from tfshards._plan.datasets import Sources
from tfshards._plan.groups import Arrangement
from tfshards._plan.plan import Plan
from tfshards._plan.spans import Run, spans_and_finish
from tfshards._storage import storage

_PREFETCHED_BATCHES = 2


def train_batches(
    source: Plan | Sources,
    *,
    global_batch_size: int | None = None,
    seed: int | None = None,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int | None = None,
    start_step: int = 0,
    stop_step: int | None = None,
    epochs: int | None = None,
    segments: bool | None = None,
    with_ids: bool = False,
    collate: Collate | None = None,
    collate_size: int | None = None,
    gcs_client: GcsClient | None = None,
) -> tf.data.Dataset:
    """Reads this host's rows of each shuffled global batch.

    The global batch at a step depends only on the plan. So a job can stop on any number of hosts,
    and resume from `start_step` on any other number.

    Args:
        source: A `Plan`, or the path of a saved one. It may also be a dataset or
            `{dataset: weight, ...}`, which with the next three arguments is short for
            `Plan(..., shuffle="coarse")`.
        global_batch_size: The number of rows in a batch, over all hosts. Leave it out with a plan.
        seed: The seed that decides the order of the examples. Leave it out with a plan.
        seq_len: For a token dataset, the length of `inputs` and `targets`. For a packed dataset it
            defaults to the length of the packs. Leave it out with a plan.
        stride: The number of hosts.
        offset: This host's number, from 0. It is required if `stride` is above 1.
        start_step: The number of the first batch to give. Nothing else is needed to resume a run.
        stop_step: End before this step.
        epochs: End before any source would go past this many epochs, counted from step 0.
        segments: For a token dataset, add `segment_ids` and `positions`, which mark the documents.
            By default, packs get them.
        with_ids: Add each row's `source_id` and `example_start`, which say where it came from.
        collate: A function of graph ops, called as `collate(batch, seed)`, whose result replaces
            the batch. The seed is a pair of int64 values, as stateless random ops take.
            Where a weight can be 0, it must use `weights`, pass them on, or delete them.
        collate_size: Run `collate` on each group of this many rows, and stack the results.
        gcs_client: The library that reads `gs://`. The default, `fsspec`, fetches only the bytes
            that are needed. `tensorflow` fetches far more, but makes no Python calls.
    """
    run = reading.training(
        source,
        global_batch_size=global_batch_size,
        seed=seed,
        seq_len=seq_len,
        host=Host(stride, checked_offset(stride, offset)),
        start_step=start_step,
        stop_step=stop_step,
        epochs=epochs,
        segments=segments,
        with_ids=with_ids,
    )
    return batches_of(run, collate, collate_size, gcs_client)


def eval_batches(
    source: storage.PathLike | Selection,
    *,
    global_batch_size: int,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int | None = None,
    segments: bool | None = None,
    padding: Padding = "zeros",
    collate: Collate | None = None,
    collate_size: int | None = None,
    gcs_client: GcsClient | None = None,
) -> tf.data.Dataset:
    """Reads this host's rows of each global batch, once through, in stored order.

    Every host takes the same number of steps. The float32 `weights` are 1 exactly once for each row
    or target token, and 0 for padding.

    Args:
        source: The dataset, or a selection of it.
        global_batch_size: The number of rows in a batch, over all hosts.
        seq_len: For a token dataset, the length of `inputs` and `targets`. For a packed dataset it
            defaults to the length of the packs.
        stride: The number of hosts.
        offset: This host's number, from 0. It is required if `stride` is above 1.
        segments: For a token dataset, add `segment_ids` and `positions`, which mark the documents.
            By default, packs get them.
        padding: What fills up the last batch. `zeros` puts zeros in every field, `repeat` repeats
            the last real row, and `none` leaves the batch short.
        collate: A function of graph ops, called as `collate(batch, seed)`, whose result replaces
            the batch. The seed is a pair of int64 values, as stateless random ops take.
            Where a weight can be 0, it must use `weights`, pass them on, or delete them.
        collate_size: Run `collate` on each group of this many rows, and stack the results.
        gcs_client: The library that reads `gs://`. The default, `fsspec`, fetches only the bytes
            that are needed. `tensorflow` fetches far more, but makes no Python calls.
    """
    run = reading.evaluation(
        source,
        global_batch_size=global_batch_size,
        seq_len=seq_len,
        host=Host(stride, checked_offset(stride, offset)),
        segments=segments,
        padding=padding,
    )
    return batches_of(run, collate, collate_size, gcs_client)


def batches_of(
    run: Run,
    collate: Collate | None,
    collate_size: int | None = None,
    gcs_client: GcsClient | None = None,
) -> tf.data.Dataset:
    collation = Collation(collate, collate_size, run)
    seq_lens = run.seq_lens if isinstance(run, reading.Training) else [run.seq_len]
    arrangement = Arrangement(run.datasets, lambda data: can_read(data.places, gcs_client))
    decoders: list[Examples] = []
    for group in arrangement.groups:
        reader = reader_of(group.stored, run.host.stride, gcs_client)
        decoders.append(
            Windows(group, reader, segments=run.segments, weights=run.has_masks)
            if group.has_tokens
            else Rows(group, reader)
        )
    pipeline = Pipeline(arrangement, decoders, seq_lens[0] if len(seq_lens) == 1 else None)
    # Even a dataset with no steps needs an element type, so the graph is built for one step.
    steps = run.steps or range(run.steps.start, run.steps.start + 1)
    spans, finish = spans_and_finish(GRAPH, run, arrangement, steps, _zeroed)

    def prepare(step: Step, batch: Batch) -> Batch:
        return collation.prepare(step, finish(batch, *step))

    token_bytes = 16 if run.segments else 8  # In a finished batch.
    unit_bytes = token_bytes if arrangement.groups[0].has_tokens else max(arrangement.unit_bytes)
    batch_bytes = run.host_rows[-1] * seq_lens[-1] * unit_bytes
    batches = pipeline.batches(spans, spans.count if run.steps else 0, prepare, batch_bytes)
    length = tf.data.INFINITE_CARDINALITY if run.is_endless else len(run.steps)
    return for_this_host(collation.apply(batches, batch_bytes), length).prefetch(
        _PREFETCHED_BATCHES
    )


def _zeroed(batch: Batch, kept: tf.Tensor) -> Batch:
    if kept.shape.rank == 2:
        return {name: tf.where(kept, values, 0) for name, values in batch.items()}
    real = tf.math.count_nonzero(kept)
    return {name: padded(values[:real], GRAPH.size(kept) - real) for name, values in batch.items()}
