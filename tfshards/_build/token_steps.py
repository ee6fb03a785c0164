"""Token parts, and the shards cut from them. A part's table is the positions of document starts."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tfshards._build.parts import Context, PartRange, read_into
from tfshards._build.workspace import Receipt, digest
from tfshards._format import layout, storage
from tfshards._format.columns import Ragged
from tfshards._format.encode import encode_records
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.schema import Schema
from tfshards._format.shard import ShardWriter, SummingFile
from tfshards._sources.source import Tokens

_PART_TOKENS = 1 << 23  # Bounds the document starts in memory, however long a task is.
_BATCH_TOKENS = 1 << 19  # Encoded at once.
_BATCH_RECORDS = 1 << 12


def fill_part(
    dtype: np.dtype, file: SummingFile, first: Tokens, rest: Iterator[Tokens]
) -> tuple[int, ...]:
    tokens, largest, starts = 0, 0, []
    batch: Tokens | None = first
    while batch is not None:
        ids = np.ascontiguousarray(batch.ids, dtype)
        file.write(ids.view(np.uint8).data)
        starts.append(batch.starts.astype("<i8") + tokens)
        tokens, largest = tokens + len(ids), max(largest, int(ids.max(initial=0)))
        batch = next(rest, None) if tokens < _PART_TOKENS else None
    file.write(np.concatenate(starts).tobytes())
    return tokens, tokens * dtype.itemsize, largest


@dataclasses.dataclass(frozen=True)
class WriteTokenShard:
    number: int
    ranges: list[PartRange]
    schema: Schema
    record_tokens: int
    part_dtype: np.dtype

    @property
    def name(self) -> str:
        return layout.token_shard(self.number)

    def run(self, context: Context) -> Receipt:
        def fill(writer: ShardWriter) -> None:
            for batch in self._batches(context):
                self._write(writer, batch)

        return context.workspace.write_shard(self.number, self.name, 3, fill, digest(self))

    def _batches(self, context: Context) -> Iterator[Tokens]:
        """Yields the shard's tokens in batches of whole records, but for the last."""
        records = min(max(_BATCH_TOKENS // self.record_tokens, 1), _BATCH_RECORDS)
        size = min(
            records * self.record_tokens, sum(each.stop - each.start for each in self.ranges)
        )
        ids, filled, starts = np.empty(size, self.part_dtype), 0, []
        for part, position, stop in self.ranges:
            url = context.workspace.part_url(part.name)
            with storage.reporting(url), storage.open_file(url) as file:
                table = np.empty((part.size - part.data_bytes) // 8, "<i8")
                read_into(file, url, part.data_bytes, table)
                while position < stop:
                    count = min(stop - position, size - filled)
                    read_into(file, url, position * ids.itemsize, ids[filled : filled + count])
                    first, last = np.searchsorted(table, [position, position + count])
                    starts.append(table[first:last] + (filled - position))
                    position, filled = position + count, filled + count
                    if filled == size:
                        yield Tokens(ids, np.concatenate(starts))
                        filled, starts = 0, []
        if filled:
            yield Tokens(ids[:filled], np.concatenate(starts))

    def _write(self, writer: ShardWriter, batch: Tokens) -> None:
        splits = np.append(np.arange(0, len(batch.ids), self.record_tokens), len(batch.ids))
        start_splits = np.searchsorted(batch.starts, splits)
        columns = {
            TOKEN_KEY: Ragged(batch.ids, splits),
            STARTS_KEY: Ragged(batch.starts % self.record_tokens, start_splits),
        }
        writer.write(
            encode_records(dict(columns), self.schema), np.diff(splits), np.diff(start_splits)
        )
