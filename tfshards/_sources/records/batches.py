"""The kinds of batch in which the readers return records."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any


class Absent:
    """A sentinel for the value of a key that a record lacks. The class itself is the value."""


@dataclasses.dataclass
class Batch:
    """Records of one file.

    Attributes:
        numbers: The number of the line, row or item at which each record begins.
        name_of: Turns such a number into words for a message, such as "line 7".
        size: The approximate size of the records in bytes.
    """

    numbers: Sequence[int]
    name_of: Callable[[int], str]
    size: int

    # Whether a string may hold a lone surrogate, which cannot be encoded as UTF-8.
    may_hold_halves = False

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return self.name_of(self.numbers[index])

    def column(self, name: str) -> Sequence[Any]:
        """Returns each record's value under `name`, as a plain Python object or `Absent`."""
        raise NotImplementedError

    def records(self) -> list[dict[str, Any]]:
        """Returns each record as JSON would have it."""
        raise NotImplementedError

    def without(self, indexes: Container[int]) -> "Batch":
        kept = [index for index in range(len(self)) if index not in indexes]
        numbers = [self.numbers[index] for index in kept]
        return dataclasses.replace(self, numbers=numbers, **self._only(kept))

    def _only(self, kept: list[int]) -> dict[str, Any]:
        raise NotImplementedError


@dataclasses.dataclass
class End(Batch):
    """An empty batch that ends a span, and gives the number of lines that the span had."""

    lines: int

    def column(self, name: str) -> Sequence[Any]:
        return []


@dataclasses.dataclass
class Objects(Batch):
    """Records that each have their own keys, as in JSON."""

    objects: list[dict[str, Any]]
    may_hold_halves: bool = True

    def column(self, name: str) -> Sequence[Any]:
        return [each.get(name, Absent) for each in self.objects]

    def records(self) -> list[dict[str, Any]]:
        has_bytes = any(bytes in map(type, each.values()) for each in self.objects[:1])
        return _as_json(self.objects) if has_bytes else self.objects

    def _only(self, kept: list[int]) -> dict[str, Any]:
        return {"objects": [self.objects[index] for index in kept]}


@dataclasses.dataclass
class Cells(Batch):
    """The rows of a CSV or TSV file. Every cell is text, since such a file has no types.

    Attributes:
        cells: All the cells, row after row. They may be one `bytes` object, which is quicker to
            send to a worker: each cell in UTF-8, followed by a NUL.
    """

    names: list[str]
    cells: list[str] | bytes
    delimiter: str

    def _split(self) -> list[str]:
        if isinstance(self.cells, bytes):
            self.cells = self.cells.decode().split("\0")[:-1]
        return self.cells

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.names:
            return [Absent] * len(self)
        return self._split()[self.names.index(name) :: len(self.names)]

    def records(self) -> list[dict[str, Any]]:
        rows = zip(*map(self.column, self.names), strict=True)
        return [dict(zip(self.names, row, strict=True)) for row in rows]

    def _only(self, kept: list[int]) -> dict[str, Any]:
        cells, width = self._split(), len(self.names)
        return {"cells": [cell for n in kept for cell in cells[n * width : (n + 1) * width]]}


@dataclasses.dataclass
class Arrow(Batch):
    """A `pyarrow.RecordBatch`."""

    table: Any

    def column(self, name: str) -> Sequence[Any]:
        if name not in self.table.schema.names:
            return [Absent] * len(self)
        return self.table.column(name).to_pylist()

    def records(self) -> list[dict[str, Any]]:
        return _as_json(self.table.to_pylist())

    def _only(self, kept: list[int]) -> dict[str, Any]:
        import pyarrow

        # `take` does not know every type.
        runs = [list(run) for _, run in itertools.groupby(enumerate(kept), lambda e: e[1] - e[0])]
        parts = [self.table.slice(run[0][1], len(run)) for run in runs] or [self.table.slice(0, 0)]
        arrays = map(pyarrow.concat_arrays, zip(*(part.columns for part in parts), strict=True))
        return {"table": pyarrow.RecordBatch.from_arrays(list(arrays), schema=self.table.schema)}

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow

        # Pickling a slice would copy the whole batch that it was cut from. A stream leaves out the
        # other rows, but not their part of a dictionary or of the buffers behind views.
        table = self.table
        fields = [_unshared(field, pyarrow) for field in table.schema]
        if (schema := pyarrow.schema(fields, table.schema.metadata)) != table.schema:
            with contextlib.suppress(pyarrow.ArrowNotImplementedError):
                arrays = [table[n].cast(field.type) for n, field in enumerate(fields)]
                table = pyarrow.RecordBatch.from_arrays(arrays, schema=schema)
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as out:
            out.write_batch(table)
        return _unpickled, (self.numbers, self.name_of, self.size, sink.getvalue())


def _unshared(field: Any, pyarrow: Any) -> Any:
    """Returns an Arrow field with plain values in place of its dictionaries and views."""
    kind, types = field.type, pyarrow.types
    if types.is_dictionary(kind):
        return _unshared(field.with_type(kind.value_type), pyarrow)
    if str(kind) in ("string_view", "binary_view"):
        kind = pyarrow.type_for_alias(f"large_{str(kind).removesuffix('_view')}")
    elif types.is_struct(kind):
        kind = pyarrow.struct([_unshared(member, pyarrow) for member in kind])
    elif types.is_list(kind) or types.is_large_list(kind):
        list_of = pyarrow.list_ if types.is_list(kind) else pyarrow.large_list
        kind = list_of(_unshared(kind.value_field, pyarrow))
    return field.with_type(kind)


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


def _unpickled(
    numbers: Sequence[int], name_of: Callable[[int], str], size: int, data: Any
) -> Arrow:
    import pyarrow

    return Arrow(numbers, name_of, size, pyarrow.ipc.open_stream(data).read_next_batch())
