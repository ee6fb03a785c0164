"""Encodes columns as serialized `tf.train.Example` records, without TensorFlow or protobuf.

An Example is nested length-prefixed messages. Everything before a feature's values depends only on
its name, kind and length, so those prefixes are cached and a record is one `join`.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format import framing, varint
from tfshards._format.columns import Column, Columns, count_rows, flatten, splits_of
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._storage.storage import Buffer

_SMALL_BYTES = 128
_KIND_TAGS = {"float_list": b"\x12", "int64_list": b"\x1a"}


def encode_records(columns: Columns, schema: Schema) -> framing.Records:
    """Returns one framed record per row. The columns must already fit the schema."""
    parts: list[Sequence[Buffer]] = []
    lengths = np.zeros(count_rows(columns), np.int64)
    for name in sorted(schema):  # The order of protobuf's own deterministic serialization.
        bodies, sizes = _bodies(columns[name], field := schema[name])
        # A scalar string has the same encoding as raw bytes.
        stored_as = field.stored_as if field.shape or field.dtype not in STRINGS else "raw:uint8"
        distinct, which = np.unique(sizes, return_inverse=True)
        prefixes = [feature_prefix(name, stored_as, size) for size in distinct.tolist()]
        parts += [np.fromiter(prefixes, object)[which].tolist(), bodies]
        lengths += sizes + np.fromiter(map(len, prefixes), np.int64)[which]
    if np.max(lengths, initial=0) > framing.MAX_RECORD_BYTES - 8:
        raise InputError(
            f"A row takes {int(np.max(lengths)):,} bytes, and a tf.train.Example must stay under "
            "2 GiB. Split it into several rows."
        )
    heads = map(_field_head, lengths.tolist())
    return framing.frame(map(b"".join, zip(heads, *parts, strict=True)))


def raw_record_prefix(name: str, size: int) -> bytes:
    """Returns what precedes `size` bytes in an Example that has them as its only feature."""
    prefix = feature_prefix(name, "raw:uint8", size)
    return _field_head(len(prefix) + size) + prefix


def scalar_spans(
    records: framing.Records, schema: Schema, names: Sequence[str]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Finds where scalar fields' encoded values start and stop, in what `encode_records` made.

    All records are walked at once, which is far faster than parsing each.
    """
    data = np.frombuffer(records.data, np.uint8)
    enter = functools.partial(varint.field_contents, data)
    spans, last = {}, max(names)
    entries = enter(splits_of(records.sizes)[:-1] + framing.HEADER_BYTES)[0]
    for name in sorted(name for name in schema if name <= last):
        keys, entries = enter(entries)
        if name in names:
            lists = enter(enter(keys)[1])[0]
            spans[name] = enter(enter(lists)[0])
    return spans


def _bodies(column: Column, field: Field) -> tuple[Sequence[Buffer], np.ndarray]:
    """Returns each row's encoded values, and their sizes."""
    values, splits = flatten(column)
    if field.stored_as == "bytes_list":
        items = values.tolist()
        if field.shape:
            items = list(map(operator.add, map(_field_head, map(len, items)), items))
            if (counts := np.diff(splits)).max(initial=0) > 1:
                items = [b"".join(items[a:b]) for a, b in itertools.pairwise(splits.tolist())]
            else:  # Optional strings are common, and need no joining.
                places = np.where(counts, splits[:-1], -1)
                items = np.fromiter([*items, b""], object)[places].tolist()
        return items, np.fromiter(map(len, items), np.int64, len(items))
    data: Buffer
    if field.stored_as == "int64_list":
        data, splits = varint.encode(values, splits)
    else:
        values = np.ascontiguousarray(values, numpy_dtype(field.raw_dtype or "float32"))
        data, splits = values.view(np.uint8).data, splits * values.itemsize
    sizes = np.diff(splits)
    if len(data) < _SMALL_BYTES * len(splits):  # For small values, copies are quicker than views.
        data = bytes(data)
        if len(sizes) and sizes.min() == sizes.max() > 0:
            return np.frombuffer(data, f"V{sizes[0]}", len(sizes), splits[0]).tolist(), sizes
    return [data[start:stop] for start, stop in itertools.pairwise(splits.tolist())], sizes


@functools.lru_cache(maxsize=1 << 16)
def _field_head(length: int) -> bytes:
    """Returns the tag and length that precede `length` bytes in protobuf field number 1."""
    return b"\x0a" + varint.encode_one(length)


@functools.lru_cache(maxsize=1 << 16)
def feature_prefix(name: str, stored_as: str, size: int) -> bytes:
    """Returns what precedes `size` bytes of values: map entry, key, Feature and list headers."""
    # Each string of a bytes list already has its tag and length. An empty list of numbers is left
    # out.
    bare = stored_as == "bytes_list" or (stored_as in _KIND_TAGS and not size)
    head = b"" if bare else _field_head(size)
    for tag in (_KIND_TAGS.get(stored_as, b"\x0a"), b"\x12"):
        head = tag + varint.encode_one(len(head) + size) + head
    key = name.encode()
    head = _field_head(len(key)) + key + head
    return _field_head(len(head) + size) + head
