"""Small, seeded samples of a dataset, whose cost does not grow with its size."""

from collections.abc import Callable

import numpy as np

from tfshards._base.words import counted
from tfshards._format import storage
from tfshards._format.dataset import Dataset
from tfshards._format.stored import Stored
from tfshards._tokenizers.files import load

_DOCUMENTS = 1000
_STRETCHES, _STRETCH_TOKENS = 128, 1 << 14
_READ_BYTES = 1 << 26  # For one sample. A value costs its whole record.
_REMOTE_SHARE = 16  # Each read from a store takes a round trip, so a sample there is smaller.


def decoder(data: Stored) -> Callable[[np.ndarray], str]:
    """Returns what turns ids into text. With no tokenizer, it lists the numbers."""
    if not (about := data.manifest.tokenizer):
        return lambda ids: " ".join(map(str, ids.tolist()))
    url = data.url(about["file"])
    tokenizer = load(storage.read(url), url)
    return lambda ids: tokenizer.decode(ids.tolist())


def opening(
    data: Dataset, number: int, is_document: bool, limit: int, decode: Callable[[np.ndarray], str]
) -> tuple[str, str]:
    """Returns a label, and the text of the first tokens, of a document or else of a record."""
    if is_document:
        start, stop = data.document_range(number)
        ids, length = data.tokens(start, min(stop, start + limit)), stop - start
    else:
        whole = data[number][data.manifest["token_key"]]
        ids, length = whole[:limit], len(whole)
    shown = f"the first {len(ids):,} of " if len(ids) < length else ""
    noun = "document" if is_document else "record"
    return f"{noun} {number}: {shown}{counted(length, 'token')}", decode(ids)


def pick(total: int, count: int) -> list[int]:
    """Returns `count` different numbers below `total`, or all of them, in order."""
    return sorted(np.random.default_rng(0).choice(total, min(count, total), replace=False).tolist())


def document_lengths(data: Dataset) -> np.ndarray:
    """Returns the lengths of documents that are each as likely to be chosen."""
    ranges = map(data.document_range, pick(data.num_documents, _affordable(data, _DOCUMENTS)))
    return np.array([stop - start for start, stop in ranges], np.int64)


def token_counts(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids in a sample of a dataset that has some, and their counts, largest first."""
    total = data.num_tokens
    chosen = pick(-(-total // _STRETCH_TOKENS), _affordable(data, _STRETCHES))
    starts = (number * _STRETCH_TOKENS for number in chosen)
    stretches = [data.tokens(start, min(start + _STRETCH_TOKENS, total)) for start in starts]
    ids, counts = np.unique(np.concatenate(stretches), return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return ids[order], counts[order]


def _affordable(data: Dataset, reads: int) -> int:
    size = sum(shard["size"] for shard in data.manifest["shards"])
    reads = reads if storage.is_local(data.path) else reads // _REMOTE_SHARE
    return max(min(reads, _READ_BYTES * len(data) // max(size, 1)), 1)
