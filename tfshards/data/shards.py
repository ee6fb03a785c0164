"""A dataset's shards as a graph sees them: runs of records, found through the index."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfshards import log
from tfshards.data.graph import int64, traced
from tfshards.format import index, storage
from tfshards.format.stored import Stored

_LARGE_RECORD_BYTES = 1 << 12  # From here on, a buffer only adds a copy.
_MAX_BUFFER_BYTES = 1 << 22


class Runs(NamedTuple):
    """Stretches of the shards, as vectors. `start` and `stop` count from the shard's start.

    Attributes:
        origin: The number of the range that a run is a part of.
    """

    shard: Any
    start: Any
    stop: Any
    origin: Any


def split_at_shards(splits: np.ndarray, starts: tf.Tensor, stops: tf.Tensor) -> Runs:
    """Divides ranges of a whole dataset among shards that begin at `splits`. No run is empty."""
    bounds = int64(splits)
    first = tf.searchsorted(bounds, starts, "right", tf.int64) - 1
    after = tf.maximum(tf.searchsorted(bounds, stops, "left", tf.int64), first)
    shards = tf.ragged.range(first, after)
    shard, origin = shards.values, shards.value_rowids()
    base, end = tf.gather(bounds, shard), tf.gather(bounds, shard + 1)
    start = tf.maximum(tf.gather(starts, origin), base) - base
    stop = tf.minimum(tf.gather(stops, origin), end) - base
    kept = tf.where(start < stop)[:, 0]
    return Runs(*(tf.gather(column, kept) for column in (shard, start, stop, origin)))


class Shards(Stored):
    """An open dataset, whose files are all there and of the right size."""

    def __init__(self, path: storage.PathLike) -> None:
        super().__init__(path)
        self.check_sizes()
        manifest = self.manifest
        if manifest.adopted:
            self._mention_other_files()
        self.record_bytes = self.size // max(self.num_records, 1)
        self._files = self._urls([shard.name for shard in manifest.shards])
        self._indexes = self._urls([shard.index for shard in manifest.shards])

    def _mention_other_files(self) -> None:
        listed = {shard.name for shard in self.manifest.shards}
        others = sorted(n for n in storage.sizes(self.path) if ".tfrec" in n and n not in listed)
        if others:
            log.warning(
                f"{self.path} has {len(others):,} TFRecord files that were not adopted, such as "
                f"{others[0]}. They are not read."
            )

    def _urls(self, names: list[str]) -> tf.Tensor:
        return tf.constant(list(map(self.url, names)), tf.string)

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        """Returns one page of a shard's index, as `[entries, width]`."""
        width, file = self.manifest.index_width, tf.gather(self._indexes, shard)
        pages = _counted(file, number * index.page_bytes(width), int64(1), int64(0), shard)
        marks, page = pages.get_single_element()
        with tf.control_dependencies([_check(marks, self._indexes)]):
            return tf.reshape(tf.io.decode_raw(page, tf.int64), [-1, width])

    def marked(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        """Returns `(mark, record)` pairs, of which every batch must go through `checked`."""
        page = self.page(shard, start // index.PAGE_ENTRIES)
        offset = page[start % index.PAGE_ENTRIES, index.OFFSET]
        # Whatever the buffer holds past the run's end is read for nothing.
        buffer = tf.minimum((stop - start) * self.record_bytes // 8, _MAX_BUFFER_BYTES)
        if self.record_bytes >= _LARGE_RECORD_BYTES and storage.is_local(self.path):
            buffer = int64(0)
        return _counted(tf.gather(self._files, shard), offset, stop - start, buffer, shard)

    def read(self, shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        """Returns a few records as one vector."""
        batch = self.marked(shard, start, stop).batch(stop - start)
        return self.checked(*batch.get_single_element())

    @traced
    def checked(self, marks: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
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
