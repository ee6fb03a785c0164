"""`tfshards.Plan`: which data each step of a run gets."""

import copy
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfshards._base import log
from tfshards._base.choices import ShuffleName
from tfshards._base.errors import OptionError, check_choice, check_int
from tfshards._base.words import counted, without_secrets
from tfshards._format.columns import locate, splits_of
from tfshards._format.ranges import Ranges
from tfshards._format.references import content_digest, is_same_dataset
from tfshards._format.selection import Selection, SelectionName
from tfshards._format.stored import Stored
from tfshards._order.blocks import Entry
from tfshards._order.grouped_search import GroupedSearch
from tfshards._order.grouping import Lengths
from tfshards._order.host import Host
from tfshards._order.lanes import MAX_LANES
from tfshards._order.ops import NUMPY
from tfshards._order.search import Search
from tfshards._order.spans import TrainingSpans
from tfshards._order.timeline import (
    MAX_SEQ_LEN,
    MAX_STEPS,
    Change,
    Settings,
    Timeline,
    Weights,
    divided,
)
from tfshards._plan import datasets, lengths, messages, mixing, parts, saved
from tfshards._plan.by_dataset import ByDataset, as_selection, key_of
from tfshards._plan.datasets import Sources, Weighted
from tfshards._plan.exclusions import Exclusion, check_total, numbers_in
from tfshards._plan.exposures import Exposures, Schedule
from tfshards._plan.leftovers import SearchWithLeftovers
from tfshards._plan.postponing import MAX_GROUP_ROWS, postponed
from tfshards._plan.resuming import Unpinned, note_saved
from tfshards._plan.shapes import LeftoverStep
from tfshards._storage import storage


class Example(NamedTuple):
    """Says where in the data one row of a batch comes from.

    Attributes:
        dataset: The path of its dataset, as in `Plan.datasets`.
        start: Where its `inputs` start in that dataset's token stream, or its row number.
        stop: Where its `inputs` stop, or one more than its row number.
    """

    dataset: str
    start: int
    stop: int


class Plan:
    """Says which examples each step of a training run gets, through any changes in mid-run.

    A plan is immutable: `change`, `skip` and `exclude` return a new one. Give it to
    `train_batches`.

    Args:
        source: A dataset, `{dataset: weight, ...}`, or a list of datasets to weight by their size.
            A `Selection`, or its saved folder, can take the place of a dataset.
        global_batch_size: The number of rows in a batch, over all hosts.
        seed: The seed that decides the order of the examples.
        seq_len: For token datasets, the length of `inputs` and `targets`. With a packed dataset,
            it is by default the length of its packs.
        max_seq_len: The longest `seq_len` that a later change may ask for. Every other length must
            divide it. By default it is `seq_len`.
        lanes: The number of independent sequences of examples, which is also how many hosts can
            each read only their own share. By default it is `global_batch_size`.
        shuffle: `fine` mixes small blocks of neighbouring examples. `coarse` mixes large ones, as
            `train_batches` does without a plan. `full` places every example on its own.
        group_by_length: For rows with a free axis, sort the examples of this many steps by length,
            and shuffle the resulting batches, so that they need less padding. 50 suits most runs.
    """

    _timeline: Timeline
    # The key is the path that the timeline uses. A dataset may have grown since it joined.
    _datasets: dict[str, Stored]
    _exclusions: tuple[Exclusion, ...] = ()
    _leftovers: tuple[LeftoverStep, ...] = ()  # Only in a plan that a trainer has saved.
    _unpinned: tuple[Unpinned, ...] = ()  # Shared with the plans that are made from this one.
    _known_lengths: dict[tuple[str, range], np.ndarray]  # By dataset and shards. Shared too.

    def __init__(
        self,
        source: Sources,
        *,
        global_batch_size: int,
        seed: int,
        seq_len: int | None = None,
        max_seq_len: int | None = None,
        lanes: int | None = None,
        shuffle: ShuffleName = "fine",
        group_by_length: int | None = None,
    ) -> None:
        size = check_int("global_batch_size", global_batch_size, 1, MAX_LANES)
        check_choice("shuffle", shuffle, ShuffleName)
        url = storage.to_url(source) if isinstance(source, str | os.PathLike) else ""
        if url.endswith(".json") and saved.is_plan(url):
            raise OptionError(f"{url} is no dataset. Open a saved plan with tfshards.Plan.load.")
        mixture = datasets.open_mixture(source, {})
        if seq_len is None:
            seq_len = next(filter(None, (e.data.manifest.pack_length for e in mixture)), None)
        length = _if_given("seq_len", seq_len, MAX_SEQ_LEN) or 1
        settings = Settings(
            check_int("seed", seed, 0, 2**63 - 1),
            _if_given("lanes", lanes, MAX_LANES) or size,
            shuffle,
            _if_given("max_seq_len", max_seq_len, MAX_SEQ_LEN) or length,
            _if_given("group_by_length", group_by_length, MAX_GROUP_ROWS),
        )
        self._timeline, self._datasets, self._known_lengths = Timeline(settings), {}, {}
        weights = self._add_datasets(mixture, 0, length)
        has_length = seq_len is not None or (max_seq_len is not None and not self._has_tokens)
        datasets.check_token_options(self._first_dataset, has_length)
        if settings.max_seq_len % length:
            raise OptionError(
                f"seq_len {length:,} does not divide max_seq_len {settings.max_seq_len:,}. "
                "Make max_seq_len a multiple of every length that the run will use."
            )
        self._apply(Change(0, weights, size, length))

    def change(
        self,
        step: int,
        *,
        source: Sources | None = None,
        global_batch_size: int | None = None,
        seq_len: int | None = None,
    ) -> "Plan":
        """Returns a plan in which some values are new from a step on. Earlier steps stay the same.

        Args:
            step: The first step with the new values.
            source: The whole new mixture. A dataset that was there before continues where it left
                off. Anything appended to it since then joins too, and gets a share of the dataset's
                weight in proportion to its size. That growth stays in all later stages. A dataset
                that was opened with a version is read only up to that version. With
                `group_by_length`, the mixture waits until the group under way is used up.
            global_batch_size: The new number of rows in a batch.
            seq_len: The new length. It must divide `max_seq_len`, unless all the sources are new.
        """
        step, changed = _checked_step(step), copy.copy(self)
        if source is None and global_batch_size is None and seq_len is None:
            raise OptionError("change needs a source, a global_batch_size or a seq_len.")
        size = _if_given("global_batch_size", global_batch_size, MAX_LANES)
        if length := _if_given("seq_len", seq_len, MAX_SEQ_LEN):
            datasets.check_token_options(self._first_dataset, has_length=True)
        weights = None
        if source is not None:
            mixture = datasets.open_mixture(source, self._datasets)
            length_at_step = length or self._timeline.stage_at(step).seq_len
            weights = changed._add_datasets(mixture, step, length_at_step)
        changed._apply(Change(step, weights, size, length))
        return changed

    def skip(self, step: int, steps: int) -> "Plan":
        """Returns a plan that passes over some data, as after a loss spike.

        Args:
            step: The step at which to skip. Later steps and later changes keep their step numbers.
            steps: How many batches to pass over, at the size and weights that hold at `step`.
        """
        changed = copy.copy(self)
        changed._apply(Change(_checked_step(step), skip=check_int("steps", steps, 0, MAX_STEPS)))
        return changed

    def exclude(
        self, step: int, dataset: storage.PathLike | Selection, numbers: Iterable[int] | None = None
    ) -> "Plan":
        """Returns a plan in which some documents, or rows, have weight 0 from a step on.

        Every batch of that plan has `weights`. Nothing else in any batch changes.

        Args:
            step: The first step at which the documents or rows have weight 0.
            dataset: The selection to exclude. It may be of a dataset from which one of the plan's
                was packed or resharded. With `numbers`, this is one of the plan's datasets instead.
            numbers: The numbers of that dataset's documents or rows, as `trace` shows them.
        """
        step, changed = _checked_step(step), copy.copy(self)
        if numbers is not None:
            found: Any = {datasets.reopened(self._dataset(dataset)): numbers}
        elif (selection := as_selection(dataset)) is not None:
            used = (self._datasets[path] for path in parts.shards_known(self._timeline))
            found = numbers_in(list(map(datasets.reopened, used)), selection)
        else:
            raise OptionError(
                "exclude needs a selection, or a dataset and the numbers of its documents or rows."
            )
        changed._datasets = self._datasets | {data.path: data for data in found}
        changed._exclusions += tuple(Exclusion.of(step, *each) for each in found.items())
        check_total(changed._exclusions)
        return changed

    def exposures(self, selection: storage.PathLike | Selection, stop_step: int) -> Exposures:
        """Returns the steps before `stop_step` that trained on each selected document or row.

        A step counts if any of the document is among its inputs, and the plan has not excluded it
        by then.

        Args:
            selection: The documents or rows. It may be of a dataset from which one of the plan's
                was packed or resharded.
            stop_step: The number of steps that the run has done.

        Returns:
            A dict with a list of steps for each number in the selection. Its attribute
            `next_steps` is a dict with the step at which each next comes, or None.
        """
        stop_step = check_int("stop_step", stop_step, 0, self._timeline.last_step())
        if (found := as_selection(selection)) is None:
            raise OptionError(
                f"exposures needs a selection, such as data.select(numbers=[7]); got "
                f"{without_secrets(repr(selection)):.200}."
            )
        return Exposures(self._schedule(found), stop_step)

    def _schedule(self, selection: Selection, tokens: range | None = None) -> Schedule:
        from tfshards._commands.scanning import copies_in  # It may need a pass over the data.

        used, copies = (self._datasets[path] for path in parts.shards_known(self._timeline)), {}
        for data, numbers in numbers_in(list(map(datasets.reopened, used)), selection).items():
            if is_same_dataset(data, selection._stored):
                copies[data] = np.stack([numbers, numbers])
            elif not tokens:  # A copy's pieces begin at other tokens.
                copies[data] = copies_in(selection, Selection(data, Ranges.of(numbers), ""))
        numbers = selection._numbers.rows()
        return Schedule(self._timeline, self._search, self._exclusions, numbers, copies, tokens)

    def _search(self, source: int) -> Search:
        timeline, left = self._timeline, self._leftovers
        known = self._lengths(range(len(timeline.sources)))
        search = GroupedSearch(timeline, source, known) if known else Search(timeline, source)
        return SearchWithLeftovers(timeline, source, search, left) if left else search

    def _lengths(self, numbers: Iterable[int]) -> Lengths:
        """Returns the lengths of some sources' rows, or nothing if the plan does not group."""
        if not self._timeline.settings.group_by_length:
            return {}
        sources, known = self._timeline.sources, self._known_lengths
        keys = {n: (sources[n].stream.name, sources[n].stream.shards) for n in numbers}
        for name, shards in set(keys.values()) - known.keys():
            known[name, shards] = lengths.read_lengths(self._datasets[name].part(shards))
        return {number: known[key] for number, key in keys.items()}

    @property
    def datasets(self) -> list[str]:
        """The paths of the plan's datasets, in order of first appearance.

        A batch's `source_id` is an index into this list. A URL's password or token is left out. A
        selection of documents has a name here, which `tfshards.open` takes in place of a path.
        """
        return list(map(self._name_of, parts.entries_of(self._timeline)))

    def _name_of(self, entry: Entry) -> str:
        if not (chosen := datasets.selected_documents(self._datasets[entry.name], entry)):
            return without_secrets(entry.name)
        name = SelectionName(key_of(entry))
        name.data = chosen
        return name

    def examples(self, step: int) -> list[Example]:
        """Returns what each row of a step's global batch holds.

        It reads no data, except that a plan with `group_by_length` reads the rows' lengths once.

        Args:
            step: The number of the step, from 0.

        Returns:
            A named tuple `(dataset, start, stop)` for each row. `dataset` is a path, as in
            `datasets`, and `start` and `stop` give the row's `inputs` in that dataset's token
            stream. For a row dataset, `start` is the row's number and `stop` is one more.
        """
        places = self._places(step)
        names = {entry: self._name_of(entry) for entry in {entry for entry, _, _ in places}}
        return [Example(names[entry], start, stop) for entry, start, stop in places]

    def _places(self, step: int) -> list[tuple[Entry, int, int]]:
        mixture = self._timeline.stage_at(step := self._reachable(step)).mixture
        streams, places = [each.source.stream for each in mixture.progress], []
        left = next((each for each in self._leftovers if each.step == step), None)
        for source, within in left.examples if left else self._planned(step):
            start = streams[source].start + within
            places.append((streams[source].entry, start, start + mixture.seq_len))
        return places

    def _planned(self, step: int) -> Iterable[tuple[int, int]]:
        """Returns the number of each row's source, and the row's start within that source."""
        mixture = self._timeline.stage_at(step).mixture
        bases = splits_of([each.source.stream.extent for each in mixture.progress])
        about = bases.tolist(), [1] * len(bases), self._lengths(mixture.leaves)
        spans = TrainingSpans(NUMPY, self._timeline, Host(1, 0), range(step, step + 1), *about)
        _, _, pieces, (picks,), *_ = spans[np.int64(0)]
        sources, starts = locate(bases, pieces.starts[picks])
        return zip(sources.tolist(), starts.tolist(), strict=True)

    def epochs(self, step: int) -> dict[str, float]:
        """Returns how many times each dataset or selection has been gone through before a step.

        Args:
            step: The number of the step. Its own batch is not counted.

        Returns:
            The number of epochs by dataset. Look one up by its path, or by the `Selection`.
        """
        result = ByDataset.fromkeys(map(key_of, parts.entries_of(self._timeline)), 0.0)
        for entry, epochs in parts.epochs_before(self._timeline, self._reachable(step)).items():
            result[key_of(entry)] += epochs
        return result

    def save(self, path: storage.PathLike, overwrite: bool = False) -> None:
        """Writes the plan as a JSON file.

        Where possible, the file names the datasets by paths relative to itself. It holds no
        credentials of their URLs.

        Args:
            path: The file's path or URL. A plan that is already there is replaced only if this one
                has all its settings, changes and exclusions.
            overwrite: Replace whatever plan is there.
        """
        content = self._timeline, self._datasets, self._exclusions, self._leftovers
        url = storage.to_url(path)
        note_saved(self._unpinned, url, extends_file=saved.write(url, content, overwrite))

    @classmethod
    def load(cls, path: storage.PathLike) -> "Plan":
        """Reads a saved plan, and checks that its datasets are the ones that it was made with.

        Args:
            path: The path or URL of a file that `save` wrote.
        """
        return cls._load(path, ())

    @classmethod
    def _load(cls, path: storage.PathLike, known: Iterable[Stored]) -> "Plan":
        """Reads a saved plan, whose datasets may since have moved to be among the `known` ones."""
        plan = cls.__new__(cls)
        plan._known_lengths = {}
        content = saved.read(storage.to_url(path), known)
        plan._timeline, plan._datasets, plan._exclusions, plan._leftovers = content
        plan._check_alike(parts.shards_known(plan._timeline))
        return plan

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        sizes = counted(len(self.datasets), "dataset"), counted(len(self._timeline.stages), "stage")
        return f"<tfshards.Plan: {sizes[0]} in {sizes[1]}>"

    def _value(self) -> tuple[Any, ...]:
        digests = (
            content_digest(self._datasets[path].manifest, shards)
            for path, shards in parts.shards_known(self._timeline).items()
        )
        changes = (
            (c.step, divided(c.weights or ()), c.batch_size, c.seq_len, c.skip)
            for c in (stage.change for stage in self._timeline.stages)
        )
        excluded = (each.value for each in self._exclusions)
        return self._timeline.settings, *changes, *digests, *excluded, *self._leftovers

    def _dataset(self, given: storage.PathLike | Selection) -> Stored:
        """Returns one of the plan's datasets. A selection stands for the one that it is of."""
        used = parts.shards_known(self._timeline)
        known = ByDataset({without_secrets(each): self._datasets[each] for each in used})
        if not (data := known.at(given)) and (selection := as_selection(given)) is not None:
            data = known.at(selection.path)
        if not data:
            listed = ", ".join(known)
            raise OptionError(
                f"dataset must be one of the plan's ({listed:.500}); got {given!r}. To exclude "
                "from a dataset that one was made from, pass data.select(numbers=...) alone."
            )
        return data

    @property
    def _first_dataset(self) -> Stored:
        return next(iter(self._datasets.values()))

    @property
    def _has_tokens(self) -> bool:
        return self._first_dataset.manifest.kind == "tokens"

    def _reachable(self, step: int) -> int:
        return check_int("step", step, 0, self._timeline.last_step())

    def _add_datasets(self, mixture: list[Weighted], step: int, seq_len: int) -> Weights:
        """Adds a mixture's datasets to this plan, and returns the mixture's weights.

        This changes the plan in place, so call it only on a plan that no user has yet.
        """
        taken, settings = parts.shards_known(self._timeline), self._timeline.settings
        entries, wanted = dict[Entry, Weighted](), taken.copy()
        later = {each.data.path for each in self._unpinned if each.step > step}
        for each in datasets.without_copies(mixture, self._datasets, taken):
            entry = Entry(path := each.data.path, 0, each.where)
            # Only the coarse shuffle, which `train_batches` uses when it is given no plan, takes
            # two names of one dataset as two sources.
            if entry in entries and settings.shuffle != "coarse":
                raise OptionError(f"The mixture has {entry} twice. Name it once.")
            while entry in entries:
                entry = entry._replace(copy=entry.copy + 1)
            if path in self._datasets:
                each = each._replace(data=datasets.reopened(each.data))
            if each.shards is None and (each.stop > taken.get(path, 0) or path in later):
                taken_in = datasets.selected_documents(each.data, entry)
                self._unpinned += (Unpinned(taken_in.whole if taken_in else each.data, step),)
            entries[entry], wanted[path] = each, max(wanted.get(path, 0), each.stop)
        self._datasets = self._datasets | {e.data.path: e.data for e in entries.values()}
        if wanted != taken:
            self._check_alike(wanted)
        return parts.weights_of(entries, self._timeline, settings.window(seq_len))

    def _check_alike(self, shards: dict[str, int]) -> None:
        """Checks that the datasets can be mixed, as far as the plan reads each."""
        used = [self._datasets[path].first_version_with(n) for path, n in shards.items()]
        mixing.check_alike(used)
        if self._timeline.settings.group_by_length:
            lengths.check_measurable(used)

    def _apply(self, change: Change) -> None:
        before, later = self._timeline, []
        self._leftovers = tuple(each for each in self._leftovers if each.step < change.step)
        if before.stages and change.weights:
            later = parts.keeping_growth(before, change.step, change.weights)
        self._timeline, moves = postponed(before.changed(change, *later), change.step)
        for step, free in moves.items():
            log.warning(
                f"The source of step {step:,} takes effect at step {free:,}, since the steps "
                "before that finish a group of examples that were sorted by length together."
            )
        messages.log_change(before, self._timeline, moves.get(change.step, change.step))
        if later:
            log.info(
                f"The growth that step {change.step:,} takes in stays in the later stages, whose "
                f"batches from step {later[0].step:,} on have it too. To keep it out of a stage, "
                "repeat that stage's change with tfshards.open(path, version=N)."
            )


def _checked_step(step: int) -> int:
    return check_int("step", step, 0, MAX_STEPS)


def _if_given(name: str, size: int | None, high: int) -> int | None:
    return None if size is None else check_int(name, size, 1, high)
