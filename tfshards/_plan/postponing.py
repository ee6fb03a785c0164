"""In a plan that groups by length, a new mixture waits for the group that is under way."""

import dataclasses
import itertools

from tfshards._base.errors import OptionError
from tfshards._order.grouping import first_free_step
from tfshards._order.timeline import Change, Timeline

MAX_GROUP_ROWS = 1 << 22


def postponed(timeline: Timeline, start: int = 0) -> tuple[Timeline, dict[int, int]]:
    """Moves each new mixture from step `start` on to the end of its group. Says where each went."""
    moves = dict[int, int]()
    if not (most := timeline.settings.group_by_length):
        return timeline, moves
    if (rows := most * max(stage.batch_size for stage in timeline.stages)) > MAX_GROUP_ROWS:
        raise OptionError(
            f"A group of {most:,} steps would have {rows:,} rows, and the limit is "
            f"{MAX_GROUP_ROWS:,}. Use a smaller group_by_length."
        )
    while step := _first_inside_group(timeline, start):
        timeline, start = _moved(timeline, step)
        moves[step] = start
    return timeline, moves


def _first_inside_group(timeline: Timeline, start: int) -> int | None:
    for before, stage in itertools.pairwise(timeline.stages):
        is_new = stage.step >= start and stage.mixture is not before.mixture
        if is_new and first_free_step(timeline, stage.step) > stage.step:
            return stage.step
    return None


def _moved(timeline: Timeline, step: int) -> tuple[Timeline, int]:
    """Returns the run in which a step's mixture waits, and the step that it waits for."""
    weights, without = timeline.stage_at(step).weights, Timeline(timeline.settings)
    for change in (stage.change for stage in timeline.stages):
        own = dataclasses.replace(change, weights=None) if change.step == step else change
        if own != Change(step):
            without = without.including(own)
    free = first_free_step(without, step)
    for change in (stage.change for stage in without.stages):
        if step < change.step <= free and change.weights not in (None, weights):
            raise OptionError(
                f"The source of step {step:,} has to wait for step {free:,}, where its group ends, "
                f"and the plan has another from step {change.step:,} on. Change the source at "
                f"multiples of group_by_length, or at step {free:,} to replace the other."
            )
    return without.changed(Change(free, weights)), free
