"""A schema from the first of a user's rows."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._flow.values import MisfitError, as_array
from tfshards._format.schema import MAX_RANK, NUMBERS, Field, Schema, parse_schema

SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 26
# Values of these types are immutable, and their type alone gives their dtype's kind.
_FIXED = frozenset([int, float, bool, str, bytes])
_NUMBERS = frozenset([int, float])
_NUMPY = frozenset([np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLefd")])
_REMEDY = 'Give a schema, such as {"label": "int32", "ids": ("int32", [-1])}.'


def take_sample(rows: Iterator[Any]) -> list[Any]:
    """Returns copies of the first rows, since a generator may reuse its dict or its arrays."""
    sample, size = [], 0
    for row in rows:
        if isinstance(row, Mapping):
            row = {k: v if type(v) in _FIXED else _copied(v) for k, v in row.items()}
            size += sum([8 if type(v) in _NUMBERS else _size(v) for v in row.values()])
        sample.append(row)
        if len(sample) == SAMPLE_ROWS or size > _SAMPLE_BYTES:
            break
    return sample


def _copied(value: Any) -> Any:
    if isinstance(value, memoryview):
        return bytes(value)
    if type(value) in _NUMPY and value.dtype != object:
        return value.copy() if type(value) is np.ndarray else value
    if _is_flat(value):
        return value.copy()
    try:
        return copy.deepcopy(value)
    except TypeError:  # No field could hold such a value. That is reported later.
        return value


def _is_flat(value: Any) -> bool:
    return type(value) is list and _NUMBERS.issuperset(map(type, value))


def _size(value: Any) -> int:
    if type(value) in (str, bytes):
        return 8 + len(value)
    if type(value) in _NUMPY and value.dtype.kind in "biuf":
        return value.nbytes
    if type(value) is bool:
        return 1
    if _is_flat(value):
        return 8 * len(value)
    try:
        array = as_array(value)
    except MisfitError:
        return 0
    texts = array.flat if array.dtype == object else ()
    return array.nbytes + sum(len(each) for each in texts if isinstance(each, str | bytes))


def infer_schema(sample: list[Any]) -> Schema:
    """Infers a schema. The first row names the fields, and each dtype fits all the sample.

    >>> schema = infer_schema([{"x": 1, "y": [[1, 2]]}, {"x": 0.5, "y": [[1, 2], [3, 4]]}])
    >>> [str(field) for field in schema.values()]
    ['float64', 'int64[-1, 2]']
    """
    rows = [row for row in sample if isinstance(row, Mapping)]
    if not sample:
        raise InputError(f"There is no row to infer a schema from. {_REMEDY}")
    if not rows or not rows[0]:
        raise InputError(f"A row must be a dict of one or more fields; got {sample[0]!r:.80}.")
    columns: dict[str, list[Any]] = {name: [] for name in rows[0]}
    for row in rows:
        for name, value in row.items():
            if (column := columns.get(name)) is not None:
                column.append(value)
    fields = {name: _field(name, _unlike(values)) for name, values in columns.items()}
    try:
        return parse_schema(fields)
    except OptionError as error:
        raise InputError(f"row 0: {error}") from None


def _unlike(values: list[Any]) -> list[Any]:
    """Drops the values that add nothing to what is known of a field's dtype and shape.

    That keeps inference quick for rows with thousands of fields.
    """
    kinds = set(map(type, values))
    if len(kinds) == 1 and kinds <= _FIXED:
        return [values[0], min(values), max(values)] if int in kinds else values[:1]
    is_one_dtype = kinds <= _NUMPY and len({value.dtype for value in values}) == 1
    if is_one_dtype and values[0].dtype != object:
        return list({value.shape: value for value in values}.values())
    if kinds == {list} and set(map(type, itertools.chain(*values))) == {int}:
        numbers = list(itertools.chain(*values))
        if min(numbers) >= -(2**63) and max(numbers) < 2**63:
            return list({len(value): value for value in values}.values())
    return values


def _field(name: str, values: list[Any]) -> Field:
    typed, has_negatives = [], False
    for value in values:
        with contextlib.suppress(MisfitError):
            array = as_array(value)
            # An empty list has no dtype, though numpy gives it one.
            if (array.size or hasattr(value, "dtype")) and (dtype := _dtype(array)):
                typed.append((dtype, array.shape))
                has_negatives |= array.dtype.kind == "i" and bool((array < 0).any())
    if not typed:
        raise InputError(
            f'The type of field "{name}" cannot be told from {values[0]!r:.80}. A field holds '
            f"numbers, strings or bytes. {_REMEDY}"
        )
    dtype, first = typed[0]
    if dtype in NUMBERS and len(dtypes := {each for each, _ in typed if each in NUMBERS}) > 1:
        dtype = np.result_type(*(each.replace("bfloat16", "float32") for each in dtypes)).name
        if all("int" in each or each == "bool" for each in dtypes) and "int" not in dtype:
            dtype = "int64" if has_negatives else "uint64"  # numpy's choice is a float.
    shapes = [shape for _, shape in typed if len(shape) == len(first)]
    if first and any(isinstance(value, list | tuple) and not value for value in values):
        shapes.append((0, *first[1:]))
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))
    if len(shape) > MAX_RANK:
        raise InputError(f'Field "{name}" has {len(shape)} axes, and the limit is {MAX_RANK}.')
    try:
        return Field(dtype, shape)
    except OptionError:
        other = max(shapes, key=lambda each: sum(map(int.__ne__, each, first)))
        raise InputError(
            f'Field "{name}" has shapes such as {list(first)} and {list(other)}, and only one '
            "axis may vary. Pad it, store it flat beside its shape, or encode it as bytes."
        ) from None


def _dtype(array: np.ndarray) -> str | None:
    if array.dtype != object:
        return array.dtype.name if array.dtype.name in NUMBERS else None
    first = next(array.flat, None)
    if isinstance(first, bytes):
        return "bytes"
    return "string" if isinstance(first, str) or hasattr(first, "__fspath__") else None
