"""The lengths of rows, for a plan that groups by them."""

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._format.columns import flatten
from tfshards._format.schema import STRINGS, Schema
from tfshards._format.stored import Stored
from tfshards._storage import storage

MAX_ROWS = 50_000_000  # A reader holds 8 bytes for each row, and a graph may have 2 GB.
_QUICK_BYTES = 1 << 28
_PIECE_BYTES = 1 << 22  # What one thread reads at a time from a remote store.


def check_measurable(parts: list[Stored]) -> None:
    """Checks that a plan's datasets have lengths, and are not too large for them."""
    if (first := parts[0]).manifest.kind == "tokens":
        raise OptionError(
            f"{first.path} holds tokens, whose windows all have one length. Leave out "
            "group_by_length, or write rows with `tfshards tokenize-chat --as_rows`."
        )
    if not _measured(first):
        raise OptionError(
            f"{first.path} has no field of numbers with a free axis, so its rows have no length. "
            "Leave out group_by_length, or import the text with --tokenize."
        )
    if (rows := sum(data.num_rows for data in parts)) > MAX_ROWS:
        raise OptionError(
            f"The plan's datasets have {rows:,} rows, and group_by_length takes {MAX_ROWS:,}. "
            "Leave it out, or copy a selection with `tfshards reshard`."
        )


def read_lengths(data: Stored) -> np.ndarray:
    """Returns the length of each row's longest free axis of numbers.

    The sizes in the index will not do: they count strings too, and an id takes one to five bytes.
    """
    if data.size > _QUICK_BYTES:
        log.info(f"Reading the lengths of the {data.num_rows:,} rows of {data.path}.")
    schema, total = _measured(data), data.num_rows
    count = max(_PIECE_BYTES * total // max(data.size, 1), 1)
    lengths = np.empty(total, np.int32)

    def read(start: int) -> None:
        for columns in data.rows(start, min(start + count, total), schema):
            own = [np.diff(flatten(columns[name]).splits) // schema[name].size for name in schema]
            lengths[start : start + len(own[0])] = np.max(own, axis=0)
            start += len(own[0])

    storage.for_each(read, range(0, total, count), data.places[-1])
    return lengths


def _measured(data: Stored) -> Schema:
    fields = data.manifest.schema.items()
    return {name: each for name, each in fields if each.is_ragged and each.dtype not in STRINGS}
