"""Finds the features of many `tf.train.Example` records at once, with a cursor in each record.

One program's records nearly always list the same features in the same order, so all the cursors
can step over a header together. Whatever is not laid out in that way is left to the caller.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfshards._format.columns import ranges, splits_of
from tfshards._storage.storage import Buffer

# The first byte of a length-prefixed protobuf field with the number 1, 2 or 3.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_LIST_TAGS = {"bytes_list": _FIRST, "float_list": _SECOND, "int64_list": _THIRD}
_MAX_HEADER_BYTES = 6
_SHORT_BYTES = 32  # Up to this mean size, an index for each byte is cheaper than a slice for each.


class Slices(NamedTuple):
    """One range of `data` for each record."""

    data: bytes
    starts: np.ndarray
    stops: np.ndarray

    def tolist(self) -> list[bytes]:
        data, bounds = self.data, zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [data[start:stop] for start, stop in bounds]

    def joined(self) -> tuple[Buffer, np.ndarray]:
        """Returns the bytes end to end, and where each range begins in them."""
        sizes = self.stops - self.starts
        splits = splits_of(sizes)
        if sizes[0] and (sizes == sizes[0]).all():
            return windows(self.data, sizes[0])[self.starts].view(np.uint8).data, splits
        if splits[-1] <= _SHORT_BYTES * len(sizes):
            return np.frombuffer(self.data, np.uint8).take(ranges(self.starts, sizes)).data, splits
        return bytearray().join(self.tolist()), splits


def find_features(payloads: Sequence[Buffer]) -> dict[str, Slices] | None:
    """Returns each feature's `tf.train.Feature` messages, or None if the records are not alike."""
    splits = splits_of(np.fromiter(map(len, payloads), np.int64, len(payloads)))
    # Thanks to the zeros, a header can be read at any cursor up to the end of the last record.
    data = b"".join([*payloads, bytes(_MAX_HEADER_BYTES)])
    entries = _only_field(Slices(data, splits[:-1], splits[1:]), _FIRST)
    if entries is None:
        return None
    features, cursors, ends = {}, entries.starts, entries.stops
    while cursors[0] < ends[0]:
        entry = _first_field(Slices(data, cursors, ends), _FIRST)
        key = entry and _first_field(entry, _FIRST)
        if entry is None or key is None or (name := _common_text(key)) is None:
            return None
        if (feature := _only_field(Slices(data, key.stops, entry.stops), _SECOND)) is None:
            return None
        features[name], cursors = feature, entry.stops
    return features if (cursors == ends).all() else None


def find_runs(features: Slices, kind: str) -> tuple[Slices, np.ndarray] | None:
    """Returns each feature's one string or packed run of numbers, and whether it has one.

    The result is None if a feature has several, or is of another kind.
    """
    lists = _only_field(features, _LIST_TAGS[kind])
    if lists is None:
        return None
    is_filled = lists.starts < lists.stops
    if is_filled.all():
        runs = _only_field(lists, _FIRST)
        return runs and (runs, is_filled)
    runs = _only_field(Slices(lists.data, lists.starts[is_filled], lists.stops[is_filled]), _FIRST)
    if runs is None:
        return None
    lists.starts[is_filled] = runs.starts
    return lists, is_filled


def _field_at(data: bytes, cursors: np.ndarray, tag: int) -> Slices | None:
    """Returns the content of the field at each cursor, or None unless all have this tag."""
    raw = np.frombuffer(data, np.uint8)
    if (raw.take(cursors) != tag).any():
        return None
    byte, starts = raw[1:].take(cursors), cursors + 2
    lengths, shift = (byte & 127).astype(np.int64), 0
    while (goes_on := byte > 127).any():
        if (shift := shift + 7) > 28:
            return None
        byte = raw.take(starts) * goes_on
        lengths |= (byte & 127).astype(np.int64) << shift
        starts += goes_on
    return Slices(data, starts, starts + lengths)


def _first_field(messages: Slices, tag: int) -> Slices | None:
    field = _field_at(messages.data, messages.starts, tag)
    return field if field and (field.stops <= messages.stops).all() else None


def _only_field(messages: Slices, tag: int) -> Slices | None:
    field = _field_at(messages.data, messages.starts, tag)
    return field if field and (field.stops == messages.stops).all() else None


def _common_text(slices: Slices) -> str | None:
    """Returns the UTF-8 text that every one of the slices holds, if there is one."""
    data, starts, stops = slices
    first = data[starts[0] : stops[0]]
    if not first or (stops - starts != len(first)).any():
        return None
    if windows(data, len(first))[starts].tobytes() != first * len(starts):
        return None
    try:
        return first.decode()
    except UnicodeDecodeError:
        return None


def windows(data: bytes, size: int) -> np.ndarray:
    """Returns a view whose item `i` is `data[i : i + size]`."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)
