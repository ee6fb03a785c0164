"""Writing a row dataset. A part holds finished records, and its table is their sizes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._build import field_index, shuffle
from tfshards._build.job import Job
from tfshards._build.options import RowOptions
from tfshards._build.parts import Context, Part, PartRange, read_into
from tfshards._build.schedule import write_parts
from tfshards._build.workspace import Receipt, Workspace, digest
from tfshards._format import framing, layout, storage
from tfshards._format.columns import Columns, splits_of
from tfshards._format.dataset import Dataset
from tfshards._format.encode import encode_records
from tfshards._format.framing import Records
from tfshards._format.manifest import Manifest
from tfshards._format.schema import STRINGS, Schema, as_stored, numpy_dtype
from tfshards._format.shard import ShardWriter, SummingFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Source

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
    check: Callable[[int, Skipped], None] | None = None,
) -> Dataset:
    """Writes a source's rows, in even shards, shuffled if the job has a seed.

    Args:
        job: Where and how. Its options are `RowOptions`.
        source: The rows, which fit `schema`.
        schema: The fields. How they are stored follows from the options.
        places: Instead of a seed, where each row of the source goes.
        shard_rows: Instead of even shards, the rows of each.
        tokenizer: What the manifest says of the tokenizer, if some fields hold its ids.
        class_names: Those of the fields whose numbers stand for classes.
        check: Sees the number of rows and what was skipped, and may still refuse the dataset.
    """
    options = job.options
    assert isinstance(options, RowOptions)
    stored = {name: as_stored(field, options.store_as) for name, field in schema.items()}
    indexed = list(options.index_fields or ())
    if job.base:
        job.base.check_schema(stored)
        indexed = job.base.manifest.index_fields
    field_index.check_index_fields(indexed, stored)

    def writer(workspace: Workspace, receipts: dict[str, Receipt]) -> Manifest:
        records = source.mapped(functools.partial(_encoded, stored), stored)
        order = options.seed if places is None else places
        if order is not None:
            records = shuffle.shuffled(job, records, order, workspace, receipts)
        plan = _RowPlan(options.num_shards, shard_rows, stored, indexed, job.first_shard)
        if records.num_rows is not None:
            plan.expect(
                records.num_rows, records.num_bytes or _known_bytes(stored, records.num_rows)
            )
        context = Context(workspace, records.read, _fill_part)
        _, shards, files = write_parts(job, records, context, receipts, plan)
        if check:
            check(sum(shard.records for shard in shards), source.skipped)
        if indexed:
            earlier = job.base.manifest.shards if job.base else []
            firsts = splits_of([shard.records for shard in earlier + shards])[:-1].tolist()
            step = field_index.BuildFieldIndex(
                [stored[name] for name in indexed],
                list(enumerate(firsts))[len(earlier) :],
                layout.field_index(job.part),
            )
            files[step.name] = job.runner.run_one(step, workspace)
        facts = {
            "tokenizer": tokenizer,
            "class_names": class_names or {},
            **source.skipped.report(),
        }
        return Manifest("rows", stored, shards, index_fields=indexed, files=files, **facts)

    return job.run(writer, source.total_weight)


def shard_sizes(num_rows: int, num_shards: int) -> list[int]:
    """Splits rows as evenly as possible, larger shards first.

    >>> shard_sizes(7, 3)
    [3, 2, 2]
    """
    return [num_rows // num_shards + (n < num_rows % num_shards) for n in range(num_shards)]


def _encoded(schema: Schema, batch: RowBatch) -> Records:
    return batch if isinstance(batch, Records) else encode_records(batch, schema)


def _known_bytes(schema: Schema, rows: int) -> int | None:
    """Returns about the bytes of so many records, unless that depends much on their values."""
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


def _fill_part(file: SummingFile, first: Records, rest: Iterator[Records]) -> tuple[int, ...]:
    sizes = []
    batch: Records | None = first
    while batch is not None:
        file.write(batch.data)
        sizes.append(batch.sizes)
        batch = next(rest, None) if file.size < _PART_BYTES else None
    table, data_bytes = np.concatenate(sizes).astype("<i8"), file.size
    file.write(table.tobytes())
    return len(table), data_bytes


@dataclasses.dataclass(frozen=True)
class WriteRowShard:
    number: int
    name: str
    ranges: list[PartRange]
    schema: Schema
    indexed: list[str]

    def run(self, context: Context) -> Receipt:
        def fill(writer: ShardWriter, _: object) -> dict[str, Any]:
            with field_index.noting(
                context.workspace, self.number, self.schema, self.indexed
            ) as note:
                for each in self.ranges:
                    for records in _records(context.workspace, each):
                        writer.write(records)
                        note(records)
            return {}

        return context.workspace.write_shard(self.number, self.name, 1, fill, digest(self))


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
