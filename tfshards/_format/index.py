"""A shard's index, which has an entry for each record and a last one with the shard's totals.

An entry counts the bytes before its record, and in a token dataset also the tokens and the document
starts before it. Entries are stored in TFRecord-framed pages of one size, so that a page is
checksummed, is found by arithmetic, and can be read by TensorFlow inside a graph.
"""

from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import framing
from tfshards._storage import storage
from tfshards._storage.cache import Read
from tfshards._storage.storage import Buffer

PAGE_ENTRIES = 64
OFFSET, TOKENS, DOCUMENTS = range(3)


def page_bytes(width: int) -> int:
    """The framed size of a full page whose entries have `width` numbers."""
    return PAGE_ENTRIES * width * 8 + framing.FRAMING_BYTES


def file_bytes(records: Any, width: int) -> Any:
    """The size of the index of a shard. `records` is an int or an array.

    >>> file_bytes(63, 1), file_bytes(64, 1)
    (528, 552)
    """
    return (records + 1) * width * 8 + (records // PAGE_ENTRIES + 1) * framing.FRAMING_BYTES


def encode(counts: np.ndarray) -> Buffer:
    """Returns the index of records that hold `counts[record, column]` bytes, tokens and so on."""
    entries = np.zeros((len(counts) + 1, counts.shape[1]), "<i8")
    np.cumsum(counts, axis=0, out=entries[1:])
    starts = range(0, len(entries), PAGE_ENTRIES)
    return framing.frame(entries[start : start + PAGE_ENTRIES].tobytes() for start in starts).data


def read(url: str, width: int, start: int, stop: int, fetch: Read = storage.read) -> np.ndarray:
    """Returns the entries of records `start` to `stop`, both included, as `[entries, width]`."""
    first, last, size = start // PAGE_ENTRIES, stop // PAGE_ENTRIES, page_bytes(width)
    pages = framing.unframe(fetch(url, first * size, (last + 1) * size), url, first * size)
    skip = (start - first * PAGE_ENTRIES) * width * 8
    wanted = (stop + 1 - start) * width * 8
    data = b"".join(pages)[skip : skip + wanted]
    if len(data) < wanted:
        raise DatasetError(f"{url}: the index ends before record {stop:,}.")
    return np.frombuffer(data, "<i8").reshape(-1, width)
