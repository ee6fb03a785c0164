"""Writes a row dataset. Each part holds finished records, followed by a table of their sizes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._build import field_index, shuffle
from tfshards._build.job import Job
from tfshards._build.options import RowOptions
from tfshards._build.parts import Part, PartContext, PartRange, read_into
from tfshards._build.receipts import Receipt, Receipts
from tfshards._build.schedule import write_parts
from tfshards._build.workspace import Workspace, digest
from tfshards._format import framing, layout
from tfshards._format.columns import Columns, splits_of
from tfshards._format.dataset import Dataset
from tfshards._format.encode import encode_records
from tfshards._format.framing import Records
from tfshards._format.manifest import Manifest, Shard
from tfshards._format.schema import STRINGS, Schema, as_stored, numpy_dtype
from tfshards._format.shard import SummingFile
from tfshards._sources.source import Source
from tfshards._storage import storage

SHARD_BYTES = 256_000_000
_PART_BYTES = 1 << 26
_COPIED_BYTES = 1 << 20

# A source may give records that are already in the stored form.
RowBatch = Columns | Records


def write_rows(
    job: Job,
    source: Source[RowBatch],
    schema: Schema,
    *,
    places: np.ndarray | None = None,
    shard_rows: Sequence[int] | None = None,
    tokenizer: dict[str, Any] | None = None,
    class_names: dict[str, list[str]] | None = None,
    noun: str | None = None,
) -> Dataset:
    """Writes a source's rows, in even shards, shuffled if the job has a seed.

    Args:
        job: Where and how to write. Its options are `RowOptions`.
        source: The rows, which fit `schema`.
        schema: The fields. How they are stored follows from the options.
        places: Instead of a seed, the place in the output of each row of the source.
        shard_rows: Instead of even shards, the number of rows in each shard.
        tokenizer: What the manifest says of the tokenizer, if some fields hold its ids.
        class_names: The names of the classes, for each field whose numbers stand for classes.
        noun: What to call a row, if an empty result should be checked with `Skipped.check_result`.
    """
    options = job.options
    assert isinstance(options, RowOptions)
    stored = {name: as_stored(field, options.store_as) for name, field in schema.items()}
    indexed = list(options.index_fields or ())
    if job.base:
        job.base.check_schema(stored)
        indexed = job.base.manifest.index_fields
    field_index.check_index_fields(indexed, stored)
    plan = _RowPlan(options.num_shards, shard_rows, stored, indexed, job.first_shard)
    empty = Manifest(
        "rows", stored, [], tokenizer=tokenizer, index_fields=indexed, class_names=class_names or {}
    )
    placing = options.seed if places is None else places
    return job.run(RowWriter(job, source, plan, empty, placing, noun), source.total_weight)


@dataclasses.dataclass(frozen=True)
class RowWriter:
    """Runs the steps that write a row dataset.

    Attributes:
        empty: The dataset's manifest, still without the shards and other results of writing.
    """

    job: Job
    source: Source[RowBatch]
    plan: "_RowPlan"
    empty: Manifest
    placing: shuffle.Placing | None
    noun: str | None

    def write(self, workspace: Workspace, receipts: Receipts) -> Manifest:
        schema, skipped = self.empty.schema, self.source.skipped
        records = self.source.mapped(functools.partial(_encoded, schema), schema)
        if self.placing is not None:
            records = shuffle.shuffled(self.job, records, self.placing, workspace, receipts)
        if (count := records.num_rows) is not None:
            self.plan.expect(count, records.num_bytes or _known_bytes(schema, count))
        context = PartContext(workspace, records.read, RowPartWriter)
        _, shards, files = write_parts(self.job, records, context, receipts, self.plan)
        if self.noun:
            skipped.check_result(sum(shard.records for shard in shards), self.noun)
        if self.empty.index_fields:
            files |= self._write_field_index(shards, workspace)
        return dataclasses.replace(self.empty, shards=shards, files=files, **skipped.report())

    def _write_field_index(self, shards: list[Shard], workspace: Workspace) -> dict[str, Any]:
        earlier = self.job.base.manifest.shards if self.job.base else []
        firsts = splits_of([shard.records for shard in earlier + shards])[:-1].tolist()
        step = field_index.BuildFieldIndex(
            [self.empty.schema[name] for name in self.empty.index_fields],
            list(enumerate(firsts))[len(earlier) :],
            layout.field_index(self.job.part),
        )
        return {step.name: self.job.runner.run_one(step, workspace)}


def shard_sizes(num_rows: int, num_shards: int) -> list[int]:
    """Splits rows as evenly as possible, larger shards first.

    >>> shard_sizes(7, 3)
    [3, 2, 2]
    """
    return [num_rows // num_shards + (n < num_rows % num_shards) for n in range(num_shards)]


def _encoded(schema: Schema, batch: RowBatch) -> Records:
    return batch if isinstance(batch, Records) else encode_records(batch, schema)


def _known_bytes(schema: Schema, rows: int) -> int | None:
    """Estimates the bytes of `rows` records, or returns None if that depends much on values."""
    certain, doubtful = framing.FRAMING_BYTES, 0
    for name, field in schema.items():
        if field.is_ragged or field.dtype in STRINGS:
            return None
        certain += len(name) + 12
        if field.stored_as == "int64_list":
            doubtful += 3 * field.size
        else:
            certain += field.size * numpy_dtype(field.dtype).itemsize
    return rows * (certain + doubtful) if 10 * doubtful < certain else None


class _RowPlan:
    def __init__(
        self,
        num_shards: int | None,
        sizes: Sequence[int] | None,
        schema: Schema,
        indexed: list[str],
        first_shard: int,
    ) -> None:
        self._schema, self._indexed, self._first_shard = schema, indexed, first_shard
        self._num_shards, self._sizes = num_shards, sizes

    def expect(self, rows: int, size: int | None) -> None:
        if self._sizes is None and (self._num_shards or size is not None):
            count = self._num_shards or max(min(-(-(size or 0) // SHARD_BYTES), rows), 1)
            self._sizes = shard_sizes(rows, count)

    def size(self, number: int) -> int | None:
        return self._sizes[number] if self._sizes and number < len(self._sizes) else None

    def finish(self, parts: list[Part]) -> None:
        rows = sum(part.items for part in parts)
        self.expect(rows, sum(part.data_bytes for part in parts))
        if rows != (expected := sum(self._sizes or ())):
            raise InputError(
                f"The input had {expected:,} rows and now has {rows:,}. Run the command again."
            )

    def step(self, number: int, ranges: list[PartRange]) -> "WriteRowShard":
        name = layout.row_shard(number, self._first_shard + len(self._sizes or ()))
        return WriteRowShard(number, name, ranges, self._schema, self._indexed)


class RowPartWriter:
    def __init__(self, file: SummingFile) -> None:
        self._file, self._sizes = file, list[np.ndarray]()

    def add(self, batch: Records) -> None:
        self._file.write(batch.data)
        self._sizes.append(batch.sizes)

    @property
    def is_full(self) -> bool:
        return self._file.size >= _PART_BYTES

    def finish(self) -> tuple[int, ...]:
        table, data_bytes = np.concatenate(self._sizes).astype("<i8"), self._file.size
        self._file.write(table.tobytes())
        return len(table), data_bytes


@dataclasses.dataclass(frozen=True)
class WriteRowShard:
    number: int
    name: str
    ranges: list[PartRange]
    schema: Schema
    indexed: list[str]

    def run(self, context: PartContext) -> Receipt:
        workspace = context.workspace
        with (
            workspace.create_shard(self.number, self.name, 1, digest(self)) as shard,
            field_index.noting(workspace, self.number, self.schema, self.indexed) as note,
        ):
            for each in self.ranges:
                for records in _records(workspace, each):
                    shard.writer.write(records)
                    note(records)
        return shard.receipt


def _records(workspace: Workspace, part_range: PartRange) -> Iterator[Records]:
    part, start, stop = part_range
    url = workspace.part_url(part.name)
    with storage.reporting(url), storage.open_file(url) as file:
        sizes = read_into(file, url, part.data_bytes, np.empty(stop, "<i8"))
        splits = splits_of(sizes)
        cuts = np.searchsorted(splits, np.arange(splits[start], splits[stop], _COPIED_BYTES))
        for first, after in itertools.pairwise(np.unique(np.append(cuts, stop)).tolist()):
            data = np.empty(splits[after] - splits[first], np.uint8)
            yield Records(read_into(file, url, int(splits[first]), data).data, sizes[first:after])
