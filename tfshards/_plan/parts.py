"""A dataset that has grown, in a plan: each growth is a source of its own, with its own order."""

from collections.abc import Sequence
from fractions import Fraction

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._format.stored import Stored
from tfshards._order.blocks import Stream
from tfshards._order.shares import MAX_SOURCES
from tfshards._order.timeline import Timeline, Weights
from tfshards._plan.datasets import stream_of

_LEAST_SHARE = Fraction(1, 500_000)  # Twice what a fork can give to one side.

# A dataset, which copy of it this is, and its weight, where None means its size.
Entry = tuple[Stored, int, Fraction | None]


def weights_of(entries: Sequence[Entry], timeline: Timeline, window: int) -> Weights:
    """Divides each entry's weight among the parts of its dataset, by their sizes.

    Growth that is too small to be a source waits for a later change.
    """
    known = dict[tuple[str, int], list[Stream]]()
    for source in timeline.sources if timeline.stages else ():
        known.setdefault(source.stream.entry, []).append(source.stream)
    wholes = [
        weight or Fraction(max(data.num_tokens or data.num_rows, 1)) for data, _, weight in entries
    ]
    weights, total = list[tuple[Stream, Fraction]](), sum(wholes)
    for (data, copy, _), whole in zip(entries, wholes, strict=True):
        parts = known.get((data.path, copy), [])
        new = range(parts[-1].shards.stop if parts else 0, len(data.manifest.shards))
        if not parts:
            parts = [stream_of(data, copy, new)]
        elif new and _can_join(growth := stream_of(data, copy, new), whole / total, window):
            parts = [*parts, growth]
        size = sum(part.size for part in parts)
        # As a float, since a saved plan holds the weights so.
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


def _can_join(growth: Stream, share: Fraction, window: int) -> bool:
    has_tokens = growth.row_bytes is None
    is_large = share * growth.size >= _LEAST_SHARE * (growth.start + growth.size)
    if is_large and growth.examples(growth.pack_length or window):
        return True
    log.warning(
        f"{growth.name} has grown by {counted(growth.size, 'token' if has_tokens else 'row')}, "
        "which is too little to mix in. A later change takes it in, once there is more."
    )
    return False


def shards_known(timeline: Timeline) -> dict[str, int]:
    """Returns how many of each dataset's shards a plan reads."""
    known = dict[str, int]()
    for stream in (source.stream for source in timeline.sources):
        known[stream.name] = max(known.get(stream.name, 0), stream.shards.stop)
    return known


def entries_of(timeline: Timeline) -> dict[tuple[str, int], int]:
    """Numbers the entries of the mixtures, in order of first appearance."""
    entries = dict.fromkeys(source.stream.entry for source in timeline.sources)
    return {entry: number for number, entry in enumerate(entries)}


def epochs_before(timeline: Timeline, step: int) -> dict[tuple[str, int], float]:
    """An entry's epochs are the mean over those of its parts that have joined, by their sizes."""
    joined, sizes = timeline.progress_before(step), dict[tuple[str, int], int]()
    for stream in (progress.source.stream for progress in joined):
        sizes[stream.entry] = stream.start + stream.size
    epochs = dict.fromkeys(entries_of(timeline), 0.0)
    for progress in joined:
        stream = progress.source.stream
        epochs[stream.entry] += progress.epochs * (stream.size / sizes[stream.entry])
    return epochs
