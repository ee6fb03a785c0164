"""Serialized `tf.train.Example` records, anybody's, to columns."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import varint
from tfshards._format.columns import Column, Columns, Ragged, splits_of
from tfshards._format.manifest import Manifest
from tfshards._format.schema import Field, Schema, numpy_dtype
from tfshards._format.storage import Buffer

_KINDS = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
_FIXED_WIDTHS = {1: 8, 5: 4}  # By wire type.

# A feature's kind (None if it has no list at all) and its byte strings or runs of packed numbers.
Feature = tuple[str | None, list[memoryview]]


def parse_features(payload: Buffer, name: str) -> dict[str, Feature]:
    """Splits one Example from the file `name` into its features, leaving the values encoded."""
    try:
        features: dict[str, Feature] = {}
        for number, entries in message_fields(memoryview(payload)):
            if number == 1:
                features.update(
                    _parse_entry(entry) for n, entry in message_fields(entries) if n == 1
                )
            elif number == 2 and len(entries) > 1 and entries[0] == 0x0A:
                raise ValueError("the lists of a SequenceExample would be lost")
    except (IndexError, ValueError):
        raise DatasetError(
            f"{name}: a record is not a tf.train.Example. Other messages, SequenceExample among "
            "them, cannot be read."
        ) from None
    return features


def _parse_entry(entry: memoryview) -> tuple[str, Feature]:
    fields = dict(message_fields(entry))
    kind, runs = None, []
    for number, values in message_fields(fields.get(2, entry[:0])):
        if number in _KINDS:
            kind, runs = (
                _KINDS[number],
                [run for field, run in message_fields(values) if field == 1],
            )
    return str(fields.get(1, b""), "utf-8"), (kind, runs)


def message_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields each field's number and bytes. An unpacked number looks like a packed run of one."""
    position, end = 0, len(message)
    while position < end:
        tag, start = message[position], position + 1
        if tag > 127:
            tag, start = varint.decode_one(message, position)
        wire_type = tag & 7
        if wire_type == 2:
            length = message[start]
            length, start = (
                varint.decode_one(message, start) if length > 127 else (length, start + 1)
            )
            position = start + length
        elif wire_type == 0:
            position = varint.decode_one(message, start)[1]
        elif wire_type in _FIXED_WIDTHS:
            position = start + _FIXED_WIDTHS[wire_type]
        else:
            raise ValueError("unknown wire type")
        if position > end or tag < 8:
            raise ValueError("a field is cut short, or has no number")
        yield tag >> 3, message[start:position]


def decode_records(payloads: Sequence[Buffer], schema: Schema, name: str) -> Columns:
    """Returns the schema's fields of records from the file `name`."""
    records = [parse_features(payload, name) for payload in payloads]
    columns = {}
    for key, field in schema.items():
        try:
            columns[key] = _column([record.get(key, (None, [])) for record in records], field)
        except ValueError as error:
            raise DatasetError(f'{name}: feature "{key}" is not {field}: {error}.') from None
    return columns


def decode_rows(
    payloads: Sequence[Buffer], manifest: Manifest, schema: Schema, name: str
) -> Columns:
    """Like `decode_records`, but gives each of the rows that a record packs its own place."""
    each, columns = (
        manifest.samples_per_record,
        decode_records(payloads, manifest.record_schema(schema), name),
    )
    for key, field in schema.items() if each > 1 else ():
        values = np.repeat(columns[key], each) if key in manifest.shared_fields else columns[key]
        columns[key] = np.reshape(values, (len(payloads) * each, *field.shape))
    return columns


def _column(features: list[Feature], field: Field) -> Column:
    kind = "bytes_list" if field.raw_dtype else field.stored_as
    if others := {found for found, _ in features} - {kind, None}:
        raise ValueError(f"a record stores it as {others.pop()} instead of {kind}")
    values, splits = decode_values(features, field)
    counts = np.diff(splits)
    wrong = counts % field.size != 0 if field.is_ragged else counts != field.size
    if wrong.any():
        raise ValueError(f"a record has {counts[wrong][0]:,} values")
    return Ragged(values, splits) if field.is_ragged else values.reshape(len(counts), *field.shape)


def decode_values(features: list[Feature], field: Field) -> Ragged:
    """Decodes one feature of many records, whatever their lengths. Raises ValueError."""
    runs = [run for _, record_runs in features for run in record_runs]
    run_splits = splits_of([len(record_runs) for _, record_runs in features])
    if field.stored_as == "bytes_list":
        return Ragged(np.fromiter(map(bytes, runs), object, len(runs)), run_splits)
    data, splits = bytearray().join(runs), splits_of(list(map(len, runs)))[run_splits]
    if field.stored_as == "int64_list":
        values, splits = varint.decode(data, splits)
    else:
        stored = numpy_dtype(field.raw_dtype or "float32")
        if (splits % stored.itemsize).any():
            raise ValueError(f"a record's bytes do not divide into {stored.name} values")
        values, splits = np.frombuffer(data, stored), splits // stored.itemsize
    converted = values.astype(numpy_dtype(field.dtype), copy=False)
    if field.stored_as == "int64_list" and converted is not values and (converted != values).any():
        raise ValueError(f"a record holds {values[converted != values][0]}")
    return Ragged(converted, splits)
