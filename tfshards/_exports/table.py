"""A dataset as plain columns, with what must be known before the first byte is written."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._build.runner import Runner
from tfshards._build.survey import run_in_order
from tfshards._format.columns import Columns, flatten
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.schema import STRINGS, Field, Schema
from tfshards._format.stored import Stored
from tfshards._format.token_columns import MASK_COLUMN, PADDING_COLUMN
from tfshards._inputs.skipped import Skipped
from tfshards._sources.datasets import stored_tokens, tasks_of
from tfshards._sources.source import Source


@dataclasses.dataclass
class ColumnFacts:
    """What is known of one column before it is written.

    Attributes:
        values: The total number of values in a ragged column, or of bytes in a column of strings.
        widest: The number of bytes in its longest string.
        has_nul: Whether one of its strings holds a NUL, which numpy and HDF5 take for an end.
    """

    field: Field
    rows: int
    values: int = 0
    widest: int = 0
    has_nul: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    """The columns to export, and the function with which workers `read` them.

    A token dataset's columns differ in length: the ids, say, and the documents' starts.
    """

    data: Stored
    runner: Runner
    columns: dict[str, ColumnFacts]
    read: Callable[[Any, Skipped], Iterator[Columns]]

    def for_each_batch(self, take: Callable[[Columns], None]) -> None:
        def take_all(batches: list[Columns]) -> None:
            for batch in batches:
                take(batch)

        run_in_order(self.runner, source_of(self.data, self.read), list, take_all)


def source_of(data: Stored, read: Callable[[Any, Skipped], Iterator[Any]]) -> Source[Any]:
    """Returns a source of small tasks, since each task's whole result is held in memory.

    A task's work is `(0, range of rows)`, as `tasks_of` makes it for a single input.
    """
    return Source(tasks_of([data], small=True), read, data.size, label="export")


def as_table(data: Stored, runner: Runner) -> Table:
    return (
        _token_table(data, runner) if data.manifest.kind == "tokens" else _row_table(data, runner)
    )


def read_rows(data: Stored, schema: Schema, work: Any, _: Skipped) -> Iterator[Columns]:
    return data.rows(work[1].start, work[1].stop, schema)


def _row_table(data: Stored, runner: Runner) -> Table:
    schema = data.manifest.schema
    columns = {name: ColumnFacts(field, data.num_rows) for name, field in schema.items()}
    variable = {
        name: field for name, field in schema.items() if field.is_ragged or field.dtype in STRINGS
    }
    for name, field in variable.items():
        if field.is_ragged and field.dtype in STRINGS:
            raise DatasetError(
                f'{data.path}: "{name}" is {field}, and arrays cannot hold a varying number of '
                "strings. Use --to=parquet."
            )

    def take(measures: list[tuple[str, int, int, bool]]) -> None:
        for name, values, widest, has_nul in measures:
            columns[name].values += values
            columns[name].widest = max(columns[name].widest, widest)
            columns[name].has_nul |= has_nul

    if variable:
        source = source_of(data, functools.partial(read_rows, data, variable))
        run_in_order(runner, source, _measures, take)
    return Table(data, runner, columns, functools.partial(read_rows, data, schema))


def _measures(batches: Iterable[Columns]) -> list[tuple[str, int, int, bool]]:
    found = []
    for name, column in (each for batch in batches for each in batch.items()):
        if (values := flatten(column).values).dtype != object:
            found.append((name, len(values), 0, False))
            continue
        sizes = list(map(len, values))
        found.append((name, sum(sizes), max(sizes, default=0), any(b"\0" in v for v in values)))
    return found


def _token_table(data: Stored, runner: Runner) -> Table:
    manifest = data.manifest
    # Imported tokens keep the dtype of their original files, unless an append brought larger ids.
    choices = manifest.recipe.get("options", {}).get("dtype", "uint16"), "uint16", "uint32"
    dtype = next(
        each for each in choices if np.iinfo(each).max >= (manifest.vocab_size or 2**31) - 1
    )
    marked = {MASK_COLUMN: TARGET} if manifest.has_mask else {}
    marked |= {PADDING_COLUMN: PADDING} if manifest.is_packed else {}
    columns = {
        TOKEN_KEY: ColumnFacts(Field(dtype), data.num_tokens),
        STARTS_KEY: ColumnFacts(Field("int64"), int(data.document_splits[-1])),
        **dict.fromkeys(marked, ColumnFacts(Field("bool"), data.num_tokens)),
    }
    return Table(data, runner, columns, functools.partial(_read_tokens, data, dtype, marked))


def _read_tokens(
    data: Stored, dtype: str, marked: dict[str, int], work: Any, _: Skipped
) -> Iterator[Columns]:
    position = data.before(work[1].start)[0]
    for batch, _lengths in stored_tokens(data, None, work[1].start, work[1].stop):
        starts = batch.starts.astype(np.int64) + position
        flags = {name: np.asarray(batch.marks == mark) for name, mark in marked.items()}
        yield {TOKEN_KEY: batch.ids.astype(dtype), STARTS_KEY: starts, **flags}
        position += len(batch.ids)
