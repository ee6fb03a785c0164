"""What the commands that make selections share."""

import dataclasses
import functools
import html
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError, as_names
from tfshards._base.words import counted
from tfshards._build.build import Stage, build
from tfshards._build.options import RunOptions
from tfshards._build.runner import Runner
from tfshards._build.survey import surveyed
from tfshards._flow.facts import OF_DOCUMENTS
from tfshards._flow.findings import Condense
from tfshards._format.dataset import Dataset
from tfshards._format.ranges import Ranges
from tfshards._format.references import is_same_dataset
from tfshards._format.selection import Selection, everything_in, resolved
from tfshards._inputs.skipped import Skipped
from tfshards._sinks.selections import Gather, Gathered
from tfshards._sources.datasets.matching import matched, paired
from tfshards._sources.datasets.members import TASK_BATCHES, Members
from tfshards._stages.selecting import field_types
from tfshards._stages.selecting.field_types import Types
from tfshards._storage import storage

Result = TypeVar("Result")
Selections = Sequence[str] | Sequence[storage.PathLike | Selection] | Selection


# Below these sizes, starting workers would take longer than the work.
_FEW, _FEW_BYTES = 1 << 17, 1 << 26
_SMALL_TASKS_BYTES = 1 << 32  # Up to this size, tasks of one batch keep all cores busy to the end.


class Found(Selection):
    """A selection that prints as the command does. `report` is what `--json` prints."""

    report: dict[str, Any]

    def __init__(self, selection: Selection, report: dict[str, Any], text: str) -> None:
        vars(self).update(vars(selection), report=report)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._text)}</pre>"


def as_sources(name: str, given: Selections) -> list[storage.PathLike | Selection]:
    listed: Any = given if isinstance(given, list | tuple) else [given]
    return [e for each in listed for e in (as_names(name, each) if type(each) is str else [each])]


def as_selection(source: Any) -> Selection:
    """A dataset that is already open stands for what it held then, also after an append."""
    found = source._stored if isinstance(source, Dataset) else resolved(source)
    found = found if isinstance(found, Selection) else everything_in(found)
    found._stored.check_unchanged()
    return found


def copies_in(source: Selection, copy: Selection) -> np.ndarray:
    """Returns `[2, n]`: each number in a selection, with those of its copies in another dataset."""
    return paired(Scan("exposures", copy, None, RunOptions())._runner, source, copy)


class Scan:
    """Runs passes over selections of one dataset. `out_dir` is empty if nothing is saved."""

    def __init__(
        self, command: str, source: Any, out_dir: storage.PathLike | None, options: RunOptions
    ) -> None:
        self._command, self.source = command, as_selection(source)
        self.out_dir = "" if out_dir is None else storage.to_url(out_dir)
        if options.runner == "beam" and not self.out_dir:
            raise OptionError(
                "--runner=beam needs --out_dir, where its workers leave their results."
            )
        data = self.source._stored
        is_small = data.count < _FEW and data.size < _FEW_BYTES
        self.options = options._for_reading([data.path], is_small=is_small)
        self._runner = Runner(self.options, self.out_dir)

    def gather(self, members: Selection, stages: Sequence[Stage], finds_tokens: bool) -> Gathered:
        sink = Gather(members._stored, self.out_dir, finds_tokens=finds_tokens)
        return build(self._command, Members(members), stages, sink, self.options)

    def search(
        self, stage: Stage, condense: Condense, condition: str
    ) -> tuple[Selection, np.ndarray]:
        """Returns what a stage keeps of the source, and its findings."""
        source = self.source
        sink = Gather(source._stored, self.out_dir, finds_tokens=False, condense=condense)
        members = Members(source, min(1 + source._stored.size // _SMALL_TASKS_BYTES, TASK_BATCHES))
        gathered = build(self._command, members, [stage], sink, self.options)
        found = gathered.get(None, (Ranges.below(0), None))
        return source._narrowed(*found, [condition], source._draws), sink.findings.table()

    def with_types(self, attempt: Callable[[Types], Result]) -> Result:
        """Calls a function with the fields' types, which it may refuse with an `OptionError`.

        The first documents nearly always show the types, and finding those of all takes a pass.
        """
        first = next(iter((flow := self._everything.flow()).tasks), None)
        batch = first and next(flow.read(first.work, Skipped()))
        types = field_types.types_in(batch) if batch else dict(OF_DOCUMENTS)
        try:
            return attempt(types)
        except OptionError:
            if self.source._stored.manifest.kind == "rows" or self._all_types == types:
                raise
        return attempt(self._all_types)

    @property
    def _everything(self) -> Members:
        return Members(everything_in(self.source._stored))

    @functools.cached_property
    def _all_types(self) -> Types:
        flow = self._everything.flow().mapped(field_types.types_in)
        return surveyed(self._runner, dataclasses.replace(flow, label="types"), field_types.merged)

    def check_fields(self, option: str, names: Sequence[str]) -> None:
        def check(types: Types) -> None:
            for name in names:
                if name not in field_types.with_members(types):
                    raise OptionError(
                        f"{option} names no field: {name!r}. {field_types.listed(types)}"
                    )

        if names and self.source._stored.count:
            self.with_types(check)

    def carried(self, other: Any) -> Selection:
        """Returns a selection of this dataset, or of one that it was made from, as one of this."""
        data, given = self.source._stored, as_selection(other)
        theirs, numbers = given._stored, given._numbers
        if is_same_dataset(data, theirs):
            return given if theirs.version == data.version else given._at(data)
        if theirs.manifest.kind != data.manifest.kind:
            raise OptionError(
                f"{theirs.path} has {theirs.noun}s, and {data.path} has {data.noun}s."
            )
        found = matched(self._runner, given, data)
        if found.changed is not None:
            raise OptionError(
                f"{data.noun.capitalize()} {found.changed:,} of {data.path} has the origin of a "
                f"selected one of {theirs.path}, and other content. If it was cut by two runs of "
                "pack, carry the selection to the first one's packs, and then on. Otherwise select "
                "by `file` and `row`."
            )
        log.info(
            f"{len(found.sources):,} of {counted(numbers.count, data.noun)} of {theirs.path} are "
            f"in {data.path}."
        )
        description = f"({given._description}) in {storage.base_name(theirs.path)}"
        return Selection(data, Ranges.of(found.targets), description, draws=given._draws)
