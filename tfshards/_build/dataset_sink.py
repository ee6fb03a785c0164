"""The sinks that write a dataset: what `out_dir` allows, resuming, and the commit."""

import dataclasses
import json
from collections.abc import Callable

from tfshards._base import log
from tfshards._base.errors import (
    DatasetError,
    DisputeError,
    InputError,
    OptionError,
    StorageError,
    UserCodeError,
)
from tfshards._build import commit, recipe, resuming
from tfshards._build.build import Sink
from tfshards._build.job import Job
from tfshards._build.known_inputs import as_member, scanned
from tfshards._build.lock import locked
from tfshards._build.workspace import RECEIPTS, Workspace
from tfshards._flow.flow import Flow
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest, is_unfinished
from tfshards._inputs import exported, series
from tfshards._inputs.content import FileIdentity
from tfshards._inputs.files import existing_files
from tfshards._inputs.matching import Known
from tfshards._inputs.watching import ChangedError, unchanged
from tfshards._storage import storage
from tfshards._storage.outages import patiently

_INPUTS_IN_MANIFEST = 100  # More get a file of their own, which no reader has to load.


class DatasetSink(Sink[Dataset]):
    """Writes a dataset that is either whole or absent.

    Attributes:
        writes_shards: False if it only indexes shards, which may then lie in `out_dir`.
    """

    writes_shards = True

    def __init__(self, out_dir: storage.PathLike) -> None:
        self.out_dir = storage.to_url(out_dir)

    def write(self, flow: Flow, job: Job) -> Manifest:
        """Writes the dataset's files, except those that `job.receipts` show to be finished."""
        raise NotImplementedError

    def replaceable_files(self, old: Manifest | None) -> set[str]:
        """Returns the names in `out_dir` that the job may replace or remove."""
        return old.written_files() if old else set()

    def existing(self) -> Dataset:
        return Dataset(self.out_dir)

    def run(self, job: Job, flow: Callable[[], Flow]) -> Dataset:
        if job.options.runner == "beam" and not recipe.is_repeatable(job.recipe):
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
                self._run_locked(job, flow)
        except (InputError, OptionError, DisputeError):
            if details is None:
                storage.remove_empty_folder(self.out_dir)
            raise
        except StorageError as error:
            kept = "; finished work is kept" if recipe.is_certain(job.recipe) else ""
            raise StorageError(
                f"{error} Once that is put right, run the same command again{kept}."
            ) from error.__cause__
        return self.existing()

    def _run_locked(self, job: Job, flow: Callable[[], Flow]) -> None:
        just_committed = commit.complete_commit(self.out_dir)
        old = find_manifest(self.out_dir)
        if job.options.append and old != job.earlier:
            raise DatasetError(f"{self.out_dir} was written to meanwhile. Run the command again.")
        if old and not job.appending and resuming.is_done(job, old, just_committed):
            log.info(f"{self.out_dir} is already finished, so there is nothing to do.", reuses=True)
            # A run that was killed at the very end, or a late worker, may have left the work
            # folder.
            leftovers = Workspace(self.out_dir)
            if storage.info(leftovers.url()) and not is_unfinished(self.out_dir):
                leftovers.remove()
            return
        old_files = self.replaceable_files(old)
        earlier_files = resuming.begin(job, old_files, bool(old), self.writes_shards)
        manifest = _completed(*self._write(job, flow), job)
        try:
            manifest = job.appending.grown_by(manifest) if job.appending else manifest
            for check in job.checks:
                check(manifest)
        except InputError:
            job.workspace.discard()
            raise
        job.workspace.remove_outputs(earlier_files - manifest.written_files())
        if old and (old.shards, old.schema) != (manifest.shards, manifest.schema):
            exported.retire(self.out_dir)
        commit.commit(job.workspace, manifest.sealed(), old, old_files)

    def _write(self, job: Job, flow: Callable[[], Flow]) -> tuple[Manifest, list[Known]]:
        workspace = job.workspace
        try:
            with unchanged(job.watched, job.runner.for_each):
                return self.write(flow(), job), _known_inputs(job)
        except DisputeError:
            workspace.discard()
            raise
        except (InputError, OptionError) as error:
            # An unfinished adoption would hide the user's own files from `read` and `reshard`.
            can_resume = self.writes_shards and recipe.is_certain(job.recipe)
            if not (can_resume and storage.sizes(workspace.url(RECEIPTS))):
                workspace.discard()
                raise
            # The file may get its old size and time back, and a rerun would then miss the change.
            if isinstance(error, ChangedError):
                workspace.forget_readers(error.urls)
            resuming.note_failure(workspace, resuming.BAD_INPUT)
            kind = OptionError if isinstance(error, OptionError) else InputError
            raise kind(f"{error} Finished work is kept for the next run.") from None
        except UserCodeError:
            resuming.note_failure(workspace, resuming.USER_CODE)
            raise


def _known_inputs(job: Job) -> list[Known]:
    """Returns what a later append needs in order to tell which inputs are new."""
    read = {name: FileIdentity(*each) for name, each in job.skipped.identities.items()}
    found = dict(job.appending.inputs.identities) if job.appending else {}
    found |= {file: read[file.url] for file in job.watched if file.url in read}
    lacking = {*job.watched, *existing_files(job.task_paths)}.difference(found)
    scans = scanned(job.runner, [f for f in job.taken if f in lacking and f.size is not None])
    found |= {file: scan.identity for file, scan in scans.items()}
    members = sorted(read.keys() - {file.name for file in job.taken})
    own = [Known(file, found.get(file)) for file in job.taken]
    own += [as_member(name, read[name]) for name in members]
    return [*job.appending.inputs.learned, *own] if job.appending else own


def _completed(manifest: Manifest, known: list[Known], job: Job) -> Manifest:
    """Writes the files beside the shards, and adds to the manifest how it was made."""
    made, files = job.recipe, {} if job.appending else dict(job.settings.files)
    entries = [each.to_json() for each in known]
    if job.appending or len(known) > _INPUTS_IN_MANIFEST:
        files[layout.input_list(job.part)] = json.dumps(entries).encode()
    elif known:
        made = {**made, "inputs": {**made["inputs"], "taken": entries}}
    earlier = job.appending.inputs.listed if job.appending else []
    series.note_gaps([each.file.name for each in (*earlier, *known)], job.skipped)
    written = {name: patiently(job.workspace.write_file, name, files[name]) for name in files}
    return dataclasses.replace(
        manifest,
        files=manifest.files | written,
        recipe=made,
        software=resuming.software_of(job),
        **job.skipped.statistics(),
        **job.skipped.report(),
    )
