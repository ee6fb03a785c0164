"""Finds the place in the data that each row of a batch gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._order import shares
from tfshards._order.lanes import ranks, turns_taken
from tfshards._order.ops import NUMPY, Array, Ops
from tfshards._order.shuffle import Shuffles, Source, layout_of
from tfshards._order.timeline import Mixture, Timeline

# A key is `cell * _CELL + position % _CELL`, where a cell numbers one lane of one source.
_CELL = 1 << 30
_MAX_WAIT = 1 << 30
_NEVER = 2**63 - 1
BLOCK_NUMBERS = 4  # Block numbers are below this multiple of the number of pieces.


class Pieces(NamedTuple):
    """The pieces that some rows get, and the other pieces of the same blocks.

    A piece is what one row of a batch gets: `seq_len` tokens, or one row of a dataset.

    Attributes:
        starts: Where each piece begins, in tokens or rows, with the sources laid end to end.
        blocks: A small number for each piece. Neighbours that are cheap to read together share it.
        waits: About how many turns each piece's lane takes before it needs the piece, or -1 if the
            piece is not worth keeping for later.
    """

    starts: Array
    blocks: Array
    waits: Array


class _Leaves(NamedTuple):
    """A mixture's sources, as arrays with one entry for each leaf of the mixture's tree.

    Attributes:
        source: The source's number.
        in_full: 1 if the source has no blocks, so that its examples are shuffled in full.
        pieces: The number of pieces in one of its examples.
        wait: How many turns a lane takes from one piece of the source to the next, rounded up.
        epoch: The number of examples in an epoch, of one lane if the source has blocks.
        base: The position, in pieces, of the lane that is furthest behind when the mixture begins.
        ahead: `[leaves * lanes]`: how far each lane is ahead of `base` at that time.
    """

    source: Array
    in_full: Array
    pieces: Array
    wait: Array
    epoch: Array
    base: Array
    ahead: Array


class _Borrowed(NamedTuple):
    """The places whose examples `Progress.levelled` took from other places.

    Attributes:
        key: The key of each such place, in ascending order.
        lane: The lane that its example was taken from.
        position: The position that the example had in that lane.
    """

    key: Array
    lane: Array
    position: Array


class _Start(NamedTuple):
    turn: Any
    seq_len: Any


class _Selections:
    """Maps positions in a selection to the rows of its dataset.

    A selection of `n` rows is ordered as if it were the first `n` rows of the dataset.
    """

    def __init__(self, ops: Ops, sources: Sequence[Source], bases: Sequence[int]) -> None:
        placed = sorted({bases[each.number]: each.stream.choice for each in sources}.items())
        rows = [np.zeros(1, np.int64), *(choice.rows for _, choice in placed if choice)]
        sizes = np.array([len(choice.rows) if choice else 0 for _, choice in placed])
        self._ops, self._bases = ops, ops.int64([base for base, _ in placed])
        self._rows = ops.int64(np.concatenate(rows))
        self._firsts = ops.int64(np.where(sizes, NUMPY.before(sizes) + 1, 0))  # 0 if all are read.

    def rows(self, starts: Array) -> Array:
        ops, number = self._ops, self._ops.count_to(self._bases, starts) - 1
        base, first = ops.take(self._bases, number), ops.take(self._firsts, number)
        chosen = ops.take(self._rows, ops.where(first > 0, first + starts - base, 0))
        return ops.where(first > 0, base + chosen, starts)


class Locator:
    """Finds the piece of data that each turn of a run gets.

    Args:
        ops: The library to compute with.
        timeline: The run.
        mixtures: The mixtures to prepare for. `locate` takes an index into this sequence.
        bases: By source number, where each source begins when all are laid end to end.
    """

    def __init__(
        self, ops: Ops, timeline: Timeline, mixtures: Sequence[Mixture], bases: Sequence[int]
    ) -> None:
        self._ops, self._lanes = ops, (lanes := timeline.settings.lanes)
        joined = mixtures[-1].progress
        layouts = [layout_of(each.source, lanes, timeline.settings.seed) for each in joined]
        self._shuffles = Shuffles(ops, lanes, layouts, [each.widenings for each in joined])
        self._bases, self._lane_of_rank = ops.int64(bases), ops.int64(np.argsort(ranks(lanes)))
        self._starts = ops.table([_Start(each.first_turn, each.seq_len) for each in mixtures])
        self._trees = ops.table([each.tree for each in mixtures])
        self._leaves = ops.table([_leaves(each, lanes) for each in mixtures])
        self._borrowed = ops.table([_borrowed(each, lanes) for each in mixtures])
        sources = [each.progress[number].source for each in mixtures for number in each.leaves]
        self._has_blocks = any(source.blocks for source in sources)
        has_selections = any(source.stream.choice for source in sources)
        self._selections = _Selections(ops, sources, bases) if has_selections else None
        self.needs_all_rows = not all(source.blocks for source in sources)

    def locate(
        self, mixture: Any, first_turn: Any, turns: Array, wanted: Array
    ) -> tuple[Pieces, Array]:
        """Returns the pieces, and for each of `turns[wanted]` the index of the piece that it gets.

        If `needs_all_rows` is true, `turns` must cover all the rows of the batches from
        `first_turn` on, in order. That is because a row's example from a source with no blocks
        depends on how many earlier rows drew from that source.
        """
        ops, lanes = self._ops, self._lanes
        start, tree, leaves = self._starts[mixture], self._trees[mixture], self._leaves[mixture]
        lane = ops.take(self._lane_of_rank, turns % lanes)
        leaf, earlier = shares.follow(ops, tree, lanes, lane, (turns - start.turn) // lanes)
        in_full = ops.take(leaves.in_full, ops.take(leaf, wanted)) > 0
        found, picks = list[Pieces](), wanted
        if self._has_blocks:
            mine = ops.nonzero(~in_full)
            rows = ops.take(wanted, mine)
            cell = ops.take(leaf * lanes + lane, rows)
            pieces, own = self._dealt(mixture, leaves, cell, ops.take(earlier, rows), start.seq_len)
            found, picks = [pieces], ops.put(picks, mine, own)
        if self.needs_all_rows:
            mine = ops.nonzero(in_full)
            rows = ops.take(wanted, mine)
            drawn = shares.counts(ops, tree, turns_taken(ops, lanes, start.turn, first_turn))
            draws = ops.take(leaves.base + ops.row_sums(drawn), leaf) + ops.repeats_before(leaf)
            starts = self._drawn(leaves, ops.take(leaf, rows), ops.take(draws, rows), start.seq_len)
            own = ops.arange(ops.size(mine)) + (ops.size(found[0].starts) if found else 0)
            found = [*found, Pieces(starts, BLOCK_NUMBERS * own, own * 0 - 1)]
            picks = ops.put(picks, mine, own)
        pieces = Pieces(*map(ops.concatenate, zip(*found, strict=True)))
        if self._selections:
            pieces = pieces._replace(starts=self._selections.rows(pieces.starts))
        return pieces, picks

    def new_epochs(self, mixture: Any, first_turn: Any, count: Any) -> Array:
        """Returns the indexes of the turns with which a source of rows begins another epoch."""
        ops, lanes = self._ops, self._lanes
        start, tree, leaves = self._starts[mixture], self._trees[mixture], self._leaves[mixture]
        turns, size = first_turn + ops.arange(count), ops.size(leaves.base)
        lane = ops.take(self._lane_of_rank, turns % lanes)
        leaf, earlier = shares.follow(ops, tree, lanes, lane, (turns - start.turn) // lanes)
        drawn = shares.counts(ops, tree, turns_taken(ops, lanes, start.turn, first_turn))
        in_full, ahead, totals = leaves.in_full > 0, ops.int64(leaves.ahead), ops.row_sums(drawn)
        cells = ops.arange(size * lanes)
        furthest = ops.group_max(ahead + ops.reshape(drawn, [-1]), cells // lanes, size)
        used = leaves.base + ops.where(in_full, totals, furthest)

        position = ops.take(ahead, leaf * lanes + lane) + earlier
        if self.needs_all_rows:
            draws = ops.take(totals, leaf) + ops.repeats_before(leaf)
            position = ops.where(ops.take(in_full, leaf), draws, position)
        position += ops.take(leaves.base, leaf)
        is_first = ops.equal(position % ops.take(leaves.epoch, leaf), 0)
        firsts = ops.nonzero(is_first & (position >= ops.take(ops.maximum(used, 1), leaf)))
        # Each lane begins the epoch, and only the earliest counts.
        others = ops.repeats_before(ops.take(position * size + leaf, firsts))
        return ops.take(firsts, ops.nonzero(ops.equal(others, 0)))

    def _drawn(self, leaves: _Leaves, leaf: Array, draw: Array, seq_len: Any) -> Array:
        ops = self._ops
        source, pieces = ops.take(leaves.source, leaf), ops.take(leaves.pieces, leaf)
        example = self._shuffles.in_full(source, draw // pieces)
        return ops.take(self._bases, source) + (example * pieces + draw % pieces) * seq_len

    def _dealt(
        self, mixture: Any, leaves: _Leaves, cell: Array, earlier: Array, seq_len: Any
    ) -> tuple[Pieces, Array]:
        """Returns all pieces of the rounds that the rows draw from, and each row's index there."""
        ops, lanes, borrowed = self._ops, self._lanes, self._borrowed[mixture]
        leaf = cell // lanes
        source, pieces = ops.take(leaves.source, leaf), ops.take(leaves.pieces, leaf)
        reached = ops.take(leaves.base, leaf) + ops.int64(ops.take(leaves.ahead, cell)) + earlier
        position = reached // pieces
        # The key's position counts from the mixture's start and is capped, so that a much later
        # place cannot be mistaken for a borrowed one.
        first = ops.take(leaves.base, leaf) // pieces
        key = cell * _CELL + ops.minimum(position - first, _CELL - 1)
        other = ops.rows(borrowed, ops.count_to(borrowed.key, key - 1))
        is_own = other.key > key
        lane = ops.where(is_own, cell % lanes, other.lane)
        position = ops.where(is_own, position, other.position)

        rounds, place = self._shuffles.rounds(source, lane, position)
        members, round_of = ops.distinct((leaf * lanes + lane) * _CELL + rounds.number % _CELL)
        dealt = self._shuffles.deal(ops.rows(rounds, members))
        each = ops.take(pieces, members)
        example, part = ops.spread(ops.take(each, dealt.round))
        own = ops.take(dealt.round, example)
        each_piece = ops.take(each, own)
        starts = ops.take(ops.take(self._bases, ops.take(source, members)), own)
        starts += (ops.take(dealt.example, example) * each_piece + part) * seq_len

        last = ops.group_max(ops.where(is_own, reached, -1), round_of, ops.size(members))
        last = ops.where(last < 0, _NEVER, last)
        distance = ops.take(dealt.position, example) * each_piece + part - ops.take(last, own)
        sizes = dealt.sizes * each
        soon = (distance > 0) & (distance < ops.take(sizes, own))
        wait = ops.take(ops.take(leaves.wait, ops.take(leaf, members)), own)
        waits = ops.where(soon, distance * wait + 2 * wait, -1)
        picks = ops.take(ops.before(sizes), round_of) + place * pieces + reached % pieces
        return Pieces(starts, ops.take(dealt.block, example), waits), picks


def _leaves(mixture: Mixture, lanes: int) -> _Leaves:
    count = len(mixture.tree.left) + 1
    columns = np.ones((6, count), np.int64)
    dtype = np.result_type(*{mixture.progress[source].ahead.dtype for source in mixture.leaves})
    ahead = np.zeros((count, lanes), dtype)
    for source, leaf in mixture.leaves.items():
        progress, wait = mixture.progress[source], min(-(-1 // mixture.share(source)), _MAX_WAIT)
        blocks = progress.source.blocks
        epoch = progress.source.count // (lanes if blocks else 1)
        columns[:, leaf] = source, not blocks, progress.pieces, wait, epoch, progress.base
        ahead[leaf] = progress.ahead
    return _Leaves._make([*columns, ahead.ravel()])


def _borrowed(mixture: Mixture, lanes: int) -> _Borrowed:
    rows = [(_NEVER, 0, 0)]
    for source, leaf in mixture.leaves.items():
        progress = mixture.progress[source]
        first = progress.base // progress.pieces
        for (lane, position), other in progress.borrowed.items():
            rows.append(((leaf * lanes + lane) * _CELL + position - first, *other))
    return _Borrowed(*NUMPY.int64(sorted(rows)).T)
