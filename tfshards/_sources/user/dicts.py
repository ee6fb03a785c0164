"""A user's rows, one dict each, as checked columns."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._base.choices import BadRows
from tfshards._base.errors import InputError, check_choice
from tfshards._build.settings import Settings
from tfshards._flow import flow as flows
from tfshards._flow.batch import Batch
from tfshards._flow.values import Leniency, MisfitError, converter
from tfshards._format.columns import Column, Ragged, splits_of
from tfshards._format.origins import Origins
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._inputs.skipped import Skipped

_ROW_OVERHEAD = 256  # Bounds the rows of a batch, however small they are.


@dataclasses.dataclass(frozen=True)
class RowRules:
    """What a row must be like.

    Attributes:
        schema: The fields that each row must have.
        bad_rows: `fail` or `skip`.
        is_inferred: Whether the schema was inferred. The user did not choose it then, so no value
            may be rounded and no field left out to fit it.
        flattens: See `Leniency`.
    """

    schema: Schema
    bad_rows: str
    is_inferred: bool = False
    flattens: bool = False

    def __post_init__(self) -> None:
        check_choice("bad_rows", self.bad_rows, BadRows)

    @property
    def settings(self) -> Settings:
        schema = {name: str(field) for name, field in self.schema.items()}
        return Settings(options={"schema": schema, "bad_rows": self.bad_rows})

    def batches(self, rows: Iterable[Any], place: str, skipped: Skipped) -> Iterator[Batch]:
        """Yields the rows in batches, which have no origins. `place` begins each error."""
        leniency = Leniency(not self.is_inferred, self.flattens)
        converters = [(name, converter(field, leniency)) for name, field in self.schema.items()]
        lists = [n for n, f in enumerate(self.schema.values()) if f.dtype in STRINGS and f.shape]
        batch: list[list[Any]] = []
        # Each field of a batch has a fixed cost, so a batch of very many fields is larger.
        size, limit = 0, flows.BATCH_BYTES * min(1 + len(self.schema) // 256, 16)
        for number, row in enumerate(rows):
            try:
                values = self._convert(row, converters, skipped)
            except MisfitError as error:
                self._reject(f"{place}row {number:,}: {error}.", skipped)
                continue
            batch.append(values)
            size += sum(map(len, values), _ROW_OVERHEAD)
            for each in lists:
                size += sum(map(len, values[each]))
            if size >= limit:
                yield self._batch(batch, size)
                batch, size = [], 0
        if batch:
            yield self._batch(batch, size)

    def _convert(self, row: Any, converters: list[tuple[str, Any]], skipped: Skipped) -> list[Any]:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise MisfitError(f"it is a {type(row).__name__}, and a row must be a dict")
        values = []
        for name, convert in converters:
            if name not in row:
                raise MisfitError(f'no field "{name}" (found: {", ".join(map(str, row))})')
            try:
                values.append(convert(row[name]))
            except MisfitError as error:
                raise MisfitError(f'field "{name}" is {self.schema[name]}, but {error}') from None
        if others := len(row) - len(values):
            key = next(key for key in row if key not in self.schema)
            if self.is_inferred:
                raise MisfitError(f'it has a field "{key}", which the first row lacks')
            skipped.add("values_outside_the_schema", others, f'"{key}".')
        return values

    def _reject(self, problem: str, skipped: Skipped) -> None:
        if self.bad_rows == "skip":
            skipped.add("bad_rows", example=problem)
            return
        schema = "The schema was inferred from the first rows: give one"
        raise InputError(
            f"{problem} {schema if self.is_inferred else 'Mend the row or the schema'}, "
            "or pass --bad_rows=skip."
        )

    def _batch(self, rows: list[list[Any]], size: int) -> Batch:
        fields = zip(self.schema.items(), zip(*rows, strict=True), strict=True)
        columns = {name: _column(values, field) for (name, field), values in fields}
        return Batch(columns, Origins.unknown(len(rows)), size)


def _column(rows: Sequence[Any], field: Field) -> Column:
    if field.dtype in STRINGS:
        values = np.fromiter(itertools.chain.from_iterable(rows) if field.shape else rows, object)
        width = 1
    else:
        values = np.frombuffer(b"".join(rows), numpy_dtype(field.dtype))
        width = values.itemsize
    if field.is_ragged:
        return Ragged(values, splits_of(list(map(len, rows))) // width)
    return values.reshape(len(rows), *field.shape)
