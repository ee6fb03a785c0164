"""The rows of row datasets, in the graph."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfshards._data.graph import Batch, Runs, int64
from tfshards._data.ops import GRAPH
from tfshards._data.parse import parse_rows, tf_dtype
from tfshards._data.pipeline import Compact
from tfshards._data.shards import Reader, split_at_shards
from tfshards._plan.groups import Group


class Rows:
    """Reads rows.

    A row's compact form is its serialized record. If a record holds several rows, it is the row's
    decoded fields instead.
    """

    def __init__(self, group: Group, reader: Reader) -> None:
        self.group, self.reader = group, reader
        self._splits, self._per_record = int64(group.splits), group.manifest.samples_per_record
        self._fields = group.manifest.schema if self._per_record > 1 else {}
        self.dtypes: Sequence[tf.DType] = [*map(tf_dtype, self._fields.values())] or [tf.string]

    def shapes(self, seq_len: Any) -> Sequence[Sequence[Any]]:
        return [field.shape for field in self._fields.values()] or [()]

    def find(self, starts: tf.Tensor, firsts: tf.Tensor, seq_len: Any) -> tuple[Runs, Any]:
        lows, highs = GRAPH.take(starts, firsts[:-1]), GRAPH.take(starts, firsts[1:] - 1) + 1
        shard, start, stop = split_at_shards(self._splits, lows, highs)
        first, after = start // self._per_record, (stop - 1) // self._per_record + 1
        base = GRAPH.take(self._splits, shard)
        shifts = (GRAPH.before(after - first) - first) * self._per_record - base
        rows = starts + GRAPH.take(shifts, GRAPH.count_to(base + start, starts) - 1)
        return Runs(shard, first, after), rows

    def decode(self, records: tf.Tensor, places: Any, seq_len: Any) -> Compact:
        columns = parse_rows(records, self.group.manifest) if self._fields else {"": records}
        return tuple(GRAPH.take(values, places) for values in columns.values())

    def unpack(self, compact: Compact, seq_len: Any) -> Batch:
        if self._fields:
            return dict(zip(self._fields, compact, strict=True))
        return parse_rows(compact[0], self.group.manifest)


def padded(values: Any, count: tf.Tensor) -> Any:
    """Appends `count` padding rows, which are zeros, or empty if the field has a free axis."""
    if not isinstance(values, tf.RaggedTensor):
        shape = tf.concat([[count], tf.constant(values.shape[1:].as_list(), tf.int64)], 0)
        return tf.concat([values, tf.zeros(shape, values.dtype)], 0)
    if (length := values.shape[1]) is not None:
        inner = padded(values.values, count * length)
        return tf.RaggedTensor.from_uniform_row_length(
            inner, values.uniform_row_length, validate=False
        )
    lengths = tf.pad(values.row_lengths(), [[0, count]])
    return tf.RaggedTensor.from_row_lengths(values.values, lengths, validate=False)
