"""A reader's steps, divided into **spans** whose examples are looked up and read together.

Nothing here decides what a batch holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfshards._order import lanes
from tfshards._order.batches import Locator, Pieces
from tfshards._order.grouping import Grid, Grouping, Lengths, with_grids
from tfshards._order.host import Host
from tfshards._order.ops import Array, Ops
from tfshards._order.timeline import Mixture, Stage, Timeline

_SPAN_BYTES = 1 << 26
_POOL_BYTES = 1 << 30
_PIECE_BYTES = 1 << 8  # The memory needed to keep track of a piece, besides its data.
_MIN_STEPS = 32
_MIN_GROUPS = 16
# The most rows in a span, over all hosts, when a host must work out all of them.
_MAX_ROWS = 1 << 18
# A reader's first span is one step, so that the first batch comes quickly. Each later span is this
# many times longer, up to the usual length.
_GROWTH = 32


class Span(NamedTuple):
    """What a host needs for some steps.

    Attributes:
        first_step: The first of the steps.
        seq_len: The length of a piece, or 1 for rows.
        pieces: The pieces that the steps get, and others that later steps will get.
        picks: `[steps, rows]`: each row's index in `pieces`.
        begins: The time at which the steps begin, on a clock that counts one lane's turns.
        ends: The time at which they end, on the same clock.
        capacity: How many pieces may be kept for later steps.
    """

    first_step: Any
    seq_len: Any
    pieces: Pieces
    picks: Array
    begins: Any
    ends: Any
    capacity: Any


class Spans(Protocol):
    """A reader's spans, numbered from 0 up to `count`."""

    count: int

    def __getitem__(self, number: Any) -> Span: ...


class _Series(NamedTuple):
    """Spans of equal length in one stage. The last three are indices into tables."""

    first_span: Any
    start: Any
    stop: Any
    steps: Any
    first_turn: Any
    batch_size: Any
    seq_len: Any
    capacity: Any
    mixture: Any
    teams: Any
    grid: Any


class TrainingSpans:
    """The spans of some steps of a run.

    Args:
        ops: The library to compute with.
        timeline: The run.
        host: The host whose rows to look up.
        steps: The steps to cover. There must be at least one.
        bases: By source number, where each source begins when all are laid end to end.
        unit_bytes: By source number, the memory that one token or row takes in the reader.
        lengths: The lengths of the rows, if the run groups by them.
    """

    def __init__(
        self,
        ops: Ops,
        timeline: Timeline,
        host: Host,
        steps: range,
        bases: Sequence[int],
        unit_bytes: Sequence[int],
        lengths: Lengths | None = None,
    ) -> None:
        self._ops, self._host, self._lanes = ops, host, timeline.settings.lanes
        stages = list(with_grids(timeline, steps.start, steps.stop))
        mixtures = _numbered([stage.mixture for stage, _, _ in stages])
        sizes = _numbered([stage.batch_size for stage, _, _ in stages])
        grids = _numbered([grid for _, _, grid in stages])
        self._locator = Locator(ops, timeline, list(mixtures), bases)
        self._teams = ops.table([lanes.teams(self._lanes, size) for size in sizes])
        self._grouping, self._group_steps = None, timeline.settings.group_by_length or 1
        if lengths:
            self._grouping = Grouping(ops, timeline, self._locator, bases, lengths)
            self._grids = ops.table(list[Grid](grids))
        # With grouping, any lane's examples can come to this host.
        own_lanes = self._lanes // (1 if lengths else host.stride) + 1
        needs = {each: _needs(each, own_lanes, unit_bytes) for each in mixtures}
        series, self.count, longest = [], 0, 1
        for stage, left, grid in stages:
            usual, capacity = self._size(stage, *needs[stage.mixture])
            while left:
                length = min(longest, usual)
                taken = left if length == usual else left[:length]
                values = stage.batch_size, stage.mixture.seq_len, capacity
                tables = mixtures[stage.mixture], sizes[stage.batch_size], grids[grid]
                bounds = taken.start, taken.stop, length, stage.turn_at(taken.start)
                series.append(_Series(self.count, *bounds, *values, *tables))
                self.count += -(-len(taken) // length)
                left, longest = left[len(taken) :], min(longest * _GROWTH, _MAX_ROWS)
        self._series = _Series(*map(ops.int64, np.array(series).T))

    def _size(self, stage: Stage, piece_bytes: int, round_pieces: int) -> tuple[int, int]:
        """Returns the number of steps in a span, and the most pieces to keep for later spans.

        A span computes every round that it touches in full, so it should be at least a round long.
        """
        rows = stage.batch_size // self._host.stride
        most = max(_SPAN_BYTES // piece_bytes, round_pieces)
        steps = min(max(round_pieces // rows, _MIN_STEPS), most // rows)
        if self._grouping:  # It also computes every group that it touches in full.
            steps = min(max(steps, _MIN_GROUPS * self._group_steps), most // rows)
        if self._locator.needs_all_rows or self._grouping:
            steps = min(steps, _MAX_ROWS // stage.batch_size)
        return max(steps, 1), max(_POOL_BYTES // piece_bytes, 2 * round_pieces)

    def __getitem__(self, number: Any) -> Span:
        ops = self._ops
        series = ops.rows(self._series, ops.count_to(self._series.first_span, number[None])[0] - 1)
        done = (number - series.first_span) * series.steps
        steps = ops.minimum(series.steps, series.stop - series.start - done)
        size, first_turn = series.batch_size, series.first_turn + done * series.batch_size
        own = size // self._host.stride
        if self._grouping:
            grid, rows = self._grids[series.grid], ops.arange(steps * own)
            pieces, picks = self._grouping.locate(series.mixture, grid, first_turn, steps * size)
            picks = ops.take(picks, rows // own * size + rows % own + self._host.offset * own)
        else:
            pieces, picks = self._located(series, first_turn, steps)
        clock = first_turn // self._lanes, (first_turn + steps * size) // self._lanes
        picks = ops.reshape(picks, [steps, own])
        return Span(series.start + done, series.seq_len, pieces, picks, *clock, series.capacity)

    def _located(self, series: _Series, first_turn: Any, steps: Any) -> tuple[Pieces, Array]:
        ops, size, offset = self._ops, series.batch_size, self._host.offset
        own = size // self._host.stride
        rows, wanted = ops.arange(own) + offset * own, ops.arange(steps * own)
        if self._locator.needs_all_rows:
            rows, wanted = ops.arange(size), wanted // own * size + wanted % own + offset * own
        firsts = (first_turn + ops.arange(steps) * size)[:, None]
        turns = lanes.turns_of_rows(ops, self._lanes, self._teams[series.teams], size, firsts, rows)
        return self._locator.locate(series.mixture, first_turn, ops.reshape(turns, [-1]), wanted)


def _numbered(values: Sequence[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}


def _needs(mixture: Mixture, own_lanes: int, unit_bytes: Sequence[int]) -> tuple[int, int]:
    """Returns a piece's mean size in bytes, and the most pieces that a host has in one round.

    The second number covers all of the host's lanes, in whichever source has the largest rounds.
    """
    mean, largest = 0.0, 0
    for number in mixture.leaves:
        progress = mixture.progress[number]
        mean += float(mixture.share(number)) * unit_bytes[number] * mixture.seq_len
        source, lanes = progress.source, mixture.tree.phases.shape[1]
        examples = source.blocks.size * progress.widenings[-1].mixed if source.blocks else 0
        examples = min(examples, source.count // lanes)
        largest = max(largest, examples * progress.pieces * own_lanes)
    return int(mean) + _PIECE_BYTES, largest


class StoredSpans:
    """The spans of an evaluation, which reads the examples in stored order.

    Row `j` of step `s` gets example `s * batch_size + j`. Rows past the end get the last example.
    """

    def __init__(
        self,
        ops: Ops,
        examples: int,
        batch_size: int,
        host: Host,
        steps: range,
        seq_len: int,
        unit_bytes: int,
    ) -> None:
        self._ops, self._examples, self._batch_size = ops, examples, batch_size
        self._rows, self._steps, self._seq_len = host.rows(batch_size), steps, seq_len
        batch_bytes = (seq_len * unit_bytes + _PIECE_BYTES) * len(self._rows)
        self._length = max(_SPAN_BYTES // 4 // batch_bytes, 1)
        self.count = -(-len(steps) // self._length)

    def __getitem__(self, number: Any) -> Span:
        ops, first_step = self._ops, self._steps.start + number * self._length
        steps = first_step + ops.arange(ops.minimum(self._steps.stop - first_step, self._length))
        rows = (steps * self._batch_size)[:, None] + ops.arange(len(self._rows)) + self._rows.start
        starts = ops.minimum(ops.reshape(rows, [-1]), self._examples - 1) * self._seq_len
        own, zero = ops.arange(ops.size(starts)), ops.int64(0)
        pieces, picks = Pieces(starts, own, own * 0 - 1), ops.reshape(own, [-1, len(self._rows)])
        return Span(first_step, ops.int64(self._seq_len), pieces, picks, zero, zero, zero)
