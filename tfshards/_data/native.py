"""Reads a dataset's files through TensorFlow's own file systems."""

import os
from collections.abc import Iterable

import tensorflow as tf

from tfshards._base import log
from tfshards._data.graph import PARALLEL, int64, traced
from tfshards._format import index, storage
from tfshards._format.stored import Stored

_LARGE_RECORD_BYTES = 1 << 12  # From here on, a buffer only adds a copy.
_MAX_BUFFER_BYTES = 1 << 22
_GCS_BLOCK = "GCS_READ_CACHE_BLOCK_SIZE_MB"


def can_read(urls: Iterable[str]) -> bool:
    schemes = {url.partition("://")[0] for url in urls if not storage.is_local(url)}
    return schemes <= set(tf.io.gfile.get_registered_schemes())


class NativeReader:
    parallel = PARALLEL

    def __init__(self, data: Stored, files: list[str], indexes: list[str]) -> None:
        self._width, self._record_bytes = data.manifest.index_width, data.record_bytes
        self._files, self._indexes = tf.constant(files, tf.string), tf.constant(indexes, tf.string)
        self._is_local = all(map(storage.is_local, files))
        if any(url.startswith("gs://") for url in files) and _GCS_BLOCK not in os.environ:
            log.warning(
                "TensorFlow fetches 64 MB from gs:// wherever it seeks, so a shuffled read is "
                f"slow. Set {_GCS_BLOCK}=1 before Python starts, or write the path with gcs://."
            )

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        file, offset = tf.gather(self._indexes, shard), number * index.page_bytes(self._width)
        marks, page = _counted(file, offset, int64(1), int64(0), shard).get_single_element()
        with tf.control_dependencies([_check(marks, self._indexes)]):
            return tf.reshape(tf.io.decode_raw(page, tf.int64), [-1, self._width])

    def read(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        batch = self._marked(shard, start, stop).batch(stop - start)
        return self._checked(*batch.get_single_element())

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        @traced
        def read_run(shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            return self._marked(shard, start, stop).batch(size).map(self._checked).unbatch()

        return runs.interleave(read_run, cycle_length)

    def _marked(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        """Returns `(mark, record)` pairs, of which every batch must go through `_checked`."""
        page = self.page(shard, start // index.PAGE_ENTRIES)
        offset = page[start % index.PAGE_ENTRIES, index.OFFSET]
        # Whatever the buffer holds past the run's end is read for nothing.
        buffer = tf.minimum((stop - start) * self._record_bytes // 8, _MAX_BUFFER_BYTES)
        if self._record_bytes >= _LARGE_RECORD_BYTES and self._is_local:
            buffer = int64(0)
        return _counted(tf.gather(self._files, shard), offset, stop - start, buffer, shard)

    @traced
    def _checked(self, marks: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([_check(marks[-1], self._files)]):
            return tf.identity(records)


def _counted(
    file: tf.Tensor, offset: tf.Tensor, count: tf.Tensor, buffer: tf.Tensor, number: tf.Tensor
) -> tf.data.Dataset:
    """Yields `count` marked records from byte `offset`, or fewer and then the mark `-1 - number`.

    TensorFlow's error for a damaged record does not name the file, and a file that ends early
    gives none. So errors are only logged here, which ends the file, and `_check` raises one.

    Call this only inside a dataset's function: serializing the op itself loses the offset.
    """
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=file, compression_type="", buffer_size=buffer, byte_offsets=offset
    )
    records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
    # The range also ends the attempts to open a file that has gone.
    marked = tf.data.Dataset.zip(tf.data.Dataset.range(count), records).ignore_errors(True)
    return marked.concatenate(tf.data.Dataset.from_tensors((-1 - number, ""))).take(count)


def _check(mark: tf.Tensor, files: tf.Tensor) -> tf.Operation:
    file = tf.gather(files, tf.maximum(-1 - mark, 0))
    problem = "has a corrupt record, or cannot be read. Run `tfshards verify` on its dataset."
    return tf.raw_ops.Assert(condition=mark >= 0, data=[file, problem])
