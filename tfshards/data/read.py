"""`tfshards.read`: parsed records, in stored order or interleaved."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfshards.data.graph import PARALLEL, for_this_host, int64, traced
from tfshards.data.host import Host
from tfshards.data.parse import parse_records
from tfshards.data.shards import Shards, split_at_shards
from tfshards.errors import OptionError, check_int
from tfshards.format import storage
from tfshards.format.schema import Schema, describe, parse_schema

_PARSE_BYTES = 1 << 20
_PARSE_RECORDS = 256


def read(
    source: storage.PathLike,
    *,
    stride: int = 1,
    offset: int = 0,
    cycle_length: int = 1,
    schema: Mapping[str, Any] | None = None,
) -> tf.data.Dataset:
    """Reads parsed records, one dict of tensors each.

    The offsets of one stride get disjoint records that together are the whole dataset, in shares
    that are equal to within one record.

    Args:
        source: A dataset.
        stride: The number of readers.
        offset: This reader's number, from 0.
        cycle_length: How many shards to take records from in turn. With 1, the order is the stored.
        schema: The fields to parse. By default, all of them.
    """
    host, cycle_length = Host(stride, offset), check_int("cycle_length", cycle_length, 1)
    shards = Shards(source)
    fields = _chosen_fields(shards, schema)
    share = host.share(shards.num_records)
    runs = split_at_shards(shards.record_splits, int64([share.start]), int64([share.stop]))
    size = min(max(_PARSE_BYTES // max(shards.record_bytes, 1), 1), _PARSE_RECORDS)

    @traced
    def read_run(shard: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
        return shards.records(shard, start, stop).batch(size).map(shards.checked).unbatch()

    records = tf.data.Dataset.from_tensor_slices(runs[:3]).interleave(read_run, cycle_length)
    parsed = records.batch(size).map(traced(lambda batch: parse_records(batch, fields)), **PARALLEL)
    return for_this_host(parsed.unbatch(), len(share))


def _chosen_fields(shards: Shards, schema: Mapping[str, Any] | None) -> Schema:
    """A dataset knows its own schema, so one that is given can only choose among the fields."""
    stored = shards.manifest.schema
    if schema is None:
        return stored
    wanted = parse_schema(schema)
    for name, field in wanted.items():
        if name not in stored or str(stored[name]) != str(field):
            raise OptionError(
                f'{shards.path} has no field "{name}" of {field}. It has {describe(stored)}.'
            )
    return {name: stored[name] for name in wanted}
