"""What tells a training run from an evaluation, for a reader in any library."""

from collections.abc import Callable
from typing import Any

from tfshards._order.ops import Ops
from tfshards._order.spans import Spans, StoredSpans, TrainingSpans
from tfshards._plan.groups import Arrangement
from tfshards._plan.labels import Labels
from tfshards._plan.reading import Evaluation, Training

Run = Training | Evaluation


def spans_and_finish(
    ops: Ops, run: Run, arrangement: Arrangement, steps: range, zeroed: Callable[..., Any]
) -> tuple[Spans, Callable[..., dict[str, Any]]]:
    """Returns the spans of some steps, and `finish(batch, step, starts, seq_len)`.

    That adds a plan's labels to a batch, or pads an evaluation's with the help of `zeroed`.
    """
    sizes = arrangement.unit_bytes
    if isinstance(run, Training):
        spans = TrainingSpans(ops, run.timeline, run.host, steps, arrangement.bases, sizes)
        return spans, Labels(ops, run, arrangement).added
    stored = StoredSpans(ops, run.examples, run.batch_size, run.host, steps, run.seq_len, sizes[0])
    return stored, lambda batch, step, starts, _: run.padded(ops, step, starts, batch, zeroed)
