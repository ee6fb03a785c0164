"""Masking whole mentions and other tokens, for all passages of a batch at once."""

import tensorflow as tf

from tfshards._collaters import graph_ops
from tfshards._collaters.graph_ops import draws, scattered, sizes
from tfshards._collaters.masking import DRAWS, MENTIONS, Masking, share
from tfshards._data.graph import Batch
from tfshards._memory.passages import Spans, int32


def with_masks(batch: Batch, spans: Spans, masking: Masking, rate: float, seed: tf.Tensor) -> Batch:
    """Masks a share `rate` of the mentions, and then other tokens. Returns the new features."""
    ids, is_other = batch["text_ids"], (batch["text_mask"] != 0) & ~spans.covered
    return masking.apply(graph_ops, ids, is_other, _ranks(spans, sizes(ids), rate, seed), seed)


def _ranks(spans: Spans, shape: list[int], rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Chooses mentions. Returns the rank of each token's mention, or 0 if it is in no chosen one.

    A mention's tokens share a rank, so that `max_mlm_targets` cuts at most one mention short.
    """
    rows, length = shape
    passages, count = spans.starts // length, tf.size(spans.starts)
    # One sort shuffles the mentions within every passage, and keeps the passages in order.
    noise = tf.cast(draws(seed, MENTIONS, [count], DRAWS), tf.int64)
    keys = tf.cast(passages, tf.int64) * DRAWS + noise
    shuffled = tf.math.invert_permutation(tf.math.top_k(-keys, count).indices)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(passages), passages, rows)
    turns = shuffled - tf.gather(tf.cumsum(counts, exclusive=True), passages)
    chosen = int32(turns < tf.gather(share(graph_ops, counts, rate), passages))
    ranks = chosen * (length - turns)
    opened = tf.cumsum(scattered(spans.starts, ranks, shape), 1)
    closed = tf.cumsum(scattered(spans.ends, ranks, shape), 1, exclusive=True)
    return tf.minimum(opened - closed, DRAWS)
