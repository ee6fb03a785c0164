"""Random rows of every dtype and shape, with the extreme values of each."""

import ml_dtypes
import numpy as np

from tfshards._format.columns import Ragged, splits_of
from tfshards._format.schema import NUMBERS, STRINGS

DTYPES = (*NUMBERS, *STRINGS)
SHAPES = [(), (1,), (5,), (2, 3), (0,), (-1,), (-1, 2), (2, -1, 3)]


def random_values(rng, dtype, count):
    if dtype in STRINGS:
        choices = (
            ["", "a", "é中\0", "x" * 200] if dtype == "string" else [b"", b"\xff\0", b"y" * 130]
        )
        return np.array([choices[n] for n in rng.integers(len(choices), size=count)], object)
    if dtype == "bool":
        return rng.integers(2, size=count).astype(bool)
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    values = np.frombuffer(rng.bytes(count * kind.itemsize), kind).copy()  # NaNs and all.
    if kind.kind in "iu":
        values >>= rng.integers(8 * kind.itemsize, size=count).astype(kind)
        extremes = np.array([np.iinfo(kind).min, np.iinfo(kind).max, 0, 127], kind)
        values = np.where(rng.random(count) < 0.2, rng.choice(extremes, count), values)
    return values


def random_rows(rng, schema, count):
    def value(field):
        shape = [int(rng.integers(4)) if size == -1 else size for size in field.shape]
        return random_values(rng, field.dtype, int(np.prod(shape))).reshape(shape)[()]

    return [{name: value(field) for name, field in schema.items()} for _ in range(count)]


def as_bytes(values):
    """Flat values, with strings encoded."""
    flat = np.ravel(np.array(values, object) if isinstance(values, str | bytes) else values)
    if flat.dtype != object:
        return flat
    return np.array([each.encode() if isinstance(each, str) else each for each in flat], object)


def as_columns(rows, schema):
    columns = {}
    for name, field in schema.items():
        each = [as_bytes(row[name]) for row in rows]
        values = np.concatenate(each)
        ragged = Ragged(values, splits_of([len(part) for part in each]))
        columns[name] = ragged if field.is_ragged else values.reshape(len(rows), *field.shape)
    return columns


def assert_same_value(actual, expected):
    """The same dtype, shape and bits. TensorFlow gives `bytes` for a string."""
    if not isinstance(expected, str | bytes):
        assert np.shape(actual) == np.shape(expected)
    actual, expected = as_bytes(actual), as_bytes(expected)
    assert actual.dtype == expected.dtype
    if actual.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def assert_same_rows(actual, expected):
    actual = list(actual)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert set(got) == set(wanted)
        for name in wanted:
            assert_same_value(got[name], wanted[name])
