"""What stages and sinks ask of a source."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tfshards._flow.members import divisions


def holding(*fields: str) -> Callable[[str], bool]:
    """Returns a test of whether a column is one of the fields, or may have one as a member."""
    outer = (key for name in fields for key, _ in divisions(name))
    return [*fields, *outer].__contains__


@dataclasses.dataclass(frozen=True)
class Needs:
    """What must be true of a source's batches.

    Attributes:
        columns: Tests of a column's name. A source may leave out a column that passes none.
        checks: Functions that may refuse a file, given its name and the type of each column, which
            is `text` or another.
        exact_numbers: Whether huge integers must be exact. If not, a source may round them.
        whole_documents: Whether each document must lie in a single record of a single batch.
        fixed_tasks: Whether the tasks must be the same under every runner.
        reads_twice: Whether the input is gone through twice, which a pipe does not allow.
        find_cut: Finds a place, at or after some position, where a long text may be divided between
            two tasks. It returns the place and a value for the `LongText` on each side, or None.
    """

    columns: tuple[Callable[[str], bool], ...] = ()
    checks: tuple[Callable[[str, dict[str, str]], None], ...] = ()
    exact_numbers: bool = False
    whole_documents: bool = False
    fixed_tasks: bool = False
    reads_twice: bool = False
    find_cut: Callable[[str, int], tuple[int, Any] | None] | None = None

    @classmethod
    def of_all(cls, needs: Sequence["Needs"]) -> "Needs":
        merged: dict[str, Any] = {}
        for name, value in (item for each in needs for item in vars(each).items() if item[1]):
            merged[name] = merged.get(name, ()) + value if isinstance(value, tuple) else value
        return cls(**merged)

    def reads(self, column: str) -> bool:
        return any(test(column) for test in self.columns)

    def check_columns(self, name: str, types: dict[str, str]) -> None:
        for check in self.checks:
            check(name, types)
