"""How a plan reads a dataset that has been appended to.

Each **part** that was appended between two changes becomes a source with its own order.
"""

import collections
import itertools
import math
import sys
from collections.abc import Mapping
from fractions import Fraction

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._order.blocks import Entry, Stream
from tfshards._order.timeline import Change, Timeline, Weights, divided
from tfshards._plan.datasets import Weighted, stream_of

# This is about twice the smallest share that `shares.divide` accepts.
_LEAST_SHARE = Fraction(1, 500_000)


def weights_of(mixture: Mapping[Entry, Weighted], timeline: Timeline, window: int) -> Weights:
    """Returns each entry's parts, with any growth as a new one, and its weight.

    Growth that is too small to be a source waits for a later change.
    """
    known, found = parts_of(timeline), []
    for entry, each in mixture.items():
        stop = each.stop
        parts = [part for part in known.get(entry, []) if part.shards.start < stop]
        if parts and parts[-1].shards.stop > stop:
            raise OptionError(
                f"The plan took in this version of {entry} together with a later one, and cannot "
                "part them. Name the later version, or build the plan from the earlier one."
            )
        new = range(parts[-1].shards.stop if parts else 0, stop)
        growth = stream_of(each.data, entry.copy, new, entry.where) if new or not parts else None
        size = sum(part.size for part in [*parts, growth] if part)
        found.append((parts, growth, each.weight or Fraction(max(size, 1))))
    weights, total = [], sum(whole for _, _, whole in found)
    for parts, growth, whole in found:
        if growth and (not parts or _can_join(growth, parts, whole / total, window)):
            parts = [*parts, growth]
        weights.append((tuple(parts), whole))
    return tuple(weights)


def merged(weights: Weights) -> Weights:
    """Merges the weights of an entry's parts, which format 1 of a saved plan lists one by one."""
    groups = itertools.groupby(weights, key=lambda each: each[0][0].entry)
    return tuple(weight for _, group in groups for weight in _as_one_weight(tuple(group)))


def _as_one_weight(apart: Weights) -> Weights:
    """Returns the one weight that gives exactly these. After an edit, there may be none."""
    if len(apart) == 1:
        return apart
    parts = tuple(part for own, _ in apart for part in own)
    if any(a.shards.stop != b.shards.start for a, b in itertools.pairwise(parts)):
        return apart
    # Each part's weight was rounded, so their sum may be the float next to the whole.
    near = float(min(sum(weight for _, weight in apart), Fraction(sys.float_info.max)))
    wholes = near, math.nextafter(near, 0), math.nextafter(near, sys.float_info.max)
    for whole in sorted(wholes, key=lambda each: len(str(each))):
        if divided(one := ((parts, Fraction(whole)),)) == divided(apart):
            return one
    return apart


def keeping_growth(timeline: Timeline, step: int, weights: Weights) -> list[Change]:
    """Returns the changes by which later mixtures keep the growth that a step's weights take in."""
    had = {source.source.stream for source in timeline.stage_at(step).mixture.progress}
    grown = {parts[0].entry: parts for parts, _ in weights if parts[-1] not in had}
    later = [stage for stage in timeline.stages if stage.step > step and stage.change.weights]
    kept = [(stage, _with_growth(stage.weights, grown)) for stage in later]
    return [Change(stage.step, new) for stage, new in kept if new != stage.weights]


def _with_growth(weights: Weights, grown: dict[Entry, tuple[Stream, ...]]) -> Weights:
    named, result = {part for parts, _ in weights for part in parts}, []
    for parts, weight in weights:
        later = [p for p in grown.get(parts[0].entry, ()) if p.start > parts[-1].start]
        growth = itertools.takewhile(lambda part: part not in named, later)
        result.append(((*parts, *growth), weight))
    return tuple(result)


def _can_join(growth: Stream, earlier: list[Stream], share: Fraction, window: int) -> bool:
    has_tokens = growth.row_bytes is None
    is_large = share * growth.size >= _LEAST_SHARE * sum(part.size for part in [*earlier, growth])
    if is_large and growth.examples(growth.pack_length or window):
        return True
    if not growth.size:  # What was appended has no row of this selection.
        return False
    log.warning(
        f"{growth.entry} has grown by {counted(growth.size, 'token' if has_tokens else 'row')}, "
        "which is too little to mix in. A later change takes it in, once there is more."
    )
    return False


def parts_of(timeline: Timeline) -> dict[Entry, list[Stream]]:
    """Returns the parts that a plan reads of each entry, in the order of their shards."""
    parts = dict[Entry, list[Stream]]()
    for stream in sorted((each.stream for each in timeline.sources), key=lambda s: s.shards.start):
        parts.setdefault(stream.entry, []).append(stream)
    return parts


def shards_known(timeline: Timeline) -> dict[str, int]:
    """Returns how many of each dataset's shards a plan reads."""
    known = dict[str, int]()
    for stream in (source.stream for source in timeline.sources):
        known[stream.name] = max(known.get(stream.name, 0), stream.shards.stop)
    return known


def entries_of(timeline: Timeline) -> dict[Entry, int]:
    """Numbers the entries of the mixtures, in order of first appearance."""
    entries = dict.fromkeys(source.stream.entry for source in timeline.sources)
    return {entry: number for number, entry in enumerate(entries)}


def epochs_before(timeline: Timeline, step: int) -> dict[Entry, float]:
    """Returns how many epochs each entry has gone through before a step.

    That is the mean over the entry's parts that have joined, weighted by their sizes.
    """
    joined, sizes = timeline.progress_before(step), collections.Counter[Entry]()
    for stream in (progress.source.stream for progress in joined):
        sizes[stream.entry] += stream.size
    epochs = dict.fromkeys(entries_of(timeline), 0.0)
    for progress in joined:
        stream = progress.source.stream
        epochs[stream.entry] += progress.epochs * (stream.size / sizes[stream.entry])
    return epochs
