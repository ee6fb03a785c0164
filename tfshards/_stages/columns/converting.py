"""Converts leaves to the columns of a schema. A value that does not fit makes its row bad."""

import json
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.values import MisfitError, as_bytes, as_numbers
from tfshards._format.columns import Columns, Ragged, splits_of
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._stages.columns import cells
from tfshards._stages.columns.leaves import Leaf, Leaves


def columns_of(leaves: Leaves, schema: Schema, count: int) -> Columns:
    """Returns a batch's columns, and records its bad rows in `leaves.bad_rows`.

    The columns are valid only if there are no bad rows.
    """
    columns: Columns = {}
    for name, field in schema.items():
        leaf = leaves.found.get(name) or _empty_lists(name, leaves)
        if leaf is None:
            leaves.add_bad_rows(np.arange(count), name, "is missing")
            continue
        _check_shape(leaf, name, field, leaves)
        values = _Converter(name, field.dtype, leaf, leaves).values()
        if leaves.bad_rows:
            continue
        if field.is_ragged:
            columns[name] = Ragged(values, splits_of(np.bincount(leaf.place.rows, minlength=count)))
        else:
            columns[name] = values.reshape(count, *field.shape)
    return columns


def _empty_lists(name: str, leaves: Leaves) -> Leaf | None:
    """Returns the leaf of an enclosing list that is empty in every row of the batch, if any.

    In JSON, empty lists of objects show no keys, so the field `name` then has no leaf of its own.
    """
    outer = (leaf for each, leaf in leaves.found.items() if name.startswith(f"{each}/"))
    return next((leaf for leaf in outer if not len(leaf.values)), None)


def _check_shape(leaf: Leaf, name: str, field: Field, leaves: Leaves) -> None:
    axes, rank = leaf.place.axes, len(field.shape)
    if len(axes) != rank:
        rows = axes[rank].rows if len(axes) > rank else leaf.place.rows
        leaves.add_bad_rows(rows, name, f"is not nested as in other rows, {field}")
    for axis, size in zip(axes, field.shape, strict=False):
        if size < 0:
            is_uneven = (np.diff(axis.lengths) != 0) & (np.diff(axis.rows) == 0)
            if len(rows := axis.rows[1:][is_uneven]):
                leaves.add_bad_rows(rows, name, "has lists of different lengths")
        elif len(rows := axis.rows[axis.lengths != size]):
            what = f"has a list that is not {size:,} long, and only one axis may vary"
            leaves.add_bad_rows(rows, name, what)


class _Converter:
    def __init__(self, name: str, dtype: str, leaf: Leaf, leaves: Leaves) -> None:
        self._name, self._dtype, self._leaf, self._leaves = name, dtype, leaf, leaves
        self._is_given = name in leaves.options.dtypes or name in leaves.options.tokenize
        usual = {bool} if dtype == "bool" else {int, float}
        self._accepted = {bool, int, float} if self._is_given else usual

    def values(self) -> np.ndarray:
        """Converts all the values at once. If that fails, finds the bad rows one by one."""
        convert: Callable[[Any], np.ndarray]
        convert = self._strings if self._dtype in STRINGS else self._numbers
        values = self._leaf.values
        try:
            return convert(values)
        except MisfitError:
            pass
        parts = []
        for number, row in enumerate(self._leaf.place.rows.tolist()):
            try:
                parts.append(convert(values[number : number + 1]))
            except MisfitError as error:
                self._leaves.bad_rows.setdefault(row, self._bad_row(error))
        return np.concatenate(parts) if parts else np.empty(0)

    def _bad_row(self, error: MisfitError) -> BadRowError:
        name, problem = self._name, f'"{self._name}" {error}'
        if self._dtype in STRINGS and "Unicode" in problem:
            return BadRowError(problem)
        remedy = self._leaves.options.misfit_remedy(name)
        if not self._is_given:
            remedy += " An append cannot change a column, so that takes a new import of all inputs."
        return BadRowError(f"{problem}, and the column is {self._dtype}", remedy)

    def _strings(self, values: Sequence[Any]) -> np.ndarray:
        values = values.tolist() if isinstance(values, np.ndarray) else values
        encoded: Sequence[bytes]
        try:
            encoded = list(map(str.encode, values))
        except (TypeError, UnicodeError):
            is_text = self._dtype == "string"
            if self._is_given and is_text:
                values = [v if isinstance(v, str | bytes) else json.dumps(v) for v in values]
            encoded = [as_bytes(value, must_be_text=is_text) for value in values]
        return np.fromiter(encoded, object, len(encoded))

    def _numbers(self, values: Any) -> np.ndarray:
        dtype = numpy_dtype(self._dtype)
        if self._leaf.delimiter and (quick := self._plain_cells(values)) is not None:
            return as_numbers(quick, dtype, self._is_given)
        if not isinstance(values, np.ndarray):
            types = set(map(type, values))
            if str in types and (self._leaf.delimiter or self._is_given):
                values = [self._parsed(v) if isinstance(v, str) else v for v in values]
            elif types - self._accepted:
                raise MisfitError(f"holds {reprlib.repr(values[0])}")
            values = np.array(values) if types == {float} else list(values)
        return as_numbers(values, dtype, self._is_given)

    def _plain_cells(self, values: Sequence[str]) -> np.ndarray | None:
        """Parses cells quickly, if the survey has already found them to be numbers.

        Returns None if the user chose the dtype, or if a cell needs the careful parser.
        """
        if self._is_given or self._dtype not in ("int64", "float64"):
            return None
        try:
            parse = int if self._dtype == "int64" else float
            numbers = np.fromiter(map(parse, values), self._dtype, len(values))
        except (ValueError, OverflowError):
            return None
        may_be_rounded = parse is float and (np.abs(numbers) >= 2**53).any()
        return None if may_be_rounded else numbers

    def _parsed(self, cell: str) -> int | float:
        number = cells.number_of(cell, self._leaf.delimiter, self._dtype)
        if number is None:
            raise MisfitError(f"holds {reprlib.repr(cell)}" if cell.strip() else "is empty")
        return number
