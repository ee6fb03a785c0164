"""How a table's nested columns lie in flat fields.

A list is an axis, and a value that can be null is one more, of length 0 or 1. A field has at most
one free axis, so values with more are stored flat, beside fields of lengths, as TFDS does it.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import layout
from tfshards._format.columns import Columns, Ragged, flatten, splits_of
from tfshards._format.manifest import Manifest
from tfshards._format.schema import Field, Schema
from tfshards._storage import storage

FLAT_VALUES, ROW_LENGTHS = "{}/ragged_flat_values".format, "{}/ragged_row_lengths_{}".format


@dataclasses.dataclass(frozen=True)
class ColumnType:
    """The type of a column, of a part of one, or of a whole row. See `docs/format.md`."""

    form: Literal["value", "list", "struct"] = "value"
    optional: bool = False
    dtype: str = ""
    size: int = -1
    uneven: bool = False
    items: "ColumnType | None" = None
    members: "dict[str, ColumnType]" = dataclasses.field(default_factory=dict)
    arrow: str = ""
    required: bool = False

    def to_json(self) -> dict[str, Any]:
        usual = vars(ColumnType())
        own = {key: value for key, value in vars(self).items() if value != usual[key]}
        if self.items:
            own["items"] = self.items.to_json()
        if self.members:
            own["members"] = {key: each.to_json() for key, each in self.members.items()}
        return own

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json()).encode()


class Leaf(NamedTuple):
    """The values at one end of a column's nesting.

    Attributes:
        axes: The size of each axis around them, or -1.
        has_lengths: Whether one field cannot hold them, so that others hold their lists' lengths.
    """

    name: str
    type: ColumnType
    axes: tuple[int, ...]
    has_lengths: bool

    @property
    def field_name(self) -> str:
        return FLAT_VALUES(self.name) if self.has_lengths else self.name

    @property
    def _last_free(self) -> int:
        return max(number for number, size in enumerate(self.axes) if size < 0)

    def fields(self) -> Schema:
        if not self.has_lengths:
            return {self.name: Field(self.type.dtype, self.axes)}
        values = Field(self.type.dtype, self.axes[self._last_free :])
        names = (ROW_LENGTHS(self.name, number) for number in range(self._last_free))
        return {self.field_name: values} | dict.fromkeys(names, Field("int64", (-1,)))

    def to_columns(self, values: np.ndarray, lengths: Sequence[np.ndarray], count: int) -> Columns:
        """Returns the fields of `count` rows. `lengths` has those of the lists on each axis."""
        if -1 not in self.axes:
            return {self.name: values.reshape(count, *self.axes)}
        columns: Columns = {}
        splits = np.arange(count + 1)
        for number, each in enumerate(lengths):
            if self.has_lengths and 0 < number <= self._last_free:
                columns[ROW_LENGTHS(self.name, number - 1)] = Ragged(each, splits)
            splits = splits_of(each)[splits]
        return columns | {self.field_name: Ragged(values, splits)}

    def lengths(self, columns: Columns, axis: int) -> np.ndarray:
        """Returns the lengths of the lists on a free axis, from what `to_columns` gave."""
        if not self.has_lengths:
            sizes = np.diff(flatten(columns[self.name]).splits) // abs(math.prod(self.axes))
            return np.repeat(sizes, math.prod(self.axes[:axis]))
        lengths = flatten(columns[ROW_LENGTHS(self.name, max(axis - 1, 0))])
        return lengths.values if axis else np.diff(lengths.splits)


def member_name(name: str | None, key: str) -> str:
    """Returns the name of a struct's member. The row itself has no name."""
    return key if name is None else f"{name}/{key}"


def leaves_of(
    kind: ColumnType, name: str | None = None, axes: tuple[int, ...] = (), is_uneven: bool = False
) -> Iterator[Leaf]:
    is_uneven = is_uneven or kind.uneven or (kind.optional and bool(axes))
    axes = (*axes, -1) if kind.optional else axes
    if kind.items:
        yield from leaves_of(kind.items, name, (*axes, kind.size), is_uneven)
    elif kind.form == "struct":
        for key, member in kind.members.items():
            yield from leaves_of(member, member_name(name, key), axes, is_uneven)
    else:
        yield Leaf(str(name), kind, axes, is_uneven or axes.count(-1) > 1)


def changed(
    kind: ColumnType,
    names: Collection[str],
    change: Callable[[ColumnType], ColumnType],
    name: str | None = None,
) -> ColumnType:
    """Returns a row's type, with a change to some columns or members of structs."""
    if name in names:
        return change(kind)
    members = {
        key: changed(member, names, change, member_name(name, key))
        for key, member in kind.members.items()
    }
    return dataclasses.replace(kind, members=members)


def python_values(columns: Columns, kind: ColumnType, name: str | None, count: int) -> list[Any]:
    """Returns a column of `count` rows as lists, dicts and None. With no name, it is whole rows."""
    leaves = {leaf.name: leaf for leaf in leaves_of(kind, name)}

    def values(kind: ColumnType, name: str | None, axis: int, count: int) -> list[Any]:
        leaf = leaves[next(leaves_of(kind, name)).name]
        if kind.optional:
            has, required = leaf.lengths(columns, axis), dataclasses.replace(kind, optional=False)
            present = iter(values(required, name, axis + 1, int(has.sum())))
            return [next(present) if each else None for each in has.tolist()]
        if kind.form == "struct":
            members = (
                values(m, member_name(name, k), axis, count) for k, m in kind.members.items()
            )
            return [dict(zip(kind.members, row, strict=True)) for row in zip(*members, strict=True)]
        if kind.items:
            lengths = np.full(count, kind.size) if kind.size >= 0 else leaf.lengths(columns, axis)
            splits = splits_of(lengths).tolist()
            items = values(kind.items, name, axis + 1, splits[-1])
            return [items[start:stop] for start, stop in itertools.pairwise(splits)]
        flat = flatten(columns[leaf.field_name]).values.tolist()
        return (
            [e.decode("utf-8", "surrogateescape") for e in flat] if kind.dtype == "string" else flat
        )

    return values(kind, name, 0, count)


def plain_type(schema: Schema) -> ColumnType:
    """Returns the type of rows in which each field is a column, and each axis a list."""
    members = {}
    for name, field in schema.items():
        kind = ColumnType(dtype=field.dtype)
        for size in reversed(field.shape):
            kind = ColumnType("list", size=size, items=kind)
        members[name] = kind
    return ColumnType("struct", members=members)


def read_type(folder: str, manifest: Manifest) -> ColumnType:
    """Returns the type of a dataset's rows."""
    if layout.COLUMNS not in manifest.files:
        return plain_type(manifest.schema)
    import msgspec  # Imported late, since it would slow down `--help`.

    url = storage.join(folder, layout.COLUMNS)
    try:
        kind = msgspec.json.decode(storage.read(url), type=ColumnType)
        fields = {name: str(f) for leaf in leaves_of(kind) for name, f in leaf.fields().items()}
        if fields != {name: str(field) for name, field in manifest.schema.items()}:
            raise ValueError("it describes other fields than the manifest")
    except (ValueError, msgspec.DecodeError) as error:
        raise DatasetError(f"{url} is damaged: {error}. Restore it from a copy.") from None
    return kind
