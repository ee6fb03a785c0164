"""Flattens a batch of nested records into **leaves**: one flat run of values for each field."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Absent
from tfshards._format.schema import MAX_RANK
from tfshards._sources.records.tables import Cells, Objects
from tfshards._stages.columns.options import JSON, TableOptions, dtype_flag

MAX_DEPTH = 32  # The greatest depth of structs and lists within each other.
MAX_FIELDS = 10_000
_FORMS: dict[type, str] = {dict: "an object", list: "a list"}


class Axis(NamedTuple):
    """The lists at one depth of nesting.

    Attributes:
        lengths: The length of each list.
        rows: The row that each list belongs to.
        fixed: The length of every list, if the file's type fixes it.
    """

    lengths: np.ndarray
    rows: np.ndarray
    fixed: int | None = None


class Place(NamedTuple):
    """Where some values lie: their field's name, each value's row, and the lists around them."""

    name: str
    rows: np.ndarray
    axes: tuple[Axis, ...] = ()
    depth: int = 0

    def member(self, key: str) -> "Place":
        return self._deeper()._replace(name=f"{self.name}/{key}")

    def items(self, lengths: np.ndarray, fixed: int | None = None) -> "Place":
        axes = (*self.axes, Axis(lengths, self.rows, fixed))
        return self._deeper()._replace(rows=np.repeat(self.rows, lengths), axes=axes)

    def _deeper(self) -> "Place":
        if self.depth == MAX_DEPTH or len(self.axes) == MAX_RANK:
            top = self.name.partition("/")[0]
            raise InputError(
                f'"{top}" is nested more than {MAX_DEPTH} deep, or in {MAX_RANK} lists. Leave it '
                f"out with --columns, or keep it as text with {dtype_flag(top, JSON)}."
            )
        return self._replace(depth=self.depth + 1)


class Leaf(NamedTuple):
    """The scalar values of one field, with no lists, structs or nulls among them.

    Attributes:
        values: A numpy array if the file declares a numeric type, and otherwise Python objects.
        declared: The dtype that the file gives, if any.
        delimiter: The file's delimiter, if the values are CSV cells.
        classes: The names of the classes that they stand for, as JSON, if the file gives any.
        has_rows: False if the leaf only names a column, as in a file with no rows.
    """

    place: Place
    values: Any
    declared: str = ""
    delimiter: str = ""
    classes: str = ""
    has_rows: bool = True


@dataclasses.dataclass
class Leaves:
    """The leaves of a batch, by field. `bad_rows` has the error of each unfit row."""

    options: TableOptions
    found: dict[str, Leaf] = dataclasses.field(default_factory=dict)
    bad_rows: dict[int, BadRowError] = dataclasses.field(default_factory=dict)

    def add(self, leaf: Leaf) -> None:
        if (name := leaf.place.name) in self.found:
            raise InputError(f'Two columns would both be the field "{name}". Rename one.')
        if len(self.found) == MAX_FIELDS:
            raise too_many_fields(name)
        self.found[name] = leaf

    def add_bad_rows(self, rows: np.ndarray, name: str, what: str) -> None:
        error = BadRowError(f'"{name}" {what}', self.options.remedy(name))
        self.bad_rows = dict.fromkeys(rows.tolist(), error) | self.bad_rows

    def add_nulls(self, place: Place, is_null: np.ndarray, what: str = "is null") -> Place:
        """Marks the rows with nulls as bad, and returns the place of the remaining values."""
        self.add_bad_rows(place.rows[is_null], place.name, what)
        return place._replace(rows=place.rows[~is_null])

    def add_json(self, place: Place, values: Sequence[Any]) -> None:
        def plain(value: Any) -> str | None:
            if isinstance(value, bytes):
                raise InputError(
                    f'"{place.name}" holds bytes, which JSON cannot. Drop its --dtype.'
                )
            return None if value is Absent else str(value)

        encoder = json.JSONEncoder(ensure_ascii=False, default=plain)
        self.add(Leaf(place, list(map(encoder.encode, values)), "string"))

    def add_table(self, table: Cells | Objects, count: int) -> None:
        rows = np.arange(count)
        if isinstance(table, Objects):
            self._add_members(table.objects, lambda key: Place(key, rows))
            return
        for name in filter(self.options.wants, table.names):
            place, values = Place(name, rows), table.column(name)
            self.add(Leaf(place, values, delimiter=table.delimiter, has_rows=bool(values)))

    def _add_members(self, objects: Sequence[dict[str, Any]], place_of: Any) -> None:
        keys: Iterable[str] = objects[0] if objects else ()
        if len(set().union(*objects)) > len(list(keys)):
            keys = dict.fromkeys(itertools.chain.from_iterable(objects))
        for key in keys:
            if self.options.wants((place := place_of(key)).name):
                gets = itertools.repeat(key), itertools.repeat(Absent)
                self._add_values(place, list(map(dict.get, objects, *gets)))

    def _add_values(self, place: Place, values: list[Any]) -> None:
        if self.options.dtypes.get(place.name) == JSON:
            return self.add_json(place, values)
        types = set(map(type, values))
        for hole, what in [(None, "is null"), (Absent, "is missing")]:
            if type(hole) in types:
                types.remove(type(hole))
                place = self.add_nulls(place, np.array([v is hole for v in values]), what)
                values = [value for value in values if value is not hole]
        if len(types) > 1 and types & {dict, list}:
            forms = [_FORMS.get(type(value), "one value") for value in values]
            usual = max(dict.fromkeys(forms), key=forms.count)
            is_odd = np.array([form != usual for form in forms])
            place = self.add_nulls(place, is_odd, f"is not {usual}, as it is in other rows")
            values = list(itertools.compress(values, ~is_odd))
            types = set(map(type, values))
        if types == {list}:
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            self._add_values(place.items(lengths), list(itertools.chain.from_iterable(values)))
        elif types == {dict} and any(values):
            self._add_members(values, place.member)
        elif types != {dict}:
            self.add(Leaf(place, values))


def too_many_fields(name: str) -> InputError:
    return InputError(
        f'The table has over {MAX_FIELDS:,} fields, such as "{name[:100]}". Choose some with '
        f"--columns, or keep an object whole with {dtype_flag('NAME', JSON)}."
    )
