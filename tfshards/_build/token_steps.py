"""Token parts, and the shards cut from them.

A part's table is the numbers of its documents and of its marks, the positions of the documents'
starts, the marks, and the documents' side data.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from tfshards._build.parts import Context, Part, PartRange, read_into
from tfshards._build.workspace import Receipt, digest
from tfshards._format import layout, storage
from tfshards._format.columns import Ragged
from tfshards._format.encode import encode_records
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import MARK_OF_KEY, PADDING_KEY, TARGETS_KEY, spans_of
from tfshards._format.origins import OriginsWriter
from tfshards._format.schema import Schema
from tfshards._format.shard import ShardWriter, SummingFile
from tfshards._format.sides import Sides
from tfshards._sources.source import Tokens

_PART_TOKENS = 1 << 23  # These two bound the table in memory, however long a task is.
_TABLE_BYTES = 1 << 23
_DOCUMENT_BYTES = 32
_BATCH_TOKENS = 1 << 19  # Encoded at once.
_BATCH_RECORDS = 1 << 12


def fill_part(
    dtype: np.dtype, file: SummingFile, first: Tokens, rest: Iterator[Tokens]
) -> tuple[int, ...]:
    tokens = largest = next_row = held = 0
    starts, sides, marks = [], [], []
    batch: Tokens | None = first
    while batch is not None:
        ids = np.ascontiguousarray(batch.ids, dtype)
        file.write(ids.view(np.uint8).data)
        starts.append(batch.starts.astype("<i8") + tokens)
        if batch.sides is not None:
            sides.append(batch.sides)
            held += len(batch.sides.kept.values) + batch.sides.size * _DOCUMENT_BYTES
        if batch.marks is not None:
            marks.append(batch.marks)
        tokens, largest = tokens + len(ids), max(largest, int(ids.max(initial=0)))
        next_row = batch.next_row or next_row
        batch = next(rest, None) if tokens < _PART_TOKENS and held < _TABLE_BYTES else None
    counts = [sum(map(len, starts)), sum(map(len, marks))]
    file.write(np.concatenate([counts, *starts], dtype="<i8").tobytes())
    file.write(b"".join(each.tobytes() for each in marks))
    file.write(Sides.joined(sides).to_bytes())
    return tokens, tokens * dtype.itemsize, largest, next_row


def _table_of(file: BinaryIO, url: str, part: Part) -> tuple[np.ndarray, np.ndarray, Sides]:
    table = read_into(file, url, part.data_bytes, np.empty(part.size - part.data_bytes, np.uint8))
    documents, marks = table[:16].view("<i8").tolist()
    middle, end = 16 + 8 * documents, 16 + 8 * documents + marks
    sides = Sides.from_bytes(table[end:].data)
    sides = sides if sides.size else Sides.unknown(documents)
    return table[16:middle].view("<i8"), table[middle:end], sides


@dataclasses.dataclass(frozen=True)
class WriteTokenShard:
    """`first_rows` has, for each range, the true number of the row that its task began with."""

    number: int
    ranges: list[PartRange]
    first_rows: list[int]
    schema: Schema
    record_tokens: int
    part_dtype: np.dtype
    origins_root: str | None

    @property
    def name(self) -> str:
        return layout.token_shard(self.number)

    def run(self, context: Context) -> Receipt:
        name, root = layout.origins_of(layout.shard_index(self.number)), self.origins_root

        def fill(writer: ShardWriter, files: contextlib.ExitStack) -> dict[str, Any]:
            origins = None
            if root is not None:
                raw = files.enter_context(context.workspace.create_output(name))
                origins = OriginsWriter(SummingFile(raw), root)
            for batch in self._batches(context):
                self._write(writer, batch)
                if origins and batch.sides is not None:
                    origins.write(batch.sides)
            return {name: origins.finish()} if origins else {}

        return context.workspace.write_shard(self.number, self.name, 3, fill, digest(self))

    def _batches(self, context: Context) -> Iterator[Tokens]:
        """Yields the shard's tokens in batches of whole records, but for the last."""
        records = min(max(_BATCH_TOKENS // self.record_tokens, 1), _BATCH_RECORDS)
        size = min(
            records * self.record_tokens, sum(each.stop - each.start for each in self.ranges)
        )
        ids, filled, starts, sides = np.empty(size, self.part_dtype), 0, [], []
        marks = np.empty(size, np.uint8) if TARGETS_KEY in self.schema else None
        for (part, position, stop), first_row in zip(self.ranges, self.first_rows, strict=True):
            if position == stop:
                continue
            url = context.workspace.part_url(part.name)
            with storage.reporting(url), storage.open_file(url) as file:
                table, all_marks, all_sides = _table_of(file, url, part)
                while position < stop:
                    count = min(stop - position, size - filled)
                    read_into(file, url, position * ids.itemsize, ids[filled : filled + count])
                    if marks is not None:
                        marks[filled : filled + count] = all_marks[position : position + count]
                    first, last = np.searchsorted(table, [position, position + count])
                    starts.append(table[first:last] + (filled - position))
                    sides.append(all_sides.between(first, last).counted_from(first_row))
                    position, filled = position + count, filled + count
                    if filled == size:
                        yield Tokens(ids, np.concatenate(starts), Sides.joined(sides), marks=marks)
                        filled, starts, sides = 0, [], []
        if filled:
            whole = Tokens(ids, np.concatenate(starts), Sides.joined(sides), marks=marks)
            yield whole.between(0, filled)

    def _write(self, writer: ShardWriter, batch: Tokens) -> None:
        splits = np.append(np.arange(0, len(batch.ids), self.record_tokens), len(batch.ids))
        start_splits = np.searchsorted(batch.starts, splits)
        columns = {
            TOKEN_KEY: Ragged(batch.ids, splits),
            STARTS_KEY: Ragged(batch.starts % self.record_tokens, start_splits),
        }
        for key, count in [(TARGETS_KEY, "targets"), (PADDING_KEY, "padding")]:
            if key in self.schema and batch.marks is not None:
                columns[key] = spans_of(is_inside := batch.marks == MARK_OF_KEY[key], splits)
                writer.marked[count] += int(np.count_nonzero(is_inside))
        writer.write(
            encode_records(dict(columns), self.schema), np.diff(splits), np.diff(start_splits)
        )
