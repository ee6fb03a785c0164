"""Dividing documents or rows between a training and a validation split, by a hash of their keys."""

import dataclasses
import hashlib
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError, as_names, check_choice
from tfshards._format.columns import Column, Columns, Ragged, splits_of
from tfshards._format.encode import encode_records
from tfshards._format.schema import Field, Schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.batches import Absent, Batch
from tfshards._sources.records.options import Reading

ALL = ("all",)
KEY_CHARACTERS = 1 << 16  # Only this much of a text counts, so a long one need not be held whole.
# A split is refused if it has under half of its share or over twice as much, unless distinct keys
# could well have done that by chance.
_FAR, _DEVIATIONS = 2, 6


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Which records a run keeps.

    Attributes:
        fraction: The share that belongs to the validation split. With None, all records are kept.
        split: The split to write.
        key: The fields that decide a record's split, or `ALL`. With none, the command's own default
            decides.
    """

    fraction: float | None = None
    split: str | None = None
    key: tuple[str, ...] = ()

    @classmethod
    def of(cls, fraction: Any, split: str | None, key: Sequence[str]) -> "Holdout":
        """Checks a command's `holdout`, `split` and `holdout_key`."""
        names = tuple(as_names("holdout_key", key))
        if fraction is None:
            if names:
                raise OptionError("holdout_key needs --holdout, such as --holdout=0.01.")
            return cls()
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) < 1:
            raise OptionError(f"holdout must be a fraction in [0, 1); got {fraction!r}.")
        check_choice("split", split or "train", ("train", "validation"))
        return cls(float(fraction), split or "train", names)

    def __bool__(self) -> bool:
        return self.fraction is not None

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that must be read for the key."""
        return () if self.key == ALL else self.key

    def reads(self, column: str) -> bool:
        return any(column in (name, name.partition("/")[0]) for name in self.fields)

    def or_key(self, default: str) -> "Holdout":
        return dataclasses.replace(self, key=(default,)) if self and not self.key else self

    def recipe(self) -> dict[str, object]:
        key = {"holdout_key": ",".join(self.key) or "default"} if self else {}
        return {"holdout": self.fraction, "split": self.split, **key}

    def wanted(self, keys: Iterable[bytes | memoryview], skipped: Skipped, noun: str) -> list[bool]:
        """Says of each key whether it belongs to the split that is being written, and counts them.

        >>> Holdout(0.5, "validation").wanted([b"a", b"b", b"c"], Skipped(), "row")
        [False, True, True]
        """
        limit = (self.fraction or 0) * 2**64
        is_held = [int.from_bytes(hashlib.sha256(key).digest()[:8], "big") < limit for key in keys]
        skipped.splits.update(train=is_held.count(False), validation=is_held.count(True))
        is_wanted = [each == (self.split == "validation") for each in is_held]
        skipped.add(f"{noun}s_of_the_other_split", is_wanted.count(False))
        return is_wanted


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
    if isinstance(value, str):
        return "".join(value.split())[:KEY_CHARACTERS].encode(errors="surrogatepass")
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value)]
    if isinstance(value, list | tuple):
        return b"".join(map(key_of, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return b"" if value is None else key_of(str(value))


def field_keys(batch: Batch, names: Sequence[str], reading: Reading) -> list[bytes]:
    """Returns the key of each record, from the named fields."""
    columns = [_values_at(batch, name) for name in names]
    for name, values in zip(names, columns, strict=True):
        if Absent in values:
            problem = f'no "{name}" to decide its split. Check --holdout_key, or mend the row.'
            reading.refuse(problem, batch.place(values.index(Absent)))
    return [b"\0".join(map(key_of, values)) for values in zip(*columns, strict=True)]


def _values_at(batch: Batch, name: str) -> Sequence[Any]:
    """Returns a column, or with a name such as `meta/url` a member of one."""
    values, (top, *members) = batch.column(name), name.split("/")
    if members and all(value is Absent for value in values):
        values = batch.column(top)
        for member in members:
            values = [v.get(member, Absent) if isinstance(v, dict) else v for v in values]
    return values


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


def check_shares(counts: Mapping[str, int], options: Mapping[str, Any]) -> None:
    """Refuses splits whose sizes show that some keys are very common."""
    total, fraction = sum(counts.values()), options.get("holdout") or 0
    for split, share in [("validation", fraction), ("train", 1 - fraction)]:
        count, expected = counts.get(split, 0), share * total
        by_chance = _DEVIATIONS * math.sqrt(expected * (1 - share)) + 1
        is_far = not expected / _FAR <= count <= expected * _FAR
        if is_far and abs(count - expected) > by_chance + 2 * (count > expected):
            raise InputError(
                f"The {split} split would get {count:,} of {total:,} records, and its share is "
                f"{expected:,.0f}. Records with equal keys stay together, and under "
                f"--holdout_key={options['holdout_key']} too many are equal. Name fields that have "
                "more values, or pass --holdout_key=all."
            )
