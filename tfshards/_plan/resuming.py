"""Whether a run that resumes is sure to get the order that it began with."""

import dataclasses
from collections.abc import Iterable

from tfshards._base.errors import OptionError
from tfshards._format.stored import Stored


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


def check_resumable(unpinned: Iterable[Unpinned], step: int) -> None:
    """Refuses to resume a run that may have begun when one of its datasets was smaller."""
    if grown := [each.data for each in unpinned if each.step < step and each.data.version > 1]:
        path, version = grown[0].path, grown[0].version
        raise OptionError(
            f"{path} has been appended to, so a run that resumes at step {step:,} may get another "
            "order than it began with. Load the plan that the run saved when it began, not one "
            "saved since. Or name the version that the run took in, which it logged at its start: "
            f"tfshards.open({path!r}, version=N). The versions go from 1 to {version:,}."
        )
