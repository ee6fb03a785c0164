"""The sink that writes rows as shards of even sizes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tfshards._base.errors import InputError, as_names
from tfshards._build.appending import Appending
from tfshards._build.dataset_sink import DatasetSink
from tfshards._build.job import Job
from tfshards._build.options import RowOptions
from tfshards._build.parts import Part, PartRange
from tfshards._build.schedule import write_parts
from tfshards._build.settings import Settings
from tfshards._flow.flow import Flow
from tfshards._format import framing, layout
from tfshards._format.columns import splits_of
from tfshards._format.field_index import check_index_fields
from tfshards._format.manifest import Manifest, Shard
from tfshards._format.schema import STRINGS, Schema, as_stored, numpy_dtype
from tfshards._sinks import field_index
from tfshards._sinks.row_steps import RowPartWriter, WriteRowShard
from tfshards._storage import storage

SHARD_BYTES = 256_000_000


class RowShards(DatasetSink):
    """Writes a row dataset. `shard_rows` gives each shard's size, in place of even ones."""

    def __init__(
        self,
        out_dir: storage.PathLike,
        options: RowOptions,
        shard_rows: Sequence[int] | None = None,
    ) -> None:
        super().__init__(out_dir)
        self._options, self._shard_rows = options, shard_rows
        self._indexed = list(options.index_fields or ())
        lasting = {"store_as": options.store_as}
        self.settings = Settings(lasting=lasting, options={"num_shards": options.num_shards})

    def check_append(self, appending: Appending) -> None:
        earlier = appending.manifest.index_fields
        if self._indexed and set(self._indexed) != set(earlier):
            appending.refuse(f"its index_fields are {earlier}, and not {self._indexed}")

    def prepare(self, flow: Flow, job: Job) -> None:
        if self._options.index_fields is None and not job.earlier:
            self._indexed = as_names("index_fields", flow.content.index_fields)
        job.declare(Settings(options={"index_fields": self._indexed or None}))
        if flow.content.schema is not None:  # Refuse it now, and not after a shuffle.
            self._checked(flow.content.schema, job)

    def _checked(self, fields: Schema, job: Job) -> tuple[Schema, list[str]]:
        """Returns the fields as they are stored, and those to index."""
        schema = {name: as_stored(field, self._options.store_as) for name, field in fields.items()}
        indexed = job.earlier.index_fields if job.earlier else self._indexed
        if job.appending:
            job.appending.check_schema(schema)
        check_index_fields(indexed, schema)
        return schema, indexed

    def write(self, flow: Flow, job: Job) -> Manifest:
        content = flow.content
        schema, indexed = self._checked(content.schema or {}, job)
        step = functools.partial(
            WriteRowShard, schema=schema, indexed=indexed, origins_root=content.origins_root
        )
        plan = _RowPlan(step, job.first_shard, self._options.num_shards, self._shard_rows)
        if (count := flow.num_rows) is not None:
            plan.expect(count, flow.num_bytes or _known_bytes(schema, count))
        new_writer = functools.partial(RowPartWriter, schema, content.origins_root is not None)
        _, shards, files = write_parts(job, flow, new_writer, schema, plan)
        if content.noun:
            job.check_result(sum(shard.records for shard in shards), content.noun)
        if indexed:
            files |= _write_field_index(job, [schema[name] for name in indexed], shards)
        return Manifest(
            "rows",
            schema,
            shards,
            tokenizer=content.tokenizer,
            index_fields=indexed,
            class_names=content.class_names,
            files=files,
        )


def _write_field_index(job: Job, fields: list[Any], shards: list[Shard]) -> dict[str, Any]:
    earlier = job.earlier.shards if job.earlier else []
    firsts = splits_of([shard.records for shard in earlier + shards])[:-1].tolist()
    own = list(enumerate(firsts))[len(earlier) :]
    step = field_index.BuildFieldIndex(fields, own, layout.field_index(job.part))
    return {step.name: job.runner.run_one(step, job.workspace)}


def shard_sizes(num_rows: int, num_shards: int) -> list[int]:
    """Splits rows as evenly as possible, larger shards first.

    >>> shard_sizes(7, 3)
    [3, 2, 2]
    """
    return [num_rows // num_shards + (n < num_rows % num_shards) for n in range(num_shards)]


def _known_bytes(schema: Schema, rows: int) -> int | None:
    """Estimates the bytes of `rows` records, or returns None if that depends much on values."""
    certain, varying = framing.FRAMING_BYTES, 0
    for name, field in schema.items():
        if field.is_ragged or field.dtype in STRINGS:
            return None
        certain += len(name) + 12
        if field.stored_as == "int64_list":
            varying += 3 * field.size
        else:
            certain += field.size * numpy_dtype(field.dtype).itemsize
    return rows * (certain + varying) if 10 * varying < certain else None


@dataclasses.dataclass
class _RowPlan:
    """The `ShardPlan` for rows. `sizes` is None until the number of rows is known."""

    new_step: Callable[[int, str, list[PartRange]], WriteRowShard]
    first_shard: int
    num_shards: int | None
    sizes: Sequence[int] | None

    def expect(self, rows: int, size: int | None) -> None:
        if self.sizes is None and (self.num_shards or size is not None):
            count = self.num_shards or max(min(-(-(size or 0) // SHARD_BYTES), rows), 1)
            self.sizes = shard_sizes(rows, count)

    def size(self, number: int) -> int | None:
        return self.sizes[number] if self.sizes and number < len(self.sizes) else None

    def finish(self, parts: list[Part]) -> None:
        rows = sum(part.items for part in parts)
        self.expect(rows, sum(part.data_bytes for part in parts))
        if rows != (expected := sum(self.sizes or ())):
            raise InputError(
                f"The input had {expected:,} rows and now has {rows:,}. Run the command again."
            )

    def step(self, number: int, ranges: list[PartRange]) -> WriteRowShard:
        name = layout.row_shard(number, self.first_shard + len(self.sizes or ()))
        return self.new_step(number, name, ranges)
