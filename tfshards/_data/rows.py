"""The rows of a row dataset, as examples."""

from typing import Any

import tensorflow as tf

from tfshards._data.examples import MIXED_BLOCKS, Packed, read_runs
from tfshards._data.graph import Batch
from tfshards._data.parse import parse_rows
from tfshards._data.shards import Shards, split_at_shards
from tfshards._format.schema import STRINGS, numpy_dtype

_BLOCK_BYTES = 1 << 18
_MAX_BLOCK_ROWS = 256
_PACKED_RECORDS = 4  # In a block, at least: the record at each of its ends is read whole.


class Rows:
    """A buffer holds serialized records, or parsed rows where a record packs several."""

    noun = "row"
    spare_rows = 0

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self._per_record = shards.manifest.samples_per_record
        self.count = shards.num_records * self._per_record
        size = 1 << max(_row_bytes(shards) - 1, 0).bit_length()
        self.unpacked_bytes = size
        self.block_size = min(max(_BLOCK_BYTES // size, 1), _MAX_BLOCK_ROWS)
        room = MIXED_BLOCKS * _BLOCK_BYTES
        if self._per_record > 1:
            self.block_size = max(self.block_size, _PACKED_RECORDS * self._per_record)
            room *= _PACKED_RECORDS
        self.mixed_blocks = min(max(room // (size * self.block_size), 1), MIXED_BLOCKS)

    def load(self, starts: tf.Tensor, counts: tf.Tensor) -> tf.data.Dataset:
        splits = self.shards.record_splits * self._per_record
        runs = split_at_shards(splits, starts, starts + counts)[:3]
        return read_runs(self.shards, runs, self._read_run)

    def _read_run(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> Packed:
        each = self._per_record
        records = self.shards.reader.read(shard, start // each, (stop - 1) // each + 1)
        if each == 1:
            return (records,)
        rows = parse_rows(records, self.shards.manifest)
        return self.take((rows,), tf.range(stop - start) + start % each)

    def take(self, buffer: Any, rows: tf.Tensor) -> Packed:
        return tf.nest.map_structure(lambda values: tf.gather(values, rows), buffer)

    def unpack(self, packed: Packed) -> Batch:
        return packed[0] if self._per_record > 1 else parse_rows(packed[0], self.shards.manifest)

    def unpack_padded(self, packed: Packed, first: tf.Tensor, size: int) -> Batch:
        real = tf.clip_by_value(self.count - first, 0, size)
        batch = self.unpack(tf.nest.map_structure(lambda values: values[:real], packed))
        padded = {name: _padded(values, size - real) for name, values in batch.items()}
        return {**padded, "weights": tf.sequence_mask(real, size, tf.float32)}


def _row_bytes(shards: Shards) -> int:
    """Taken from the schema where it can be, so that the order is the same for any `store_as`."""
    fields = shards.manifest.schema.values()
    if any(field.is_ragged or field.dtype in STRINGS for field in fields):
        return shards.record_bytes // shards.manifest.samples_per_record
    return sum(field.size * numpy_dtype(field.dtype).itemsize for field in fields)


def _padded(values: Any, count: tf.Tensor) -> Any:
    """Appends `count` rows of zeros, or of nothing along a free axis."""
    if not isinstance(values, tf.RaggedTensor):
        shape = tf.concat([[count], tf.constant(values.shape[1:].as_list(), tf.int64)], 0)
        return tf.concat([values, tf.zeros(shape, values.dtype)], 0)
    if (length := values.shape[1]) is not None:
        inner = _padded(values.values, count * length)
        return tf.RaggedTensor.from_uniform_row_length(
            inner, values.uniform_row_length, validate=False
        )
    lengths = tf.pad(values.row_lengths(), [[0, count]])
    return tf.RaggedTensor.from_row_lengths(values.values, lengths, validate=False)
