"""The tokens of a dataset by their position, and where its documents lie."""

import operator
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import RangeError
from tfshards._format import index
from tfshards._format.columns import Columns, Ragged, flatten, in_stream, splits_of
from tfshards._format.decode import decode_records
from tfshards._format.manifest import RECORD_TOKENS, STARTS_KEY
from tfshards._format.marks import MARK_OF_KEY, TARGET, marks_of, spans_of
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored
from tfshards._storage import storage

_RUN_BYTES = 1 << 22
_RUN_TOKENS = 1 << 21
# A smaller gap between selected tokens is read through, since it may not hold a whole record.
NEAR_TOKENS = 2 * RECORD_TOKENS


def starts_of(data: Stored, numbers: np.ndarray) -> np.ndarray:
    """Returns the token at which each document starts. The `numbers` must be ascending.

    The number one past the last document gives the end of the stream. No record is read twice.
    """
    if data.choice and data.choice.tokens:
        inside = numbers[numbers < data.count]
        found = data.choice.tokens.before(starts_of(data.whole, data.numbers_at(inside)))
        return np.append(found, np.full(len(numbers) - len(inside), data.num_tokens))
    cuts = np.searchsorted(numbers, data.document_splits)
    parts = [
        _in_shard(data, shard, numbers[cuts[shard] : cuts[shard + 1]] - data.document_splits[shard])
        for shard in np.flatnonzero(np.diff(cuts)).tolist()
    ]
    data.check_fetched()
    return np.concatenate([*parts, np.full(len(numbers) - cuts[-1], data.num_tokens)])


def _in_shard(data: Stored, number: int, documents: np.ndarray) -> np.ndarray:
    shard, entries = data.manifest.shards[number], data.whole_index(number)
    records = np.searchsorted(entries[:, index.DOCUMENTS], documents, "right") - 1
    groups = entries[records, index.OFFSET] // _RUN_BYTES
    cuts = np.flatnonzero((np.diff(records) > 1) | (np.diff(groups) > 0)) + 1
    schema = {STARTS_KEY: data.manifest.schema[STARTS_KEY]}

    def read(run: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        own, wanted = run
        _, payloads, url = data.between(shard, entries[own[0] : own[-1] + 2, index.OFFSET])
        within = flatten(decode_records(payloads, schema, url)[STARTS_KEY]).values
        return within[wanted - entries[own[0], index.DOCUMENTS]] + entries[own, index.TOKENS]

    runs = zip(np.split(records, cuts), np.split(documents, cuts), strict=True)
    found = storage.for_each(read, runs, data.url(shard.name) if len(cuts) else "")
    return np.concatenate(found) + data.token_splits[number]


class TokenRange(NamedTuple):
    """Some tokens of a dataset.

    Attributes:
        start: The position of the first token in the stream.
        ids: The tokens' ids, as int32.
        first_document: The number of the first token's document, or -1 if that token comes before
            every document.
        starts: 0, and then the indices in `ids` at which later documents start.
        marks: Each token's mark, as in `marks.py`. Without a loss mask, every token is a target.
    """

    start: int
    ids: np.ndarray
    first_document: int
    starts: np.ndarray
    marks: np.ndarray


def read_tokens(data: Stored, start: int, stop: int) -> TokenRange:
    """Reads the tokens from `start` up to `stop`. The range must not be empty."""
    if data.choice and data.choice.tokens:
        cut = read_ranges(data.whole, data.choice.tokens.part(start, stop))
        (before,) = data.choice.numbers.before(np.array([cut.first_document])).tolist()
        return cut._replace(start=start, first_document=before)
    key = str(data.manifest.token_key)
    (first, position, before), last = _record_at(data, start), _record_at(data, stop - 1)[0]
    ids, found = np.empty(stop - start, np.int32), [np.zeros(0, np.int64)]
    marks = np.empty(len(ids), np.uint8) if data.manifest.has_mask else None
    for columns in data.rows(first, last + 1, data.manifest.token_fields(key)):
        values, splits = flatten(columns[key])
        own = slice(max(start - position, 0), stop - position)
        place = slice(max(position - start, 0), position + len(values) - start)
        ids[place] = values[own]
        if marks is not None and (stored := marks_of(columns, splits)) is not None:
            marks[place] = stored[own]
        if STARTS_KEY in columns:
            found.append(in_stream(flatten(columns[STARTS_KEY]), splits) + (position - start))
        position += len(values)
    starts = np.concatenate(found)
    later = starts[(starts > 0) & (starts < len(ids))]
    marks = np.broadcast_to(np.uint8(TARGET), len(ids)) if marks is None else marks
    return TokenRange(start, ids, before + int((starts <= 0).sum()) - 1, np.append(0, later), marks)


def ids_between(data: Stored, start: int, stop: int | None) -> np.ndarray:
    """Returns the ids in a range that a user has asked for."""
    total = data.num_tokens
    start, stop = operator.index(start), total if stop is None else operator.index(stop)
    if not 0 <= start <= stop <= total:
        raise RangeError(f"{data.name} has {total:,} tokens; asked for {start:,} to {stop:,}.")
    return read_tokens(data, start, stop).ids if start < stop else np.empty(0, np.int32)


def read_ranges(data: Stored, tokens: Ranges) -> TokenRange:
    """Reads some ranges of tokens, end to end. Each but the first must start with a document."""

    def read(cluster: Ranges) -> TokenRange:
        found, is_kept = read_tokens(data, *cluster.span), cluster.flags
        starts = cluster.before(found.starts[is_kept[found.starts]] + found.start)
        return found._replace(ids=found.ids[is_kept], starts=starts, marks=found.marks[is_kept])

    parts = storage.for_each(read, tokens.clusters(NEAR_TOKENS, _RUN_TOKENS), data.path)
    offsets = splits_of([len(part.ids) for part in parts])
    return parts[0]._replace(
        ids=np.concatenate([part.ids for part in parts]),
        starts=np.concatenate([p.starts + at for p, at in zip(parts, offsets, strict=False)]),
        marks=np.concatenate([part.marks for part in parts]),
    )


def as_records(
    ids: np.ndarray, starts: np.ndarray, marks: np.ndarray | None, size: int, schema: Schema
) -> Columns:
    """Cuts tokens into records of one size. The first field of the schema is for the ids."""
    splits = np.append(np.arange(0, len(ids), size), len(ids))
    columns: Columns = {
        next(iter(schema)): Ragged(ids, splits),
        STARTS_KEY: Ragged(starts % size, np.searchsorted(starts, splits)),
    }
    for key, mark in MARK_OF_KEY.items():
        if marks is not None and key in schema:
            columns[key] = spans_of(marks == mark, splits)
    return columns


def _record_at(data: Stored, token: int) -> tuple[int, int, int]:
    """Returns how many records, tokens and document starts precede a token's record."""
    shard = int(np.searchsorted(data.token_splits, token, "right")) - 1
    entries, inside = data.whole_index(shard), token - data.token_splits[shard]
    record = int(np.searchsorted(entries[:, index.TOKENS], inside, "right")) - 1
    return (
        int(data.record_splits[shard] + record),
        int(data.token_splits[shard] + entries[record, index.TOKENS]),
        int(data.document_splits[shard] + entries[record, index.DOCUMENTS]),
    )
