"""A dataset seen as numbered examples, and the loop that reads them in any order."""

from typing import Any, Protocol

import tensorflow as tf

from tfshards._data.graph import Batch, traced
from tfshards._data.order import Order
from tfshards._data.shards import Shards

MIXED_BLOCKS = 512  # Fewer were measured to cost a language model some of its quality.

# Examples in their most compact form: dense tensors, in any nesting, with one row for each.
Packed = Any


class Examples(Protocol):
    """The rows of a row dataset, or the windows of a token dataset.

    Attributes:
        noun: What to call one in a message.
        count: How many there are.
        unpacked_bytes: About the size of one, as users get it.
        block_size: How many neighbours are worth reading at once.
        mixed_blocks: How many blocks to shuffle together.
        spare_rows: The rows of a buffer that follow each range and are no example.
    """

    shards: Shards
    noun: str
    count: int
    unpacked_bytes: int
    block_size: int
    mixed_blocks: int
    spare_rows: int

    def load(self, starts: tf.Tensor, counts: tf.Tensor) -> tf.data.Dataset:
        """Reads ranges of examples into a buffer, which is the dataset's one element."""

    def take(self, buffer: Any, rows: tf.Tensor) -> Packed:
        """Returns some rows of a buffer."""

    def unpack(self, packed: Packed) -> Batch:
        """Returns the examples as users get them."""

    def unpack_padded(self, packed: Packed, first: tf.Tensor, size: int) -> Batch:
        """Unpacks `size` examples from number `first` on, with weights, and zeros past the end."""


def packed_batches(
    examples: Examples, order: Order, start: tf.Tensor, stop: tf.Tensor
) -> tf.data.Dataset:
    """Yields `(step, packed examples)` for each step from `start` up to `stop`."""

    @traced
    def load(number: tf.Tensor) -> tf.data.Dataset:
        first_step, starts, counts, rows = order.round(number)
        if examples.spare_rows:
            ranges = tf.searchsorted(tf.cumsum(counts), tf.reshape(rows, [-1]), "right", tf.int64)
            rows += tf.reshape(ranges, tf.shape(rows)) * examples.spare_rows
        plan = tf.data.Dataset.from_tensors((first_step, rows))
        return tf.data.Dataset.zip(plan, examples.load(starts, counts))

    @traced
    def emit(plan: tuple[tf.Tensor, tf.Tensor], buffer: Any) -> tf.data.Dataset:
        first_step, rows = plan
        after = tf.minimum(first_step + tf.shape(rows, tf.int64)[0], stop)
        steps = tf.data.Dataset.range(tf.maximum(first_step, start), after)
        return steps.map(
            traced(lambda step: (step, examples.take(buffer, tf.gather(rows, step - first_step))))
        )

    after = tf.where(start < stop, order.round_of(stop - 1) + 1, 0)
    rounds = tf.data.Dataset.range(order.round_of(start), after)
    # The next round is read while this one is used, and no more than that is ever in memory.
    return rounds.flat_map(load).prefetch(1).flat_map(emit)


def read_runs(shards: Shards, runs: Any, read_run: Any) -> tf.data.Dataset:
    """Calls `read_run` on each run in parallel, and yields all the results as one, end to end.

    No result may be a slice: `rebatch` logs an error for each tensor that is a view of another.
    """
    pieces = tf.data.Dataset.from_tensor_slices(runs).map(
        traced(read_run), **shards.reader.parallel
    )
    return pieces.rebatch(2**62)
