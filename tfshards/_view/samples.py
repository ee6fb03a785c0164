"""Small, seeded samples of a dataset, whose cost does not grow with its size."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.words import counted
from tfshards._flow.facts import Facts
from tfshards._format import documents, taking
from tfshards._format.columns import flatten
from tfshards._format.dataset import Dataset
from tfshards._format.marks import PADDING, TARGET, marks_of
from tfshards._format.ranges import Ranges
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._tokenizers.files import load

_DOCUMENTS = 1000
_RANGES, _RANGE_TOKENS = 128, 1 << 14
# The most to read for one sample. Reading a single value costs its whole record.
_READ_BYTES = 1 << 26
_REMOTE_DIVISOR = 16  # A read from a store takes a round trip, so a sample there is smaller.

_Tokens = tuple[np.ndarray, np.ndarray, int]  # The first ids, their marks, and the whole length.


def decoder(data: Stored) -> Callable[[np.ndarray], str]:
    """Returns a function that turns ids into text, or with no tokenizer lists the numbers."""
    if not (about := data.manifest.tokenizer):
        return lambda ids: " ".join(map(str, ids.tolist()))
    url = data.url(about["file"])
    tokenizer = load(storage.read(url), url)
    return lambda ids: tokenizer.decode(ids.tolist())


class Excerpt(NamedTuple):
    """The first tokens of a document or a record.

    `runs` has their `text` in pieces, each with whether a loss mask makes it a target.
    """

    label: str
    text: str
    runs: list[tuple[str, bool]]


def excerpts(
    data: Dataset,
    numbers: Sequence[int],
    are_documents: bool,
    limit: int,
    decode: Callable[[np.ndarray], str],
) -> list[Excerpt]:
    """Returns the first `limit` tokens of some documents or records, whose numbers ascend."""
    stored, wanted = data._stored, np.array(numbers, np.int64)
    if are_documents:
        names = [f"document {number}" for number in stored.numbers_at(wanted)]
        found = _first_of_documents(stored, wanted, limit)
    else:
        names, found = [f"record {number}" for number in wanted], _records(stored, wanted)
    has_mask = stored.manifest.has_mask
    return [
        _excerpt(name, ids[:limit], marks[:limit] if has_mask else None, length, decode)
        for name, (ids, marks, length) in zip(names, found, strict=True)
    ]


def _first_of_documents(data: Stored, numbers: np.ndarray, limit: int) -> Iterator[_Tokens]:
    bounds = documents.starts_of(data, np.stack([numbers, numbers + 1], 1).ravel())
    starts, stops = bounds[::2], bounds[1::2]
    if data.manifest.is_packed:  # Only reading to its end shows where the padding begins.
        return (
            _unpadded(each.ids, each.marks) for each in documents.read_each(data, starts, stops)
        )
    found = documents.read_each(data, starts, np.minimum(stops, starts + limit))
    return ((e.ids, e.marks, n) for e, n in zip(found, (stops - starts).tolist(), strict=True))


def _records(data: Stored, numbers: np.ndarray) -> Iterator[_Tokens]:
    key, wanted = str(data.manifest.token_key), Ranges.of(numbers)
    schema = data.manifest.token_fields(key)
    if data.choice:  # Its records are made as they are asked for.
        bounds = zip(wanted.starts.tolist(), wanted.stops.tolist(), strict=True)
        batches = (each for start, stop in bounds for each in data.rows(start, stop, schema))
    else:
        batches = (each for each in taking.rows_at(data, numbers, schema))
    for columns in batches:
        ids, splits = flatten(columns[key])
        if (marks := marks_of(columns, splits)) is None:
            marks = np.full(len(ids), TARGET, np.uint8)
        for start, stop in itertools.pairwise(splits.tolist()):
            yield _unpadded(ids[start:stop], marks[start:stop])


def _unpadded(ids: np.ndarray, marks: np.ndarray) -> _Tokens:
    is_real = marks != PADDING
    return ids[is_real], marks[is_real], int(is_real.sum())


def _excerpt(
    name: str,
    ids: np.ndarray,
    marks: np.ndarray | None,
    length: int,
    decode: Callable[[np.ndarray], str],
) -> Excerpt:
    shown = f"the first {len(ids):,} of " if len(ids) < length else ""
    label = f"{name}: {shown}{counted(length, 'token')}"
    text = decode(ids)
    if marks is None:
        return Excerpt(label, text, [(text, False)])
    return Excerpt(label, text, marked_texts(ids, marks, decode))


def marked_texts(
    ids: np.ndarray, marks: np.ndarray, decode: Callable[[np.ndarray], str]
) -> list[tuple[str, bool]]:
    """Returns the text in pieces, each with whether it is a target."""
    edges = np.flatnonzero(np.diff(marks, prepend=PADDING, append=PADDING)).tolist()
    return [(decode(ids[a:b]), bool(marks[a] == TARGET)) for a, b in itertools.pairwise(edges)]


def rows_by_number(data: Dataset, indexes: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Returns the rows at some ascending indexes, by the numbers that they have in the dataset."""
    stored, wanted = data._stored, np.array(indexes, np.int64)
    found = taking.each_row(stored, wanted, data.schema)
    return dict(zip(stored.numbers_at(wanted).tolist(), found, strict=True))


def pick(total: int, count: int) -> list[int]:
    """Returns `count` different numbers below `total`, or all of them, in order."""
    return sorted(np.random.default_rng(0).choice(total, min(count, total), replace=False).tolist())


def document_lengths(data: Dataset) -> list[int]:
    """Returns the lengths of a uniform random sample of the documents."""
    picked = np.array(pick(data.num_documents, _limit_reads(data, _DOCUMENTS)), np.int64)
    if not len(picked):
        return []
    return Facts(data._stored.whole, data._stored.numbers_at(picked)).lengths.tolist()


def token_counts(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct ids in a sample, and their counts, most frequent first.

    The dataset must have at least one token.
    """
    total = data.num_tokens
    chosen = pick(-(-total // _RANGE_TOKENS), _limit_reads(data, _RANGES))
    starts = np.array(chosen) * _RANGE_TOKENS
    sample = Ranges.covering(starts, np.minimum(starts + _RANGE_TOKENS, total))
    ids, counts = np.unique(documents.read_ranges(data._stored, sample).ids, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return ids[order], counts[order]


def _limit_reads(data: Dataset, reads: int) -> int:
    reads = reads if storage.is_local(data.path) else reads // _REMOTE_DIVISOR
    return max(min(reads, _READ_BYTES * len(data) // max(data._stored.size, 1)), 1)
