"""The batch: some records as named columns, with the origin of each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tfshards._flow.members import Absent as Absent
from tfshards._flow.members import divisions, member
from tfshards._format.columns import take_rows
from tfshards._format.origins import Origins

Columns = TypeVar("Columns", bound="dict[str, Any] | Table")


class Table:
    """Columns that stay in the form in which they came, until one is asked for."""

    # Whether a string may hold a lone surrogate, which cannot be encoded as UTF-8.
    may_hold_halves = False

    def column(self, name: str) -> Any:
        """Returns a column. For a file's records, that is a list of plain objects or `Absent`."""
        raise NotImplementedError

    def take(self, indexes: list[int]) -> "Table":
        """Returns some of the records. The indexes ascend."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Batch(Generic[Columns]):
    """Some records.

    Attributes:
        columns: A `Table`, or a dict of lists, numpy arrays or `Ragged` columns.
        origins: Where each record came from.
        size: About how many bytes the records take, if the driver has to group them into tasks.
        name_of: Turns the row of an origin into words for a message, such as "line 7".
    """

    columns: Columns
    origins: Origins
    size: int = 0
    name_of: Callable[[int], str] = "row {}".format

    @property
    def count(self) -> int:
        return self.origins.size

    def column(self, name: str) -> Any:
        """Returns a column, or with a name such as `metadata/domain` a member of one."""
        if not isinstance(self.columns, Table):
            return self.columns[name] if name in self.columns else [Absent] * self.count
        values = self.columns.column(name)
        for key, path in divisions(name):
            pairs = zip(values, self.columns.column(key), strict=True)
            values = [member(outer, path) if value is Absent else value for value, outer in pairs]
        return values

    def place(self, index: int) -> str:
        """Says where a record is, as in "a.jsonl, line 7"."""
        file = self.origins.names[self.origins.files[index]] or "The iterable"
        return f"{file}, {self.name_of(int(self.origins.rows[index]))}"

    def with_columns(self, columns: Any) -> "Batch":
        return Batch(columns, self.origins, self.size, self.name_of)

    def only(self, is_kept: Sequence[bool] | np.ndarray) -> "Batch":
        if len(kept := np.flatnonzero(is_kept)) == self.count:
            return self
        columns: Any
        if isinstance(self.columns, Table):
            columns = self.columns.take(kept.tolist())
        else:
            columns = {name: _taken(column, kept) for name, column in self.columns.items()}
        return Batch(columns, self.origins.at(kept), self.size, self.name_of)


def _taken(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return take_rows(column, rows)
