"""How a plan reads a dataset that has been appended to.

Each **part** that was appended between two changes becomes a source with its own order.
"""

import collections
from collections.abc import Sequence
from fractions import Fraction

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._format.stored import Stored
from tfshards._order.blocks import Entry, Stream
from tfshards._order.shares import MAX_SOURCES
from tfshards._order.timeline import Timeline, Weights
from tfshards._plan.datasets import Named, stream_of

# This is about twice the smallest share that `shares.divide` accepts.
_LEAST_SHARE = Fraction(1, 500_000)


def weights_of(
    entries: Sequence[tuple[Stored, Entry, Named]], timeline: Timeline, window: int
) -> Weights:
    """Divides each entry's weight among the parts of its dataset, by their sizes.

    A weight of None means the entry's size. Growth that is too small to be a source waits for a
    later change.
    """
    known = dict[Entry, list[Stream]]()
    for source in timeline.sources if timeline.stages else ():
        known.setdefault(source.stream.entry, []).append(source.stream)
    found = []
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
    weights, total = list[tuple[Stream, Fraction]](), sum(whole for _, _, whole in found)
    for parts, growth, whole in found:
        if growth and (not parts or _can_join(growth, parts, whole / total, window)):
            parts = [*parts, growth]
        size = sum(part.size for part in parts)
        # The weight is rounded to a float, since that is how a saved plan stores it.
        weights += [
            (part, Fraction(float(whole * part.size / size)) if parts[1:] else whole)
            for part in parts
        ]
    if len(weights) > MAX_SOURCES:
        raise OptionError(
            f"With the parts that were appended, the mixture has {len(weights):,} sources, and "
            f"the limit is {MAX_SOURCES:,}. Take growth in less often, or begin a new plan."
        )
    return tuple(weights)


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
