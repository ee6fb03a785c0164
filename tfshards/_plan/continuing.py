"""Whether one plan can take over a run that began with another."""

from typing import Any

from tfshards._format.references import content_digest
from tfshards._order.timeline import MAX_STEPS, divided
from tfshards._plan import parts
from tfshards._plan.plan import Plan


def first_difference(old: Plan, new: Plan) -> int:
    """Returns a step before which two plans surely give the same batches."""
    old_shards, new_shards = (parts.shards_known(each._timeline) for each in (old, new))
    for path in old_shards.keys() & new_shards.keys():
        shards = min(old_shards[path], new_shards[path])
        if len({content_digest(each._datasets[path].manifest, shards) for each in (old, new)}) > 1:
            return 0
    if old._timeline.settings != new._timeline.settings:
        return 0
    return min((event[0] for event in _events(old) ^ _events(new)), default=MAX_STEPS)


def _events(plan: Plan) -> set[tuple[Any, ...]]:
    """Lists a plan's changes and exclusions. Each begins with its step."""
    changes = (stage.change for stage in plan._timeline.stages)
    values = {(c.step, divided(c.weights or ()), c.batch_size, c.seq_len, c.skip) for c in changes}
    return values | {each.value for each in plan._exclusions}
