"""Whether a job is done, resumes an earlier run, starts afresh or is refused."""

import json

from tfshards import __version__
from tfshards._base import log
from tfshards._base.errors import DatasetError
from tfshards._build import recipe
from tfshards._build.job import Job
from tfshards._build.workspace import RECEIPTS, STAGED, Workspace
from tfshards._format import layout
from tfshards._format.manifest import Manifest
from tfshards._format.recipe import JobRecipe
from tfshards._format.verify import size_problems
from tfshards._storage import storage

# The name of a file that records why a run failed. It holds one of the two values below.
_FAILED = "failed"
BAD_INPUT, USER_CODE = b"input", b"code"


def note_failure(workspace: Workspace, cause: bytes) -> None:
    storage.write(workspace.url(RECEIPTS, _FAILED), cause, sync=False)


def software_of(job: Job) -> dict[str, str]:
    return {"tfshards": __version__, **job.settings.software}


def is_done(job: Job, old: Manifest, just_committed: bool) -> bool:
    """Whether `old` is the job's own result. A different dataset is refused, or overwritten."""
    changes = recipe.describe_changes(old.recipe, job.recipe)
    is_certain = recipe.is_certain(old.recipe) and recipe.is_certain(job.recipe)
    if job.options.overwrite:
        return just_committed and is_certain and not (changes or old.appends or old.is_edited)
    if changes := "it has been appended to" if old.appends else changes:
        growing = "--append to add to it, or " if old.appends or "new input" in changes else ""
        raise DatasetError(
            f"{job.out_dir} holds a different dataset: {changes}. "
            f"Pass {growing}--overwrite to replace it, or choose another out_dir."
        )
    if not is_certain:
        log.info(f"Writing {job.out_dir} again: {recipe.uncertainty(old.recipe, job.recipe)}.")
        return False
    if problem := next(iter(size_problems(job.out_dir, old).values()), None):
        raise DatasetError(f"{problem} Pass --overwrite to write the dataset again.")
    return True


def begin(job: Job, old_files: set[str], has_old: bool, writes_shards: bool) -> set[str]:
    """Gives the job its workspace and its receipts, and returns the files of an earlier run."""
    fresh = Workspace(job.out_dir, replacing=not job.appending and (has_old or bool(old_files)))
    resumed = _unfinished(job, fresh)
    # A power cut may empty a receipt, and then nothing says which files are this job's.
    if (written := resumed.written_files() if resumed else set()) is not None:
        _refuse_foreign_files(job, old_files | written, writes_shards)
    if resumed:
        job.workspace, job.receipts = resumed, resumed.finished_receipts()
        done = len(job.receipts)
        log.info(f"Resuming {job.out_dir}: {done:,} steps are done.", reuses=bool(done))
    else:
        job.workspace, job.receipts = fresh, {}
        fresh.remove()
    _declare(job)
    return written or set()


def _unfinished(job: Job, fresh: Workspace) -> Workspace | None:
    """Returns the workspace of an unfinished run of this job, or None to start afresh.

    The unfinished run of a different job is either discarded or refused with an error.
    """
    try:
        earlier = fresh.job()
    except DatasetError:
        if not job.options.overwrite:
            raise
        fresh.discard()
        return None
    if earlier is None:
        return None
    workspace = Workspace(job.out_dir, earlier["replacing"])
    failure = storage.read_if_present(workspace.url(RECEIPTS, _FAILED))
    if reason := _why_afresh(job, earlier, failure):
        log.info(f"Starting {job.out_dir} afresh: {reason}.")
        workspace.discard()
        return None
    return workspace


def _why_afresh(job: Job, earlier: JobRecipe, failure: bytes | None) -> str:
    """Returns why the earlier run's work cannot be reused, or "" if it can."""
    changes = recipe.describe_changes(earlier, _identity(job))
    if failure == BAD_INPUT and not (changes or job.watched):
        return "what the code reads may have been mended"
    # More inputs may well arrive between two runs of an append.
    may_differ = failure == BAD_INPUT or job.appending is not None
    if not changes or (may_differ and recipe.is_mended(earlier, _identity(job))):
        return recipe.uncertainty(earlier, job.recipe)
    # A command that failed would only fail again, so a corrected one needs no --overwrite.
    is_corrected = may_differ or (failure is not None and earlier["command"] == job.command)
    if recipe.is_repeatable(earlier) and not (job.options.overwrite or is_corrected):
        raise DatasetError(
            f"{job.out_dir} holds a different, unfinished dataset: {changes}. Run the first "
            "command again to finish it, or pass --overwrite to start afresh."
        )
    return changes


def _declare(job: Job) -> None:
    """Writes `job.json`, which identifies the job to a rerun, and clears any failure mark."""
    (workspace := job.workspace).make_folders()
    state = {"replacing": workspace.replacing, "total_weight": job.total_weight}
    content = json.dumps({**_identity(job), **state}).encode()
    if storage.read_if_present(url := workspace.url(layout.JOB)) != content:
        storage.write(url, content, scratch=workspace.url(STAGED))
    storage.remove(workspace.url(RECEIPTS, _FAILED))


def _identity(job: Job) -> JobRecipe:
    division = {**job.settings.division, **({"append": job.part} if job.appending else {})}
    return {**job.recipe, "software": software_of(job), "division": division}


def _refuse_foreign_files(job: Job, own: set[str], writes_shards: bool) -> None:
    for name in sorted(storage.sizes(job.out_dir)):
        is_shard = writes_shards and layout.SHARD.fullmatch(name)
        may_collide = is_shard or layout.INDEX.fullmatch(name) or name in job.settings.files
        if may_collide and name not in own:
            raise DatasetError(
                f"{storage.join(job.out_dir, name)} is in the way, and no manifest says that "
                "tfshards wrote it, so it is not removed, even with --overwrite. "
                "Move it, or choose another out_dir."
            )
