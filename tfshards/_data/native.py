"""Reads a dataset's files through TensorFlow's own file systems."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._base.choices import GcsClient
from tfshards._base.errors import check_choice
from tfshards._data.graph import Decode, Find, Runs, int64, paths, traced, unless
from tfshards._data.ops import GRAPH
from tfshards._data.stages import flat_mapped, interleaved, mapped
from tfshards._format import index, layout
from tfshards._format.manifest import MARK
from tfshards._format.stored import REPLACED, Stored
from tfshards._storage import storage

_LARGE_RECORD_BYTES = 1 << 12  # For records of this size or more, a buffer only adds a copy.
_MAX_BUFFER_BYTES = 1 << 22
_GCS_BLOCK = "GCS_READ_CACHE_BLOCK_SIZE_MB"
_CALLS = 4
_PAGES_AT_ONCE = 32
_NEAR_PAGES = 16  # Reading through this many pages of an index is cheaper than opening it again.
_UNREADABLE = (
    "has a corrupt record, or cannot be read. Unless its dataset has just been replaced, run "
    "`tfshards verify` on that."
)

# `((numbers, records), (files, stops))`: the records of several runs as one numbered vector, and
# each run's file and the number at which it stops. Pass it to `_checked`, which raises an error if
# a record is missing.
_Fetched = tuple[tuple[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
# Some pages of indexes, and the number among them of the page that each run needs.
_Pages = tuple[_Fetched, tf.Tensor]


def can_read(urls: Iterable[str], gcs_client: str | None) -> bool:
    """Whether TensorFlow has a file system for all these files, and should use it."""
    check_choice("gcs_client", gcs_client or "fsspec", GcsClient)
    schemes = {url.partition("://")[0] for url in urls if not storage.is_local(url)}
    if "gs" in schemes and gcs_client != "tensorflow":
        return False
    return schemes <= set(tf.io.gfile.get_registered_schemes())


class NativeReader:
    def __init__(self, datasets: Sequence[Stored]) -> None:
        shards = [(data, shard) for data in datasets for shard in data.manifest.shards]
        files = [data.url(shard.name) for data, shard in shards]
        indexes = [data.url(shard.index) for data, shard in shards]
        self._width = datasets[0].manifest.index_width
        self._files, self._indexes = paths(files), paths(indexes)
        self._folders = paths(data.path for data in datasets)
        self._marks = tf.constant([data.manifest.marks for data in datasets])
        # The mean size of each shard's records, or 0 to read them with no buffer.
        sizes = np.array([data.record_bytes for data, _ in shards], np.int64)
        is_local = all(map(storage.is_local, files))
        self._buffered_bytes = int64(np.where(is_local & (sizes >= _LARGE_RECORD_BYTES), 0, sizes))
        if any(url.startswith("gs://") for url in files) and _GCS_BLOCK not in os.environ:
            log.warning(
                "TensorFlow fetches 64 MB from gs:// wherever it seeks, so a shuffled read is "
                f"slow. Set {_GCS_BLOCK}=1 before Python starts, or leave out gcs_client."
            )

    def page(self, shard: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        file, offset = tf.gather(self._indexes, shard), number * index.page_bytes(self._width)
        pages = _numbered(file, offset, int64(0), int64(1)).concatenate(_end())
        found, page = pages.take(1).get_single_element()
        page = unless(found < 0, [file, _UNREADABLE], page)
        return tf.reshape(tf.io.decode_raw(page, tf.int64), [-1, self._width])

    def read(self, loads: tf.data.Dataset, find: Find, decode: Decode) -> tf.data.Dataset:
        # Each stage has one function for all loads. A function inside a stage's dataset would be
        # set up anew for every load, which costs more than reading it.
        def pages(*load: Any) -> tf.data.Dataset:
            runs, rest = find(*load)
            return self._pages(runs, (runs, rest))

        def records(pages: _Pages, found: tuple[Runs, Any]) -> tf.data.Dataset:
            (shards, starts, stops), rest = found
            files, buffers = tf.gather(self._files, shards), self._buffers(shards, stops - starts)
            offsets = self._offsets(pages, starts)
            return _paired_with(_fetch(files, offsets, stops - starts, buffers), rest)

        fetched = interleaved(interleaved(loads, pages, _CALLS), records, _CALLS)
        return mapped(fetched, lambda own, rest: decode(_checked(own), rest), _CALLS)

    def _pages(self, runs: Runs, rest: Any) -> tf.data.Dataset:
        """Yields one element: the index pages that hold each run's first record, and `rest`."""
        pages, size = runs.start // index.PAGE_ENTRIES, index.page_bytes(self._width)
        keys = runs.shard * 2**40 + pages
        gaps = keys - tf.roll(keys, 1, 0)
        numbers = GRAPH.arange(GRAPH.size(keys))
        begins = tf.equal(numbers, 0) | (gaps < 0) | (gaps > _NEAR_PAGES)
        wanted = tf.cumsum(tf.where(begins, int64(1), gaps)) - 1
        firsts = GRAPH.nonzero(begins)
        bounds = tf.concat([GRAPH.take(wanted, firsts), wanted[-1:] + 1], 0)
        files, counts = (
            GRAPH.take(self._indexes, GRAPH.take(runs.shard, firsts)),
            bounds[1:] - bounds[:-1],
        )
        buffers = tf.minimum(counts * size, _MAX_BUFFER_BYTES)
        fetched = _fetch(files, GRAPH.take(pages, firsts) * size, counts, buffers)
        return _paired_with(_paired_with(fetched, wanted), rest)

    def _offsets(self, pages: _Pages, records: tf.Tensor) -> tf.Tensor:
        """Returns the byte at which each of some records begins."""
        places = records % index.PAGE_ENTRIES * (self._width * 8)
        own = GRAPH.take(_checked(pages[0]), pages[1])
        entries = tf.strings.substr(own, places, tf.zeros_like(places) + 8)
        return tf.reshape(tf.io.decode_raw(entries, tf.int64), [-1])

    def unchanged(self, datasets: tf.data.Dataset) -> tf.data.Dataset:
        size = MARK.stop - MARK.start

        def mark(number: tf.Tensor) -> tf.data.Dataset:
            file = tf.gather(self._folders, number) + f"/{layout.MANIFEST}"
            each = tf.data.FixedLengthRecordDataset(file, 1, MARK.start, buffer_size=MARK.stop)
            found = tf.data.Dataset.zip(tf.data.Dataset.range(size), each).ignore_errors(True)
            return found.take(size).concatenate(_end().repeat()).take(size)

        def marks(numbers: tf.Tensor) -> tf.data.Dataset:
            # Dataset 0 is always included, since a batch cannot be empty.
            numbers = tf.unique(tf.pad(numbers, [[0, 1]])).y
            found = flat_mapped(tf.data.Dataset.from_tensor_slices(numbers), mark)
            return _paired_with(found.batch(tf.size(numbers, tf.int64) * size), numbers)

        def check(found: tuple[tf.Tensor, tf.Tensor], numbers: tf.Tensor) -> tf.Tensor:
            joined = tf.strings.reduce_join(tf.reshape(found[1], [-1, size]), 1)
            known = tf.gather(self._marks, numbers)
            differs = tf.reduce_all(tf.not_equal(joined[:, None], known), 1)
            folder = tf.gather(self._folders, tf.boolean_mask(numbers, differs))
            return unless(tf.reduce_any(differs), [folder, REPLACED], numbers)

        return mapped(flat_mapped(datasets, marks), check)

    def stream(self, runs: tf.data.Dataset, cycle_length: int, size: int) -> tf.data.Dataset:
        @traced
        def read_run(run: Runs, offset: tf.Tensor) -> tf.data.Dataset:
            @traced
            def checked(numbers: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
                return unless(numbers[-1] < 0, [file, _UNREADABLE], records)

            shard, start, stop = run
            file = tf.gather(self._files, shard)
            records = _numbered(file, offset, start, stop, self._buffers(shard, stop - start))
            return records.concatenate(_end()).take(stop - start).batch(size).map(checked).unbatch()

        pages = runs.batch(_PAGES_AT_ONCE).flat_map(
            traced(lambda *runs: self._pages(Runs(*runs), Runs(*runs)))
        )
        found = pages.map(traced(lambda pages, runs: (runs, self._offsets(pages, runs.start))))
        return found.unbatch().interleave(read_run, cycle_length)

    def _buffers(self, shards: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        # A buffer is about an eighth of its run, since whatever it reads past the run's end is
        # wasted.
        return tf.minimum(counts * tf.gather(self._buffered_bytes, shards) // 8, _MAX_BUFFER_BYTES)


def _records(file: tf.Tensor, offset: tf.Tensor, buffer: Any) -> tf.data.Dataset:
    """Call this only inside a dataset's function: serializing the op itself loses the offset."""
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=file, compression_type="", buffer_size=int64(buffer), byte_offsets=offset
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _numbered(
    file: tf.Tensor, offset: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, buffer: Any = 0
) -> tf.data.Dataset:
    """Yields records from byte `offset` on, numbered from `start` up to `stop`. It may end early.

    TensorFlow's error for a damaged record does not name the file, and a file that ends early gives
    no error at all. So an error is only logged here and ends the records. The caller notices that
    some are missing, and raises its own error.
    """
    records = _records(file, offset, buffer)
    # Zipping with a finite range also limits the attempts to open a file that has been removed.
    numbered = tf.data.Dataset.zip(tf.data.Dataset.range(start, stop), records).ignore_errors(True)
    return numbered.take(stop - start)  # At its end, `zip` would read one more record.


def _end() -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors((int64(-1), ""))


def _fetch(
    files: tf.Tensor, offsets: tf.Tensor, counts: tf.Tensor, buffers: tf.Tensor
) -> tf.data.Dataset:
    """Reads some runs of records, and yields them all as one `_Fetched`."""
    stops, total = tf.cumsum(counts), tf.reduce_sum(counts)
    runs = tf.data.Dataset.from_tensor_slices((files, offsets, stops - counts, stops, buffers))

    def plain(file: Any, offset: Any, start: Any, stop: Any, buffer: Any) -> tf.data.Dataset:
        return _records(file, offset, buffer).take(stop - start)

    records = flat_mapped(runs, plain, is_tiny=True).batch(total, drop_remainder=True)
    whole = tf.data.Dataset.zip(tf.data.Dataset.from_tensors(tf.range(total)), records)
    # Numbering each record is slow. So it is left for a second attempt, to find the file at fault.
    numbered = flat_mapped(runs, _numbered).concatenate(_end())
    either = whole.ignore_errors().concatenate(numbered.take(total).batch(total))
    return _paired_with(either.take(1), (files, stops))


def _paired_with(one: tf.data.Dataset, values: Any) -> tf.data.Dataset:
    return tf.data.Dataset.zip(one, tf.data.Dataset.from_tensors(values))


def _checked(fetched: _Fetched) -> tf.Tensor:
    (numbers, records), (files, stops) = fetched
    expected = tf.range(tf.size(numbers, tf.int64))
    whole = tf.reduce_sum(tf.cast(tf.equal(numbers, expected), tf.int64), keepdims=True)
    run = tf.minimum(tf.searchsorted(stops, whole, "right")[0], tf.size(stops) - 1)
    return unless(whole[0] < stops[-1], [tf.gather(files, run), _UNREADABLE], records)
