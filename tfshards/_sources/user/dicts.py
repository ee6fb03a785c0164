"""A user's rows, one dict each, as checked columns."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, check_choice
from tfshards._format.columns import Column, Columns, Ragged, count_rows, splits_of
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._inputs.skipped import Skipped
from tfshards._sources import source
from tfshards._sources.source import Source, Task
from tfshards._sources.values import Leniency, MisfitError, converter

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
        check_choice("bad_rows", self.bad_rows, ("fail", "skip"))

    def recipe(self) -> dict[str, Any]:
        schema = {name: str(field) for name, field in self.schema.items()}
        return {"schema": schema, "bad_rows": self.bad_rows}

    def batches(
        self, rows: Iterable[Any], place: str, skipped: Skipped
    ) -> Iterator[tuple[Columns, int]]:
        """Yields batches of columns, with their rough sizes in bytes. `place` begins each error."""
        leniency = Leniency(not self.is_inferred, self.flattens)
        converters = [(name, converter(field, leniency)) for name, field in self.schema.items()]
        lists = [n for n, f in enumerate(self.schema.values()) if f.dtype in STRINGS and f.shape]
        batch: list[list[Any]] = []
        # Each field of a batch has a fixed cost, so a batch of very many fields is larger.
        size, limit = 0, source.BATCH_BYTES * min(1 + len(self.schema) // 256, 16)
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
                yield self._columns(batch), size
                batch, size = [], 0
        if batch:
            yield self._columns(batch), size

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

    def _columns(self, batch: list[list[Any]]) -> Columns:
        fields = zip(self.schema.items(), zip(*batch, strict=True), strict=True)
        return {name: _column(values, field) for (name, field), values in fields}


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


def iterable_source(rows: Iterable[Any], rules: RowRules, count: int | None) -> Source[Columns]:
    """Returns a source whose rows are read in the caller's process and encoded by workers."""
    skipped = Skipped()

    def tasks() -> Iterator[Task]:
        batches, first = rules.batches(rows, "", skipped), 0
        while True:
            work, size = [], 0
            while size < source.TASK_BYTES and (batch := next(batches, None)):
                work.append(batch[0])
                size += batch[1]
            if not work:
                return
            numbers = range(first, first := first + sum(map(count_rows, work)))
            yield Task(f"the rows from {numbers.start:,}", work, len(numbers), numbers)

    return Source(tasks(), _read_given, count, unit="row", skipped=skipped)


def _read_given(work: list[Columns], _: Skipped) -> Iterator[Columns]:
    return iter(work)
