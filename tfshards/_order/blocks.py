"""How large a source's blocks are, and how many of them a lane mixes.

A **block** is a run of neighbouring examples, which is cheap to read. Small blocks shuffle better,
and large ones read faster. Each value of `shuffle` is one setting of this trade-off.
"""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

# The number of blocks that all lanes together mix at once. With fewer, a language model was
# measured to lose some quality.
MIXED_BLOCKS = 512
BLOCK_TOKENS = 1 << 17
BLOCK_BYTES = 1 << 18
MAX_BLOCK_ROWS = 256

_MANY_LANES = 256  # Above this, coarse blocks of tokens are half the size, to save memory.
# A coarse block has at least this many records if each holds several rows, because the records at
# both ends of a block are read whole.
_PACKED_RECORDS = 4

# Reading a block costs one extra record, which at this block size adds a sixth.
_FINE_BLOCK_TOKENS = 3 << 14
# A source with a smaller share of the weight gets two thirds of that size, to save memory.
_LIGHT = Fraction(1, 64)
_FINE_BLOCK_BYTES = 1 << 14
_FINE_ROW_BYTES = 1 << 8  # A reader needs this much memory for even the smallest row.
_FINE_TOKEN_BLOCKS = 4  # The fewest blocks of tokens that a lane mixes.
_FINE_ROW_BLOCKS = 16  # Rows need more, since they are often sorted by their label.
# A lane's epoch has at least this many blocks, so a small source gets smaller ones.
_FEWEST_TOKEN_BLOCKS = 3
_FEWEST_STEPS = 8  # A source with fewer examples per lane than this is shuffled in full.


class Entry(NamedTuple):
    """One entry of a mixture: a dataset, and any selection of it.

    `copy` tells the entries apart if a mixture names the same dataset more than once.
    """

    name: str
    copy: int
    where: Any = None

    def __str__(self) -> str:
        return f"{self.name} where {self.where}" if self.where else self.name


@dataclasses.dataclass(frozen=True)
class ChosenRows:
    """The ascending numbers of the selected `rows`, out of `extent` rows."""

    extent: int
    rows: np.ndarray = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Stream:
    """What the order knows of a dataset, or of a part that was appended to one.

    Attributes:
        name: The dataset's path, which messages also use.
        size: The number of its tokens, or of its rows.
        row_bytes: The approximate size of a row, or None for a token dataset.
        record_rows: The number of rows in each record.
        copy: Tells apart the entries of a mixture that name the same dataset.
        shards: The dataset's shards that it covers.
        start: The token or row of the dataset at which it begins.
        pack_length: If it holds packs, their length. A pack has no target beyond its own end.
        where: For a selection, what it is known by. `size` then counts only what is selected. The
            tokens of selected documents are a stream of their own, which begins at 0.
        choice: For a selection of rows, those in these shards.
    """

    name: str
    size: int
    row_bytes: int | None
    record_rows: int = 1
    copy: int = 0
    shards: range = range(0)
    start: int = 0
    pack_length: int | None = None
    where: Any = None
    choice: ChosenRows | None = None

    @property
    def extent(self) -> int:
        """The number of tokens or rows in its shards, including rows that are not selected."""
        return self.choice.extent if self.choice else self.size

    def examples(self, window: int) -> int:
        """Counts its rows, packs or windows. A window needs one more token as its last target."""
        if self.row_bytes is not None:
            return self.size
        return max(self.size - (not self.pack_length), 0) // window

    @property
    def entry(self) -> Entry:
        """The mixture entry that it belongs to, which all parts of a grown dataset share."""
        return Entry(self.name, self.copy, self.where)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How one source is cut into blocks. This does not change with the source's weight.

    Attributes:
        size: The smallest number of examples in a block. A block may have up to twice as many, or
            fewer if a lane's whole epoch is shorter.
        mixed: The smallest number of blocks that a lane shuffles together when the source joins.
        mixed_alone: The number that `mixed` can grow to if the source later gets more weight.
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
        """Returns how many blocks a lane mixes while the source has this share of the weight."""
        return max(self.mixed, math.ceil(self.mixed_alone * min(2 * share, Fraction(1))))


def choose_blocks(
    shuffle: str, stream: Stream, window: int, count: int, lanes: int, share: Fraction
) -> Blocks | None:
    """Returns a source's blocks, or None if each of its examples is placed on its own.

    Args:
        shuffle: The plan's `shuffle`.
        stream: The source's dataset.
        window: The number of tokens in an example.
        count: The number of examples.
        lanes: The number of lanes.
        share: The source's share of the weight, which decides its share of the reader's memory.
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
    """Returns the number of examples in a block, and how many blocks all lanes mix together."""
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
    """Returns the number of examples in a block, how many blocks a lane mixes, and `aligned`."""
    is_rows = stream.row_bytes is not None and stream.record_rows == 1
    mixed = max(_FINE_ROW_BLOCKS if is_rows else _FINE_TOKEN_BLOCKS, -(-MIXED_BLOCKS // lanes))
    # This is the fraction of a coarse block's size at which a fine mix needs as much memory as a
    # coarse one.
    part = share * MIXED_BLOCKS / (mixed * lanes)
    if stream.row_bytes is None:
        fewest = _FINE_BLOCK_TOKENS * (2 if share < _LIGHT else 3) // 3
        size = -(-max(int(BLOCK_TOKENS * part), fewest) // window)
        # If a block is a single example, the blocks' order is random enough without mixing.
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
