"""Finds the features of many `tf.train.Example` records at once, with a cursor in each record.

One program's records nearly always list the same features in the same order, so all the cursors
can step over a header together. Whatever is not laid out in that way is left to the caller.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._format import varint
from tfshards._format.columns import ranges, splits_of, windows
from tfshards._format.encode import feature_prefix
from tfshards._storage.storage import Buffer

# The first byte of a length-prefixed protobuf field with the number 1, 2 or 3.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_LIST_TAGS = {"bytes_list": _FIRST, "float_list": _SECOND, "int64_list": _THIRD}
_STORED_AS = {"bytes_list": "raw:uint8", "float_list": "float_list", "int64_list": "int64_list"}
_PADDING_BYTES = 8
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


class Found(NamedTuple):
    """One feature of all the records.

    If it has a `kind`, each slice is a string or a packed run of numbers of that kind. Otherwise
    each is a whole `tf.train.Feature` message.
    """

    slices: Slices
    kind: str | None = None


def find_features(
    payloads: Sequence[Buffer], first: Mapping[str, tuple[str | None, Sequence[Buffer]]]
) -> dict[str, Found] | None:
    """Returns None unless all records list the features of the first, which is given as parsed."""
    splits = splits_of(np.fromiter(map(len, payloads), np.int64, len(payloads)))
    # Thanks to the zeros, a word can be read at any cursor up to the end of the last record.
    data = b"".join([*payloads, bytes(_PADDING_BYTES)])
    entries = _only_field(Slices(data, splits[:-1], splits[1:]), _FIRST)
    if entries is None:
        return None
    features, cursors, ends = {}, entries.starts, entries.stops
    for name, (kind, runs) in first.items():
        if (entry := _first_field(Slices(data, cursors, ends), _FIRST)) is None:
            return None
        whole, found = Slices(data, cursors, entry.stops), None
        if kind and len(runs) == 1:
            found = _after_header(whole, name, kind, len(runs[0]))
        if (found := found or _after_key(entry, name)) is None:
            return None
        features[name], cursors = found, entry.stops
    return features if (cursors == ends).all() else None


def _after_header(entries: Slices, name: str, kind: str, first_size: int) -> Found | None:
    """Steps over all the headers of each entry at once, if the values are of similar sizes.

    The headers follow from the size of the values, so they need only be compared with a table.
    """
    data, starts, stops = entries
    width = int(stops[0] - starts[0]) - first_size
    values = starts + width
    sizes = stops - values
    low, high = int(sizes.min()), int(sizes.max())
    if low < 1 or high - low > len(sizes) // 8:
        return None
    headers = [feature_prefix(name, _STORED_AS[kind], size) for size in range(low, high + 1)]
    if not len(headers[0]) == len(headers[-1]) == width:
        return None
    expected = np.frombuffer(b"".join(headers), f"V{width}").take(sizes - low)
    is_same = windows(data, width)[starts].tobytes() == expected.tobytes()
    return Found(Slices(data, values, stops), kind) if is_same else None


def _after_key(entries: Slices, name: str) -> Found | None:
    data, text = entries.data, name.encode()
    key = _first_field(entries, _FIRST)
    if not text or key is None or (key.stops - key.starts != len(text)).any():
        return None
    if windows(data, len(text))[key.starts].tobytes() != text * len(key.starts):
        return None
    features = _only_field(Slices(data, key.stops, entries.stops), _SECOND)
    return features and Found(features)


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
    try:
        return Slices(data, *varint.field_contents(raw, cursors))
    except ValueError:
        return None


def _first_field(messages: Slices, tag: int) -> Slices | None:
    field = _field_at(messages.data, messages.starts, tag)
    return field if field and (field.stops <= messages.stops).all() else None


def _only_field(messages: Slices, tag: int) -> Slices | None:
    field = _field_at(messages.data, messages.starts, tag)
    return field if field and (field.stops == messages.stops).all() else None
