"""`tfshards.read`: parsed records, in stored order or interleaved."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._base.choices import GcsClient
from tfshards._base.errors import OptionError, check_int
from tfshards._data.features import check_features
from tfshards._data.files import CHECKED_RECORDS, file_records
from tfshards._data.graph import PARALLEL, Batch, for_this_host, int64, traced, unless
from tfshards._data.parse import parse_records, parse_rows
from tfshards._data.ranged import made_records
from tfshards._data.shards import reader_of, split_at_shards
from tfshards._format.chosen import Chosen
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Schema, describe, parse_schema
from tfshards._format.selection import Selection, opened
from tfshards._format.stored import Stored
from tfshards._inputs import series
from tfshards._inputs.files import Inputs, as_list
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import (
    checked_schema,
    find_record_files,
    is_dataset,
    sampled_schema,
)
from tfshards._order.host import Host, checked_offset
from tfshards._plan.datasets import fingerprint

_PARSE_BYTES = 1 << 20
_PARSE_RECORDS = 256
_CHECKED_BATCHES = 8
_OTHER_DATA = (
    "This iterator was saved when the reader had other data. Give it the files as they were, or "
    "after an append tfshards.open(path, version=N)."
)


def read(
    source: Inputs | Selection,
    *,
    stride: int = 1,
    offset: int | None = None,
    cycle_length: int = 1,
    schema: Mapping[str, Any] | None = None,
    split: str | None = None,
    gcs_client: GcsClient | None = None,
) -> tf.data.Dataset:
    """Reads records one at a time, each parsed into a dict of tensors.

    The `stride` readers together get every record exactly once, in shares that differ by at most
    one record. Plain TFRecord files are instead shared out as whole files, if there are at least
    `stride` of them.

    Args:
        source: A dataset, a selection, or a file, folder or glob of TFRecord files from any
            program, compressed or not. A selection of documents gives the records of its copy.
        stride: The number of readers.
        offset: This reader's number, from 0. It is required if `stride` is above 1.
        cycle_length: How many files to take records from in turn. With 1, the records come in
            stored order.
        schema: The fields to parse. By default these are all the fields of a dataset, or those
            found in a sample of the files' records. A feature that the sample lacks is then an
            error.
        split: The split to read from files that are named by split, such as `train`, or `all`.
        gcs_client: The library that reads `gs://`: `fsspec`, the default, or `tensorflow`.
    """
    host = Host(stride, checked_offset(stride, offset))
    cycle_length = check_int("cycle_length", cycle_length, 1)
    if split is not None and isinstance(source, Selection):
        raise OptionError("split is for a folder of TFDS, and a selection has none.")
    paths: list[Any] = [source] if isinstance(source, Selection) else as_list(source)
    if split is None and (datasets := list(filter(is_dataset, paths))):
        if len(paths) > 1:
            raise OptionError(
                f"{datasets[0]} is a dataset, and read takes one at a time. "
                "Concatenate the results, or merge them with `tfshards reshard`."
            )
        return _read_dataset(opened(datasets[0]), host, cycle_length, schema, gcs_client)
    skipped = Skipped()
    files = find_record_files(paths, skipped, split=split)
    series.note_gaps([each.file.name for each in files], skipped)
    skipped.report()
    if schema is None:
        fields = sampled_schema(files)
        log.info(f"A sample of the records has {describe(fields)}.")
    else:
        fields = checked_schema(files, parse_schema(schema))

    @traced
    def parse(named: tuple[tf.Tensor, tf.Tensor], _: tf.Tensor) -> Batch:
        urls, batch = named
        if schema is None:
            urls = check_features(list(fields), batch, urls)
        return parse_records(batch, fields, urls)

    records = file_records(files, host, cycle_length, gcs_client).batch(CHECKED_RECORDS)
    checked = tf.data.Dataset.zip(records, _restored_only_with([e.file.size for e in files]))
    return for_this_host(checked.map(parse, **PARALLEL).unbatch(), None)


def _restored_only_with(content: Any) -> tf.data.Dataset:
    """Yields `[0]` for ever. Its checkpoint cannot be restored into a reader of other content.

    A checkpoint holds the argument of a `flat_map`, whose function runs again when it is restored.
    """
    own = fingerprint(content)

    @traced
    def zeros(saved: tf.Tensor) -> tf.data.Dataset:
        zero = unless(tf.not_equal(saved, own), [_OTHER_DATA], int64([0]))
        return tf.data.Dataset.from_tensors(zero).repeat()

    return tf.data.Dataset.from_tensors(int64(own)).flat_map(zeros)


def _read_dataset(
    data: Stored,
    host: Host,
    cycle_length: int,
    schema: Mapping[str, Any] | None,
    gcs_client: GcsClient | None,
) -> tf.data.Dataset:
    data.check_readable()
    data.check_has_copy()
    share, manifest = host.share(data.num_records), data.manifest
    ranges, splits = Ranges(np.array([share.start, share.stop])), data.record_splits
    reader = reader_of([data.whole], host.stride, gcs_client)
    stream = reader.stream
    if isinstance(data, Chosen) and (data.choice.tokens or manifest.samples_per_record > 1):
        stream, manifest = functools.partial(made_records, data), data.record_manifest
    elif data.choice:
        ranges, splits = data.choice.numbers.part(share.start, share.stop), data.whole.record_splits
    fields = {
        name: manifest.schema[name]
        for name in _chosen_fields(data, schema)
        if name in manifest.schema
    }
    runs = split_at_shards(splits, int64(ranges.starts), int64(ranges.stops))
    size = min(max(_PARSE_BYTES // max(data.record_bytes, 1), 1), _PARSE_RECORDS)
    records = stream(tf.data.Dataset.from_tensor_slices(tuple(runs)), cycle_length, size)
    # Each batch waits for a check, made after it was read, that the dataset is still the same.
    checks = reader.unchanged(_restored_only_with(data))
    checked = tf.data.Dataset.zip(records.batch(size * _CHECKED_BATCHES), checks)
    batches = checked.map(traced(lambda batch, _: batch)).rebatch(size)
    rows = batches.map(traced(lambda batch: parse_rows(batch, manifest, fields)), **PARALLEL)
    return for_this_host(rows.unbatch(), len(share) * manifest.samples_per_record)


def _chosen_fields(data: Stored, schema: Mapping[str, Any] | None) -> Schema:
    """Returns the fields to parse. A given schema can only choose among the dataset's own."""
    stored = data.manifest.schema
    if schema is None:
        return stored
    wanted = parse_schema(schema)
    for name, field in wanted.items():
        if name not in stored or str(stored[name]) != str(field):
            raise OptionError(
                f'{data.path} has no field "{name}" of {field}. It has {describe(stored)}.'
            )
    return {name: stored[name] for name in wanted}
