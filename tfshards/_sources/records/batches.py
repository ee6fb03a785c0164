"""A batch of records, as each kind of reader has them."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any


class Absent:
    """Stands, as a class, for the value under a key that a record lacks."""


@dataclasses.dataclass
class Batch:
    """Records of one file.

    Attributes:
        numbers: The line, row or item at which each begins.
        name_of: Puts such a number in words.
        size: About their bytes.
    """

    numbers: Sequence[int]
    name_of: Callable[[int], str]
    size: int

    may_hold_halves = False  # Whether a string may have half of a character, which no file can.

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return self.name_of(self.numbers[index])

    def column(self, name: str) -> Sequence[Any]:
        """Returns each record's value, as plain Python."""
        raise NotImplementedError

    def without(self, indexes: Container[int]) -> "Batch":
        kept = [index for index in range(len(self)) if index not in indexes]
        numbers = [self.numbers[index] for index in kept]
        return dataclasses.replace(self, numbers=numbers, **self._only(kept))

    def _only(self, kept: list[int]) -> dict[str, Any]:
        raise NotImplementedError


@dataclasses.dataclass
class Objects(Batch):
    """Records that each have their own keys, as in JSON."""

    objects: list[dict[str, Any]]
    may_hold_halves: bool = True

    def column(self, name: str) -> Sequence[Any]:
        return [each.get(name, Absent) for each in self.objects]

    def _only(self, kept: list[int]) -> dict[str, Any]:
        return {"objects": [self.objects[index] for index in kept]}


@dataclasses.dataclass
class Cells(Batch):
    """The rows of a CSV or TSV file. Nothing in one says whether a cell is a number."""

    names: list[str]
    rows: list[list[str]]
    delimiter: str

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.names:
            return [Absent] * len(self)
        return list(map(operator.itemgetter(self.names.index(name)), self.rows))

    def _only(self, kept: list[int]) -> dict[str, Any]:
        return {"rows": [self.rows[index] for index in kept]}


@dataclasses.dataclass
class Arrow(Batch):
    """A `pyarrow.RecordBatch`."""

    table: Any

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.table.schema.names:
            return [Absent] * len(self)
        return self.table.column(name).to_pylist()

    def _only(self, kept: list[int]) -> dict[str, Any]:
        import pyarrow

        # `take` does not know every type.
        runs = [list(run) for _, run in itertools.groupby(enumerate(kept), lambda e: e[1] - e[0])]
        parts = [self.table.slice(run[0][1], len(run)) for run in runs] or [self.table.slice(0, 0)]
        arrays = map(pyarrow.concat_arrays, zip(*(part.columns for part in parts), strict=True))
        return {"table": pyarrow.RecordBatch.from_arrays(list(arrays), self.table.schema.names)}

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow

        # The pickle of a slice would hold all that it was cut from.
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), self.table.schema) as out:
            out.write_batch(self.table)
        return _unpickled, (self.numbers, self.name_of, self.size, sink.getvalue())


def _unpickled(
    numbers: Sequence[int], name_of: Callable[[int], str], size: int, data: Any
) -> Arrow:
    import pyarrow

    return Arrow(numbers, name_of, size, pyarrow.ipc.open_stream(data).read_next_batch())
