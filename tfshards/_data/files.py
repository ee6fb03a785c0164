"""Serialized records of TFRecord files that have no index."""

import collections
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets
from tfshards._data.exiting import called_by_graph
from tfshards._data.graph import int64, paths, traced, unless
from tfshards._data.native import can_read
from tfshards._format import foreign
from tfshards._format.framing import FRAMING_BYTES
from tfshards._inputs.tfrecords import RecordFile
from tfshards._order.host import Host
from tfshards._storage import storage

_BUFFER_BYTES = 1 << 18
CHECKED_RECORDS = 32
_DAMAGED = "has a corrupt record, or is cut short."
_END = b"\xff"  # Marks the end of a file. No valid tf.train.Example has these bytes.


def file_records(
    files: list[RecordFile], host: Host, cycle_length: int, gcs_client: str | None
) -> tf.data.Dataset:
    """Yields `(file, record)` for this host's share of the files.

    With fewer files than hosts, every host reads all the files and keeps its share of the records.
    """
    whole_files = len(files) >= host.stride
    mine = files[host.offset :: host.stride] if whole_files else files
    urls = [each.file.url for each in mine]
    compressions = [each.compression for each in mine]
    # Only inflating a ZLIB file in Python shows whether it is whole.
    if can_read(urls, gcs_client) and "ZLIB" not in compressions:
        sizes = int64(storage.for_each(_stated_size, mine, "".join(urls[:1])))
        listed = tf.data.Dataset.from_tensor_slices((paths(urls), compressions, sizes))
        checked = functools.partial(_checked_records, "GZIP" in compressions)
        records = listed.interleave(traced(checked), cycle_length)
    else:
        names = paths(map(without_secrets, urls))
        listed = tf.data.Dataset.from_tensor_slices((paths(urls), compressions, names))
        records = listed.interleave(_fetched_records, cycle_length)
    return records if whole_files else records.shard(host.stride, host.offset)


def _stated_size(each: RecordFile) -> int:
    """Returns a file's size. A GZIP file ends with that of its last member, modulo 2**32."""
    size = each.file.size or 0
    if each.compression != "GZIP":
        return size
    return int.from_bytes(storage.read(each.file.url, max(size - 4, 0), size), "little")


@called_by_graph()
def _is_damaged(url: bytes, compression: bytes) -> bool:
    try:
        collections.deque(foreign.payloads(os.fsdecode(url), compression.decode()), 0)
    except InputError:
        return True
    return False


@traced
def _fetched_records(file: tf.Tensor, compression: tf.Tensor, name: tf.Tensor) -> tf.data.Dataset:
    """Reads a file through Python, where TensorFlow cannot or should not."""

    @called_by_graph()
    def batches(url: bytes, kind: bytes) -> Iterator[np.ndarray]:
        try:
            for batch in foreign.in_batches(foreign.payloads(os.fsdecode(url), kind.decode())):
                yield np.array(list(map(bytes, batch)), object)
        except InputError as error:
            raise InputError(f"{os.fsdecode(url)} {_DAMAGED} {error}") from None

    records = tf.data.Dataset.from_generator(
        batches, args=(file, compression), output_signature=tf.TensorSpec([None], tf.string)
    )
    return records.unbatch().map(traced(lambda record: (name, record)))


def _checked_records(has_gzip: bool, file: Any, compression: Any, size: Any) -> tf.data.Dataset:
    """Reads a file with TensorFlow, and raises an error that names it if a record is damaged.

    TensorFlow's own error does not name the file, so it is only logged. The records are numbered
    both before and after errors are dropped. An error uses up one of the first numbers, so the two
    numberings differ from then on, which `check` detects. A file that ends in a record's header
    gives no error at all, so the records must also add up to `size` bytes. Those of a GZIP file
    with several members do not, and only inflating it in Python tells it from a cut one.
    """

    def is_damaged() -> tf.Tensor:
        found = tf.numpy_function(_is_damaged, [file, compression], tf.bool, stateful=False)
        return tf.ensure_shape(found, [])

    @traced
    def check(seen: tf.Tensor, batch: Any) -> Any:
        positions, (numbers, records) = batch
        is_last = tf.equal(records[-1], _END)
        records = tf.boolean_mask(records, tf.not_equal(records, _END))
        seen += tf.reduce_sum(tf.cast(tf.strings.length(records), tf.int64) + FRAMING_BYTES)
        is_cut = is_last & tf.not_equal(seen % 2**32, size % 2**32)
        if has_gzip:
            is_cut = tf.cond(is_cut, is_damaged, lambda: tf.constant(False))
        has_failed = tf.not_equal(positions[-1], numbers[-1]) | is_cut
        name = unless(has_failed, [file, _DAMAGED], file)
        return seen, (tf.fill(tf.shape(records), name), records)

    # Below, `ignore_errors` would retry for ever a file that cannot be opened. So this opens the
    # file first, and yields nothing.
    opened = tf.data.FixedLengthRecordDataset(file, 1, buffer_size=1).take(1).skip(1)
    opened = opened.map(traced(lambda record: (file, record)))
    records = tf.data.TFRecordDataset(file, compression, _BUFFER_BYTES)
    ended = records.concatenate(tf.data.Dataset.from_tensors(_END))
    numbered = ended.enumerate().ignore_errors(True).enumerate()
    return opened.concatenate(numbered.batch(CHECKED_RECORDS).scan(int64(0), check).unbatch())
