"""Rows by their numbers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, RangeError
from tfshards._base.words import counted
from tfshards._format import fetching
from tfshards._format.batched import as_batch, padding_row
from tfshards._format.columns import Columns, concatenated, rows_of, take_rows
from tfshards._format.decode import decode_rows
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored


def rows_at(data: Stored, numbers: np.ndarray, schema: Schema) -> Iterator[Columns]:
    """Yields some rows in batches. Their numbers ascend, with none repeated."""
    data, numbers = data.whole, data.numbers_at(numbers)
    each, done = data.manifest.samples_per_record, 0
    if each == 1:
        for payloads, _, name in fetching.fetch(data, numbers):
            yield decode_rows(payloads, data.manifest, schema, name)
        return
    records, ranks = np.unique(numbers // each, return_inverse=True)
    places = ranks * each + numbers % each  # Among all the rows of those records.
    for payloads, _, name in fetching.fetch(data, records):
        low, high = places.searchsorted([done, done + len(payloads) * each])
        columns = decode_rows(payloads, data.manifest, schema, name)
        yield {key: take_rows(column, places[low:high] - done) for key, column in columns.items()}
        done += len(payloads) * each


def each_row(data: Stored, numbers: np.ndarray, schema: Schema) -> Iterator[dict[str, Any]]:
    """Like `rows_at`, one row at a time."""
    for columns in rows_at(data, numbers, schema):
        yield from rows_of(columns, schema)


def take(data: Stored, numbers: np.ndarray, schema: Schema) -> dict[str, np.ndarray]:
    """Returns rows as one batch, whose first axes are those of `numbers`."""
    distinct, places = np.unique(numbers.ravel(), return_inverse=True)
    parts, batch = list(rows_at(data, distinct, schema)), {}
    for name, field in schema.items():
        if parts:
            column = concatenated([columns.pop(name) for columns in parts])
            values = as_batch(take_rows(column, places), field)
        else:
            values = padding_row(field)[:0]
        batch[name] = values.reshape((*numbers.shape, *values.shape[1:]))
    return batch


def fields_of(data: Stored, schema: Schema, fields: str | Sequence[str] | None) -> Schema:
    """Returns the fields that a user has asked for, by default all."""
    if fields is None:
        return schema
    names = [fields] if isinstance(fields, str) else list(fields)
    if missing := [name for name in names if name not in schema]:
        raise OptionError(f"{data.path} has no field {missing[0]!r}. It has {', '.join(schema)}.")
    return {name: schema[name] for name in names}


def as_numbers(given: Any, noun: str, *, is_flat: bool = True) -> np.ndarray:
    """Returns the numbers that a user has listed as an array of integers."""
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    numbers = np.array([None])
    with contextlib.suppress(ValueError, TypeError):
        if not hasattr(given, "_stored"):  # Listing a dataset or a selection would read all of it.
            is_array = not is_listed or hasattr(given, "__array__")
            numbers = np.atleast_1d(np.asarray(given if is_array else list(given)))
    if (is_flat and numbers.ndim > 1) or (numbers.size and numbers.dtype.kind not in "iu"):
        raise OptionError(f"numbers must list {noun}s by their whole numbers; got {given!r:.80}.")
    return numbers


def within(data: Stored, numbers: np.ndarray, noun: str, count: int, least: int) -> np.ndarray:
    """Checks that numbers lie from `least` up to `count`. Negative ones count from the end."""
    if (is_outside := (numbers < least) | (numbers >= count)).any():
        raise RangeError(
            f"{data.path} has {counted(count, noun)}, numbered from 0; asked for "
            f"number {numbers[is_outside][0]:,}."
        )
    return numbers.astype(np.int64) % max(count, 1)
