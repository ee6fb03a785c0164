"""Row parts, and the shards cut from them.

A part holds finished records, followed by a table of their sizes, and then by any origins.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tfshards._build.parts import PartContext, PartRange, read_into
from tfshards._build.receipts import Receipt
from tfshards._build.workspace import OpenShard, digest
from tfshards._flow.batch import Batch
from tfshards._flow.encoded import records_of
from tfshards._format.columns import splits_of
from tfshards._format.framing import Records
from tfshards._format.origins import Origins
from tfshards._format.origins_file import PAGE_ROWS
from tfshards._format.schema import Schema
from tfshards._format.shard import SummingFile
from tfshards._sinks import field_index
from tfshards._storage import storage

_PART_BYTES = 1 << 26
_PART_ROWS = 1 << 19  # This bounds the memory of a part's table, however small the rows are.
_COPIED_BYTES = 1 << 20


class RowPartWriter:
    def __init__(self, schema: Schema, has_origins: bool, file: SummingFile) -> None:
        self._schema, self._has_origins, self._file = schema, has_origins, file
        self._sizes, self._origins, self._rows = [np.zeros(0, np.int64)], list[Origins](), 0

    def add(self, batch: Batch) -> None:
        if batch.count:
            records = records_of(batch, self._schema)
            self._file.write(records.data)
            self._sizes.append(records.sizes)
            self._rows += batch.count
            if self._has_origins:
                self._origins.append(batch.origins)

    @property
    def is_full(self) -> bool:
        return self._file.size >= _PART_BYTES or self._rows >= _PART_ROWS

    def finish(self) -> tuple[int, ...]:
        data_bytes = self._file.size
        self._file.write(np.concatenate(self._sizes).astype("<i8").tobytes())
        self._file.write(Origins.joined(self._origins).to_bytes())
        return self._rows, data_bytes


@dataclasses.dataclass(frozen=True)
class WriteRowShard:
    """The step that writes one row shard from ranges of parts."""

    number: int
    name: str
    ranges: list[PartRange]
    schema: Schema
    indexed: list[str]
    origins_root: str | None

    def run(self, context: PartContext) -> Receipt:
        workspace, origins = context.workspace, (self.origins_root, PAGE_ROWS)
        with (
            workspace.create_shard(self.number, self.name, 1, digest(self), *origins) as shard,
            field_index.noting(workspace, self.number, self.schema, self.indexed) as note,
        ):
            for each in self.ranges:
                for records in _copied(workspace.part_url(each.part.name), each, shard):
                    shard.writer.write(records)
                    note(records)
        return shard.receipt


def _copied(url: str, part_range: PartRange, shard: OpenShard) -> Iterator[Records]:
    """Gives the shard the origins of a range of rows, and yields their records."""
    part, start, stop = part_range
    with storage.reporting(url), storage.open_file(url) as file:
        table = read_into(file, url, part.data_bytes, np.empty(part.size - part.data_bytes, "u1"))
        splits = splits_of(sizes := table[: 8 * stop].view("<i8"))
        if shard.origins:
            origins = Origins.from_bytes(table[8 * part.items :].data)
            shard.add_origins(origins.between(start, stop).shifted(*part.shift))
        cuts = np.searchsorted(splits, np.arange(splits[start], splits[stop], _COPIED_BYTES))
        for first, after in itertools.pairwise(np.unique(np.append(cuts, stop)).tolist()):
            data = np.empty(splits[after] - splits[first], np.uint8)
            yield Records(read_into(file, url, int(splits[first]), data).data, sizes[first:after])
