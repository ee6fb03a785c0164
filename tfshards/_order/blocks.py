"""How large a source's blocks are, and how many of them a lane mixes.

A **block** is a run of neighbouring examples, which is cheap to read. Small blocks shuffle better,
and large ones read faster. Each `shuffle` is one setting of this trade.
"""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

SHUFFLES = ("coarse", "fine", "full")

MIXED_BLOCKS = 512  # Over all lanes. Fewer were measured to cost a language model some quality.
BLOCK_TOKENS = 1 << 17
BLOCK_BYTES = 1 << 18
MAX_BLOCK_ROWS = 256

_MANY_LANES = 256  # Above this, coarse blocks of tokens are half the size, to save memory.
_PACKED_RECORDS = 4  # In a coarse block, at least: the record at each of its ends is read whole.

# A block is read with one record more than it holds, which is a sixth more at this size.
_FINE_BLOCK_TOKENS = 3 << 14
_LIGHT = Fraction(1, 64)  # A source below this share gets two thirds of that size, to save memory.
_FINE_BLOCK_BYTES = 1 << 14
_FINE_ROW_BYTES = 1 << 8  # A reader needs this much memory for even the smallest row.
_FINE_TOKEN_BLOCKS = 4  # In a lane's mix.
_FINE_ROW_BLOCKS = 16  # More than for tokens, since rows are often sorted by their label.
_FEWEST_TOKEN_BLOCKS = 3  # In a lane's epoch. A small source gets smaller blocks instead.
_FEWEST_STEPS = 8  # A source with fewer examples for each lane is shuffled in full.


class Entry(NamedTuple):
    """One entry of a mixture: a dataset, which copy of it, and any condition on its rows."""

    name: str
    copy: int
    where: Any = None

    def __str__(self) -> str:
        return f"{self.name} where {self.where}" if self.where else self.name


@dataclasses.dataclass(frozen=True)
class Choice:
    """The ascending `rows`, of `extent` in all, that meet the condition `where`."""

    where: Any
    extent: int
    rows: np.ndarray = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Stream:
    """What the order knows of a dataset, or of a part that was appended to one.

    Attributes:
        name: What to call it in a message.
        size: Its tokens, or its rows.
        row_bytes: About the size of a row, or None for tokens.
        record_rows: The rows that each record holds.
        copy: Tells apart the entries of a mixture that name one dataset.
        shards: The dataset's shards that it covers.
        start: The token or row of the dataset with which it begins.
        pack_length: If it holds packs, their length. A pack has no target beyond its own end.
        choice: If it is only some of the rows of those shards, which. `size` then counts these.
    """

    name: str
    size: int
    row_bytes: int | None
    record_rows: int = 1
    copy: int = 0
    shards: range = range(0)
    start: int = 0
    pack_length: int | None = None
    choice: Choice | None = None

    @property
    def extent(self) -> int:
        """The tokens or rows of its shards."""
        return self.choice.extent if self.choice else self.size

    def examples(self, window: int) -> int:
        """Counts its rows, its packs, or its windows, which each need one token more."""
        if self.row_bytes is not None:
            return self.size
        return max(self.size - (not self.pack_length), 0) // window

    @property
    def entry(self) -> Entry:
        """The same for all the parts that one entry of a mixture stands for."""
        return Entry(self.name, self.copy, self.choice and self.choice.where)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How one source is cut. It stays as it is when the source's weight changes.

    Attributes:
        size: The examples in a block: this many, up to twice that, or a lane's whole epoch.
        mixed: The blocks that a lane shuffles together, at least, when the source joins.
        mixed_alone: What that can grow to, if the source later gets more of the weight.
        fine: Whether a lane takes from its blocks in turn, rather than at random.
        aligned: A block starts at a multiple of this many examples.
        staggered: Whether its lanes begin inside a block. Many sources of equal weight would
            otherwise all need their whole blocks in memory at once.
    """

    size: int
    mixed: int
    mixed_alone: int
    fine: bool = False
    aligned: int = 1
    staggered: bool = False

    def mixed_at(self, share: Fraction) -> int:
        """The blocks that a lane should mix while the source has this share of the weight."""
        return max(self.mixed, math.ceil(self.mixed_alone * min(2 * share, Fraction(1))))


def choose_blocks(
    shuffle: str, stream: Stream, window: int, count: int, lanes: int, share: Fraction
) -> Blocks | None:
    """Returns a source's blocks, or None if each of its examples is placed on its own.

    Args:
        shuffle: One of `SHUFFLES`.
        stream: The source's dataset.
        window: The tokens in an example.
        count: The number of examples.
        lanes: The number of lanes.
        share: Its share of the weight. A mixture's sources share the memory by it.
    """
    if shuffle == "coarse" and count >= lanes:
        size, in_all = _coarse(stream, window, lanes)
        mixed = math.ceil(in_all * share / lanes)
        return Blocks(size, mixed, mixed)
    if shuffle == "fine" and count >= _FEWEST_STEPS * lanes:
        size, mixed, aligned = _fine(stream, window, count // lanes, lanes, share)
        blocks = Blocks(size, 1, mixed, True, aligned, share < _LIGHT)
        return dataclasses.replace(blocks, mixed=blocks.mixed_at(share))
    return None


def _coarse(stream: Stream, window: int, lanes: int) -> tuple[int, int]:
    """Returns the examples in a block, and the blocks in the mix over all lanes."""
    if stream.row_bytes is None:
        tokens = BLOCK_TOKENS // (2 if lanes > _MANY_LANES else 1)
        return -(-tokens // window), _clip(MIXED_BLOCKS * tokens // window, 1, MIXED_BLOCKS)
    row_bytes, room = _power_of_two(stream.row_bytes), MIXED_BLOCKS * BLOCK_BYTES
    size = _clip(BLOCK_BYTES // row_bytes, 1, MAX_BLOCK_ROWS)
    if stream.record_rows > 1:
        size, room = max(size, _PACKED_RECORDS * stream.record_rows), room * _PACKED_RECORDS
    return size, _clip(room // (row_bytes * size), 1, MIXED_BLOCKS)


def _fine(
    stream: Stream, window: int, steps: int, lanes: int, share: Fraction
) -> tuple[int, int, int]:
    """Returns the examples in a block, the blocks in a lane's mix, and the blocks' alignment."""
    is_rows = stream.row_bytes is not None and stream.record_rows == 1
    mixed = max(_FINE_ROW_BLOCKS if is_rows else _FINE_TOKEN_BLOCKS, -(-MIXED_BLOCKS // lanes))
    # Of a coarse block, so that all the blocks in the mix need as much memory as coarse ones.
    part = share * MIXED_BLOCKS / (mixed * lanes)
    if stream.row_bytes is None:
        fewest = _FINE_BLOCK_TOKENS * (2 if share < _LIGHT else 3) // 3
        size = -(-max(int(BLOCK_TOKENS * part), fewest) // window)
        # An example that is longer than a block is a block, and a random one: mixing adds nothing.
        return min(size, steps // _FEWEST_TOKEN_BLOCKS), mixed if size > 1 else 1, 1
    row_bytes = max(_power_of_two(stream.row_bytes), _FINE_ROW_BYTES)
    size = _clip(max(int(BLOCK_BYTES * part), _FINE_BLOCK_BYTES) // row_bytes, 1, MAX_BLOCK_ROWS)
    size, aligned = _clip(steps // _FINE_ROW_BLOCKS, 1, size), min(stream.record_rows, steps)
    size = max(size // aligned, 1) * aligned
    return size, mixed if size > 1 else 1, aligned


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _clip(number: int, low: int, high: int) -> int:
    return min(max(number, low), high)
