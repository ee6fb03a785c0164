"""Serialized records of TFRecord files that have no index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import paths, traced
from tfshards._data.native import can_read
from tfshards._format import foreign
from tfshards._inputs.tfrecords import RecordFile
from tfshards._order.host import Host

_BUFFER_BYTES = 1 << 18
CHECKED_RECORDS = 32
_END = b"\xff"  # Marks the end of a file. No valid tf.train.Example has these bytes.


def file_records(files: list[RecordFile], host: Host, cycle_length: int) -> tf.data.Dataset:
    """Yields `(file, record)` for this host's share of the files.

    With fewer files than hosts, every host reads all the files and keeps its share of the records.
    """
    whole_files = len(files) >= host.stride
    mine = files[host.offset :: host.stride] if whole_files else files
    urls = [each.file.url for each in mine]
    names = paths(urls), [each.compression for each in mine]
    read_file = _checked_records if can_read(urls) else _fetched_records
    records = tf.data.Dataset.from_tensor_slices(names).interleave(read_file, cycle_length)
    return records if whole_files else records.shard(host.stride, host.offset)


@traced
def _fetched_records(file: tf.Tensor, compression: tf.Tensor) -> tf.data.Dataset:
    """Reads a file through Python, for a store that TensorFlow has no file system for."""

    def batches(url: bytes, kind: bytes) -> Iterator[np.ndarray]:
        for batch in foreign.in_batches(foreign.payloads(url.decode(), kind.decode())):
            yield np.array(list(map(bytes, batch)), object)

    records = tf.data.Dataset.from_generator(
        batches, args=(file, compression), output_signature=tf.TensorSpec([None], tf.string)
    )
    return records.unbatch().map(traced(lambda record: (file, record)))


@traced
def _checked_records(file: tf.Tensor, compression: tf.Tensor) -> tf.data.Dataset:
    """Reads a file with TensorFlow, and raises an error that names it if a record is damaged.

    TensorFlow's own error does not name the file, so it is only logged. The records are numbered
    both before and after errors are dropped. An error uses up one of the first numbers, so the two
    numberings differ from then on, which `check` detects.
    """

    @traced
    def check(positions: tf.Tensor, numbered: tuple[tf.Tensor, tf.Tensor]) -> Any:
        numbers, records = numbered
        data = [file, "has a corrupt record, or is cut short."]
        passed = tf.raw_ops.Assert(condition=tf.equal(positions[-1], numbers[-1]), data=data)
        with tf.control_dependencies([passed]):
            records = tf.boolean_mask(records, tf.not_equal(records, _END))
            return tf.fill(tf.shape(records), file), records

    # Below, `ignore_errors` would retry for ever a file that cannot be opened. So this opens the
    # file first, and yields nothing.
    opened = tf.data.FixedLengthRecordDataset(file, 1, buffer_size=1).take(1).skip(1)
    opened = opened.map(traced(lambda record: (file, record)))
    records = tf.data.TFRecordDataset(file, compression, _BUFFER_BYTES)
    ended = records.concatenate(tf.data.Dataset.from_tensors(_END))
    numbered = ended.enumerate().ignore_errors(True).enumerate()
    return opened.concatenate(numbered.batch(CHECKED_RECORDS).map(check).unbatch())
