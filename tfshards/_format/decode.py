"""Decodes serialized `tf.train.Example` and `SequenceExample` records into columns."""

import contextlib
import itertools
import zlib
from collections.abc import Container, Iterator, Sequence

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import lockstep, varint
from tfshards._format.columns import Column, Columns, Ragged, splits_of
from tfshards._format.manifest import Manifest
from tfshards._format.schema import STEP_LENGTHS, STRINGS, Field, Schema, numpy_dtype
from tfshards._storage.storage import Buffer

_KINDS = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
# The tags that a message may hold. Passing over another would lose a damaged record's values.
_ITEMS, _KEY_AND_VALUE, _LISTS = {0x0A}, {0x0A, 0x12}, {0x0A, 0x12, 0x1A}
_VALUES = {1: _ITEMS, 2: {0x0A, 0x0D}, 3: {0x0A, 0x08}}  # Numbers may be packed or not.
_ANY_TAG = range(8, 2**32)
_FIXED_WIDTHS = {1: 8, 5: 4}  # By wire type.
_CONTINUATIONS = bytes(range(128, 256))
_MAX_INFLATED_BYTES = 2**31
# For fewer records than this, or larger ones on average, parsing each is quicker than lockstep.
_LOCKSTEP_RECORDS = 24
_LOCKSTEP_BYTES = 1 << 15

# A feature's kind (None if it has no list at all) and its byte strings or runs of packed numbers.
Feature = tuple[str | None, list[memoryview]]


class Steps(list[memoryview]):
    """The runs of all the steps of a feature list, and how many values each step has."""

    lengths: list[int]


def parse_features(payload: Buffer, name: str) -> dict[str, Feature]:
    """Splits an Example or a SequenceExample into its features, whose values stay encoded.

    `name` is the record's file, for error messages.
    """
    features, lists = dict[str, Feature](), dict[str, Feature]()
    try:
        for number, entries in message_fields(memoryview(payload)):
            if number == 1:
                features.update(_parse_entry(e) for _, e in message_fields(entries, _ITEMS))
            elif number == 2 and len(entries) > 1 and entries[0] == 0x0A:
                lists.update(_parse_list(e) for _, e in message_fields(entries, _ITEMS))
    except (IndexError, ValueError):
        raise DatasetError(
            f"{name}: a record is neither a tf.train.Example nor a tf.train.SequenceExample."
        ) from None
    for key, feature in lists.items():
        if key in features:
            raise DatasetError(f'{name}: a record has "{key}" both in its context and as a list.')
        features[key] = feature
    return features


def _parse_entry(entry: memoryview) -> tuple[str, Feature]:
    fields = dict(message_fields(entry, _KEY_AND_VALUE))
    return str(fields.get(1, b""), "utf-8"), _parse_feature(fields.get(2, entry[:0]))


def _parse_feature(feature: memoryview) -> Feature:
    kind, runs = None, []
    for number, values in message_fields(feature, _LISTS):
        if kind:
            raise ValueError("a feature has two lists")
        kind, runs = _KINDS[number], [run for _, run in message_fields(values, _VALUES[number])]
    return kind, runs


def _parse_list(entry: memoryview) -> tuple[str, Feature]:
    fields = dict(message_fields(entry, _KEY_AND_VALUE))
    steps = [_parse_feature(s) for _, s in message_fields(fields.get(2, entry[:0]), _ITEMS)]
    kind, *others = [*{kind for kind, _ in steps} - {None}] or [None]
    if others:
        raise ValueError("the steps of a feature list differ in kind")
    runs = Steps(run for _, own in steps for run in own)
    runs.lengths = [count_values(kind, own) for _, own in steps]
    return str(fields.get(1, b""), "utf-8"), (kind, runs)


def without_end(example: Buffer, size: int) -> Buffer:
    """Drops the last features of an Example, which take `size` bytes. Others come back whole."""
    length, start = varint.decode_one(example, 1)
    if example[0] != 0x0A or start + length != len(example) or length < size:
        return example
    return b"\x0a" + varint.encode_one(length - size) + example[start:-size]


def count_values(kind: str | None, runs: list[memoryview]) -> int:
    if kind == "bytes_list":
        return len(runs)
    if kind == "float_list":
        return sum(map(len, runs)) // 4
    if len(runs) == 1 and len(runs[0]) > 1024:
        return int(np.count_nonzero(np.frombuffer(runs[0], np.uint8) < 128))
    return len(b"".join(runs).translate(None, _CONTINUATIONS))


def message_fields(
    message: memoryview, tags: Container[int] = _ANY_TAG
) -> Iterator[tuple[int, memoryview]]:
    """Yields each field's number and bytes. An unpacked number looks like a packed run of one."""
    position, end = 0, len(message)
    while position < end:
        tag, start = message[position], position + 1
        if tag > 127:
            tag, start = varint.decode_one(message, position)
        wire_type = tag & 7
        if wire_type == 2:
            length = message[start]
            if length > 127:
                length, start = varint.decode_one(message, start)
            else:
                start += 1
            position = start + length
        elif wire_type == 0:
            position = varint.decode_one(message, start)[1]
        elif wire_type in _FIXED_WIDTHS:
            position = start + _FIXED_WIDTHS[wire_type]
        else:
            raise ValueError("unknown wire type")
        if position > end or tag not in tags:
            raise ValueError("a field is cut short, or does not belong here")
        yield tag >> 3, message[start:position]


def decode_records(payloads: Sequence[Buffer], schema: Schema, name: str) -> Columns:
    """Returns the schema's fields of records from the file `name`.

    It is quickest for a few thousand records at a time.
    """
    count = len(payloads)
    if count >= _LOCKSTEP_RECORDS and sum(map(len, payloads)) <= count * _LOCKSTEP_BYTES:
        found = lockstep.find_features(payloads, parse_features(payloads[0], name))
        if found and all(key in found and not field._is_listed for key, field in schema.items()):
            # If a record is at fault, parsing each one below says how.
            with contextlib.suppress(IndexError, ValueError):
                return {key: _lockstep_column(found[key], field) for key, field in schema.items()}
    return decode_features([parse_features(payload, name) for payload in payloads], schema, name)


def decode_features(records: Sequence[dict[str, Feature]], schema: Schema, name: str) -> Columns:
    columns = {}
    for key, field in schema.items():
        source = key.removesuffix(f"/{STEP_LENGTHS}") if field.stored_as == STEP_LENGTHS else key
        try:
            columns[key] = _column([record.get(source, (None, [])) for record in records], field)
        except ValueError as error:
            raise DatasetError(f'{name}: feature "{key}" is not {field}: {error}.') from None
    return columns


def decode_rows(
    payloads: Sequence[Buffer], manifest: Manifest, schema: Schema, name: str
) -> Columns:
    """Like `decode_records`, but a record that holds several rows gives several rows."""
    each = manifest.samples_per_record
    columns = decode_records(payloads, manifest.record_schema(schema), name)
    if each == 1:
        return columns
    for key, field in schema.items():
        values = np.repeat(columns[key], each) if key in manifest.shared_fields else columns[key]
        columns[key] = np.reshape(values, (len(payloads) * each, *field.shape))
    return columns


def _lockstep_column(found: lockstep.Found, field: Field) -> Column:
    slices, kind = found
    if kind:
        listed = (slices, np.ones(len(slices.starts), bool)) if kind == field._kind else None
    else:
        listed = lockstep.find_runs(slices, field._kind)
    if listed is None or field.stored_as.startswith("zlib:"):
        views = [memoryview(each) for each in slices.tolist()]
        return _column([(kind, [each]) if kind else _parse_feature(each) for each in views], field)
    runs, is_filled = listed
    is_scalar = field._kind == "int64_list" and not field.shape
    if is_scalar and (values := varint.decode_each(*runs)) is not None:
        return _converted(values, field)
    if field.dtype not in STRINGS:
        return _shaped(_numbers(*runs.joined(), field), field)
    strings = np.fromiter(runs.tolist(), object, len(is_filled))
    return _shaped(Ragged(strings[is_filled], splits_of(is_filled)), field)


def _column(features: list[Feature], field: Field) -> Column:
    if field._is_listed:
        lengths = [getattr(runs, "lengths", ()) for _, runs in features]
        steps = np.fromiter(itertools.chain.from_iterable(lengths), np.int64)
        if field.stored_as == STEP_LENGTHS:
            return Ragged(steps, splits_of(list(map(len, lengths))))
        if field.stored_as.startswith("steps:") and (steps != field.size).any():
            raise ValueError(f"a step has {steps[steps != field.size][0]:,} values")
    kind = field._kind
    if others := {found for found, _ in features} - {kind, None}:
        raise ValueError(f"a record stores it as {others.pop()} instead of {kind}")
    return _shaped(decode_values(features, field), field)


def _shaped(column: Ragged, field: Field) -> Column:
    values, splits = column
    counts = splits[1:] - splits[:-1]
    wrong = counts % field.size != 0 if field.is_ragged else counts != field.size
    if wrong.any():
        raise ValueError(f"a record has {counts[wrong][0]:,} values")
    return column if field.is_ragged else values.reshape(len(counts), *field.shape)


def decode_values(features: list[Feature], field: Field) -> Ragged:
    """Decodes one feature of many records, whatever their lengths. Raises ValueError."""
    runs = [run for _, record_runs in features for run in record_runs]
    run_splits = splits_of([len(record_runs) for _, record_runs in features])
    if field.stored_as.startswith("zlib:"):
        runs = list(map(_inflated, runs))
    if field.dtype in STRINGS:
        return Ragged(np.fromiter(map(bytes, runs), object, len(runs)), run_splits)
    return _numbers(bytearray().join(runs), splits_of(list(map(len, runs)))[run_splits], field)


def _numbers(data: Buffer, splits: np.ndarray, field: Field) -> Ragged:
    """Decodes the numbers of many records, whose bytes are end to end."""
    if field._kind == "int64_list":
        values, splits = varint.decode(data, splits)
    else:
        stored = numpy_dtype(field.raw_dtype or "float32")
        if (splits % stored.itemsize).any():
            raise ValueError(f"a record's bytes do not divide into {stored.name} values")
        values, splits = np.frombuffer(data, stored), splits // stored.itemsize
    return Ragged(_converted(values, field), splits)


def _converted(values: np.ndarray, field: Field) -> np.ndarray:
    converted = values.astype(numpy_dtype(field.dtype), copy=False)
    is_narrowed = field._kind == "int64_list" and converted.itemsize < 8  # A uint64 keeps its bits.
    if is_narrowed and (converted != values).any():
        raise ValueError(f"a record holds {values[converted != values][0]}")
    return converted


def _inflated(run: memoryview) -> memoryview:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(run, _MAX_INFLATED_BYTES)
    except zlib.error:
        data = b""
    if not inflater.eof:
        raise ValueError("a record's value is no whole zlib stream of under 2 GiB")
    return memoryview(data)
