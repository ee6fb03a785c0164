"""What would be lost if one plan replaced another in its file."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfshards._order.blocks import Stream
from tfshards._order.grouping import first_free_step
from tfshards._order.timeline import MAX_STEPS, Change, Timeline, Weights
from tfshards._plan.exclusions import Exclusion
from tfshards._plan.shapes import LeftoverStep


def lost_change(old: Timeline, new: Timeline) -> str | None:
    """Says what `old` sets that `new` does not, or returns None if `new` only adds to it."""
    for name, value in vars(old.settings).items():
        if value != vars(new.settings)[name]:
            return f"another {name}"
    changes = {stage.step: stage.change for stage in new.stages}
    old_joins, new_joins = _joins(old), _joins(new)
    # The steps at which a stage may gain each part: `new` has it by then, and `old` does not.
    gains = {p: range(step + 1, old_joins.get(p, MAX_STEPS) + 1) for p, step in new_joins.items()}
    for change in (stage.change for stage in old.stages):
        own = changes.get(change.step, Change(change.step))
        if change.weights and not own.weights and new.settings.group_by_length:
            # An earlier change may have made the mixture wait.
            waited = new.stage_at(first_free_step(new, change.step))
            own = dataclasses.replace(own, weights=waited.change.weights)
        if not _is_kept(change, own, gains):
            what = "a change that this plan lacks" if change.step else "other data or sizes"
            return f"{what} at step {change.step:,}"
    return None


def _joins(timeline: Timeline) -> dict[Stream, int]:
    """Returns the first step at which each part is the last of a source."""
    stages = reversed(timeline.stages)
    return {parts[-1]: stage.step for stage in stages for parts, _ in stage.weights}


def _is_kept(old: Change, new: Change, gains: dict[Stream, range]) -> bool:
    return (
        old.batch_size in (None, new.batch_size)
        and old.seq_len in (None, new.seq_len)
        and old.skip <= new.skip
        and (not old.weights or _is_same_mixture(old.weights, new.weights or (), gains, old.step))
    )


def _is_same_mixture(old: Weights, new: Weights, gains: dict[Stream, range], step: int) -> bool:
    """Whether two mixtures differ only by growth that a new, earlier change took in."""
    return len(old) == len(new) and all(
        math.isclose(weight, new_weight, rel_tol=1e-15)
        and parts == new_parts[: len(parts)]
        and (parts == new_parts or step in gains[new_parts[-1]])
        for (parts, weight), (new_parts, new_weight) in zip(old, new, strict=True)
    )


def lost_exclusion(old: Sequence[Exclusion], new: Sequence[Exclusion]) -> str | None:
    """Names an exclusion of `old` that `new` lacks in part or in whole, or returns None."""
    values = {each.value for each in new}
    for exclusion in old:
        if exclusion.value in values:
            continue
        own = [e.numbers for e in new if (e.dataset, e.step) == (exclusion.dataset, exclusion.step)]
        if not np.isin(exclusion.numbers, np.concatenate([[], *own])).all():
            return f"an exclusion that this plan lacks at step {exclusion.step:,}"
    return None


def lost_leftovers(old: Sequence[LeftoverStep], new: Sequence[LeftoverStep]) -> str | None:
    """Names a step whose leftovers only `old` knows, or returns None."""
    steps = [each.step for each in set(old) - set(new)]
    return f"the leftovers that a trainer took at step {min(steps):,}" if steps else None
