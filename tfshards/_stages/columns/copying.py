"""The stage that gives a copy of a table's dataset the same nesting."""

from collections.abc import Sequence

from tfshards._build.appending import Appending
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Flow
from tfshards._format import layout
from tfshards._format.nesting import ColumnType, member_name, read_type
from tfshards._format.stored import Stored


class KeepNesting(Stage):
    """Keeps how the inputs' fields nest, if all of them are datasets that agree on it."""

    def __init__(self, inputs: Sequence[object]) -> None:
        self._inputs = inputs

    def _common(self) -> ColumnType | None:
        rows = []
        for each in self._inputs:
            if not isinstance(each, Stored) or layout.COLUMNS not in each.manifest.files:
                return None
            rows.append(read_type(each.path, each.manifest))
        return rows[0] if rows and rows.count(rows[0]) == len(rows) else None

    def check_append(self, appending: Appending) -> None:
        """Refuses lists where the dataset has optional values, since the fields look alike."""
        earlier = _optional(read_type(appending.path, appending.manifest))
        for each in self._inputs if earlier else ():
            new = (
                _optional(read_type(each.path, each.manifest))
                if isinstance(each, Stored)
                else set()
            )
            if lacking := earlier - new:
                appending.refuse(
                    f'"{min(lacking)}" can be null in it, and not in the new data',
                    "Merge the two into another folder with reshard.",
                )

    def apply(self, flow: Flow, job: Job) -> Flow:
        if row := self._common():
            job.declare(Settings(files={layout.COLUMNS: row.to_bytes()}))
        return flow


def _optional(kind: ColumnType, name: str | None = None) -> set[str]:
    """Returns the names of the columns, and of their parts, that can be null."""
    inner = [_optional(each, member_name(name, key)) for key, each in kind.members.items()]
    inner += [_optional(kind.items, f"{name}[]")] if kind.items else []
    return set[str]().union(*inner, [str(name)] if kind.optional else [])
