"""Opening the inputs of `reshard` and `pack`. One of them may be `out_dir` itself."""

import itertools
from collections.abc import Sequence
from typing import Any

from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._build import commit
from tfshards._build.job import Job
from tfshards._build.lock import locked
from tfshards._format import layout
from tfshards._format.manifest import find_manifest
from tfshards._format.recipe import Recipe
from tfshards._format.references import is_same_dataset
from tfshards._format.selection import Selection, selection_of
from tfshards._format.selection import opened as open_data
from tfshards._format.stored import Stored
from tfshards._inputs.files import Inputs, as_list, find_folders
from tfshards._inputs.repeats import Seen
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import ALL
from tfshards._inputs.tfrecords import RecordFile, check_finished, find_record_files, is_dataset
from tfshards._sources.datasets.lineage import APPEND, SELECTION
from tfshards._sources.datasets.rows import Input
from tfshards._storage import storage

Datasets = Inputs | Selection | Sequence[storage.PathLike | Selection]


class Opened:
    """A command's inputs, each a dataset, a selection or a bare TFRecord file.

    Attributes:
        inputs: They, in order. One that is named again is left out.
        skipped: What was left out.
    """

    def __init__(
        self, command: str, inputs: Datasets, out_dir: storage.PathLike, split: str | None = None
    ) -> None:
        self._out_dir, self.skipped = storage.to_url(out_dir), Skipped()
        self._completed = _complete_in_place(command, self._out_dir)
        given: Any = inputs
        listed = as_list([given] if isinstance(inputs, Selection) else given)
        self.inputs = _opened(command, listed, self._out_dir, self.skipped, split)

    @property
    def has_tokens(self) -> bool:
        return any(isinstance(e, Stored) and e.manifest.kind == "tokens" for e in self.inputs)

    def has_run(self, job: Job) -> bool:
        """Whether the job is one whose interrupted commit was completed on opening."""
        return self._completed == _call(job.recipe, self._out_dir)


def _complete_in_place(command: str, out_dir: str) -> Any:
    """Completes the interrupted commit of a job that read `out_dir`, and returns its `_call`.

    Such a job replaces its own input. The input cannot be opened until the commit is complete, and
    by then it is the job's result, so the job must not run on it again.
    """
    plan = commit.interrupted_commit(out_dir)
    recipe: Recipe = plan["manifest"]["recipe"] if plan else {}
    if recipe.get("command") != command:
        return None
    if not any(is_in(file["url"], out_dir) for file in recipe["inputs"]["files"]):
        return None
    with locked(out_dir):
        commit.complete_commit(out_dir)
    return _call(recipe, out_dir)


def _call(recipe: Recipe, out_dir: str) -> Any:
    """Returns a recipe's options and its inputs outside `out_dir`.

    They identify a call both before and after the job has replaced its own input.
    """
    files = recipe["inputs"]["files"]
    return recipe["options"], [file for file in files if not is_in(file["url"], out_dir)]


def is_in(url: str, folder: str) -> bool:
    url = url.partition(APPEND)[0].partition(SELECTION)[0]
    return storage.real_url(folder) in map(storage.real_url, (url, storage.parent(url)))


def _opened(
    command: str, paths: list[storage.PathLike], out_dir: str, skipped: Skipped, split: str | None
) -> list[Input]:
    """Opens the inputs, in order. One that is named again is left out."""
    opened, folders, files = list[Input](), set[object](), Seen(skipped)
    found = [(path, _datasets_at(command, path, out_dir)) for path in paths]
    for is_files, group in itertools.groupby(found, lambda each: not each[1]):
        if is_files:
            loose = _files_at([path for path, _ in group], out_dir, skipped, split)
            opened += (each for each in loose if files.is_new(each.file))
            continue
        for data in (data for _, datasets in group for data in datasets):
            if split not in (None, ALL):
                raise OptionError(f"split is for files, and {data.path} is a dataset. Drop it.")
            if (data.real_path, data.version, data.choice) in folders:
                skipped.add("repeated_datasets", example=data.path)
                continue
            data.check_sizes()
            _check_apart(data, opened)
            folders.add((data.real_path, data.version, data.choice))
            opened.append(data)
    return opened


def _check_apart(data: Stored, earlier: list[Input]) -> None:
    """Refuses a selection that shares documents or rows with another input."""
    for other in earlier:
        if isinstance(other, RecordFile) or not (data.choice or other.choice):
            continue
        if is_same_dataset(data, other) and (both := selection_of(data) & selection_of(other)):
            raise OptionError(
                f"{data.name} and {other.name} share {counted(len(both), data.noun)}, which would "
                "be written twice. Join them with | in Python, or take one out of the other with "
                "`tfshards select --without`."
            )


def _datasets_at(command: str, path: storage.PathLike, out_dir: str) -> list[Stored]:
    """Returns the datasets that a path or a glob stands for, unless it stands for files."""
    if is_dataset(path):
        return [open_data(path)]
    if out_dir in (folders := find_folders(path)) and out_dir != storage.to_url(path):
        folders.remove(out_dir)
        _check_is_earlier_result(command, out_dir, path)
    return list(map(open_data, folders)) if all(map(is_dataset, folders)) else []


def _files_at(
    paths: list[storage.PathLike], out_dir: str, skipped: Skipped, split: str | None
) -> list[RecordFile]:
    # A glob may name the shards of another dataset, and then those are wanted.
    files = find_record_files(paths, skipped, out_dir, split)
    named = set(map(storage.to_url, paths))
    files = [e for e in files if e.file.url in named or not _is_output(e, out_dir)] or files
    check_finished([each.file.url for each in files])
    return files


def _check_is_earlier_result(command: str, out_dir: str, pattern: storage.PathLike) -> None:
    """Refuses a glob that matches `out_dir`, unless that was made from the other matches."""
    if not (old := find_manifest(out_dir)):
        return
    sources = {file["url"] for file in old.recipe.get("inputs", {}).get("files", ())}
    if old.recipe.get("command") != command or not sources <= {*find_folders(pattern)} - {out_dir}:
        raise OptionError(
            f"{pattern} matches out_dir, {out_dir}, whose data would be lost. Name the inputs "
            "one by one, or choose another out_dir."
        )


def _is_output(each: RecordFile, out_dir: str) -> bool:
    url = each.file.url
    return storage.parent(url) == out_dir and layout.is_data_file(storage.base_name(url))
