"""Runs a job: checks what `out_dir` allows, writes the files, and commits the dataset."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tfshards import __version__
from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, OptionError, StorageError, UserCodeError
from tfshards._build import commit, recipe
from tfshards._build.growth import Base
from tfshards._build.known_inputs import scanned
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.receipts import Receipts
from tfshards._build.runner import Runner
from tfshards._build.workspace import RECEIPTS, STAGED, Workspace
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest, is_unfinished
from tfshards._format.recipe import JobRecipe, Recipe
from tfshards._format.shard import SummingFile
from tfshards._format.verify import size_problems
from tfshards._inputs import exported, series
from tfshards._inputs.files import InputFile
from tfshards._inputs.matching import Known
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.watching import ChangedError, unchanged
from tfshards._sources.holdout import check_shares
from tfshards._sources.source import Reads
from tfshards._storage import storage
from tfshards._storage.outages import patiently

# The name of a file that records why a run failed. It holds one of the two values below.
_FAILED = "failed"
_BAD_INPUT, _USER_CODE = b"input", b"code"

Content = bytes | Callable[[SummingFile], None]


class Writer(Protocol):
    """Runs a job's steps. `RowWriter`, `TokenWriter` and `Adoption` implement it."""

    def write(self, workspace: Workspace, receipts: Receipts) -> Manifest:
        """Writes the dataset's files, except those that `receipts` show to be finished."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A dataset to write.

    Attributes:
        out_dir: The dataset's folder, as a URL.
        options: The options that all writing commands share.
        recipe: The command, options and inputs that decide the dataset's bytes.
        inputs: The files that the job reads. They must not change until it ends.
        software: The versions of the packages that do the work.
        files: Files to keep beside the shards: each one's bytes, or what writes them.
        writes_shards: False if the job only indexes shards, which may then lie in `out_dir`.
        task_options: The settings that decide how the input is divided into tasks, but do not
            change the output. A resumed run must have the same ones. `job.json` stores them under
            the key "division".
        base: The dataset that the job appends to, if any.
        taken: What a later append should count as this job's inputs, if not `inputs`.
    """

    out_dir: str
    options: WriteOptions
    recipe: Recipe
    software: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, Content] = dataclasses.field(default_factory=dict)
    writes_shards: bool = True
    task_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    inputs: Sequence[InputFile] = ()
    base: Base | None = None
    taken: Sequence[InputFile] | None = None

    @property
    def first_shard(self) -> int:
        return len(self.base.manifest.shards) if self.base else 0

    @property
    def part(self) -> int:
        """The number of this write: 0 for a dataset's first, and one more for each append."""
        return len(self.base.manifest.first_shards) if self.base else 0

    @property
    def runner(self) -> Runner:
        return Runner(self.options, self.out_dir, list(self.software))

    @functools.cached_property
    def _inputs_by_url(self) -> dict[str, InputFile]:
        return {file.url: file.recorded() for file in self.inputs}

    def state_of(self, reads: Reads | None) -> object:
        """Returns a value that changes whenever the input of a task changes.

        If `reads` does not say which of the job's inputs the task uses, the value covers them all.
        """
        if reads is None or not all(url in self._inputs_by_url for url in reads.urls):
            return self.recipe["inputs"].get("sha256"), reads and reads.part
        return [self._inputs_by_url[url] for url in reads.urls], reads.part

    def run(self, writer: Writer, total_weight: int | None) -> Dataset:
        can_resume = recipe.is_certain(self.recipe)
        if self.base:
            self.base.check_options(self.recipe)
        if self.options.runner == "beam" and not recipe.is_repeatable(self.recipe):
            raise OptionError(
                "Beam's workers cannot read a pipe or an iterable. Give files, use write_tasks, "
                "or drop --runner=beam."
            )
        details = storage.info(self.out_dir)
        if details and details["type"] != "directory":
            raise DatasetError(f"{self.out_dir} is a file. Give a folder as out_dir.")
        storage.make_folder(self.out_dir)
        try:
            with locked(self.out_dir):
                self._run_locked(writer, total_weight)
        except InputError:
            if details is None:
                storage.remove_empty_folder(self.out_dir)
            raise
        except StorageError as error:
            kept = "; finished work is kept" if can_resume else ""
            raise StorageError(
                f"{error} Once that is put right, run the same command again{kept}."
            ) from error.__cause__
        return Dataset(self.out_dir)

    def replaceable_files(self, old: Manifest | None) -> set[str]:
        """Returns the names in `out_dir` that this job may replace or remove."""
        return old.written_files() if old else set()

    def _run_locked(self, writer: Writer, total_weight: int | None) -> None:
        just_committed = commit.complete_commit(self.out_dir)
        old = find_manifest(self.out_dir)
        if self.options.append and old != (self.base and self.base.manifest):
            raise DatasetError(f"{self.out_dir} was written to meanwhile. Run the command again.")
        if old and not self.base and self._is_done(old, just_committed):
            log.info(f"{self.out_dir} is already finished, so there is nothing to do.", reuses=True)
            # A run that was killed at the very end, or a late worker, may have left the work
            # folder.
            leftovers = Workspace(self.out_dir)
            if storage.info(leftovers.url()) and not is_unfinished(self.out_dir):
                leftovers.remove()
            return
        old_files = self.replaceable_files(old)
        workspace, earlier_files = self._resume(old_files, bool(old)), set[str]()
        if workspace:
            receipts = workspace.finished_receipts()
            earlier_files = workspace.written_files() or set()
            log.info(
                f"Resuming {self.out_dir}: {len(receipts):,} steps are done.", reuses=bool(receipts)
            )
        else:
            workspace, receipts = self._start(old_files, bool(old)), {}
        self._declare(workspace, total_weight)
        manifest = self._described(*self._write(writer, workspace, receipts), workspace)
        try:
            manifest = self.base.grown_by(manifest) if self.base else manifest
            check_shares(manifest.splits, self.recipe["options"])
        except InputError:
            _discard(workspace)
            raise
        workspace.remove_outputs(earlier_files - manifest.written_files())
        if old and (old.shards, old.schema) != (manifest.shards, manifest.schema):
            exported.retire(self.out_dir)
        commit.commit(workspace, manifest.sealed(), old, old_files)

    def _write(
        self, writer: Writer, workspace: Workspace, receipts: Receipts
    ) -> tuple[Manifest, list[Known]]:
        failed = workspace.url(RECEIPTS, _FAILED)
        try:
            with unchanged(self.inputs):
                return writer.write(workspace, receipts), self._known_inputs()
        except InputError as error:
            # An unfinished adoption would hide the user's own files from `read` and `reshard`.
            can_resume = self.writes_shards and recipe.is_certain(self.recipe)
            if not (can_resume and storage.sizes(workspace.url(RECEIPTS))):
                _discard(workspace)
                raise
            # The file may get its old size and time back, and a rerun would then miss the change.
            if isinstance(error, ChangedError):
                workspace.forget_readers(error.urls)
            storage.write(failed, _BAD_INPUT, sync=False)
            raise InputError(f"{error} Finished work is kept for the next run.") from None
        except UserCodeError:
            storage.write(failed, _USER_CODE, sync=False)
            raise

    def _known_inputs(self) -> list[Known]:
        """Returns what a later append needs in order to tell which inputs are new."""
        taken = self.inputs if self.taken is None else self.taken
        contents = self.base.inputs.contents if self.base else {}
        files = {file for file in self.inputs if file.size is not None and file not in contents}
        scans = scanned([file for file in taken if file in files], self.runner)
        contents = contents | {file: scan.content for file, scan in scans.items()}
        own = [Known(file, contents.get(file)) for file in taken]
        return [*self.base.inputs.learned, *own] if self.base else own

    def _described(self, manifest: Manifest, known: list[Known], workspace: Workspace) -> Manifest:
        """Writes the files beside the shards, and completes the manifest."""
        made, files = self.recipe, {} if self.base else dict(self.files)
        entries = [each.to_json() for each in known]
        if self.base or len(known) > recipe.LISTED_FILES:
            files[layout.input_list(self.part)] = json.dumps(entries).encode()
        elif known:
            made = {**made, "inputs": {**made["inputs"], "taken": entries}}
        earlier, gaps = self.base.inputs.listed if self.base else [], Skipped()
        series.note_gaps([each.file.name for each in (*earlier, *known)], gaps)
        noted = gaps.report()
        return dataclasses.replace(
            manifest,
            files={**manifest.files, **patiently(_write_files, files, workspace)},
            noted=manifest.noted | noted["noted"],
            warnings=manifest.warnings + noted["warnings"],
            recipe=made,
            software=self._software(),
        )

    def _is_done(self, old: Manifest, just_committed: bool) -> bool:
        changes = recipe.describe_changes(old.recipe, self.recipe)
        is_certain = recipe.is_certain(old.recipe) and recipe.is_certain(self.recipe)
        if self.options.overwrite:
            return just_committed and is_certain and not (changes or old.appends)
        if changes := "it has been appended to" if old.appends else changes:
            may_grow = old.appends or "new input" in changes
            raise DatasetError(
                f"{self.out_dir} holds a different dataset: {changes}. "
                f"Pass {'--append to add to it, or ' * bool(may_grow)}--overwrite to replace it, "
                "or choose another out_dir."
            )
        if not is_certain:
            log.info(f"Writing {self.out_dir} again: {recipe.doubt(old.recipe, self.recipe)}.")
            return False
        for problem in size_problems(self.out_dir, old).values():
            raise DatasetError(f"{problem} Pass --overwrite to write the dataset again.")
        return True

    def _resume(self, old_files: set[str], has_old: bool) -> Workspace | None:
        """Returns the workspace of an unfinished run of this job, or None to start afresh.

        The unfinished run of a different job is either discarded or refused with an error.
        """
        workspace = self._workspace(old_files, has_old)
        try:
            earlier = workspace.job()
        except DatasetError:
            if not self.options.overwrite:
                raise
            _discard(workspace)
            return None
        if earlier is None:
            return None
        workspace = Workspace(self.out_dir, earlier["replacing"])
        failure = storage.read_if_present(workspace.url(RECEIPTS, _FAILED))
        if reason := self._why_afresh(earlier, failure):
            log.info(f"Starting {self.out_dir} afresh: {reason}.")
            _discard(workspace)
            return None
        # A power cut may empty a receipt, and then nothing says which files are this job's.
        if (written := workspace.written_files()) is not None:
            self._refuse_foreign_files(old_files | written)
        return workspace

    def _why_afresh(self, earlier: JobRecipe, failure: bytes | None) -> str:
        """Returns why the earlier run's work cannot be reused, or "" if it can."""
        changes = recipe.describe_changes(earlier, self._identity())
        if failure == _BAD_INPUT and not (changes or self.inputs):
            return "what the code reads may have been mended"
        # More inputs may well arrive between two runs of an append.
        may_differ = failure == _BAD_INPUT or self.base is not None
        if not changes or (may_differ and recipe.is_mended(earlier, self._identity())):
            return recipe.doubt(earlier, self.recipe)
        # A command that failed would only fail again, so a corrected one needs no --overwrite.
        is_corrected = may_differ or (
            failure is not None and earlier["command"] == self.recipe["command"]
        )
        if recipe.is_repeatable(earlier) and not (self.options.overwrite or is_corrected):
            raise DatasetError(
                f"{self.out_dir} holds a different, unfinished dataset: {changes}. Run the first "
                "command again to finish it, or pass --overwrite to start afresh."
            )
        return changes

    def _workspace(self, old_files: set[str], has_old: bool) -> Workspace:
        return Workspace(self.out_dir, replacing=not self.base and (has_old or bool(old_files)))

    def _start(self, old_files: set[str], has_old: bool) -> Workspace:
        self._refuse_foreign_files(old_files)
        workspace = self._workspace(old_files, has_old)
        workspace.remove()
        return workspace

    def _declare(self, workspace: Workspace, weight: int | None) -> None:
        """Writes `job.json`, which identifies the job to a rerun, and clears any failure mark."""
        workspace.make_folders()
        state = {"replacing": workspace.replacing, "total_weight": weight}
        content = json.dumps({**self._identity(), **state}).encode()
        if storage.read_if_present(url := workspace.url(layout.JOB)) != content:
            storage.write(url, content, scratch=workspace.url(STAGED))
        storage.remove(workspace.url(RECEIPTS, _FAILED))

    def _refuse_foreign_files(self, old_files: set[str]) -> None:
        for name in sorted(storage.sizes(self.out_dir)):
            is_shard = self.writes_shards and layout.SHARD.fullmatch(name)
            may_collide = is_shard or layout.INDEX.fullmatch(name) or name in self.files
            if may_collide and name not in old_files:
                raise DatasetError(
                    f"{storage.join(self.out_dir, name)} is in the way, and no manifest says that "
                    "tfshards wrote it, so it is not removed, even with --overwrite. "
                    "Move it, or choose another out_dir."
                )

    def _identity(self) -> JobRecipe:
        task_options = self.task_options | ({"append": self.part} if self.base else {})
        return {**self.recipe, "software": self._software(), "division": task_options}

    def _software(self) -> dict[str, str]:
        return {"tfshards": __version__, **self.software}


def _write_files(files: dict[str, Content], workspace: Workspace) -> dict[str, dict[str, Any]]:
    entries = {}
    for name, content in files.items():
        with workspace.create_output(name) as raw:
            file = SummingFile(raw)
            content(file) if callable(content) else file.write(content)
            workspace.save_receipt(name, {}, {name: file.size})
        entries[name] = {"size": file.size, "crc32c": file.checksum}
    return entries


def _discard(workspace: Workspace) -> None:
    """Removes the work folder and the outputs of an unfinished job, and no other files."""
    names = (name for each in workspace.all_receipts().values() for name in each["outputs"])
    workspace.remove_outputs(names)
    workspace.remove()
