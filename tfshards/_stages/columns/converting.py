"""Converts nodes to the columns of a schema. A value that does not fit makes its row bad."""

import collections
import dataclasses
import itertools
import json
import reprlib
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.values import MisfitError, as_bytes, as_numbers
from tfshards._format.nesting import ColumnType, Leaf, member_name
from tfshards._format.schema import NUMBERS, STRINGS, numpy_dtype
from tfshards._stages.columns import cells
from tfshards._stages.columns.choosing import Choice
from tfshards._stages.columns.nodes import FORMS, MISSING, NULL, PATH, VALUE, Node
from tfshards._stages.columns.options import JSON, NO_ITEMS, TableOptions, dtype_flag

_WORDS = {"value": "one value", "list": "a list", "struct": "an object"}
_IMPORT_AGAIN = "An append cannot change a column, so that takes a new import of all inputs."
Lengths = tuple[np.ndarray, ...]


class Conversion:
    """One batch, converted. Its leaves are valid only if there are no bad rows.

    Attributes:
        leaves: Each leaf's values, and the lengths of the lists on each axis around them.
        nulls: For each column with nulls, and whether they were filled, how many each row had.
        bad_rows: The error of each unfit row.
    """

    def __init__(self, rows: Node, choice: Choice, options: TableOptions) -> None:
        self._choice, self._options, self._count = choice, options, len(rows.forms)
        self.leaves = dict[str, tuple[np.ndarray, Lengths]]()
        self.nulls = collections.defaultdict[tuple[str, bool], Any](int)
        self.bad_rows = dict[int, BadRowError]()
        self._add_members(rows, choice.row, None, np.arange(self._count), ())
        for leaf in () if self.bad_rows else choice.leaves:
            self._check_even(leaf)

    def _reject(self, rows: np.ndarray, name: str, what: str, remedy: str) -> None:
        error = BadRowError(f'"{name}" {what}', remedy)
        self.bad_rows = dict.fromkeys(rows.tolist(), error) | self.bad_rows

    def _add_members(
        self, node: Node, kind: ColumnType, name: str | None, rows: np.ndarray, outer: Lengths
    ) -> None:
        for key, member in kind.members.items():
            own = node.members.get(key) or Node.of(node.lacking, len(rows))
            self._add(own, member, member_name(name, key), rows, outer)

    def _add(
        self, node: Node, kind: ColumnType, name: str, rows: np.ndarray, outer: Lengths
    ) -> None:
        """Converts a node. `rows` has the row of each of its slots."""
        options = self._options
        if node.delimiter and (kind.optional or name in options.fill):
            node = _with_null_cells(node, kind)
        is_present, filled = node.forms == FORMS[kind.form], None
        if not is_present.all():
            is_filled = options.fills(name, kind.form)
            self._note_holes(node.forms, kind, name, rows, is_filled)
            if is_filled:
                filled, is_present = is_present, np.ones_like(is_present)
            rows = rows[is_present]
        if kind.optional:
            outer = (*outer, is_present.astype(np.int64))
        if kind.form == "value":
            values = self._values(node, kind, name, rows if filled is None else rows[filled])
            if filled is not None and not self.bad_rows:
                whole = np.repeat(fill_value(name, kind.dtype, options), len(filled))
                whole[filled], values = values, whole
            self.leaves[name] = values, outer
        elif kind.items:
            items, lengths = node.items or Node.of(NULL, 0), node.lengths
            if filled is not None:
                lengths = np.full(len(filled), max(kind.size, 0))
                lengths[filled] = node.lengths
                items = items.among_nulls(np.repeat(filled, lengths))
            if kind.size >= 0:
                what = f"has a list that is not {kind.size:,} long, as all the others are"
                self._reject(rows[lengths != kind.size], name, what, _IMPORT_AGAIN)
            self._add(items, kind.items, name, np.repeat(rows, lengths), (*outer, lengths))
        else:
            if filled is not None:
                members = {key: each.among_nulls(filled) for key, each in node.members.items()}
                node = dataclasses.replace(node, members=members)
            self._add_members(node, kind, name, rows, outer)

    def _note_holes(
        self, forms: np.ndarray, kind: ColumnType, name: str, rows: np.ndarray, is_filled: bool
    ) -> None:
        """Counts the slots that are null, and rejects those that hold nothing of use."""
        options, is_null = self._options, forms == NULL
        if name in options.optional or name in options.fill:
            is_null |= forms == MISSING
        # JSON text has its own null, and the items of a filled list of one size are counted.
        is_json = options.dtypes.get(name) == JSON and name not in options.fill
        if not (kind.optional or is_filled):
            self._reject(rows[is_null], name, "is null", _null_remedy(name, kind))
        elif not (is_filled and (is_json or kind.size > 0)):
            self.nulls[name, is_filled] += np.bincount(rows[is_null], minlength=self._count)
        if not (is_odd := ~is_null & (forms != FORMS[kind.form])).any():
            return
        missing = rows[is_odd & (forms == MISSING)]
        self._reject(missing, name, "is missing", options.missing_remedy(name))
        paths = shlex.quote(f"{name}/bytes,{name}/path")
        remedy = f"To keep both as they are, put {paths} among the --columns."
        self._reject(rows[forms == PATH], name, "has a file's path, and not its bytes", remedy)
        what = f"is not {_WORDS[kind.form]}, as it is in other rows"
        self._reject(rows[is_odd], name, what, options.remedy(name))

    def _check_even(self, leaf: Leaf) -> None:
        """Rejects rows whose lists differ in length, where one field of a shape must hold them."""
        if leaf.has_lengths or -1 not in leaf.axes[1:] or 0 in leaf.axes:
            return
        lengths = self.leaves[leaf.name][1][leaf.axes.index(-1)].reshape(self._count, -1)
        rows = np.flatnonzero((lengths != lengths[:, :1]).any(axis=1))
        self._reject(rows, leaf.name, "has lists of different lengths", _IMPORT_AGAIN)

    def _values(self, node: Node, kind: ColumnType, name: str, rows: np.ndarray) -> np.ndarray:
        """Converts all the values at once. If that fails, finds the bad rows one by one."""
        options, values = self._options, node.values
        is_given = name in options.dtypes or name in options.tokenize
        has_commas = node.delimiter == ";" or name in self._choice.decimal_commas
        convert = _Converter(kind.dtype, is_given, bool(node.delimiter), has_commas)
        try:
            return convert(values)
        except MisfitError:
            pass
        for number, row in enumerate(rows.tolist()):
            try:
                convert(one := values[number : number + 1])
            except MisfitError as error:
                problem, remedy = f'"{name}" {error}', options.misfit_remedy(name)
                if node.delimiter and cells.nulls_among(one, are_numbers=True)[0]:
                    bad = BadRowError(f'"{name}" is null', _null_remedy(name, kind))
                elif kind.dtype in STRINGS and "Unicode" in problem:
                    bad = BadRowError(problem)
                else:
                    remedy = remedy if is_given else f"{remedy} {_IMPORT_AGAIN}"
                    bad = BadRowError(f"{problem}, and the column is {kind.dtype}", remedy)
                self.bad_rows.setdefault(row, bad)
        if self.bad_rows:
            return np.empty(0)
        return np.concatenate([convert(values[n : n + 1]) for n in range(len(values))])


def _with_null_cells(node: Node, kind: ColumnType) -> Node:
    is_kept = ~cells.nulls_among(node.values, are_numbers=kind.dtype in NUMBERS)
    values = list(itertools.compress(node.values, is_kept.tolist()))
    return Node.of(VALUE, len(values), values=values, delimiter=node.delimiter).among_nulls(is_kept)


def _null_remedy(name: str, kind: ColumnType) -> str:
    if kind.form == "struct":  # Filling one of its members fills the struct too.
        key, member = next(iter(kind.members.items()))
        return _null_remedy(member_name(name, key), member)
    fill = shlex.quote(f"{name}:{'VALUE' if kind.form == 'value' else NO_ITEMS}")
    return (
        f"The dataset's field has no place for a null. Put a value with --fill={fill}, or import "
        "all the inputs anew. --optional makes such a place in advance."
    )


def fill_value(name: str, dtype: str, options: TableOptions) -> np.ndarray:
    """Returns an array of the one value that takes the place of a column's nulls."""
    text = options.fill.get(name, "null")
    try:
        value = text.encode(errors="surrogateescape") if dtype in STRINGS else text
        return _Converter(dtype, is_given=True)([value])
    except MisfitError:
        raise OptionError(
            f'"{name}" is {dtype}, and --fill cannot put {text!r} there. Give another value, or '
            f"another dtype, as with {dtype_flag(name, 'float64')}."
        ) from None


@dataclasses.dataclass(frozen=True)
class _Converter:
    """Converts values to a dtype, which the user has given or the survey has chosen."""

    dtype: str
    is_given: bool
    are_cells: bool = False
    decimal_comma: bool = False

    def __call__(self, values: Any) -> np.ndarray:
        if not len(values):
            return np.empty(0, numpy_dtype(self.dtype))
        if hasattr(values, "to_pylist"):  # Arrow's strings or bytes.
            if self.dtype == "bytes" or (self.dtype, values.type) == ("string", "large_string"):
                return values.cast("large_binary").to_numpy(zero_copy_only=False)
            values = values.to_pylist()
        return self._strings(values) if self.dtype in STRINGS else self._numbers(values)

    def _strings(self, values: Sequence[Any]) -> np.ndarray:
        values = values.tolist() if isinstance(values, np.ndarray) else values
        encoded: Sequence[bytes]
        try:
            encoded = list(map(str.encode, values))
        except (TypeError, UnicodeError):
            is_text = self.dtype == "string"
            if self.is_given and is_text:
                values = [v if isinstance(v, str | bytes) else json.dumps(v) for v in values]
            encoded = [as_bytes(value, must_be_text=is_text) for value in values]
        return np.fromiter(encoded, object, len(encoded))

    def _numbers(self, values: Any) -> np.ndarray:
        dtype = numpy_dtype(self.dtype)
        if self.are_cells and (quick := self._plain_cells(values)) is not None:
            return as_numbers(quick, dtype, self.is_given)
        if not isinstance(values, np.ndarray):
            types, usual = set(map(type, values)), {bool} if self.dtype == "bool" else {int, float}
            if str in types and (self.are_cells or self.is_given):
                values = [self._parsed(v) if isinstance(v, str) else v for v in values]
            elif types - ({bool, int, float} if self.is_given else usual):
                raise MisfitError(f"holds {reprlib.repr(values[0])}")
            values = np.array(values) if types == {float} else list(values)
        return as_numbers(values, dtype, self.is_given)

    def _plain_cells(self, values: Sequence[str]) -> np.ndarray | None:
        """Parses cells quickly, if the survey has already found them to be numbers.

        Returns None if the user chose the dtype, or if a cell needs the careful parser.
        """
        if self.is_given or self.dtype not in ("int64", "float64"):
            return None
        try:
            parse = int if self.dtype == "int64" else float
            numbers = np.fromiter(map(parse, values), self.dtype, len(values))
        except (ValueError, OverflowError):
            return None
        may_be_rounded = parse is float and (np.abs(numbers) >= 2**53).any()
        return None if may_be_rounded else numbers

    def _parsed(self, cell: str) -> int | float:
        number = cells.number_of(cell, self.dtype, decimal_comma=self.decimal_comma)
        if number is None:
            raise MisfitError(f"holds {reprlib.repr(cell)}")
        return number
