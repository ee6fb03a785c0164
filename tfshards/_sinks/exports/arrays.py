"""A dataset as plain columns, with what must be known before the first byte is written."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._build.runner import Runner
from tfshards._build.survey import run_in_order
from tfshards._flow.encoded import columns_of
from tfshards._flow.flow import Flow
from tfshards._format.columns import Columns, flatten
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.schema import STRINGS, Field
from tfshards._format.stored import Stored
from tfshards._format.token_columns import MASK_COLUMN, PADDING_COLUMN
from tfshards._inputs.skipped import Skipped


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
class Arrays:
    """The columns to export, and a flow of dicts that hold them.

    A token dataset's columns differ in length: the ids, say, and the documents' starts.
    """

    columns: dict[str, ColumnFacts]
    flow: Flow
    runner: Runner

    def for_each_batch(self, take: Callable[[Columns], None]) -> None:
        def take_all(batches: list[Columns]) -> None:
            for batch in batches:
                take(batch)

        run_in_order(self.runner, self.flow, list, take_all)


def arrays_of(data: Stored, flow: Flow, runner: Runner) -> Arrays:
    flow = dataclasses.replace(flow, tasks=list(flow.tasks), label="export")
    return (_token_arrays if data.manifest.kind == "tokens" else _row_arrays)(data, flow, runner)


def _row_arrays(data: Stored, flow: Flow, runner: Runner) -> Arrays:
    schema = data.manifest.schema
    columns = {name: ColumnFacts(field, data.num_rows) for name, field in schema.items()}
    variable = {name: f for name, f in schema.items() if f.is_ragged or f.dtype in STRINGS}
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
        measured = flow.mapped(functools.partial(columns_of, schema=variable))
        run_in_order(runner, measured, _measures, take)
    return Arrays(columns, flow.mapped(functools.partial(columns_of, schema=schema)), runner)


def _measures(batches: Iterable[Columns]) -> list[tuple[str, int, int, bool]]:
    found = []
    for name, column in (each for batch in batches for each in batch.items()):
        if (values := flatten(column).values).dtype != object:
            found.append((name, len(values), 0, False))
            continue
        sizes = list(map(len, values))
        found.append((name, sum(sizes), max(sizes, default=0), any(b"\0" in v for v in values)))
    return found


def _token_arrays(data: Stored, flow: Flow, runner: Runner) -> Arrays:
    manifest = data.manifest
    # Imported tokens keep the dtype of their original files, unless an append brought larger ids.
    choices = manifest.recipe.get("options", {}).get("dtype", "uint16"), "uint16", "uint32"
    largest = (manifest.vocab_size or 2**31) - 1
    dtype = next(each for each in choices if np.iinfo(each).max >= largest)
    marked = {MASK_COLUMN: TARGET} if manifest.has_mask else {}
    marked |= {PADDING_COLUMN: PADDING} if manifest.is_packed else {}
    columns = {
        TOKEN_KEY: ColumnFacts(Field(dtype), data.num_tokens),
        STARTS_KEY: ColumnFacts(Field("int64"), int(data.document_splits[-1])),
        **dict.fromkeys(marked, ColumnFacts(Field("bool"), data.num_tokens)),
    }
    read = functools.partial(_read_tokens, data, flow.read, dtype, marked)
    return Arrays(columns, dataclasses.replace(flow, read=read), runner)


def _read_tokens(
    data: Stored, read: Any, dtype: str, marked: dict[str, int], work: Any, skipped: Skipped
) -> Iterator[Columns]:
    position = data.before(work[1].start)[0]
    for tokens in (batch.columns for batch in read(work, skipped)):
        starts = tokens.starts.astype(np.int64) + position
        flags = {name: np.asarray(tokens.marks == mark) for name, mark in marked.items()}
        yield {TOKEN_KEY: tokens.ids.astype(dtype), STARTS_KEY: starts, **flags}
        position += len(tokens.ids)
