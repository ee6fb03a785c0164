"""The sink that gathers the numbers of a flow's documents or rows into selections."""

import base64
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._build.build import Sink
from tfshards._build.job import Job
from tfshards._build.lock import locked
from tfshards._build.survey import run_in_order
from tfshards._build.workspace import RECEIPTS, Workspace, digest
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts
from tfshards._flow.findings import Condense, Findings
from tfshards._flow.flow import Flow
from tfshards._format import documents, saved_selection
from tfshards._format.columns import splits_of
from tfshards._format.ranges import Ranges, packed, unpacked
from tfshards._format.selection import check_size
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

MAX_GROUPS = 100_000

# By label, the members' numbers and, if they were found, the positions of their tokens.
Gathered = dict[Any, tuple[Ranges, Ranges | None]]


class Gather(Sink[Gathered]):
    """Gathers the numbers, by their labels. Without labels, all are under None.

    With an `out_dir`, each task's result is kept there until the block of `working_in` ends, so
    that the job can resume. `finds_tokens` has the workers also find where the documents lie.

    Attributes:
        findings: Those of all the batches, which `condense` keeps small.
    """

    def __init__(
        self, data: Stored, out_dir: str, *, finds_tokens: bool, condense: Condense | None = None
    ) -> None:
        self._data, self.out_dir = data, out_dir
        self._condense, self.findings = condense, Findings(condense)
        self._finds_tokens = finds_tokens and data.manifest.kind == "tokens"

    def run(self, job: Job, flow: Callable[[], Flow]) -> Gathered:
        last, labels, runs = flow(), dict[Any, int](), list[list[np.ndarray]]()
        workspace, identity = Workspace(self.out_dir), digest(job.recipe)
        receipts: dict[str, Any] = workspace.all_receipts() if self.out_dir else {}
        done = {key: each for key, each in receipts.items() if each.get("identity") == identity}
        if done:
            log.info(f"Resuming {self.out_dir}: {len(done):,} steps are done.", reuses=True)

        def take(result: dict[str, Any]) -> None:
            job.skipped.update(result["skipped"])
            self.findings.add(result["findings"])
            numbers = [
                labels.setdefault(_from_json(each), len(labels)) for each in result["labels"]
            ]
            _check_groups(len(labels))
            owners, *edges = (unpacked(base64.b64decode(e), 2**31) for e in result["runs"])
            runs.append([np.array(numbers, np.int32)[np.diff(owners, prepend=0)], *edges])
            check_size(sum(len(each[0]) for each in runs), self._data)

        def left() -> Iterator[Any]:
            for number, task in enumerate(last.tasks):
                if (key := f"select-{number}") in done:
                    take(done[key])
                else:
                    yield task._replace(work=(task.work, key))

        saving = (workspace, identity) if self.out_dir else None
        read = functools.partial(_gathered, last.read, self._finds_tokens, self._condense, saving)
        steps = dataclasses.replace(last, tasks=left(), read=read, label=job.command)
        run_in_order(job.runner, steps, _only_one, take)
        job.skipped.report()
        return dict(zip(labels, _by_label(runs, len(labels)), strict=True))


@contextlib.contextmanager
def working_in(out_dir: str) -> Iterator[None]:
    """Makes a folder ready for `Gather`. Its work stays only if the block is interrupted."""
    if not out_dir:
        yield
        return
    saved_selection.found_in(out_dir)
    storage.make_folder(out_dir)
    with locked(out_dir):
        storage.make_folder((workspace := Workspace(out_dir)).url(RECEIPTS))
        try:
            yield
        except OptionError:
            workspace.remove()
            storage.remove_empty_folder(out_dir)
            raise
        workspace.remove()


def _gathered(
    read: Callable[..., Iterator[Batch[Facts]]],
    finds_tokens: bool,
    condense: Condense | None,
    saving: tuple[Workspace, str] | None,
    work: tuple[Any, str],
    skipped: Skipped,
) -> Iterator[dict[str, Any]]:
    """Yields one task's result: its runs of neighbours with one label, and what it counted."""
    labels, numbers, owners, data = dict[Any, int](), [np.zeros(0, np.int64)], list[int](), None
    findings = Findings(condense)
    for facts in (batch.columns for batch in read(work[0], skipped)):
        numbers.append(facts.numbers)
        findings.add(facts.findings)
        if facts.labels is None:
            owners += [labels.setdefault(None, 0)] * len(facts.numbers)
        else:
            owners += [labels.setdefault(label, len(labels)) for label in facts.labels]
        _check_groups(len(labels))
        data = facts.data
    members, own = np.concatenate(numbers), np.array(owners, np.int64)
    begins = (np.diff(members, prepend=-2) != 1) | (np.diff(own, prepend=-1) != 0)
    edges = np.stack([members[begins], members[np.roll(begins, -1)] + 1], 1).ravel()
    columns = [np.cumsum(own[begins]), edges]
    if finds_tokens:
        columns.append(documents.starts_of(data, edges) if data else edges)
    result: Any = {
        "labels": [[label.hex()] if isinstance(label, bytes) else label for label in labels],
        "runs": [base64.b64encode(packed(column)).decode() for column in columns],
        "findings": findings.table().tolist(),
        "skipped": skipped.to_json(),
    }
    if saving:
        saving[0].save_receipt(work[1], result | {"identity": saving[1]})
    yield result


def _only_one(results: Any) -> dict[str, Any]:
    (result,) = results
    return result


def _from_json(label: Any) -> Any:
    return bytes.fromhex(label[0]) if isinstance(label, list) else label


def _check_groups(count: int) -> None:
    if count > MAX_GROUPS:
        raise OptionError(
            f"The field has over {MAX_GROUPS:,} values, which is the most that can be grouped by. "
            "To keep equal values together, split by shares with it as the key."
        )


def _by_label(runs: list[list[np.ndarray]], count: int) -> Iterator[tuple[Ranges, Ranges | None]]:
    """Sorts all tasks' runs by their label and their start, and joins those that touch."""
    if not count:
        return
    runs = sorted((each for each in runs if len(each[0])), key=lambda each: each[1][0]) or runs
    owners, *columns = map(np.concatenate, zip(*runs, strict=True))
    runs.clear()
    if count > 1:
        order = np.argsort(owners, kind="stable")
        columns = [column.reshape(-1, 2)[order].ravel() for column in columns]
    for start, stop in itertools.pairwise(2 * splits_of(np.bincount(owners, minlength=count))):
        numbers = columns[0][start:stop]
        is_edge = np.ones(len(numbers), bool)
        is_edge[1:-1] = np.repeat(numbers[1:-1:2] != numbers[2::2], 2)
        found = [Ranges(column[start:stop][is_edge]) for column in columns]
        yield found[0], found[1] if len(found) > 1 else None
