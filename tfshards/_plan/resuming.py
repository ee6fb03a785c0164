"""Whether a run that resumes is sure to get the order that it began with."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

from tfshards._base import log
from tfshards._base.errors import OptionError, StorageError
from tfshards._format.stored import Stored
from tfshards._storage import storage

_NAMED = 20
# The suffix of a note beside a plan's file, which was saved only as its run resumed. Without the
# note, the next attempt would find the file there, and take it for the run's own.
_REFUSED = ".refused"
_NOTE = "A run could not resume, since it may not have begun with the datasets of these checksums:"


@dataclasses.dataclass
class Unpinned:
    """A dataset of which a plan took whatever was on disk, with no version named.

    The code that built the plan builds another once the dataset has grown.

    Attributes:
        data: The dataset as it was then.
        step: The step from which the plan reads it so.
        files: The files to which a plan with it has been saved.
        is_the_runs_own: Whether the run is known to have begun with it: a reader has started by
            `step`, or the plan was saved to a file that had it already. A new file proves nothing,
            since the run may be older.
    """

    data: Stored
    step: int
    files: set[str] = dataclasses.field(default_factory=set)
    is_the_runs_own: bool = False


def note_saved(unpinned: Sequence[Unpinned], url: str, extends_file: bool) -> None:
    refused = (storage.read_if_present(url + _REFUSED) or b"").decode().split()
    for each in unpinned:
        if extends_file and url not in each.files and each.data.manifest.checksum not in refused:
            each.is_the_runs_own = True
        each.files.add(url)


def note_started(unpinned: Sequence[Unpinned], step: int) -> None:
    """Notes that a reader starts at a step, and logs how to name the versions that it has."""
    for each in unpinned:
        each.is_the_runs_own |= step <= each.step
    if unsaved := dict.fromkeys(each.data for each in unpinned if not each.files):
        latest = sorted(unsaved, key=lambda data: -data.version)[:_NAMED]
        calls = ", ".join(f"tfshards.open({e.path!r}, version={e.version})" for e in latest)
        more = f", and likewise for {len(unsaved) - _NAMED:,} more" if len(unsaved) > _NAMED else ""
        log.info(f"To resume this run after an append, save its plan, or use {calls}{more}.")


def check_resumable(unpinned: Iterable[Unpinned], step: int) -> None:
    """Refuses to resume a run that may have begun when one of its datasets was smaller."""
    if not (grown := [each for each in unpinned if each.step < step and each.data.version > 1]):
        return
    note = "\n".join([_NOTE, *(str(each.data.manifest.checksum) for each in grown), ""])
    for url in {url for each in grown for url in each.files}:
        with contextlib.suppress(StorageError):
            storage.write(url + _REFUSED, note.encode())
    path, version = grown[0].data.path, grown[0].data.version
    raise OptionError(
        f"{path} has been appended to, so a run that resumes at step {step:,} may get another "
        "order than it began with. Load the plan that the run saved when it began, not one "
        "saved since. Or name the version that the run took in, which it logged at its start: "
        f"tfshards.open({path!r}, version=N). The versions go from 1 to {version:,}."
    )
