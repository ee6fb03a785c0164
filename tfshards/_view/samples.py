"""Small, seeded samples of a dataset, whose cost does not grow with its size."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfshards._base.words import counted
from tfshards._format.columns import flatten
from tfshards._format.dataset import Dataset
from tfshards._format.documents import read_tokens
from tfshards._format.marks import PADDING, TARGET, marks_of
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._tokenizers.files import load

_DOCUMENTS = 1000
_RANGES, _RANGE_TOKENS = 128, 1 << 14
# The most to read for one sample. Reading a single value costs its whole record.
_READ_BYTES = 1 << 26
_REMOTE_DIVISOR = 16  # A read from a store takes a round trip, so a sample there is smaller.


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


def excerpt(
    data: Dataset, number: int, is_document: bool, limit: int, decode: Callable[[np.ndarray], str]
) -> Excerpt:
    manifest = data._stored.manifest
    if is_document:
        start, stop = data.document_range(number)
        ids, marks, length = np.zeros(0, np.int32), None, stop - start
        if length:
            _, ids, _, _, marks = read_tokens(data._stored, start, min(stop, start + limit))
    else:
        (columns,) = data._stored.rows(
            number, number + 1, manifest.token_fields(str(manifest.token_key))
        )
        ids, splits = flatten(columns[str(manifest.token_key)])
        if (marks := marks_of(columns, splits)) is not None:
            ids, marks = ids[marks != PADDING], marks[marks != PADDING][:limit]
        ids, length = ids[:limit], len(ids)
    shown = f"the first {len(ids):,} of " if len(ids) < length else ""
    name = f"document {number_of(data, number)}" if is_document else f"record {number}"
    label = f"{name}: {shown}{counted(length, 'token')}"
    text = decode(ids)
    if not manifest.has_mask or marks is None:
        return Excerpt(label, text, [(text, False)])
    edges = np.flatnonzero(np.diff(marks, prepend=PADDING, append=PADDING)).tolist()
    runs = [(decode(ids[a:b]), bool(marks[a] == TARGET)) for a, b in itertools.pairwise(edges)]
    return Excerpt(label, text, runs)


def number_of(data: Dataset, index: int) -> int:
    """Returns the number that a selection's document or row has in its dataset."""
    return int(data._stored.numbers_at(np.array([index]))[0])


def pick(total: int, count: int) -> list[int]:
    """Returns `count` different numbers below `total`, or all of them, in order."""
    return sorted(np.random.default_rng(0).choice(total, min(count, total), replace=False).tolist())


def document_lengths(data: Dataset) -> list[int]:
    """Returns the lengths of a uniform random sample of the documents."""
    ranges = map(data.document_range, pick(data.num_documents, _limit_reads(data, _DOCUMENTS)))
    return [stop - start for start, stop in ranges]


def token_counts(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct ids in a sample, and their counts, most frequent first.

    The dataset must have at least one token.
    """
    total = data.num_tokens
    chosen = pick(-(-total // _RANGE_TOKENS), _limit_reads(data, _RANGES))
    starts = (number * _RANGE_TOKENS for number in chosen)
    ranges = [data.tokens(start, min(start + _RANGE_TOKENS, total)) for start in starts]
    ids, counts = np.unique(np.concatenate(ranges), return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return ids[order], counts[order]


def _limit_reads(data: Dataset, reads: int) -> int:
    reads = reads if storage.is_local(data.path) else reads // _REMOTE_DIVISOR
    return max(min(reads, _READ_BYTES * len(data) // max(data._stored.size, 1)), 1)
