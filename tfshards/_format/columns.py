"""Batches of records as columns of numpy arrays, the form in which all data moves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfshards._format.schema import Field, Schema


class Ragged(NamedTuple):
    """A column with a free axis: row `i` is `values[splits[i] : splits[i + 1]]`, flattened."""

    values: np.ndarray
    splits: np.ndarray


# A column of fixed shape is an array of `[rows, *shape]`. Strings are `bytes` objects in it.
Column = np.ndarray | Ragged
Columns = dict[str, Column]


def splits_of(lengths: Any) -> np.ndarray:
    """Returns where each run of these lengths starts, and then where the last one ends.

    >>> splits_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.asarray(lengths).cumsum(out=splits[1:])
    return splits


def locate(splits: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the run that holds each number, and the number within that run.

    >>> [array.tolist() for array in locate(splits_of([2, 0, 3]), np.array([1, 2]))]
    [[0, 2], [1, 0]]
    """
    runs = splits.searchsorted(numbers, "right") - 1
    return runs, numbers - splits[runs]


def in_stream(places: Ragged, splits: np.ndarray) -> np.ndarray:
    """Turns positions within records into positions in their stream.

    `splits` says where in the stream each record begins.
    """
    return places.values + splits[:-1].repeat(places.splits[1:] - places.splits[:-1])


def count_rows(columns: Columns) -> int:
    return _length(next(iter(columns.values())))


def _length(column: Column) -> int:
    return len(column.splits) - 1 if isinstance(column, Ragged) else len(column)


def flatten(column: Column) -> Ragged:
    if isinstance(column, Ragged):
        return column
    size = column.size // len(column) if len(column) else 0
    return Ragged(column.reshape(-1), np.arange(len(column) + 1) * size)


def slice_rows(column: Column, start: int, stop: int) -> Column:
    if not isinstance(column, Ragged):
        return column[start:stop]
    splits = column.splits[start : stop + 1]
    return Ragged(column.values[splits[0] : splits[-1]], splits - splits[0])


def take_rows(column: Column, rows: np.ndarray) -> Column:
    if not isinstance(column, Ragged):
        return column[rows]
    starts = column.splits[:-1][rows]
    lengths = column.splits[1:][rows] - starts
    return Ragged(column.values[ranges(starts, lengths)], splits_of(lengths))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the numbers of some ranges, end to end.

    >>> ranges(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    splits = splits_of(lengths)
    return np.arange(splits[-1]) + (starts - splits[:-1]).repeat(lengths)


def windows(data: bytes | memoryview, size: int) -> np.ndarray:
    """Returns a view whose item `i` is `data[i : i + size]`.

    >>> windows(b"abcd", 2)[[2, 0]].tobytes()
    b'cdab'
    """
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)


class Cursor:
    """Hands out a column's rows in portions of any size, whatever blocks they were read in."""

    def __init__(self, blocks: Iterator[Column]) -> None:
        self._blocks = blocks
        self._block: Column = np.empty(0)
        self._position = 0

    def take(self, count: int) -> Column:
        parts: list[Any] = []
        while count:
            if not (left := _length(self._block) - self._position):
                self._block, self._position = next(self._blocks), 0
                continue
            stop = self._position + min(count, left)
            parts.append(slice_rows(self._block, self._position, stop))
            count, self._position = count - (stop - self._position), stop
        return concatenated(parts)


def concatenated(parts: list[Any]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    lengths = np.concatenate([np.diff(part.splits) for part in parts])
    return Ragged(np.concatenate([part.values for part in parts]), splits_of(lengths))


def rows_of(columns: Columns, schema: Schema) -> Iterator[dict[str, Any]]:
    """Yields each row as users see it: numpy values, with `str` for strings."""
    for row in range(count_rows(columns)):
        yield {name: _value(columns[name], field, row) for name, field in schema.items()}


def _value(column: Column, field: Field, row: int) -> Any:
    if isinstance(column, Ragged):
        value = column.values[column.splits[row] : column.splits[row + 1]].reshape(field.shape)
    else:
        value = column[row]
    if field.dtype != "string":
        return value
    return np.frompyfunc(_to_str, 1, 1)(value) if field.shape else _to_str(value)


def _to_str(text: Any) -> str:
    return text.decode("utf-8", "surrogateescape")
