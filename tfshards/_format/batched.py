"""Columns as users get them in a batch of numpy arrays."""

from collections.abc import Sequence

import numpy as np

from tfshards._format.columns import Column, Ragged
from tfshards._format.schema import STRINGS, Field, numpy_dtype


def objects(values: Sequence[object]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def as_batch(column: Column, field: Field) -> np.ndarray:
    """Returns a column as batches have it. A field with a free axis is a vector of arrays."""
    if not isinstance(column, Ragged):
        return column
    bounds = zip(column.splits[:-1].tolist(), column.splits[1:].tolist(), strict=True)
    rows = [column.values[start:stop] for start, stop in bounds]
    return objects(rows if field.shape == (-1,) else [row.reshape(field.shape) for row in rows])


def padding_row(field: Field) -> np.ndarray:
    """Returns a batch of one padding row, which is zeros, or empty if the field has a free axis."""
    shape = [max(size, 0) for size in field.shape]
    row = np.full(shape, b"" if field.dtype in STRINGS else 0, numpy_dtype(field.dtype))
    return objects([row]) if field.is_ragged else row[None]
