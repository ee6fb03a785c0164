"""The windows of a token dataset, as examples."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._base.errors import DatasetError
from tfshards._data.examples import MIXED_BLOCKS, Packed, read_runs
from tfshards._data.graph import Batch, int64, traced
from tfshards._data.parse import parse_flat
from tfshards._data.shards import Shards, split_at_shards
from tfshards._format import index
from tfshards._format.columns import splits_of
from tfshards._format.manifest import STARTS_KEY

_BLOCK_TOKENS = 1 << 17
_LARGE_BATCH = 256  # Above this, blocks are half the size: the batches themselves need the memory.
_MAX_RECORD_TOKENS = 1 << 20


class Windows:
    """Window `i` is `stream[i * seq_len : (i + 1) * seq_len + 1]`.

    A buffer holds rows of `seq_len` ids in the narrowest dtype, and with `segments` a like array of
    where documents start. A window's last id is the first of the next row, so each range of windows
    is followed by a spare row.
    """

    noun = "window"
    spare_rows = 1

    def __init__(
        self, shards: Shards, seq_len: int, batch_size: int, *, segments: bool, partial: bool
    ) -> None:
        """With `partial`, a last window that is not full counts too."""
        self.shards, self._seq_len, self._segments = shards, seq_len, segments
        self._manifest = manifest = shards.manifest
        self._splits = splits_of([shard.tokens for shard in manifest.shards])
        self._tokens = int(self._splits[-1])
        targets = max(self._tokens - 1, 0)
        self.count = -(-targets // seq_len) if partial else targets // seq_len
        self.unpacked_bytes = seq_len * (16 if segments else 8)
        block_tokens = _BLOCK_TOKENS // (2 if batch_size > _LARGE_BATCH else 1)
        self.block_size = -(-block_tokens // seq_len)
        self.mixed_blocks = min(max(MIXED_BLOCKS * block_tokens // seq_len, 1), MIXED_BLOCKS)
        self._dtype = tf.uint16 if (manifest.vocab_size or 2**31) <= 2**16 else tf.int32
        self._check_records()
        if segments and STARTS_KEY not in manifest.schema:
            log.warning(f"{shards.path} records no documents, so each row is one segment.")

    def _check_records(self) -> None:
        size = self._tokens // max(self.shards.num_records, 1)
        problem = f"{self.shards.path} has records of {size:,} tokens, and each is read whole"
        remedy = "Run `tfshards reshard` on it, which writes small ones."
        if size > _MAX_RECORD_TOKENS:
            raise DatasetError(f"{problem}. {remedy}")
        if size > _BLOCK_TOKENS // 8:
            log.warning(f"{problem}, so reading is slow. {remedy}")

    def load(self, starts: tf.Tensor, counts: tf.Tensor) -> tf.data.Dataset:
        firsts = starts * self._seq_len
        stops = tf.minimum(firsts + counts * self._seq_len + 1, self._tokens)
        shard, start, stop, origin = split_at_shards(self._splits, firsts, stops)
        ends_range = tf.not_equal(origin, tf.concat([origin[1:], [-1]], 0))
        missing = tf.gather(firsts + (counts + 1) * self._seq_len - stops, origin)
        runs = shard, start, stop, tf.where(ends_range, missing, 0)
        flat = read_runs(self.shards, runs, self._read_run)
        shape = [-1, self._seq_len]
        return flat.map(traced(lambda *arrays: tuple(tf.reshape(each, shape) for each in arrays)))

    def _read_run(
        self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, padding: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        first, before = self._find(shard, start)
        records = self.shards.reader.read(shard, first, self._find(shard, stop - 1)[0] + 1)
        schema, key = self._manifest.schema, str(self._manifest.token_key)
        wanted = [key, STARTS_KEY] if self._segments and STARTS_KEY in schema else [key]
        fields = {name: schema[name] for name in wanted}
        if size := self._manifest.record_tokens:
            # Records of known length parse faster. Only a shard's last one can be shorter.
            full = {**fields, key: dataclasses.replace(schema[key], shape=(size,))}
            all_full = stop <= tf.gather(np.diff(self._splits) // size * size, shard)
            parsed = tf.cond(
                all_full, lambda: parse_flat(records, full), lambda: parse_flat(records, fields)
            )
        else:
            parsed = parse_flat(records, fields)
        ids, lengths = parsed[key]
        ids = tf.cast(ids, self._dtype)[start - before : stop - before]
        ids = tf.concat([ids, tf.zeros([padding], self._dtype)], 0)
        if not self._segments:
            return (ids,)
        positions = tf.zeros([0], tf.int64)
        if STARTS_KEY in parsed:
            places, counts = parsed[STARTS_KEY]
            positions = places + tf.repeat(tf.cumsum(lengths, exclusive=True), counts) + before
            positions = (
                tf.boolean_mask(positions, (start <= positions) & (positions < stop)) - start
            )
        marks = tf.ones_like(positions, tf.uint8)
        return ids, tf.scatter_nd(positions[:, None], marks, tf.shape(ids, tf.int64))

    def _find(self, shard: tf.Tensor, token: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the record of a shard that holds a token, and the tokens before that record."""
        if size := self._manifest.record_tokens:
            return token // size, token // size * size

        def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            middle = (low + high + 1) // 2
            reached = self.shards.reader.page(shard, middle)[0, index.TOKENS] <= token
            return tf.where(reached, middle, low), tf.where(reached, high, middle - 1)

        records = self.shards.record_splits[1:] - self.shards.record_splits[:-1]
        last_page = tf.gather(int64(records), shard) // index.PAGE_ENTRIES
        page, _ = tf.while_loop(tf.less, halve, (int64(0), last_page))
        befores = self.shards.reader.page(shard, page)[:, index.TOKENS]
        entry = tf.searchsorted(befores, [token], "right", tf.int64)[0] - 1
        return page * index.PAGE_ENTRIES + entry, befores[entry]

    def take(self, buffer: Any, rows: tf.Tensor) -> Packed:
        following = tf.gather(tf.reshape(buffer[0], [-1]), (rows + 1) * self._seq_len)
        return following, *(tf.gather(array, rows) for array in buffer)

    def unpack(self, packed: Packed) -> Batch:
        following, ids, *marks = packed
        inputs = tf.cast(ids, tf.int32)
        targets = tf.concat([inputs[:, 1:], tf.cast(following, tf.int32)[:, None]], 1)
        batch = {"inputs": inputs, "targets": targets}
        return {**batch, **_segments(marks[0])} if marks else batch

    def unpack_padded(self, packed: Packed, first: tf.Tensor, size: int) -> Batch:
        left = self._tokens - 1 - (first + tf.range(size, dtype=tf.int64)) * self._seq_len
        real = tf.range(self._seq_len, dtype=tf.int64) < left[:, None]
        batch = {name: tf.where(real, values, 0) for name, values in self.unpack(packed).items()}
        return {**batch, "weights": tf.cast(real, tf.float32)}


def _segments(marks: tf.Tensor) -> Batch:
    """Numbers the documents of each row, and the tokens of each document.

    marks        0 0 1 0 0 1
    segment_ids  1 1 2 2 2 3
    positions    0 1 0 1 2 0
    """
    begins = tf.concat([tf.ones_like(marks[:, :1]), marks[:, 1:]], 1)
    flat = tf.reshape(begins, [-1])
    numbers = tf.cumsum(tf.cast(flat, tf.int32))
    starts = tf.cast(tf.where(flat)[:, 0], tf.int32)
    positions = tf.range(tf.size(flat)) - tf.gather(starts, numbers - 1)
    numbers = tf.reshape(numbers, tf.shape(marks))
    return {
        "segment_ids": numbers - numbers[:, :1] + 1,
        "positions": tf.reshape(positions, tf.shape(marks)),
    }
