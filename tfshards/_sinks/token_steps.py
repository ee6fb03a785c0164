"""Token parts, and the shards cut from them.

A part holds raw ids, followed by a table. The table has, in order: the number of documents, the
number of marks, the positions at which documents start, the marks (a loss mask, with one byte for
each token), and the documents' origins.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from tfshards._build.parts import Part, PartContext, PartRange, read_into
from tfshards._build.receipts import Receipt
from tfshards._build.workspace import digest
from tfshards._flow.batch import Batch
from tfshards._flow.tokens import Tokens, joined
from tfshards._format import layout
from tfshards._format.documents import as_records
from tfshards._format.encode import encode_records
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.marks import PADDING_KEY, TARGETS_KEY
from tfshards._format.origins import Origins
from tfshards._format.origins_file import PAGE_DOCUMENTS
from tfshards._format.schema import Schema
from tfshards._format.shard import ShardWriter, SummingFile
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
        self._tokens = self._largest = self._table_bytes = 0
        self._starts, self._marks = list[np.ndarray](), list[np.ndarray]()
        self._origins = list[Origins]()

    def add(self, batch: Batch[Tokens]) -> None:
        tokens, ids = batch.columns, np.ascontiguousarray(batch.columns.ids, self._dtype)
        self._file.write(ids.view(np.uint8).data)
        self._starts.append(tokens.starts.astype("<i8") + self._tokens)
        self._origins.append(batch.origins)
        self._table_bytes += len(batch.origins.kept.values) + batch.count * _DOCUMENT_BYTES
        if tokens.marks is not None:
            self._marks.append(tokens.marks)
        self._tokens += len(ids)
        self._largest = max(self._largest, int(ids.max(initial=0)))

    @property
    def is_full(self) -> bool:
        return self._tokens >= _PART_TOKENS or self._table_bytes >= _TABLE_BYTES

    def finish(self) -> tuple[int, ...]:
        counts = [sum(map(len, self._starts)), sum(map(len, self._marks))]
        self._file.write(np.concatenate([counts, *self._starts], dtype="<i8").tobytes())
        self._file.write(b"".join(each.tobytes() for each in self._marks))
        self._file.write(Origins.joined(self._origins).to_bytes())
        return self._tokens, self._tokens * self._dtype.itemsize, self._largest


def _table_of(file: BinaryIO, url: str, part: Part) -> tuple[np.ndarray, np.ndarray, Origins]:
    table = read_into(file, url, part.data_bytes, np.empty(part.size - part.data_bytes, np.uint8))
    documents, marks = table[:16].view("<i8").tolist()
    middle, end = 16 + 8 * documents, 16 + 8 * documents + marks
    origins = Origins.from_bytes(table[end:].data).shifted(*part.shift)
    return table[16:middle].view("<i8"), table[middle:end], origins


@dataclasses.dataclass(frozen=True)
class WriteTokenShard:
    """The step that writes one token shard from ranges of parts."""

    number: int
    ranges: list[PartRange]
    schema: Schema
    record_tokens: int
    part_dtype: np.dtype
    origins_root: str | None

    @property
    def name(self) -> str:
        return layout.token_shard(self.number)

    def run(self, context: PartContext) -> Receipt:
        origins = self.origins_root, PAGE_DOCUMENTS
        with context.workspace.create_shard(
            self.number, self.name, 3, digest(self), *origins
        ) as shard:
            for batch in self._batches(context):
                self._write(shard.writer, batch.columns)
                shard.add_origins(batch.origins)
        return shard.receipt

    def _batches(self, context: PartContext) -> Iterator[Batch[Tokens]]:
        """Yields the shard's tokens in batches. Every batch but the last fills whole records."""
        records = min(max(_BATCH_TOKENS // self.record_tokens, 1), _BATCH_RECORDS)
        size, filled, pieces = records * self.record_tokens, 0, []
        for part, start, stop in (each for each in self.ranges if each.start < each.stop):
            url = context.workspace.part_url(part.name)
            with storage.reporting(url), storage.open_file(url) as file:
                starts, marks, origins = _table_of(file, url, part)
                while start < stop:
                    end = min(stop, start + size - filled)
                    ids = np.empty(end - start, self.part_dtype)
                    read_into(file, url, start * ids.itemsize, ids)
                    first, last = np.searchsorted(starts, [start, end])
                    own_marks = marks[start:end] if TARGETS_KEY in self.schema else None
                    tokens = Tokens(ids, starts[first:last] - start, own_marks)
                    pieces.append(Batch(tokens, origins.between(first, last)))
                    start, filled = end, filled + len(ids)
                    if filled == size:
                        yield joined(pieces)
                        filled, pieces = 0, []
        if pieces:
            yield joined(pieces)

    def _write(self, writer: ShardWriter, tokens: Tokens) -> None:
        ids, starts, marks = tokens.ids, tokens.starts, tokens.marks
        columns: Any = as_records(ids, starts, marks, self.record_tokens, self.schema)
        for key, count in [(TARGETS_KEY, "targets"), (PADDING_KEY, "padding")]:
            if key in columns:
                writer.marked[count] += int(np.diff(columns[key].values)[::2].sum())
        counts = (np.diff(columns[key].splits) for key in (TOKEN_KEY, STARTS_KEY))
        writer.write(encode_records(columns, self.schema), *counts)
