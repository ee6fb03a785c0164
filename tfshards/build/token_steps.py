"""The two steps of writing tokens: a task's ids go to parts, and parts are cut into shards.

A shard holds a fixed number of tokens, so where it starts depends on the counts of all earlier
tasks. Parts let every task run before that is known, and keep the data away from the driver.
A part is a task's ids, and then the positions of its document starts as int64.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfshards.build.workspace import Receipt, Workspace
from tfshards.errors import StorageError
from tfshards.format import framing, layout, storage
from tfshards.format.columns import Ragged
from tfshards.format.encode import encode_records
from tfshards.format.manifest import STARTS_KEY, TOKEN_KEY, Shard
from tfshards.format.schema import Schema
from tfshards.format.shard import ShardWriter, checksum_text
from tfshards.sources.source import Skipped, Task, Tokens

_PART_TOKENS = 1 << 23  # Bounds the document starts in memory, however long a task is.
_BATCH_TOKENS = 1 << 19  # Encoded at once.
_BATCH_RECORDS = 1 << 12


@dataclasses.dataclass(frozen=True)
class Context:
    workspace: Workspace
    read: Callable[[Any, Skipped], Iterator[Tokens]]
    schema: Schema
    record_tokens: int
    part_dtype: np.dtype


class Part(NamedTuple):
    name: str
    tokens: int
    documents: int
    crc32c: str


class PartRange(NamedTuple):
    part: Part
    start: int
    stop: int


def task_key(number: int) -> str:
    return f"task-{number}"


@dataclasses.dataclass(frozen=True)
class WriteParts:
    number: int
    task: Task

    @property
    def name(self) -> str:
        return self.task.name

    def run(self, context: Context) -> Receipt:
        skipped = Skipped()
        batches = context.read(self.task.work, skipped)
        parts: list[Part] = []
        for first in batches:
            parts.append(_write_part(context, f"{self.number}-{len(parts)}", first, batches))
        receipt = {
            "parts": parts,
            "weight": self.task.weight,
            "skipped": dict(skipped.counts),
            "examples": skipped.examples,
        }
        context.workspace.save_receipt(task_key(self.number), receipt)
        return receipt


def _write_part(context: Context, name: str, first: Tokens, rest: Iterator[Tokens]) -> Part:
    tokens, crc, starts = 0, 0, []
    batch: Tokens | None = first
    with context.workspace.create_part(name) as file:
        while batch is not None:
            data = np.ascontiguousarray(batch.ids, context.part_dtype).view(np.uint8).data
            file.write(data)
            crc = framing.crc32c(data, crc)
            starts.append(batch.starts.astype("<i8") + tokens)
            tokens += len(batch.ids)
            batch = next(rest, None) if tokens < _PART_TOKENS else None
        positions = np.concatenate(starts).tobytes()
        file.write(positions)
    return Part(name, tokens, len(positions) // 8, checksum_text(framing.crc32c(positions, crc)))


@dataclasses.dataclass(frozen=True)
class WriteShard:
    number: int
    ranges: list[PartRange]

    @property
    def name(self) -> str:
        return layout.token_shard(self.number)

    def run(self, context: Context) -> Shard:
        def fill(writer: ShardWriter) -> None:
            for batch in _record_batches(context, self.ranges):
                _write_records(writer, batch, context)

        return context.workspace.write_shard(self.number, self.name, 3, fill)


def _record_batches(context: Context, ranges: list[PartRange]) -> Iterator[Tokens]:
    """Yields the ranges' tokens in batches of whole records, but for the last."""
    records = min(max(_BATCH_TOKENS // context.record_tokens, 1), _BATCH_RECORDS)
    size = min(records * context.record_tokens, sum(each.stop - each.start for each in ranges))
    ids, filled, starts = np.empty(size, context.part_dtype), 0, []
    for part, position, stop in ranges:
        url = context.workspace.part_url(part.name)
        with storage.reporting(url), storage.open_file(url) as file:
            part_starts = _read(
                file, url, part.tokens * ids.itemsize, np.empty(part.documents, "<i8")
            )
            while position < stop:
                count = min(stop - position, size - filled)
                _read(file, url, position * ids.itemsize, ids[filled : filled + count])
                first, last = np.searchsorted(part_starts, [position, position + count])
                starts.append(part_starts[first:last] + (filled - position))
                position, filled = position + count, filled + count
                if filled == size:
                    yield Tokens(ids, np.concatenate(starts))
                    filled, starts = 0, []
    if filled:
        yield Tokens(ids[:filled], np.concatenate(starts))


def _read(file: Any, url: str, offset: int, out: np.ndarray) -> np.ndarray:
    file.seek(offset)
    if out.nbytes and file.readinto(out.view(np.uint8)) != out.nbytes:
        raise StorageError(f"{url} is cut short. Run the command again to write it anew.")
    return out


def _write_records(writer: ShardWriter, batch: Tokens, context: Context) -> None:
    size = context.record_tokens
    splits = np.append(np.arange(0, len(batch.ids), size), len(batch.ids))
    start_splits = np.searchsorted(batch.starts, splits)
    records = encode_records(
        {
            TOKEN_KEY: Ragged(batch.ids, splits),
            STARTS_KEY: Ragged(batch.starts % size, start_splits),
        },
        context.schema,
    )
    writer.write(records, np.diff(splits), np.diff(start_splits))


@dataclasses.dataclass(frozen=True)
class RemoveParts:
    names: list[str]
    name: str = "temporary files"

    def run(self, context: Any) -> None:
        context.workspace.remove_parts(self.names)
