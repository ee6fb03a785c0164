"""Infers the schema of records that other programs wrote, from the features that they have."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfshards._base.errors import InputError
from tfshards._format.decode import Feature, Steps, count_values
from tfshards._format.schema import STEP_LENGTHS, Field, Schema, list_kind

DTYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}


@dataclasses.dataclass
class Survey:
    """A summary of the features in some records. It is small, and can be stored as JSON.

    Attributes:
        features: For each name, `[kind, records, fewest, most, url]`: its kind, the number of
            records that have it, the fewest and the most values in one record, and a file that has
            it.
        steps: For each feature list, the fewest and the most values in one step.
    """

    records: int = 0
    features: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    steps: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def see(self, records: Sequence[dict[str, Feature]], url: str) -> "Survey":
        self.records += len(records)
        for record in records:
            for name, (kind, runs) in record.items():
                if type(runs) is Steps and runs.lengths:
                    self._add_steps(name, min(runs.lengths), max(runs.lengths))
                if kind is not None:
                    count = count_values(kind, runs)
                    form = f"steps:{kind}" if type(runs) is Steps else kind
                    self._add(name, form, 1, count, count, url)
        return self

    def merge(self, other: "Survey") -> None:
        self.records += other.records
        for name, facts in other.features.items():
            self._add(name, *facts)
        for name, bounds in other.steps.items():
            self._add_steps(name, *bounds)

    def _add(self, name: str, kind: str, records: int, fewest: int, most: int, url: str) -> None:
        if not name or not name.isprintable():
            raise InputError(f"{url} has a feature called {name!r}. A name must be printable text.")
        known = self.features.setdefault(name, [kind, 0, fewest, most, url])
        if known[0] != kind:
            raise InputError(f'Feature "{name}" is {known[0]} in {known[4]}, but {kind} in {url}.')
        known[1:4] = known[1] + records, min(known[2], fewest), max(known[3], most)

    def _add_steps(self, name: str, fewest: int, most: int) -> None:
        known = self.steps.get(name, [fewest, most])
        self.steps[name] = [min(known[0], fewest), max(known[1], most)]

    def schema(self) -> Schema:
        """Returns the schema that fits all the records that were seen.

        A feature has a fixed shape if every record has the same number of values. A feature list
        has a free axis for its steps. If the steps differ in length, their values are joined end to
        end, and a second field holds their lengths.
        """
        schema = {}
        for name, (kind, records, fewest, most, _) in sorted(self.features.items()):
            if kind in DTYPES:
                is_fixed = records == self.records and 0 < fewest == most
                shape = (-1,) if not is_fixed else () if most == 1 else (most,)
                schema[name] = Field(DTYPES[kind], shape)
                continue
            (fewest, most), own = self.steps[name], kind.removeprefix("steps:")
            if 0 < fewest == most:
                schema[name] = Field(DTYPES[own], (-1,) if most == 1 else (-1, most), kind)
            else:
                schema[name] = Field(DTYPES[own], (-1,), f"joined:{own}")
                schema[f"{name}/{STEP_LENGTHS}"] = Field("int64", (-1,), STEP_LENGTHS)
        return schema

    def as_stored(self, schema: Schema) -> Schema:
        """Gives a user's fields the encodings that these records have, where there is no doubt."""
        return {name: self._as_stored(name, field) for name, field in schema.items()}

    def _as_stored(self, name: str, field: Field) -> Field:
        if name not in self.features and name.removesuffix(f"/{STEP_LENGTHS}") in self.steps:
            return Field("int64", (-1,), STEP_LENGTHS) if name not in self.steps else field
        kind, wanted = self.features.get(name, [""])[0], list_kind(field.dtype)
        if field != Field(field.dtype, field.shape) or "complex" in field.dtype:
            return field  # The user has named its encoding.
        if kind == f"steps:{wanted}":
            if field.shape[:1] != (-1,):
                raise InputError(f'"{name}" is a feature list, so its shape must begin with -1.')
            is_flat = field.shape == (-1,) and self.steps[name] != [1, 1]
            return Field(field.dtype, field.shape, f"joined:{wanted}" if is_flat else kind)
        return Field(field.dtype, field.shape, kind) if kind == wanted else field
