"""A dataset as plain columns, with what must be known before the first byte is written."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format.columns import Columns, flatten
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.schema import STRINGS, Field
from tfshards._format.stored import Stored
from tfshards._sources.datasets import stored_tokens

MASK_COLUMN = "loss_mask"


@dataclasses.dataclass
class ColumnFacts:
    """One column.

    Attributes:
        values: The values of a column with a free axis, or the bytes of a column of strings.
        widest: The bytes of its longest string.
        has_nul: Whether one of its strings holds a NUL, which numpy and HDF5 take for an end.
    """

    field: Field
    rows: int
    values: int = 0
    widest: int = 0
    has_nul: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns, which for tokens are of different lengths, and a way to go through them."""

    columns: dict[str, ColumnFacts]
    batches: Callable[[], Iterator[Columns]]


def as_table(data: Stored) -> Table:
    return _token_table(data) if data.manifest.kind == "tokens" else _row_table(data)


def _row_table(data: Stored) -> Table:
    schema = data.manifest.schema
    columns = {name: ColumnFacts(field, data.num_rows) for name, field in schema.items()}
    variable = {
        name: field for name, field in schema.items() if field.is_ragged or field.dtype in STRINGS
    }
    for name, field in variable.items():
        if field.is_ragged and field.dtype in STRINGS:
            raise DatasetError(
                f'{data.path}: "{name}" is {field}, and a varying number of strings cannot be '
                "exported."
            )
    for batch in data.rows(0, data.num_rows, variable) if variable else ():
        for name, column in batch.items():
            values, facts = flatten(column).values, columns[name]
            if facts.field.is_ragged:
                facts.values += len(values)
            else:
                facts.values += sum(map(len, values))
                facts.widest = max(facts.widest, max(map(len, values), default=0))
                facts.has_nul |= any(b"\0" in value for value in values)
    return Table(columns, lambda: data.rows(0, data.num_rows, schema))


def _token_table(data: Stored) -> Table:
    manifest, totals = data.manifest, data.manifest.totals()
    narrowest = "uint16" if (manifest.vocab_size or 2**31) <= 2**16 else "uint32"
    dtype = manifest.recipe.get("options", {}).get("dtype", narrowest)  # That of imported files.
    marked = {MASK_COLUMN: TARGET} if manifest.has_mask else {}
    marked |= {"is_padding": PADDING} if manifest.is_packed else {}

    def batches() -> Iterator[Columns]:
        position = 0
        for batch in stored_tokens(data, None, 0, data.num_rows):
            starts = batch.starts.astype(np.int64) + position
            flags = {name: np.asarray(batch.marks == mark) for name, mark in marked.items()}
            yield {TOKEN_KEY: batch.ids.astype(dtype), STARTS_KEY: starts, **flags}
            position += len(batch.ids)

    columns = {
        TOKEN_KEY: ColumnFacts(Field(dtype), totals["num_tokens"]),
        STARTS_KEY: ColumnFacts(Field("int64"), totals["num_documents"]),
        **dict.fromkeys(marked, ColumnFacts(Field("bool"), totals["num_tokens"])),
    }
    return Table(columns, batches)
