"""Rows that are records already, and so can be copied without being decoded."""

import dataclasses
from typing import Any

import numpy as np

from tfshards._flow.batch import Batch, Table
from tfshards._format import framing
from tfshards._format.columns import Columns, Ragged, splits_of, take_rows
from tfshards._format.decode import decode_records
from tfshards._format.encode import encode_records
from tfshards._format.framing import Records
from tfshards._format.schema import Schema


@dataclasses.dataclass(frozen=True)
class Encoded(Table):
    """Framed records of `schema`, from the file `url`. `payloads` spares checking them again."""

    records: Records
    schema: Schema
    url: str = ""
    payloads: list[memoryview] | None = None

    def decoded(self, schema: Schema) -> Columns:
        payloads = self.payloads or framing.unframe(bytes(self.records.data), self.url, 0)
        return decode_records(payloads, {name: self.schema[name] for name in schema}, self.url)

    def column(self, name: str) -> Any:
        return self.decoded({name: self.schema[name]})[name]

    def take(self, indexes: list[int]) -> "Encoded":
        data, sizes = self.records
        framed = Ragged(np.frombuffer(data, "u1"), splits_of(sizes))
        taken: Any = take_rows(framed, np.array(indexes))
        return Encoded(Records(taken.values.data, sizes[indexes]), self.schema, self.url)


def columns_of(batch: Batch, schema: Schema) -> Columns:
    """Returns some fields of a batch of rows."""
    if isinstance(batch.columns, Encoded):
        return batch.columns.decoded(schema)
    return {name: batch.columns[name] for name in schema}


def records_of(batch: Batch, schema: Schema) -> Records:
    """Returns a batch of rows as the records of a schema."""
    if isinstance(batch.columns, Encoded) and batch.columns.schema == schema:
        return batch.columns.records
    return encode_records(columns_of(batch, schema), schema)
