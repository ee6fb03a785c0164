"""The windows of token datasets, in the graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import Batch, Runs, int64
from tfshards._data.ops import GRAPH
from tfshards._data.parse import parse_flat
from tfshards._data.pipeline import Compact
from tfshards._data.shards import Reader, split_at_shards
from tfshards._format import index
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.schema import Field
from tfshards._plan.groups import Group


class Windows:
    """The piece at `start` is `stream[start : start + seq_len + 1]`.

    Its compact form is those ids in the narrowest dtype, seen as int64 words, which TensorFlow
    copies faster. With `segments`, a byte string follows, with the int64 places of the documents
    that start inside it. A piece that passes the end of the stream is filled with zeros.
    """

    def __init__(self, group: Group, reader: Reader, *, segments: bool) -> None:
        self.group, self.reader, self._segments = group, reader, segments
        self._splits, self._manifest = int64(group.splits), group.manifest
        self._key = str(self._manifest.token_key)
        self._id_dtype = tf.as_dtype(group.id_dtype)
        self.dtypes: Sequence[tf.DType] = [tf.int64, tf.string][: 1 + segments]

    def shapes(self, seq_len: Any) -> Sequence[Sequence[Any]]:
        return [(self._words(seq_len),), ()][: 1 + self._segments]

    def _words(self, seq_len: Any) -> Any:
        return seq_len * self._id_dtype.size // 8 + 1

    def find(self, starts: tf.Tensor, firsts: tf.Tensor, seq_len: Any) -> tuple[Runs, Any]:
        lows, highs = GRAPH.take(starts, firsts[:-1]), GRAPH.take(starts, firsts[1:] - 1) + seq_len
        runs = split_at_shards(self._splits, lows, tf.minimum(highs + 1, self.group.size))
        first, before = self._find(runs.shard, runs.start)
        after = self._find(runs.shard, runs.stop - 1)[0] + 1
        base = GRAPH.take(self._splits, runs.shard)
        run = GRAPH.count_to(base + runs.start, starts) - 1
        # Each piece lies this far behind the start of a record.
        record = GRAPH.take(GRAPH.before(after - first), run)
        behind = starts - GRAPH.take(base + before, run)
        return Runs(runs.shard, first, after), (record, behind, runs)

    def decode(self, records: tf.Tensor, places: Any, seq_len: Any) -> Compact:
        (record, behind, runs), dtype = places, self._id_dtype
        (ids, lengths), *documents = self._parse(records, runs)
        offsets = GRAPH.before(lengths)
        places = GRAPH.take(offsets, record) + behind
        cut = _slices(ids, dtype, places, tf.zeros_like(places) + seq_len + 1)
        size = tf.cast(self._words(seq_len) * 8, tf.int32)
        windows = tf.io.decode_raw(cut, tf.int64, fixed_length=size)
        if not self._segments:
            return (windows,)
        found = GRAPH.arange(0)
        for within, each in documents:
            found = tf.cast(within, tf.int64) + GRAPH.take(offsets, GRAPH.owners(each))
        low, high = GRAPH.count_to(found, places), GRAPH.count_to(found, places + seq_len - 1)
        piece, number = GRAPH.spread(high - low)
        inside = GRAPH.take(found, GRAPH.take(low, piece) + number) - GRAPH.take(places, piece)
        return windows, _slices(inside, tf.int64, GRAPH.before(high - low), high - low)

    def _parse(self, records: tf.Tensor, runs: Runs) -> list[Any]:
        """Returns the ids end to end with each record's count, and likewise any document starts.

        Ids that are stored raw come as one byte string.
        """
        schema, key = self._manifest.schema, self._key
        wanted = [key, STARTS_KEY] if self._segments and STARTS_KEY in schema else [key]
        fields = {name: schema[name] for name in wanted}
        if schema[key].raw_dtype:
            # Read as a string, they are copied once less.
            parsed = parse_flat(records, {**fields, key: Field("bytes", ())})
            lengths = tf.cast(tf.strings.length(raw := parsed[key][0]), tf.int64)
            parsed[key] = tf.strings.reduce_join(raw), lengths // self._id_dtype.size
        elif size := self._manifest.record_tokens:
            # Records of known length parse faster. Only a shard's last one can be shorter.
            full = {**fields, key: dataclasses.replace(schema[key], shape=(size,))}
            in_full = GRAPH.take(np.diff(self.group.splits) // size * size, runs.shard)
            parsed = tf.cond(
                tf.reduce_all(runs.stop <= in_full),
                lambda: parse_flat(records, full),
                lambda: parse_flat(records, fields),
            )
        else:
            parsed = parse_flat(records, fields)
        return [parsed[name] for name in wanted]

    def _find(self, shards: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the record of each shard that holds a token, and the tokens before it."""
        if size := self._manifest.record_tokens:
            return tokens // size, tokens // size * size
        pages = int64([shard.records // index.PAGE_ENTRIES for shard in self.group.shards])
        return tf.map_fn(
            lambda each: self._search(*each),
            (shards, tokens, GRAPH.take(pages, shards)),
            fn_output_signature=(tf.int64, tf.int64),
        )

    def _search(self, shard: tf.Tensor, token: tf.Tensor, last_page: tf.Tensor) -> Any:
        def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            middle = (low + high + 1) // 2
            reached = self.reader.page(shard, middle)[0, index.TOKENS] <= token
            return tf.where(reached, middle, low), tf.where(reached, high, middle - 1)

        page, _ = tf.while_loop(tf.less, halve, (int64(0), last_page))
        befores = self.reader.page(shard, page)[:, index.TOKENS]
        entry = GRAPH.count_to(befores, token[None])[0] - 1
        return page * index.PAGE_ENTRIES + entry, befores[entry]

    def unpack(self, compact: Compact, starts: tf.Tensor, seq_len: Any) -> Batch:
        words, *documents = compact
        width = self._words(seq_len) * (8 // self._id_dtype.size)
        ids = GRAPH.reshape(tf.bitcast(words, self._id_dtype), [-1, width])
        inputs, targets = (tf.cast(ids[:, n : n + seq_len], tf.int32) for n in (0, 1))
        batch = {"inputs": inputs, "targets": targets}
        return {**batch, **_segments(documents[0], seq_len)} if documents else batch


def _slices(values: tf.Tensor, dtype: tf.DType, starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns slices of a vector, or of its bytes, as byte strings of values of `dtype`.

    `substr` is the one op that cuts many at once.
    """
    starts *= dtype.size
    if values.dtype != tf.string:
        size, values = GRAPH.size(values), tf.io.serialize_tensor(tf.cast(values, dtype))
        # A serialized tensor ends in its values' bytes.
        starts += tf.cast(tf.strings.length(values), tf.int64) - size * dtype.size
    return tf.strings.substr(values, starts, lengths * dtype.size)


def _segments(documents: tf.Tensor, seq_len: Any) -> Batch:
    """Numbers the documents of each row, and the tokens of each document.

    documents        2     5
    segment_ids  1 1 2 2 2 3
    positions    0 1 0 1 2 0
    """
    inside = tf.io.decode_raw(tf.strings.reduce_join(documents), tf.int64)
    row, number = GRAPH.spread(tf.cast(tf.strings.length(documents), tf.int64) // 8 + 1)
    earlier = GRAPH.arange(GRAPH.size(row)) - row
    begins = tf.where(number > 0, GRAPH.take(tf.pad(inside, [[1, 0]]), earlier), 0) + row * seq_len
    lengths = tf.concat([begins[1:], [GRAPH.size(documents) * seq_len]], 0)[: tf.size(row)] - begins
    # One range for each segment holds its id in the high bits, and the positions in the low ones.
    dtype, bits = (
        (tf.int32, 15) if isinstance(seq_len, int) and seq_len <= 2**15 else (tf.int64, 32)
    )
    firsts, lengths = tf.cast((number + 1) * 2**bits, dtype), tf.cast(lengths, dtype)
    both = tf.raw_ops.RaggedRange(starts=firsts, limits=firsts + lengths, deltas=tf.ones([], dtype))
    both = GRAPH.reshape(both[1], [-1, seq_len])
    return {
        "segment_ids": tf.cast(tf.bitwise.right_shift(both, bits), tf.int32),
        "positions": tf.cast(both & (2**bits - 1), tf.int32),
    }
