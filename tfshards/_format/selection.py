"""The rows of a dataset that have one value in an indexed field."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import RangeError
from tfshards._base.words import counted, without_secrets
from tfshards._format.columns import rows_of
from tfshards._format.field_index import FieldIndex, Matches, as_stored_value
from tfshards._format.stored import Stored

_PAGE_ROWS = 1 << 12


class Where(NamedTuple):
    """A selection's condition. `value` is JSON text, in which bytes are a list of numbers."""

    field: str
    value: str

    def __str__(self) -> str:
        return f"{self.field}={self.value}"

    def rows(self, data: Stored, shards: range) -> np.ndarray:
        """Returns the rows that meet it, in the writes and appends that have these shards."""
        value, index = json.loads(self.value), FieldIndex(data, shards)
        found = index.find(self.field, bytes(value) if type(value) is list else value)
        return found.rows(range(found.count))


class Selection(Sequence[dict[str, Any]]):
    """Holds the rows that `Dataset.where` selected, in stored order, and reads them on demand.

    It is a sequence of dicts, and a slice of it is a list. `tfshards.read` turns it into a
    `tf.data.Dataset`, and it can be a source of a `Plan` or of `train_batches`.

    Attributes:
        path: The dataset's folder.
        field: The field that the rows were chosen by.
        value: The value that the rows have in that field.
    """

    def __init__(self, stored: Stored, matches: Matches, field: str, value: Any) -> None:
        self.path, self.field, self.value = stored.path, field, value
        self._stored, self._matches = stored, matches

    @property
    def _where(self) -> "Where":
        value = as_stored_value(self.value, self.field, self._stored.manifest.schema[self.field])
        return Where(self.field, json.dumps(list(value) if type(value) is bytes else value))

    def __repr__(self) -> str:
        rows = counted(len(self), "row")
        return f"<tfshards.Selection of {rows} of {without_secrets(self.path)!r}>"

    def __len__(self) -> int:
        return self._matches.count

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return list(self._rows(range(len(self))[number]))
        if not -len(self) <= number < len(self):
            raise RangeError(f"{len(self):,} rows were selected; asked for number {number:,}.")
        return self[number : number + 1 or None][0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _PAGE_ROWS):
            yield from self._rows(range(len(self))[start : start + _PAGE_ROWS])

    def row_numbers(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the selected rows' numbers in the dataset.

        Args:
            start: The index in the selection of the first row to list.
            stop: The index at which to stop. By default it is the end of the selection.
        """
        return self._matches.rows(range(len(self))[start:stop])

    def _rows(self, indices: range) -> Iterator[dict[str, Any]]:
        schema = self._stored.manifest.schema
        starts, stops = as_ranges(self._matches.rows(indices))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for columns in self._stored.rows(start, stop, schema):
                yield from rows_of(columns, schema)


def as_ranges(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Joins neighbouring row numbers, and returns where each range starts and stops.

    >>> [bounds.tolist() for bounds in as_ranges(np.array([2, 3, 7]))]
    [[2, 7], [4, 8]]
    """
    begins = np.diff(numbers, prepend=-2) != 1
    return numbers[begins], numbers[np.roll(begins, -1)] + 1
