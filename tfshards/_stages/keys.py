"""The keys that decide records' splits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._flow.batch import Batch
from tfshards._format.columns import Column, Columns, Ragged, splits_of
from tfshards._format.encode import encode_records
from tfshards._format.schema import Field, Schema
from tfshards._sources.text.plain import HEAD_CHARACTERS, LongText

NEEDS_KEY = (
    "holdout needs --holdout_key, to name the columns whose equal values must stay in one split. "
    "If every row stands alone, pass --holdout_key=all."
)
_KEY_CHARACTERS = 1 << 16


class Keys(NamedTuple):
    """A way to give records their keys.

    Attributes:
        name: What the recipe and messages call it.
        of: Returns the key of each record of a batch. A record with None is in both splits, for a
            later stage to leave out or refuse.
        fields: The fields that the source must read for it.
    """

    name: str
    of: Callable[[Batch], Sequence[bytes | memoryview | None]]
    fields: tuple[str, ...] = ()


def key_of(value: Any) -> bytes:
    """Returns what counts of a value in a key. White space does not, and neither does its type.

    >>> key_of("a b\\n"), key_of([7, "7", 7.0, None])
    (b'ab', b'777')
    """
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return value
    if isinstance(value, str | LongText):
        head = (value if isinstance(value, str) else value.head)[:HEAD_CHARACTERS]
        return "".join(head.split())[:_KEY_CHARACTERS].encode(errors="surrogatepass")
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value)]
    if isinstance(value, list | tuple):
        return b"".join(map(key_of, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return b"" if value is None else key_of(str(value))


def _field_keys(names: Sequence[str], batch: Batch) -> list[bytes]:
    """Returns the key of each record, from the named fields."""
    columns = [batch.column(name) for name in names]
    return [b"\0".join(map(key_of, values)) for values in zip(*columns, strict=True)]


def by_fields(names: Sequence[str]) -> Keys:
    """Returns keys that are made of some fields. The order of the names does not count."""
    fields = tuple(sorted(names))
    return Keys(",".join(fields), functools.partial(_field_keys, fields), fields)


def row_keys(columns: Columns, schema: Schema) -> list[memoryview]:
    """Returns the key of each whole row: its record, with each run of white space as one space."""
    fields = {name: Field(field.dtype, field.shape) for name, field in schema.items()}
    texts = {name: _spaced(columns[name]) for name in fields if fields[name].dtype == "string"}
    data, sizes = encode_records(columns | texts, fields)
    view, bounds = memoryview(data), itertools.pairwise(splits_of(sizes).tolist())
    return [view[start + 12 : stop - 4] for start, stop in bounds]


def _spaced(column: Column) -> Column:
    spaced = np.frompyfunc(lambda text: " ".join(text.decode().split()).encode(), 1, 1)
    if isinstance(column, Ragged):
        return column._replace(values=spaced(column.values))
    return spaced(column)
