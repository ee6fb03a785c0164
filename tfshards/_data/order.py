"""Which example each row of each batch gets: arithmetic on the step number, free of I/O.

A **slot** is one row number of the global batch. A host owns whole slots, and nothing about a slot
depends on who owns it. A **block** is a run of neighbouring examples, which is cheap to read. A
**round** is a run of steps whose examples are read together.
"""

import dataclasses
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfshards._data.graph import int64
from tfshards._data.hashing import keyed, permute

_SHIFT, _BLOCKS, _LEFTOVERS, _STEPS = range(4)


class Round(NamedTuple):
    """What a host reads for some steps, and in which order it uses that.

    Attributes:
        first_step: The round's first step.
        starts: Where each range of examples starts.
        counts: The examples in each range. None is 0.
        picks: `[steps, slots]` positions in the ranges, laid end to end.
    """

    first_step: tf.Tensor
    starts: tf.Tensor
    counts: tf.Tensor
    picks: tf.Tensor


class Order(Protocol):
    def round_of(self, step: tf.Tensor) -> tf.Tensor: ...

    def round(self, number: tf.Tensor) -> Round: ...


@dataclasses.dataclass(frozen=True)
class ShuffledOrder:
    """A block shuffle of `count` examples, new in each epoch.

    The examples form a ring. An epoch starts at its own place on it and takes one stretch of
    `steps` examples for each slot; the remainder is what lies before that place. Every stretch is
    cut into equal blocks and a short leftover. The blocks are dealt out to the slots at random, and
    so are the leftovers. In each round a slot takes some of its blocks, and shuffles their
    examples.

    Attributes:
        count: The examples in the dataset.
        batch_size: The slots of the global batch.
        slots: This host's slots.
        seed: The user's seed.
        stream: Tells apart the sources of a mixture.
        block_size: The examples in a block: this many, up to twice that, or a slot's whole epoch.
        mixed_blocks: The blocks in a round, over all slots, at least.
    """

    count: int
    batch_size: int
    slots: range
    seed: int
    stream: int
    block_size: int
    mixed_blocks: int

    @property
    def steps(self) -> int:
        """In one epoch."""
        return self.count // self.batch_size

    @property
    def _blocks(self) -> int:
        """For one slot, in one epoch."""
        return max(self.steps // self.block_size, 1)

    @property
    def _length(self) -> int:
        return self.steps // self._blocks

    @property
    def _rounds(self) -> int:
        """In one epoch. They are of equal size, since a short last one would mix poorly."""
        return max(self._blocks // -(-self.mixed_blocks // self.batch_size), 1)

    def round_of(self, step: tf.Tensor) -> tf.Tensor:
        block = tf.minimum(step % self.steps // self._length, self._blocks - 1)
        return step // self.steps * self._rounds + ((block + 1) * self._rounds - 1) // self._blocks

    def round(self, number: tf.Tensor) -> Round:
        epoch, part = number // self._rounds, number % self._rounds
        first, after = (self._blocks * each // self._rounds for each in (part, part + 1))
        slots = tf.range(self.slots.start, self.slots.stop, dtype=tf.int64)[:, None]
        # Outside the graph, since TensorFlow optimizes that anew for each iterator.
        with tf.init_scope():
            keys = [keyed(self.seed, self.stream, purpose) for purpose in range(4)]

        places = tf.range(first, after) * self.batch_size + slots
        blocks = permute(places, self._blocks * self.batch_size, keyed(keys[_BLOCKS], epoch))
        starts = blocks // self._blocks * self.steps + blocks % self._blocks * self._length
        counts = tf.fill(tf.shape(starts), int64(self._length))
        steps = (after - first) * self._length
        if leftover := self.steps % self._blocks:
            stretches = permute(slots, self.batch_size, keyed(keys[_LEFTOVERS], epoch))
            extra = tf.cast(tf.equal(after, self._blocks), tf.int64) * leftover
            starts = tf.concat([starts, (stretches + 1) * self.steps - leftover], 1)
            counts = tf.concat([counts, tf.fill(tf.shape(slots), extra)], 1)
            steps += extra

        # Going round by the golden ratio keeps successive remainders apart.
        shift = keys[_SHIFT] % self.count + epoch * max(self.count * 618 // 1000, 1)
        starts, counts = _unwrap((starts + shift) % self.count, counts, self.count)
        first_step = epoch * self.steps + first * self._length
        draws = keyed(keys[_STEPS], slots, first_step + tf.range(steps))
        picks = (
            tf.cast(tf.argsort(draws, stable=True), tf.int64) + (slots - self.slots.start) * steps
        )
        return Round(first_step, starts, counts, tf.transpose(picks))


def _unwrap(starts: tf.Tensor, counts: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Flattens ranges on a ring, divides one that passes its end, and drops the empty ones."""
    inside = tf.minimum(counts, size - starts)
    starts = tf.reshape(tf.stack([starts, tf.zeros_like(starts)], -1), [-1])
    counts = tf.reshape(tf.stack([inside, counts - inside], -1), [-1])
    kept = tf.where(counts > 0)[:, 0]
    return tf.gather(starts, kept), tf.gather(counts, kept)


@dataclasses.dataclass(frozen=True)
class StoredOrder:
    """Step `s` gives slot `j` example `s * batch_size + j`, or past the end any example."""

    count: int
    batch_size: int
    slots: range
    round_steps: int

    @property
    def steps(self) -> int:
        return -(-self.count // self.batch_size)

    def round_of(self, step: tf.Tensor) -> tf.Tensor:
        return step // self.round_steps

    def round(self, number: tf.Tensor) -> Round:
        first_step, width = number * self.round_steps, len(self.slots)
        steps = tf.range(first_step, tf.minimum(first_step + self.round_steps, self.steps))
        starts = tf.minimum(steps * self.batch_size + self.slots.start, self.count - 1)
        counts = tf.minimum(self.count - starts, width)
        picks = (steps - first_step)[:, None] * width + tf.range(width, dtype=tf.int64)
        return Round(first_step, starts, counts, tf.minimum(picks, tf.reduce_sum(counts) - 1))
