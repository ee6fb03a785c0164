"""One source's order: which example stands at each position of each lane.

Think of the examples as a ring. Each epoch starts at a different place on the ring, and takes a
**stretch** of `steps` examples for each lane. The **remainder**, which lies just before the
starting place, is left out of that epoch. Each stretch is cut into equal blocks and a short
**leftover**. One keyed permutation deals the blocks out to the lanes, and another deals the
leftovers. In each **round** a lane takes some of its blocks, and shuffles their examples.

A source with no blocks has no lanes either. It is one permutation of all its examples in each
epoch, and whichever row draws from it next gets the next of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._order.blocks import Blocks, Stream
from tfshards._order.hashing import evenly_spaced, keyed, permute
from tfshards._order.ops import NUMPY, Array, Ops


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset in a run.

    Attributes:
        number: Its number, in the order in which the sources join. Its hash keys derive from this.
        stream: The dataset.
        window: The number of tokens in an example, or 1 for rows.
        count: The number of examples.
        blocks: How it is cut, or None if each example is placed on its own.
    """

    number: int
    stream: Stream
    window: int
    count: int
    blocks: Blocks | None

    def epoch_size(self, lanes: int) -> int:
        """Returns the number of examples in an epoch, without the remainder that is left out."""
        return self.count // lanes * lanes if self.blocks else self.count


class Layout(NamedTuple):
    """The numbers that define one source's shuffle, or arrays of them for several sources.

    Attributes:
        count: The number of examples in the source.
        steps: The number of examples that one lane has in one epoch.
        blocks: The number of blocks that one lane has in one epoch.
        length: The number of examples in a block.
        aligned: Every block starts at a multiple of this.
        fine: 1 if a lane takes from its blocks in turn.
        stagger: A lane skips this many examples of an epoch's first round, and has them at the end
            of the epoch.
    """

    count: Array
    steps: Array
    blocks: Array
    length: Array
    aligned: Array
    fine: Array
    stagger: Array
    shift_key: Array
    blocks_key: Array
    leftovers_key: Array
    steps_key: Array


def layout_of(source: Source, lanes: int, seed: int) -> Layout:
    cut, steps = source.blocks or Blocks(1, 1, 1), max(source.count // lanes, 1)
    blocks = max(steps // cut.size, 1)
    length = steps // blocks // cut.aligned * cut.aligned
    stagger = source.number * 618 % 1000 * length // 1000 if cut.staggered else 0
    keys = keyed(NUMPY, seed, source.number, np.arange(4)).tolist()
    return Layout(source.count, steps, blocks, length, cut.aligned, cut.fine, stagger, *keys)


class Widening(NamedTuple):
    """Says that a lane mixes `mixed` blocks from block `block` on, counted over all epochs."""

    block: Array
    mixed: Array


class Rounds(NamedTuple):
    """Some rounds, as arrays. Each covers blocks `first` up to `after` of one lane's epoch.

    `number` counts the lane's blocks before the round, over all epochs.
    """

    source: Array
    lane: Array
    epoch: Array
    first: Array
    after: Array
    number: Array


class Dealt(NamedTuple):
    """The examples of some rounds, each round's in the order in which its lane has them.

    Attributes:
        round: The index of the round that each example belongs to.
        position: Its position in its lane.
        example: Its number in its source.
        block: A small number, which is the same for neighbours that are read together.
        sizes: The number of examples in each round.
    """

    round: Array
    position: Array
    example: Array
    block: Array
    sizes: Array


class Shuffles:
    """The orders of all the sources of a run. Each method takes arrays of equal length."""

    def __init__(
        self,
        ops: Ops,
        lanes: int,
        layouts: Sequence[Layout],
        widenings: Sequence[Sequence[Widening]],
    ) -> None:
        self._ops, self._lanes = ops, lanes
        self._layouts = Layout(*map(ops.int64, np.array(layouts, np.int64).T))
        # All sources' widenings are in one sorted array, so that one search serves them all. Each
        # source's block numbers are shifted there by its own base.
        lasts = np.array([each[-1].block for each in widenings])
        bases = NUMPY.before(lasts + 1)
        listed = np.array([each for own in widenings for each in own], np.int64)
        self._bases, self._lasts = ops.int64(bases), ops.int64(lasts)
        self._widenings = Widening(*map(ops.int64, listed.T))
        self._axis = ops.int64(listed[:, 0] + np.repeat(bases, list(map(len, widenings))))

    def rounds(self, source: Array, lane: Array, position: Array) -> tuple[Rounds, Array]:
        """Returns the round that holds each position, and the position's index in that round."""
        ops, known = self._ops, self._layouts
        columns = known.steps, known.blocks, known.length, known.stagger
        steps, blocks, length, stagger = (ops.take(each, source) for each in columns)
        epoch, place = position // steps, (position + stagger) % steps
        block = ops.minimum(place // length, blocks - 1)
        reached = ops.minimum(epoch * blocks + block, ops.take(self._lasts, source))
        found = ops.count_to(self._axis, ops.take(self._bases, source) + reached) - 1
        widening = ops.rows(self._widenings, found)
        # The rounds are of equal size, since a short last one would mix poorly.
        low = ops.maximum(widening.block - epoch * blocks, 0)
        left = blocks - low
        rounds = ops.maximum(left // widening.mixed, 1)
        number = ((block - low + 1) * rounds - 1) // left
        first, after = low + left * number // rounds, low + left * (number + 1) // rounds
        rounds = Rounds(source, lane, epoch, first, after, epoch * blocks + first)
        return rounds, place - first * length

    def deal(self, rounds: Rounds) -> Dealt:
        ops = self._ops
        layout = ops.rows(self._layouts, rounds.source)
        is_last = rounds.after >= layout.blocks
        leftover = ops.where(is_last, layout.steps - layout.blocks * layout.length, 0)
        sizes = (rounds.after - rounds.first) * layout.length + leftover
        firsts, starts = rounds.first * layout.length, ops.before(sizes)
        steps_key = keyed(ops, layout.steps_key, rounds.lane)
        owner, number = ops.spread(rounds.after - rounds.first + 2 * ops.minimum(leftover, 1))
        begins, lengths = self.blocks(ops.rows(rounds, owner), number, ops.take(leftover, owner))

        block, within = ops.spread(lengths)
        own, count = ops.take(owner, block), ops.take(ops.take(layout.count, owner), block)
        place = ops.arange(ops.size(block)) + ops.take(firsts - starts, own)
        epoch_start = ops.take(rounds.epoch * layout.steps, own)
        block_key = ops.take(keyed(ops, ops.take(steps_key, owner), begins), block)
        at_random = keyed(ops, ops.take(steps_key, own), epoch_start + place)
        in_turn = evenly_spaced(ops, block_key, within)
        draws = ops.where(ops.take(layout.fine > 0, own), in_turn, at_random)
        order = ops.argsort_within(draws, sizes)
        example = ops.take(ops.take(begins, block) + within, order)
        wrapped = ops.int64(example >= count)
        place -= ops.take(layout.stagger, own)
        position = epoch_start + ops.where(place < 0, place + ops.take(layout.steps, own), place)
        block = 2 * ops.take(block, order) + wrapped
        return Dealt(own, position, example - wrapped * count, block, sizes)

    def blocks(self, rounds: Rounds, number: Array, leftover: Array) -> tuple[Array, Array]:
        """Returns where each round's block `number` begins, and its length.

        The two numbers after a round's last block stand for the two parts of its leftover. Where
        blocks are aligned, a stretch has room for only the whole records of its leftover, and the
        second part lies in a later stretch. Otherwise the second part is empty.
        """
        ops, lanes = self._ops, self._lanes
        layout = ops.rows(self._layouts, rounds.source)
        is_block = rounds.first + number < rounds.after
        dealt = permute(
            ops,
            ops.where(is_block, (rounds.first + number) * lanes, 0) + rounds.lane,
            ops.where(is_block, layout.blocks, 1) * lanes,
            keyed(ops, ops.where(is_block, layout.blocks_key, layout.leftovers_key), rounds.epoch),
        )
        aligned, in_blocks = layout.aligned, layout.blocks * layout.length
        in_stretch = dealt // layout.blocks * layout.steps // aligned * aligned
        # `start` and `stop` are positions in all the leftovers, laid end to end.
        start, stop = dealt * leftover, (dealt + 1) * leftover
        middle = ops.maximum(stop - stop % aligned, start)
        is_first = rounds.first + number <= rounds.after
        start, stop = ops.where(is_first, start, middle), ops.where(is_first, middle, stop)
        stretches = (start - start % aligned + aligned - 1) // ops.maximum(leftover, 1) + 1
        begins = ops.where(
            is_block,
            in_stretch + dealt % layout.blocks * layout.length,
            ops.minimum(stretches, lanes) * in_blocks + start,
        )
        begins = (begins + ring_start(ops, layout, rounds.epoch)) % layout.count
        return begins, ops.where(is_block, layout.length, stop - start)

    def in_full(self, source: Array, draw: Array) -> Array:
        """Returns the example that each draw from a source with no blocks gets."""
        ops = self._ops
        count, key = ops.take(self._layouts.count, source), self._layouts.blocks_key
        return permute(ops, draw % count, count, keyed(ops, ops.take(key, source), draw // count))


def ring_start(ops: Ops, layout: Layout, epoch: Any) -> Array:
    """Returns the example with which an epoch's first stretch begins."""
    # Each epoch starts 0.618 of the ring further on (the golden ratio), so that successive epochs
    # leave out different examples.
    turned = epoch * ops.maximum(layout.count * 618 // 1000, 1)
    shift = (layout.shift_key % layout.count + turned) % layout.count
    return shift - shift % layout.aligned


def widened(
    layout: Layout, widenings: tuple[Widening, ...], lanes: int, used: int, mixed: int
) -> tuple[Widening, ...]:
    """Adds a widening to `mixed` blocks, from the first round that no lane has begun.

    No lane has begun an example at or past the position `used`.
    """
    if mixed <= widenings[-1].mixed:
        return widenings
    block: Any = 0
    if used:
        # The last positions of a staggered epoch go back to its first round.
        epoch, index = divmod(used - 1, layout.steps)
        position = epoch * layout.steps + min(index, layout.steps - 1 - layout.stagger)
        zero, shuffles = np.zeros(1, np.int64), Shuffles(NUMPY, lanes, [layout], [widenings])
        block = epoch * layout.blocks + shuffles.rounds(zero, zero, zero + position)[0].after[0]
    return (*widenings, Widening(int(block), mixed))
