"""Token parts, and the shards cut from them.

A part holds raw ids, followed by a table. The table has, in order: the number of documents, the
number of marks, the positions at which documents start, the marks (a loss mask, with one byte for
each token), and the documents' side data (their origins and kept fields).
"""

import dataclasses
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from tfshards._build.parts import Part, PartContext, PartRange, read_into
from tfshards._build.receipts import Receipt
from tfshards._build.workspace import digest
from tfshards._format import layout
from tfshards._format.columns import Ragged
from tfshards._format.encode import encode_records
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import MARK_OF_KEY, PADDING_KEY, TARGETS_KEY, spans_of
from tfshards._format.origins import OriginsWriter
from tfshards._format.schema import Schema
from tfshards._format.shard import ShardWriter, SummingFile
from tfshards._format.sides import Sides
from tfshards._sources.source import Tokens
from tfshards._storage import storage

# This limit and the next bound the memory of a part's table, however long a task is.
_PART_TOKENS = 1 << 23
_TABLE_BYTES = 1 << 23
_DOCUMENT_BYTES = 32
_BATCH_TOKENS = 1 << 19  # The number of tokens that are encoded as records at once.
_BATCH_RECORDS = 1 << 12


class TokenPartWriter:
    def __init__(self, dtype: np.dtype, file: SummingFile) -> None:
        self._dtype, self._file = dtype, file
        self._tokens = self._largest = self._next_row = self._table_bytes = 0
        self._starts, self._marks = list[np.ndarray](), list[np.ndarray]()
        self._sides = list[Sides]()

    def add(self, batch: Tokens) -> None:
        ids = np.ascontiguousarray(batch.ids, self._dtype)
        self._file.write(ids.view(np.uint8).data)
        self._starts.append(batch.starts.astype("<i8") + self._tokens)
        if batch.sides is not None:
            self._sides.append(batch.sides)
            self._table_bytes += len(batch.sides.kept.values) + batch.sides.size * _DOCUMENT_BYTES
        if batch.marks is not None:
            self._marks.append(batch.marks)
        self._tokens += len(ids)
        self._largest = max(self._largest, int(ids.max(initial=0)))
        self._next_row = batch.next_row or self._next_row

    @property
    def is_full(self) -> bool:
        return self._tokens >= _PART_TOKENS or self._table_bytes >= _TABLE_BYTES

    def finish(self) -> tuple[int, ...]:
        counts = [sum(map(len, self._starts)), sum(map(len, self._marks))]
        self._file.write(np.concatenate([counts, *self._starts], dtype="<i8").tobytes())
        self._file.write(b"".join(each.tobytes() for each in self._marks))
        self._file.write(Sides.joined(self._sides).to_bytes())
        return self._tokens, self._tokens * self._dtype.itemsize, self._largest, self._next_row


def _table_of(file: BinaryIO, url: str, part: Part) -> tuple[np.ndarray, np.ndarray, Sides]:
    table = read_into(file, url, part.data_bytes, np.empty(part.size - part.data_bytes, np.uint8))
    documents, marks = table[:16].view("<i8").tolist()
    middle, end = 16 + 8 * documents, 16 + 8 * documents + marks
    sides = Sides.from_bytes(table[end:].data)
    sides = sides if sides.size else Sides.unknown(documents)
    return table[16:middle].view("<i8"), table[middle:end], sides


@dataclasses.dataclass(frozen=True)
class WriteTokenShard:
    """The step that writes one token shard from ranges of parts.

    Attributes:
        first_rows: For each range, the row of the input file at which its task began. It corrects
            the origins of a task that counted rows from its own start.
    """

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

    def run(self, context: PartContext) -> Receipt:
        workspace, origins = context.workspace, None
        name = layout.origins_of(layout.shard_index(self.number))
        with workspace.create_shard(self.number, self.name, 3, digest(self)) as shard:
            if self.origins_root is not None:
                raw = shard.outputs.enter_context(workspace.create_output(name))
                origins = OriginsWriter(SummingFile(raw), self.origins_root)
            for batch in self._batches(context):
                self._write(shard.writer, batch)
                if origins and batch.sides is not None:
                    origins.write(batch.sides)
            if origins:
                shard.files[name] = origins.finish()
        return shard.receipt

    def _batches(self, context: PartContext) -> Iterator[Tokens]:
        """Yields the shard's tokens in batches. Every batch but the last fills whole records."""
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
