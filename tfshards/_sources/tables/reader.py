"""Reads files of records twice: first to survey their columns, and then to yield their rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tfshards._format.columns import Columns, flatten, take_rows
from tfshards._format.schema import Field, Schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.holdout import field_keys, row_keys
from tfshards._sources.records.batches import Arrow, Batch, End
from tfshards._sources.records.options import Reading
from tfshards._sources.records.streams import KnownFile, Span
from tfshards._sources.records.tasks import Splitter, total_size
from tfshards._sources.source import Source
from tfshards._sources.tables import arrow_leaves, survey
from tfshards._sources.tables.columns import columns_of
from tfshards._sources.tables.leaves import Leaves
from tfshards._sources.tables.options import TableOptions
from tfshards._sources.tables.survey import Survey
from tfshards._sources.text.encoder import FramedEncoder

_Named = tuple[str, Batch]  # A batch, with the name of its file.


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Reads tables, once for their schema and once for their rows.

    Attributes:
        records: Yields the batches of records in a span of a file.
        encoder: Turns the columns named in `options.tokenize` into ids.
    """

    options: TableOptions
    records: Callable[[BinaryIO, Span, Reading], Iterator[Batch]]
    encoder: FramedEncoder | None = None

    def surveys(self, files: Sequence[KnownFile], *, driver_reads: bool) -> Source[Survey]:
        splitter = Splitter(self.options, self._telling_batches, _size_of)
        tasks = splitter.tasks(files, driver_reads=driver_reads)
        return Source(tasks, splitter.items, total_size(files)).mapped(self._survey, None)

    def _telling_batches(self, raw: BinaryIO, span: Span, _: Skipped) -> Iterator[_Named]:
        """Yields the batches that the survey needs to see.

        For Arrow and Parquet, the first, empty batch is enough, since it has the types. The rows
        are needed only to find the lengths of lists within lists.
        """
        for name, batch in self._read_span(raw, span, Skipped()):
            yield name, batch
            if isinstance(batch, Arrow) and not len(batch):
                leaves = self._leaves(name, batch).found.values()
                if all(axis.fixed is not None for leaf in leaves for axis in leaf.place.axes[1:]):
                    return

    def _survey(self, item: _Named) -> Survey:
        return {name: survey.tags_of(leaf) for name, leaf in self._leaves(*item).found.items()}

    def _read_span(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[_Named]:
        options = self.options
        if options.columns:  # The key need not be among them.
            options = dataclasses.replace(options, columns=options.columns + options.holdout.fields)
        reading = Reading(span.known.file.name, options, skipped)
        batches = self.records(raw, span, reading)
        return ((reading.name, batch) for batch in batches if not isinstance(batch, End))

    def _leaves(self, name: str, batch: Batch) -> Leaves:
        leaves = Leaves(self.options)
        if isinstance(batch, Arrow):
            arrow_leaves.add_table(leaves, batch.table, name)
        else:
            leaves.add_batch(batch)
        return leaves

    @property
    def splitter(self) -> Splitter[_Named]:
        return Splitter(self.options, self._read_span, _size_of)

    def rows(
        self, files: Sequence[KnownFile], schema: Schema, skipped: Skipped, *, driver_reads: bool
    ) -> tuple[Source[Columns], Schema]:
        """Returns the source of rows, and the table's `schema` as it is after tokenizing."""
        tasks = self.splitter.tasks(files, driver_reads=driver_reads)
        source = Source(tasks, _Rows(self, schema), total_size(files), skipped=skipped)
        return source, schema | dict.fromkeys(self.options.tokenize, Field("int32", (-1,)))

    def columns(self, batch: Batch, schema: Schema, reading: Reading) -> Columns | None:
        """Returns the columns of a batch's good rows in the chosen split, or else None."""
        while len(batch):
            leaves = self._leaves(reading.name, batch)
            columns = columns_of(leaves, schema, len(batch))
            if not leaves.holes:
                break
            first = min(leaves.holes)
            reading.reject(leaves.holes[first], batch.place(first), len(leaves.holes))
            batch = batch.without(leaves.holes)
        else:
            return None
        if holdout := self.options.holdout:
            keys: Sequence[bytes | memoryview] = field_keys(batch, holdout.fields, reading)
            keys = keys or row_keys(columns, self.options.whole_row(schema))
            wanted = np.flatnonzero(holdout.wanted(keys, reading.skipped, "row"))
            if not len(wanted):
                return None
            columns = {name: take_rows(column, wanted) for name, column in columns.items()}
        for name in self.options.tokenize:
            assert self.encoder is not None
            columns[name] = self.encoder.encode(
                [text.decode() for text in flatten(columns[name]).values], reading.skipped
            )
        return columns


@dataclasses.dataclass(frozen=True)
class _Rows:
    reader: TableReader
    schema: Schema

    def __call__(self, work: Any, skipped: Skipped) -> Iterator[Columns]:
        for name, batch in self.reader.splitter.items(work, skipped):
            reading = Reading(name, self.reader.options, skipped)
            if columns := self.reader.columns(batch, self.schema, reading):
                yield columns


def _size_of(item: _Named) -> int:
    return item[1].size
