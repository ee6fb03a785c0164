"""Parses a batch of serialized records into tensors of the schema's dtypes and shapes."""

import math
from typing import Any

import tensorflow as tf

from tfshards._base.errors import OptionError
from tfshards._data.graph import Batch, int64, unless
from tfshards._format.manifest import Manifest
from tfshards._format.schema import STEP_LENGTHS, STRINGS, Field, Schema

_LIST_DTYPES = {"int64_list": tf.int64, "float_list": tf.float32}
_SIGNED = {tf.uint32: tf.int32, tf.uint64: tf.int64}  # `decode_raw` lacks these two.


def parse_records(records: tf.Tensor, schema: Schema, files: tf.Tensor | None = None) -> Batch:
    """Returns `[records, *shape]` tensors. A field with a free axis is ragged.

    Pass each record's file in `files` if the schema may not fit the records. Integers are then
    checked against their dtypes, and an error names the file.
    """
    specs = {name: _spec(field) for name, field in schema.items() if not field._is_listed}
    if len(specs) == len(schema):
        parsed = tf.io.parse_example(records, specs, files)
    else:
        parsed = _parse_sequences(records, schema, specs, files)
    for name in (name for name, field in schema.items() if field._is_foreign and field.raw_dtype):
        parsed[name] = _joined(parsed[name], schema[name])
    if files is not None:
        parsed = {name: _in_range(parsed[name], name, schema[name], files) for name in schema}
    return {name: _decode(parsed[name], field) for name, field in schema.items()}


def _parse_sequences(
    records: tf.Tensor, schema: Schema, specs: dict[str, Any], files: tf.Tensor | None
) -> Batch:
    """Parses `SequenceExample`s. Each feature list becomes one feature with all steps' values."""
    ragged = {name: _spec(f) for name, f in schema.items() if f._is_listed}
    lengths = {name for name in ragged if schema[name].stored_as == STEP_LENGTHS}
    if name := next((name for name in lengths if name.rpartition("/")[0] not in ragged), ""):
        raise OptionError(f'"{name}" can be read only together with "{name.rpartition("/")[0]}".')
    wanted = {name: spec for name, spec in ragged.items() if name not in lengths}
    parsed, lists, _ = tf.io.parse_sequence_example(records, specs, wanted, files)
    for name in lengths:
        steps = lists[name.rpartition("/")[0]]
        parsed[name] = steps.with_values(steps.values.row_lengths())
    for name, steps in lists.items():
        values, size = steps.flat_values, schema[name].size
        if schema[name].stored_as.startswith("steps:"):
            differs = tf.reduce_any(tf.not_equal(steps.values.row_lengths(), size))
            place = [] if files is None else ["in", tf.unique(files)[0]]
            values = unless(differs, [f'A step of "{name}" has not {size} values', *place], values)
        splits = tf.gather(steps.values.row_splits, steps.row_splits)
        parsed[name] = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    return parsed


def _joined(chunks: tf.RaggedTensor, field: Field) -> tf.Tensor:
    """Returns each record's raw bytes as one string."""
    if field.stored_as.startswith("zlib:"):
        chunks = chunks.with_values(tf.io.decode_compressed(chunks.values, "ZLIB"))
    return tf.strings.unsorted_segment_join(chunks.values, chunks.value_rowids(), chunks.nrows())


def parse_rows(records: tf.Tensor, manifest: Manifest, schema: Schema | None = None) -> Batch:
    """Like `parse_records`, but a record that holds several rows gives several rows."""
    schema, each = schema or manifest.schema, manifest.samples_per_record
    parsed = parse_records(records, manifest.record_schema(schema))
    if each == 1:
        return parsed
    return {
        name: tf.repeat(values, each, 0)
        if name in manifest.shared_fields
        else tf.reshape(values, [-1, *schema[name].shape])
        for name, values in parsed.items()
    }


def parse_flat(records: tf.Tensor, schema: Schema) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """Returns each field's values end to end, in their stored dtype, and each record's count."""
    parsed = tf.io.parse_example(records, {name: _spec(field) for name, field in schema.items()})
    return {name: _flat(parsed[name], field) for name, field in schema.items()}


def tf_dtype(field: Field) -> tf.DType:
    return tf.string if field.dtype in STRINGS else tf.as_dtype(field.dtype)


def _spec(field: Field) -> Any:
    if field.stored_as.startswith("raw:"):
        return tf.io.FixedLenFeature([], tf.string)
    dtype = _LIST_DTYPES.get(field._kind, tf.string)
    if field.is_ragged or field.raw_dtype or not field.size:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(field.shape, dtype)


def _in_range(parsed: Any, name: str, field: Field, files: tf.Tensor) -> Any:
    if field._kind != "int64_list" or field.dtype.endswith("64"):
        return parsed
    values = parsed.values if _is_ragged(parsed) else parsed
    fits = tf.reduce_all(tf.cast(tf.cast(values, field.dtype), tf.int64) == values)
    data = [f'Feature "{name}" does not fit {field.dtype} in', tf.unique(files)[0]]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=data, summarize=8)]):
        return tf.identity(parsed)


def _decode(parsed: Any, field: Field) -> Any:
    dtype = tf_dtype(field)
    if field.is_ragged:
        values, counts = _flat(parsed, field)
        return _ragged(tf.cast(values, dtype), counts, field.shape)
    rows = parsed.nrows() if _is_ragged(parsed) else tf.shape(parsed)[0]
    if not field.size:
        return tf.zeros([rows, *field.shape], dtype)
    if field.raw_dtype:
        parsed = tf.reshape(_decode_raw(parsed, field), [rows, *field.shape])
    return tf.cast(parsed, dtype)


def _is_ragged(tensor: Any) -> bool:
    return isinstance(tensor, tf.RaggedTensor)


def _flat(parsed: Any, field: Field) -> tuple[tf.Tensor, tf.Tensor]:
    if _is_ragged(parsed):
        return parsed.values, parsed.row_lengths()
    if not field.is_ragged:
        counts = tf.fill(tf.shape(parsed)[:1], int64(field.size))
        return tf.reshape(_decode_raw(parsed, field) if field.raw_dtype else parsed, [-1]), counts
    values = _decode_raw(tf.strings.reduce_join(parsed), field)
    return values, tf.cast(tf.strings.length(parsed), tf.int64) // values.dtype.size


def _decode_raw(data: tf.Tensor, field: Field) -> tf.Tensor:
    dtype = tf.as_dtype(field.raw_dtype)
    values = tf.io.decode_raw(data, _SIGNED.get(dtype, dtype))
    return tf.bitcast(values, dtype) if dtype in _SIGNED else values


def _ragged(values: tf.Tensor, counts: tf.Tensor, shape: tuple[int, ...]) -> tf.RaggedTensor:
    """Gives flat values their shape. `counts` are the values in each record."""
    free = shape.index(-1)
    outer, inner = shape[:free], shape[free + 1 :]
    lengths = counts // math.prod((*outer, *inner))
    if outer:
        lengths = tf.repeat(lengths, math.prod(outer))
    flat = tf.reshape(values, [-1, *inner])
    ragged = tf.RaggedTensor.from_row_lengths(flat, lengths, validate=False)
    for size in reversed(outer):
        ragged = tf.RaggedTensor.from_uniform_row_length(ragged, int64(size), validate=False)
    return ragged
