"""What a plan logs."""

from tfshards._base import log
from tfshards._base.words import counted
from tfshards._order.shuffle import Source
from tfshards._order.timeline import Stage, Timeline

_ENOUGH_IN_A_LANE = 4
_ENOUGH_IN_ALL = 300


def unit_of(source: Source) -> str:
    return "token" if source.stream.row_bytes is None else "row"


def log_change(before: Timeline, after: Timeline, step: int) -> None:
    """Logs the sources that a change brings in, and how many tokens the change passes over."""
    stage, lanes = after.stage_at(step), after.settings.lanes
    if stage.change.weights:
        known = {source.stream for source in before.sources} if before.stages else ()
        sources = (stage.mixture.progress[number].source for number in stage.mixture.leaves)
        joined = [source for source in sources if source.stream not in known]
        for source in joined:
            log.info(_size_and_pace(source, stage, lanes))
        if weak := [source for source in joined if mixes_poorly(source, lanes)]:
            log.warning(
                f"The coarse shuffle mixes {weak[0].stream.entry} poorly at this size: a row of "
                "the batch gets neighbouring examples for many steps. If the data is sorted, begin "
                'new runs with tfshards.Plan(..., shuffle="fine").'
            )
        if most := after.settings.group_by_length:
            _log_short_groups(stage, lanes, most)
    if before.stages and (tokens := _passed_over(after) - _passed_over(before)) > 0:
        log.info(
            f"With the change at step {step:,}, {counted(tokens, 'token')} in partly used windows "
            "will be passed over."
        )


def _log_short_groups(stage: Stage, lanes: int, most: int) -> None:
    """Warns if the many epochs of small sources leave little to group for the large ones."""
    mixture = stage.mixture
    paces = [  # The epochs in one step.
        mixture.share(n) * stage.batch_size / mixture.progress[n].source.epoch_size(lanes)
        for n in mixture.leaves
    ]
    if len(paces) > 1 and (steps := 1 / sum(map(float, paces))) < most / 2:
        log.warning(
            f"From step {stage.step:,} on, some source begins an epoch every {steps:.1f} steps, "
            "and a group ends there, so batches get more padding. Larger sources avoid that."
        )


def log_end(timeline: Timeline, stop: int) -> None:
    for progress in timeline.progress_before(stop):
        source, tokens = progress.source, progress.passed_over
        lost = f" Changes of length pass over {counted(tokens, 'token')}." if tokens else ""
        log.info(
            f"{_name(source)}: {progress.epochs:,.2f} epochs of "
            f"{counted(source.stream.size, unit_of(source))} by step {stop:,}.{lost}"
        )


def _name(source: Source) -> str:
    stream = source.stream
    part = f" from {unit_of(source)} {stream.start:,}" if stream.start else ""
    return f"{stream.entry}{part}"


def _passed_over(timeline: Timeline) -> int:
    return sum(each.passed_over for each in timeline.stages[-1].mixture.progress)


def _size_and_pace(source: Source, stage: Stage, lanes: int) -> str:
    holds = counted(source.stream.size, unit_of(source))
    if unit_of(source) == "token":
        holds += f" in {counted(source.count, 'pack' if source.stream.pack_length else 'window')}"
    rows = source.epoch_size(lanes) * source.window // stage.mixture.seq_len
    steps = rows // (stage.batch_size * stage.mixture.share(source.number))
    pace = f"{counted(steps, 'step')} per epoch" if steps else "an epoch in less than a step"
    left = source.count - source.epoch_size(lanes)
    remainder = f" A remainder of {left:,} is left out of each epoch, and differs between epochs."
    return f"{_name(source)}: {holds}, {pace}.{remainder if left else ''}"


def mixes_poorly(source: Source, lanes: int) -> bool:
    blocks, steps = source.blocks, source.count // lanes
    if not blocks or blocks.fine or min(blocks.size, steps) < _ENOUGH_IN_A_LANE:
        return False
    in_epoch = steps // blocks.size
    in_all = lanes * blocks.mixed if blocks.mixed < in_epoch else _ENOUGH_IN_ALL
    return min(blocks.mixed, in_epoch) < _ENOUGH_IN_A_LANE or in_all < _ENOUGH_IN_ALL
