"""The tokens of a dataset by their position, and where its documents lie."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import RangeError
from tfshards._format import fetching, index
from tfshards._format.columns import Columns, Ragged, flatten, in_stream, ranges, splits_of
from tfshards._format.decode import decode_records
from tfshards._format.manifest import RECORD_TOKENS, STARTS_KEY
from tfshards._format.marks import MARK_OF_KEY, PADDING, TARGET, inside, marks_of, spans_of
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored

# A smaller gap between selected tokens is read through, since it may not hold a whole record.
NEAR_TOKENS = 2 * RECORD_TOKENS


class TokenRange(NamedTuple):
    """Some tokens of a dataset.

    Attributes:
        ids: The tokens' ids, as int32.
        starts: 0, and then the indices in `ids` at which later documents start.
        numbers: The number of the document at each of `starts`. Tokens that come before every
            document have -1.
        marks: Each token's mark, as in `marks.py`. Without a loss mask, every token is a target.
    """

    ids: np.ndarray
    starts: np.ndarray
    numbers: np.ndarray
    marks: np.ndarray

    @property
    def first_document(self) -> int:
        return int(self.numbers[0])

    def between(self, start: int, stop: int) -> "TokenRange":
        own = slice(self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop))
        starts = np.maximum(self.starts[own] - start, 0)
        return TokenRange(self.ids[start:stop], starts, self.numbers[own], self.marks[start:stop])


def starts_of(data: Stored, numbers: np.ndarray) -> np.ndarray:
    """Returns the token at which each document starts. The `numbers` must be ascending.

    The number one past the last document gives the end of the stream. No record is read twice.
    """
    found, wanted = np.full(len(numbers), data.num_tokens), numbers[numbers < data.count]
    if data.choice and data.choice.tokens:
        found[: len(wanted)] = data.choice.tokens.before(
            starts_of(data.whole, data.numbers_at(wanted))
        )
        return found
    holders = fetching.records_holding(data, index.DOCUMENTS, wanted)
    (records, ranks), done = np.unique(holders, return_inverse=True), 0
    for payloads, entries, name in fetching.fetch(data, records):
        schema = {STARTS_KEY: data.manifest.schema[STARTS_KEY]}
        values, splits = flatten(decode_records(payloads, schema, name)[STARTS_KEY])
        own = slice(*ranks.searchsorted([done, done + len(payloads)]))
        at = ranks[own] - done
        within = values[splits[at] + wanted[own] - entries[at, index.DOCUMENTS]]
        found[own] = entries[at, index.TOKENS] + within
        done += len(payloads)
    return found


def read_tokens(data: Stored, start: int, stop: int) -> TokenRange:
    """Reads the tokens from `start` up to `stop`. The range must not be empty."""
    return read_ranges(data, Ranges(np.array([start, stop])))


def ids_between(data: Stored, start: int, stop: int | None) -> np.ndarray:
    """Returns the ids in a range that a user has asked for."""
    total = data.num_tokens
    start, stop = operator.index(start), total if stop is None else operator.index(stop)
    if not 0 <= start <= stop <= total:
        raise RangeError(f"{data.name} has {total:,} tokens; asked for {start:,} to {stop:,}.")
    return read_tokens(data, start, stop).ids if start < stop else np.empty(0, np.int32)


def read_each(data: Stored, starts: np.ndarray, stops: np.ndarray) -> list[TokenRange]:
    """Reads ranges of tokens that may come in any order, and may overlap. None may be empty."""
    if not len(starts):
        return []
    covered = Ranges.covering(starts, stops)
    bounds = covered.before(starts).tolist(), covered.before(stops).tolist()
    return list(map(read_ranges(data, covered).between, *bounds))


def read_ranges(data: Stored, tokens: Ranges) -> TokenRange:
    """Reads some ranges of tokens, end to end."""
    if data.choice and data.choice.tokens:
        parts = map(data.choice.tokens.part, tokens.starts.tolist(), tokens.stops.tolist())
        found = read_ranges(data.whole, Ranges(np.concatenate([part.edges for part in parts])))
        return found._replace(numbers=data.choice.numbers.before(found.numbers))
    ends = tokens.edges - np.arange(len(tokens.edges)) % 2  # Each range's first and last token.
    holders = fetching.records_holding(data, index.TOKENS, ends)
    return _cut(data, holders, lambda records: records.edges_of_tokens(tokens))


def read_documents(data: Stored, numbers: np.ndarray) -> list[np.ndarray]:
    """Returns the ids of some documents, without any padding. They may come in any order."""
    distinct, places = np.unique(data.numbers_at(numbers), return_inverse=True)
    data, wanted = data.whole, Ranges.of(distinct)
    # A document ends, at the latest, in the record where the next one starts.
    holders, is_inside = np.full(len(wanted.edges), data.num_records - 1), wanted.edges < data.count
    holders[is_inside] = fetching.records_holding(data, index.DOCUMENTS, wanted.edges[is_inside])
    ids, starts, _, marks = _cut(data, holders, lambda records: records.edges_of_documents(wanted))
    if data.manifest.is_packed:
        ids, starts = ids[marks != PADDING], splits_of(marks != PADDING)[starts]
    bounds = list(itertools.pairwise([*starts.tolist(), len(ids)]))
    return [ids[slice(*bounds[place])].copy() for place in places.tolist()]


class _Records:
    """The tokens of some records, end to end. A **place** is an index into their `ids`."""

    def __init__(self, data: Stored, fetched: fetching.Fetched) -> None:
        key = str(data.manifest.token_key)
        columns = decode_records(fetched.payloads, data.manifest.token_fields(key), fetched.name)
        self.ids, self._splits = flatten(columns[key])
        self.marks = marks_of(columns, self._splits) if data.manifest.has_mask else None
        no_starts = Ragged(np.zeros(0, np.int64), np.zeros_like(self._splits))
        starts = flatten(columns.get(STARTS_KEY, no_starts))
        self.starts, self._start_splits = in_stream(starts, self._splits), starts.splits
        self._positions = fetched.entries[:, index.TOKENS]
        self._documents = fetched.entries[:, index.DOCUMENTS]

    def documents_at(self, places: np.ndarray) -> np.ndarray:
        own = self._splits.searchsorted(places, "right") - 1
        begun = self.starts.searchsorted(places, "right") - self._start_splits[own]
        return self._documents[own] + begun - 1

    def edges_of_tokens(self, tokens: Ranges) -> np.ndarray:
        """Returns the places at which ranges of the stream begin and end in these records."""
        span = self._positions[0], self._positions[-1] + self._splits[-1] - self._splits[-2]
        edges = tokens.part(*tokens.before(np.array(span))).edges
        own = self._positions.searchsorted(edges, "right") - 1
        return self._splits[own] + edges - self._positions[own]

    def edges_of_documents(self, numbers: Ranges) -> np.ndarray:
        """The same for ranges of documents."""
        first, begun = self._documents[0], self.documents_at(self.starts)
        span = first - 1, begun.max(initial=first - 1) + 1
        edges = numbers.part(*numbers.before(np.array(span))).edges
        places = np.append(self.starts, len(self.ids))[begun.searchsorted(edges)]
        return np.where(edges < first, 0, places)


def _cut(
    data: Stored, holders: np.ndarray, edges_in: Callable[[_Records], np.ndarray]
) -> TokenRange:
    """Reads some ranges, given the first and the last record of each, one after the other."""
    # These grow in place, where joining parts would need twice the memory.
    ids, marks, count = bytearray(), bytearray(), 0
    starts, numbers = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for records in _records_between(data, holders[::2], holders[1::2]):
        kept = Ranges(edges_in(records))
        is_kept = (
            slice(*kept.span) if len(kept.edges) == 2 else inside(kept.edges, len(records.ids))
        )
        begins = kept.starts[kept.starts < kept.stops]
        places = np.sort(np.append(begins, records.starts[kept.has(records.starts)]))
        starts.append(kept.before(places) + count)
        numbers.append(records.documents_at(places))
        ids += records.ids[is_kept].astype(np.int32, copy=False).data
        if records.marks is not None:
            marks += records.marks[is_kept].data
        count += kept.count
    begun = np.concatenate(numbers)
    is_new = np.diff(begun, prepend=-2) != 0  # A document may go on in the next batch or range.
    return TokenRange(
        np.frombuffer(ids, np.int32),
        np.concatenate(starts)[is_new],
        begun[is_new],
        np.frombuffer(marks, np.uint8) if marks else np.broadcast_to(np.uint8(TARGET), count),
    )


def _records_between(data: Stored, firsts: np.ndarray, lasts: np.ndarray) -> Iterator[_Records]:
    firsts = np.maximum(firsts, np.append(0, lasts + 1)[:-1])  # Two ranges may share a record.
    for fetched in fetching.fetch(data, ranges(firsts, lasts + 1 - firsts)):
        yield _Records(data, fetched)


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
