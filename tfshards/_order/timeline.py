"""Turns a run's changes into stages, which each know where in the data they begin."""

import bisect
import dataclasses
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

Weights = tuple[tuple[Stream, Fraction], ...]

_step = operator.attrgetter("step")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that hold for a whole run. `max_seq_len` is 1 for row datasets."""

    seed: int
    lanes: int
    shuffle: str
    max_seq_len: int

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
        given: dict[str, Any] = {
            name: value for name, value in vars(later).items() if value is not None
        }
        given["skip"] += self.skip
        return dataclasses.replace(self, **given)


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
    """

    first_turn: int
    weights: Weights
    seq_len: int
    tree: shares.Tree
    leaves: dict[int, int]
    progress: tuple[Progress, ...]

    def share(self, source: int) -> Fraction:
        return math.prod(shares.path(self.tree, self.leaves[source]), start=Fraction(1))

    def counts(self, turn: int) -> np.ndarray:
        """Returns `[leaves, lanes]`: the rows that each lane has had from each leaf by `turn`."""
        turns = turns_taken(NUMPY, self.tree.phases.shape[1], self.first_turn, turn)
        return shares.counts(NUMPY, self.tree, turns)

    def progress_at(self, turn: int) -> list[Progress]:
        counts, progress = self.counts(turn), list(self.progress)
        for source, leaf in self.leaves.items():
            progress[source] = progress[source].after(counts[leaf])
        return progress


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """The steps from one change up to the next. Its first batch begins with the turn `turn`."""

    change: Change
    batch_size: int
    turn: int
    mixture: Mixture

    @property
    def step(self) -> int:
        return self.change.step

    def turn_at(self, step: int) -> int:
        return self.turn + (step - self.step) * self.batch_size


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """The stages of a run, of which the first is at step 0."""

    settings: Settings
    stages: tuple[Stage, ...] = ()

    @property
    def sources(self) -> list[Source]:
        return [progress.source for progress in self.stages[-1].mixture.progress]

    def changed(self, change: Change) -> "Timeline":
        """Returns the run with one more change. The stages before it are kept as they are."""
        place = bisect.bisect_left(self.stages, change.step, key=_step)
        stages, later = list(self.stages[:place]), [each.change for each in self.stages[place:]]
        if later and later[0].step == change.step:
            change = later.pop(0).then(change)
        for each in (change, *later):
            stages.append(_next_stage(self.settings, stages[-1] if stages else None, each))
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
    for source, leaf in mixture.leaves.items():
        progress = mixture.progress[source]
        pieces = epochs * progress.source.epoch_size(lanes) * progress.pieces
        if progress.source.blocks:
            room = pieces // lanes - int(progress.positions.max())
            turns = shares.turns_within(mixture.tree, leaf, max(room, 0))
            limit = min(limit, mixture.first_turn + turns * lanes)
        else:
            in_full[leaf] = min(pieces - progress.total, _MAX_TOKENS)
    if not in_full:
        return limit

    def is_past(turn: int) -> bool:
        return bool((mixture.counts(turn)[list(in_full)].sum(axis=1) > [*in_full.values()]).any())

    return bisect.bisect_left(range(limit + 1), True, mixture.first_turn, key=is_past) - 1


def _next_stage(settings: Settings, before: Stage | None, change: Change) -> Stage:
    if before is None:
        assert change.weights and change.batch_size and change.seq_len
        turn, batch_size = 0, change.batch_size
        mixture = _next_mixture(settings, [], turn, change.weights, change.seq_len)
    else:
        turn, batch_size = before.turn_at(change.step), change.batch_size or before.batch_size
        mixture = before.mixture
        wanted = change.weights or mixture.weights, change.seq_len or mixture.seq_len
        _check_turn(settings, mixture, turn, change.step)
        if wanted != (mixture.weights, mixture.seq_len):
            try:
                mixture = _next_mixture(settings, mixture.progress_at(turn), turn, *wanted)
            except OptionError as error:
                raise OptionError(f"At step {change.step:,}: {error}") from None
    turn += change.skip * batch_size
    _check_turn(settings, mixture, turn, change.step)
    return Stage(change, batch_size, turn, mixture)


def _check_turn(settings: Settings, mixture: Mixture, turn: int, step: int) -> None:
    if turn > (limit := _max_turn(settings, mixture)):
        raise OptionError(
            f"By step {step:,} the plan has gone through {turn:,} examples, and its limit is "
            f"{limit:,}. Check the step."
        )


def _next_mixture(
    settings: Settings, progress: list[Progress], turn: int, weights: Weights, seq_len: int
) -> Mixture:
    numbers = {each.source.stream: each.source.number for each in progress}
    taken = [progress[numbers[stream]].total if stream in numbers else 0 for stream, _ in weights]
    tree, leaves = shares.divide([weight for _, weight in weights], taken, settings.lanes)
    chosen = {}
    for (stream, _), leaf in zip(weights, leaves, strict=True):
        share = math.prod(shares.path(tree, leaf), start=Fraction(1))
        check_pack_length(stream.name, stream.pack_length, seq_len)
        if (number := numbers.get(stream, len(progress))) == len(progress):
            source = _join(settings, number, stream, seq_len, share)
            progress.append(Progress.start(source, seq_len, settings.lanes))
        else:
            progress[number] = _go_on(settings, progress[number], seq_len, share)
        chosen[number] = leaf
    return Mixture(turn, weights, seq_len, tree, chosen, tuple(progress))


def check_pack_length(name: str, pack_length: int | None, seq_len: int) -> None:
    if pack_length not in (None, seq_len):
        raise OptionError(
            f"{name} holds packs of {pack_length:,} tokens, and seq_len is {seq_len:,}. Read it at "
            f"its own length, or pack it again with --seq_len={seq_len}."
        )


def _join(settings: Settings, number: int, stream: Stream, seq_len: int, share: Fraction) -> Source:
    window = stream.pack_length or settings.window(seq_len)
    count = stream.examples(window)
    if not count and (stream.row_bytes is not None or stream.pack_length):
        noun = "packs" if stream.pack_length else "rows"
        raise DatasetError(f"{stream.entry} has no {noun}. Leave it out.")
    if not count:
        raise DatasetError(
            f"{stream.name} has {stream.size:,} tokens, and one window needs {window + 1:,}. "
            f"Leave it out, or use a smaller {'seq_len' if window == seq_len else 'max_seq_len'}."
        )
    blocks = choose_blocks(settings.shuffle, stream, window, count, settings.lanes, share)
    return Source(number, stream, window, count, blocks)


def _go_on(settings: Settings, progress: Progress, seq_len: int, share: Fraction) -> Progress:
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
