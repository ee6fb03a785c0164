"""How a plan reads a dataset that has been appended to.

Each **part** that was appended between two changes becomes a source with its own order.
"""

import collections
import itertools
import math
import sys
from collections.abc import Sequence
from fractions import Fraction

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._format.stored import Stored
from tfshards._order.blocks import Entry, Stream
from tfshards._order.timeline import Change, Timeline, Weights, divided
from tfshards._plan.datasets import Named, stream_of

# This is about twice the smallest share that `shares.divide` accepts.
_LEAST_SHARE = Fraction(1, 500_000)


def weights_of(
    entries: Sequence[tuple[Stored, Entry, Named]], timeline: Timeline, window: int
) -> Weights:
    """Returns each entry's parts, with any growth as a new one, and its weight.

    A weight of None means the entry's size. Growth that is too small to be a source waits for a
    later change.
    """
    known, found = parts_of(timeline) if timeline.stages else {}, []
    for data, entry, (_, _, weight, shards) in entries:
        stop = len(data.manifest.shards) if shards is None else shards
        parts = [part for part in known.get(entry, []) if part.shards.start < stop]
        if parts and parts[-1].shards.stop > stop:
            raise OptionError(
                f"The plan took in this version of {entry} together with a later one, and cannot "
                "part them. Name the later version, or build the plan from the earlier one."
            )
        new = range(parts[-1].shards.stop if parts else 0, stop)
        growth = stream_of(data, entry.copy, new, entry.where) if new or not parts else None
        size = sum(part.size for part in [*parts, growth] if part)
        found.append((parts, growth, weight or Fraction(max(size, 1))))
    weights, total = [], sum(whole for _, _, whole in found)
    for parts, growth, whole in found:
        if growth and (not parts or _can_join(growth, parts, whole / total, window)):
            parts = [*parts, growth]
        weights.append((tuple(parts), whole))
    return tuple(weights)


def joined(weights: Weights, by_entry: dict[Entry, list[Stream]]) -> Weights:
    """Joins the weights of an entry's parts, which format 1 of a saved plan lists one by one.

    They stay apart unless one weight gives exactly these, as after an edit of the file.
    """
    result = list[tuple[tuple[Stream, ...], Fraction]]()
    for entry, group in itertools.groupby(weights, key=lambda each: each[0][0].entry):
        apart = tuple(group)
        result += _as_one(apart, tuple(by_entry[entry][: len(apart)])) if apart[1:] else apart
    return tuple(result)


def _as_one(apart: Weights, parts: tuple[Stream, ...]) -> Weights:
    # Each part's weight was rounded, so their sum may be the float next to the whole.
    near = float(min(sum(weight for _, weight in apart), Fraction(sys.float_info.max)))
    wholes = near, math.nextafter(near, 0), math.nextafter(near, sys.float_info.max)
    options = (((parts, Fraction(whole)),) for whole in sorted(wholes, key=lambda w: len(str(w))))
    return next((one for one in options if divided(one) == divided(apart)), apart)


def keeping_growth(timeline: Timeline, change: Change) -> list[Change]:
    """Returns the changes by which later mixtures keep the growth that a change takes in."""
    had = {source.source.stream for source in timeline.stage_at(change.step).mixture.progress}
    grown = {parts[0].entry: parts for parts, _ in change.weights or () if parts[-1] not in had}
    changes = []
    for stage in timeline.stages:
        if stage.step > change.step and stage.change.weights:
            weights = _with_growth(stage.weights, grown)
            changes += [Change(stage.step, weights)] if weights != stage.weights else []
    return changes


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
