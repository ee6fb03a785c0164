"""The forms in which files give their records."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfshards._flow.batch import Absent, Table
from tfshards._sources.records.arrow_types import python_values


@dataclasses.dataclass
class Texts(Table):
    """Records that have only a text, which is the column `name`."""

    name: str
    values: list[Any]
    may_hold_halves: bool = False

    def column(self, name: str) -> Sequence[Any]:
        return self.values if name == self.name else [Absent] * len(self.values)

    def take(self, indexes: list[int]) -> "Texts":
        return dataclasses.replace(self, values=[self.values[index] for index in indexes])


@dataclasses.dataclass
class Objects(Table):
    """Records that each have their own keys, as in JSON."""

    objects: list[dict[str, Any]]
    may_hold_halves: bool = True

    def column(self, name: str) -> Sequence[Any]:
        return [each.get(name, Absent) for each in self.objects]

    def records(self) -> list[dict[str, Any]]:
        """Returns each record as JSON would have it."""
        has_bytes = self.objects and bytes in map(type, self.objects[0].values())
        return _as_json(self.objects) if has_bytes else self.objects

    def take(self, indexes: list[int]) -> "Objects":
        return dataclasses.replace(self, objects=[self.objects[index] for index in indexes])


@dataclasses.dataclass
class Cells(Table):
    """The rows of a CSV or TSV file. Every cell is text, since such a file has no types.

    Attributes:
        cells: All the cells, row after row. They may be one `bytes` object, which is quicker to
            send to a worker: each cell in UTF-8, followed by a NUL.
        typed: The columns that the file's folders add. They hold plain values, and not cells.
    """

    names: list[str]
    cells: list[str] | bytes
    delimiter: str
    typed: tuple[str, ...] = ()

    def _split(self) -> list[str]:
        if isinstance(self.cells, bytes):
            self.cells = self.cells.decode().split("\0")[:-1]
        return self.cells

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.names:
            return [Absent] * (len(self._split()) // len(self.names))
        return self._split()[self.names.index(name) :: len(self.names)]

    def records(self) -> list[dict[str, Any]]:
        rows = zip(*map(self.column, self.names), strict=True)
        return [dict(zip(self.names, row, strict=True)) for row in rows]

    def take(self, indexes: list[int]) -> "Cells":
        cells, width = self._split(), len(self.names)
        taken = [cell for n in indexes for cell in cells[n * width : (n + 1) * width]]
        return dataclasses.replace(self, cells=taken)


@dataclasses.dataclass
class Arrow(Table):
    """A `pyarrow.RecordBatch` whose types are plain (see `arrow_types.py`)."""

    table: Any

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.table.schema.names:
            return [Absent] * len(self.table)
        return python_values(self.table.column(name))

    def records(self) -> list[dict[str, Any]]:
        names, columns = self.table.schema.names, list(map(python_values, self.table.columns))
        rows = ([column[n] for column in columns] for n in range(len(self.table)))
        return _as_json([dict(zip(names, row, strict=True)) for row in rows])

    def take(self, indexes: list[int]) -> "Arrow":
        import pyarrow

        return Arrow(self.table.take(pyarrow.array(indexes, pyarrow.int64())))

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow

        # Pickling a slice would copy the whole batch that it was cut from.
        table = self.table
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as out:
            out.write_batch(table)
        return _unpickled, (sink.getvalue(),)


def _as_json(value: Any) -> Any:
    """Converts a value to what JSON would give: maps become dicts, and bytes become text.

    Null members are left out, since Arrow gives every struct the keys of all the others.
    """
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        is_map = value and isinstance(value[0], tuple)
        return _as_json(dict(value)) if is_map else list(map(_as_json, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _unpickled(data: Any) -> Arrow:
    import pyarrow

    return Arrow(pyarrow.ipc.open_stream(data).read_next_batch())
