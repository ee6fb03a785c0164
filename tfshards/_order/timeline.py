"""Turns a run's changes into stages, which each know where in the data they begin."""

import bisect
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError, OptionError
from tfshards._order import shares
from tfshards._order.blocks import Stream, choose_blocks
from tfshards._order.lanes import turns_taken
from tfshards._order.ops import NUMPY
from tfshards._order.progress import Progress
from tfshards._order.shuffle import Source, layout_of, widened

MAX_STEPS = 1 << 40
MAX_SEQ_LEN = 1 << 26
# The most turns of one lane. The arithmetic in `shares` would overflow soon after.
_MAX_TURNS = 1 << 42
_MAX_TOKENS = 1 << 62

# Each weight belongs to a dataset's first part, and to any that were appended to it.
Weights = tuple[tuple[tuple[Stream, ...], Fraction], ...]
StreamWeights = tuple[tuple[Stream, Fraction], ...]

_step = operator.attrgetter("step")


def divided(weights: Weights) -> StreamWeights:
    """Divides each weight among its parts by their sizes, and rounds the results to floats."""
    result = []
    for parts, whole in weights:
        above, below = whole.numerator, whole.denominator * sum(part.size for part in parts)
        if len(parts) == 1:
            result.append((parts[0], whole))
        else:
            result += [(part, Fraction(above * part.size / below)) for part in parts]
    return tuple(result)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that hold for a whole run. `max_seq_len` is 1 for row datasets."""

    seed: int
    lanes: int
    shuffle: str
    max_seq_len: int
    group_by_length: int | None = None

    def window(self, seq_len: int) -> int:
        """Returns the number of tokens in each example of a source that joins at this `seq_len`."""
        return seq_len if self.max_seq_len % seq_len else self.max_seq_len


@dataclasses.dataclass(frozen=True)
class Change:
    """What changes at a step.

    A field that is None keeps its earlier value. `skip` batches are passed over after the other
    fields have taken effect.
    """

    step: int
    weights: Weights | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    skip: int = 0

    def then(self, later: "Change") -> "Change":
        """Joins two changes at one step."""
        sizes = later.batch_size or self.batch_size, later.seq_len or self.seq_len
        return Change(self.step, later.weights or self.weights, *sizes, self.skip + later.skip)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """A part of a run with one set of weights and one length.

    Attributes:
        first_turn: The turn with which it begins.
        weights: Each source's stream and weight, before any rounding.
        seq_len: The length of a row, or 1 for a row dataset.
        tree: How the sources share the turns.
        leaves: The leaf of each source that has a weight, by the source's number.
        progress: The state at `first_turn` of every source that has joined so far, by its number.
        taken: How many pieces each source that has a weight gave in earlier mixtures.
    """

    first_turn: int
    weights: StreamWeights
    seq_len: int
    tree: shares.Tree
    leaves: dict[int, int]
    progress: tuple[Progress, ...]
    taken: list[int]

    def share(self, source: int) -> Fraction:
        return shares.share_of(self.tree, self.leaves[source])

    def counts(self, turn: int) -> np.ndarray:
        """Returns `[leaves, lanes]`: the rows that each lane has had from each leaf by `turn`."""
        turns = turns_taken(NUMPY, self.tree.phases.shape[1], self.first_turn, turn)
        return shares.counts(NUMPY, self.tree, turns)

    def progress_at(self, turn: int) -> list[Progress]:
        counts, progress = self.counts(turn), list(self.progress)
        for source, leaf in self.leaves.items():
            progress[source] = progress[source].after(counts[leaf])
        return progress


class Stage:
    """The steps from one change up to the next.

    Attributes:
        change: The change with which it begins.
        step: The step of that change.
        weights: The weights that hold in it.
        batch_size: The batch size that holds in it.
        seq_len: The length that holds in it.
        turn: The turn with which its first batch begins.
    """

    def __init__(self, settings: Settings, before: "Stage | None", change: Change) -> None:
        earlier: Any = before  # The first change sets everything.
        self.change, self.step = change, change.step
        self.weights: Weights = change.weights or earlier.weights
        self.batch_size: int = change.batch_size or earlier.batch_size
        self.seq_len: int = change.seq_len or earlier.seq_len
        self._turn_before_skip: int = before.turn_at(change.step) if before else 0
        self.turn: int = self._turn_before_skip + change.skip * self.batch_size
        self._settings, self._before = settings, before
        self._mixture: Mixture | None = None

    def turn_at(self, step: int) -> int:
        return self.turn + (step - self.step) * self.batch_size

    @property
    def mixture(self) -> Mixture:
        """Its mixture, which is worked out on first use from the last one before that is known."""
        unknown = [] if self._mixture else [self]
        while unknown and (before := unknown[-1]._before) and before._mixture is None:
            unknown.append(before)
        for stage in reversed(unknown):
            stage._mixture = stage._work_out_mixture()
        assert self._mixture
        return self._mixture

    def restore(self, first_turn: int, taken: list[int], progress: list[Progress]) -> None:
        """Sets `mixture` from the attributes that it had when it was worked out."""
        weights = divided(self.weights)
        tree, leaves = shares.divide([weight for _, weight in weights], taken, self._settings.lanes)
        numbers = {each.source.stream: each.source.number for each in progress}
        chosen = {numbers[stream]: leaf for (stream, _), leaf in zip(weights, leaves, strict=True)}
        sources = tuple(progress)
        self._mixture = Mixture(first_turn, weights, self.seq_len, tree, chosen, sources, taken)

    def _work_out_mixture(self) -> Mixture:
        settings, turn = self._settings, self._turn_before_skip
        if self._before is None:
            mixture = _next_mixture(settings, [], turn, divided(self.weights), self.seq_len)
        else:
            mixture = self._before.mixture
            wanted = divided(self.weights) if self.change.weights else mixture.weights, self.seq_len
            _check_turn(settings, mixture, turn, self.step)
            if wanted != (mixture.weights, mixture.seq_len):
                try:
                    mixture = _next_mixture(settings, mixture.progress_at(turn), turn, *wanted)
                except OptionError as error:
                    raise OptionError(f"At step {self.step:,}: {error}") from None
        _check_turn(settings, mixture, self.turn, self.step)
        return mixture


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """The stages of a run, of which the first is at step 0."""

    settings: Settings
    stages: tuple[Stage, ...] = ()

    @property
    def sources(self) -> list[Source]:
        return [each.source for each in self.stages[-1].mixture.progress] if self.stages else []

    def changed(self, *changes: Change) -> "Timeline":
        """Returns the run with more changes, and refuses any that do not fit."""
        timeline = functools.reduce(Timeline.including, changes, self)
        _ = timeline.stages[-1].mixture  # This works out all the earlier ones too.
        return timeline

    def including(self, change: Change) -> "Timeline":
        """Adds a change, and works out no mixture yet. The stages before it stay as they are."""
        place = bisect.bisect_left(self.stages, change.step, key=_step)
        stages, later = list(self.stages[:place]), [each.change for each in self.stages[place:]]
        if later and later[0].step == change.step:
            change = later.pop(0).then(change)
        for each in (change, *later):
            stages.append(Stage(self.settings, stages[-1] if stages else None, each))
        return Timeline(self.settings, tuple(stages))

    def stage_at(self, step: int) -> Stage:
        return self.stages[bisect.bisect_right(self.stages, step, key=_step) - 1]

    def between(self, start: int, stop: int) -> Iterator[tuple[Stage, range]]:
        """Yields each stage that has some of these steps, with those steps."""
        ends = [*map(_step, self.stages[1:]), stop]
        for stage, end in zip(self.stages, ends, strict=True):
            if steps := range(max(stage.step, start), min(end, stop)):
                yield stage, steps

    def progress_before(self, step: int) -> list[Progress]:
        """Returns the state of every source that has joined, after the batches before a step."""
        stage = self.stage_at(max(step - 1, 0))
        return stage.mixture.progress_at(stage.turn_at(step) if step else 0)

    def last_step(self) -> int:
        """Returns the step at which the run must end, because of the limits of the arithmetic."""
        stage = self.stages[-1]
        steps = (_max_turn(self.settings, stage.mixture) - stage.turn) // stage.batch_size
        return min(stage.step + steps, MAX_STEPS)

    def steps_within(self, epochs: int) -> int:
        """Returns the step at which to end, so that no source goes past this many epochs."""
        mixture, limit, last = None, 0, self.last_step()
        for stage, steps in self.between(0, last):
            if stage.mixture is not mixture:
                mixture, limit = stage.mixture, _turn_within(self.settings, stage.mixture, epochs)
            if stage.turn_at(steps.stop) > limit:
                return stage.step + max(limit - stage.turn, 0) // stage.batch_size
        return last


def _max_turn(settings: Settings, mixture: Mixture) -> int:
    longest = max(each.source.window for each in mixture.progress)
    return min(_MAX_TURNS * settings.lanes, _MAX_TOKENS // longest)


def _turn_within(settings: Settings, mixture: Mixture, epochs: int) -> int:
    """Returns a turn before which no source of a mixture goes past this many epochs."""
    lanes, limit, in_full = settings.lanes, _max_turn(settings, mixture), {}
    rooms = {}  # For each source with blocks, how many pieces each lane may still have.
    for source, leaf in mixture.leaves.items():
        progress = mixture.progress[source]
        pieces = epochs * progress.source.epoch_size(lanes) * progress.pieces
        if progress.source.blocks and settings.group_by_length:
            # The end must be exact, since a group ends there.
            rooms[leaf] = min(pieces // lanes, _MAX_TOKENS) - progress.positions
        elif progress.source.blocks:
            room = pieces // lanes - int(progress.positions.max())
            turns = shares.turns_within(mixture.tree, leaf, max(room, 0))
            limit = min(limit, mixture.first_turn + turns * lanes)
        else:
            in_full[leaf] = min(pieces - progress.total, _MAX_TOKENS)
    if not in_full and not rooms:
        return limit

    def is_past(turn: int) -> bool:
        counts = mixture.counts(turn)
        if any((counts[leaf] > room).any() for leaf, room in rooms.items()):
            return True
        return bool((counts[list(in_full)].sum(axis=1) > [*in_full.values()]).any())

    return bisect.bisect_left(range(limit + 1), True, mixture.first_turn, key=is_past) - 1


def _check_turn(settings: Settings, mixture: Mixture, turn: int, step: int) -> None:
    if turn > (limit := _max_turn(settings, mixture)):
        raise OptionError(
            f"By step {step:,} the plan has gone through {turn:,} examples, and its limit is "
            f"{limit:,}. Check the step."
        )


def _next_mixture(
    settings: Settings, progress: list[Progress], turn: int, weights: StreamWeights, seq_len: int
) -> Mixture:
    if len(weights) > shares.MAX_SOURCES:
        raise OptionError(
            f"With the parts that were appended, the mixture has {len(weights):,} sources, and "
            f"the limit is {shares.MAX_SOURCES:,}. Take growth in less often, or begin a new plan."
        )
    numbers = {each.source.stream: each.source.number for each in progress}
    taken = [progress[numbers[stream]].total if stream in numbers else 0 for stream, _ in weights]
    tree, leaves = shares.divide([weight for _, weight in weights], taken, settings.lanes)
    chosen = {}
    for (stream, _), leaf in zip(weights, leaves, strict=True):
        share = shares.share_of(tree, leaf)
        check_pack_length(stream.name, stream.pack_length, seq_len)
        if (number := numbers.get(stream, len(progress))) == len(progress):
            source = _new_source(settings, number, stream, seq_len, share)
            progress.append(Progress.start(source, seq_len, settings.lanes))
        else:
            progress[number] = _continued(settings, progress[number], seq_len, share)
        chosen[number] = leaf
    return Mixture(turn, weights, seq_len, tree, chosen, tuple(progress), taken)


def check_pack_length(name: str, pack_length: int | None, seq_len: int) -> None:
    if pack_length not in (None, seq_len):
        raise OptionError(
            f"{name} holds packs of {pack_length:,} tokens, and seq_len is {seq_len:,}. Read it at "
            f"its own length, or pack it again with --seq_len={seq_len}."
        )


def _new_source(
    settings: Settings, number: int, stream: Stream, seq_len: int, share: Fraction
) -> Source:
    window = stream.pack_length or settings.window(seq_len)
    count = stream.examples(window)
    if not count and (stream.row_bytes is not None or stream.pack_length):
        noun = "packs" if stream.pack_length else "rows"
        raise DatasetError(f"{stream.entry} has no {noun}. Leave it out.")
    if not count:
        raise DatasetError(
            f"{stream.entry} has {stream.size:,} tokens, and one window needs {window + 1:,}. "
            f"Leave it out, or use a smaller {'seq_len' if window == seq_len else 'max_seq_len'}."
        )
    blocks = choose_blocks(settings.shuffle, stream, window, count, settings.lanes, share)
    return Source(number, stream, window, count, blocks)


def _continued(settings: Settings, progress: Progress, seq_len: int, share: Fraction) -> Progress:
    source = progress.source
    if source.window % seq_len:
        raise OptionError(
            f"seq_len {seq_len:,} does not divide {source.window:,}, the length of the windows in "
            f"which {source.stream.name} is ordered. Choose a length that does. Or, if the run "
            f"has not begun, give the plan max_seq_len={math.lcm(source.window, seq_len)}."
        )
    progress = progress.at_length(seq_len).levelled()
    if not source.blocks or (mixed := source.blocks.mixed_at(share)) == source.blocks.mixed:
        return progress
    layout = layout_of(source, settings.lanes, settings.seed)
    widenings = widened(layout, progress.widenings, settings.lanes, progress.used, mixed)
    return dataclasses.replace(progress, widenings=widenings)


def trained(timeline: Timeline, stop: int) -> list[int]:
    """Returns how many tokens or rows each source gives to the batches before step `stop`."""
    totals = [0] * len(timeline.sources)
    for stage, steps in timeline.between(0, stop):
        mixture = stage.mixture
        rows = mixture.counts(stage.turn_at(steps.stop)) - mixture.counts(stage.turn)
        for source, leaf in mixture.leaves.items():
            totals[source] += int(rows[leaf].sum()) * mixture.seq_len
    return totals
