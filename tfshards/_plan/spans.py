"""What tells a training run from an evaluation, for a reader in any library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfshards._format.ranges import Ranges
from tfshards._order.batches import Pieces
from tfshards._order.ops import Ops
from tfshards._order.spans import Span, Spans, StoredSpans, TrainingSpans
from tfshards._plan.groups import Arrangement
from tfshards._plan.labels import Labels
from tfshards._plan.reading import Evaluation, Leftovers, Training

Run = Training | Evaluation


def spans_and_finish(
    ops: Ops, run: Run, arrangement: Arrangement, steps: range, zeroed: Callable[..., Any]
) -> tuple[Spans, Callable[..., dict[str, Any]]]:
    """Returns the spans of some steps, and `finish(batch, step, starts, seq_len)`.

    That adds a plan's labels to a batch, or pads an evaluation's with the help of `zeroed`.
    """
    sizes = arrangement.unit_bytes
    if isinstance(run, Training):
        bases, finish = arrangement.bases, Labels(ops, run, arrangement).added
        if run.leftovers and steps.start >= run.leftovers.step:
            return _OfLeftovers(ops, run, run.leftovers, bases, steps), finish
        spans = TrainingSpans(ops, run.timeline, run.host, steps, bases, sizes, run.lengths)
        return spans, finish
    stored: Spans
    stored = StoredSpans(ops, run.examples, run.batch_size, run.host, steps, run.seq_len, sizes[0])
    if run.data.choice and run.data.manifest.kind == "rows":
        stored = _OfChosenRows(ops, stored, run.data.choice.numbers)
    return stored, lambda batch, step, starts, _: run.padded(ops, step, starts, batch, zeroed)


class _OfLeftovers:
    """A span for each step of a run's leftovers."""

    def __init__(
        self, ops: Ops, run: Training, left: Leftovers, bases: Sequence[int], steps: range
    ) -> None:
        self._ops, self._first, self.count = ops, steps.start, len(steps)
        shape = steps.stop - left.step, left.batch_size
        starts = np.resize(np.take(bases, left.sources) + left.starts, shape)
        self._starts = ops.int64(starts[steps.start - left.step :, run.host.rows(left.batch_size)])
        self._seq_len = ops.int64(run.stages[0].seq_len)

    def __getitem__(self, number: Any) -> Span:
        ops, starts = self._ops, self._starts[number]
        own, zero = ops.arange(ops.size(starts)), ops.int64(0)
        pieces = Pieces(starts, own, own * 0 - 1)
        return Span(self._first + number, self._seq_len, pieces, own[None], zero, zero, zero)


class _OfChosenRows:
    """Turns the spans of the first rows of a dataset into those of some chosen ones."""

    def __init__(self, ops: Ops, spans: Spans, rows: Ranges) -> None:
        self._ops, self._spans, self.count = ops, spans, spans.count
        self._splits, self._shifts = ops.int64(rows.splits), ops.int64(rows.shifts)

    def __getitem__(self, number: Any) -> Span:
        ops, span = self._ops, self._spans[number]
        indexes = span.pieces.starts
        rows = indexes + ops.take(self._shifts, ops.count_to(self._splits, indexes) - 1)
        return span._replace(pieces=span.pieces._replace(starts=rows))
