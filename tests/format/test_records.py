"""Our records against TensorFlow's writer, reader and parser."""

import random

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.rows import (
    DTYPES,
    SHAPES,
    as_bytes,
    as_columns,
    assert_same_rows,
    assert_same_value,
    random_rows,
)
from tfshards._data.parse import parse_records
from tfshards._format import framing, varint
from tfshards._format.columns import rows_of
from tfshards._format.decode import decode_records
from tfshards._format.encode import encode_records
from tfshards._format.schema import Field, as_stored


def protobuf_example(row, schema):
    example = tf.train.Example()
    for name, field in schema.items():
        values, feature = as_bytes(row[name]), example.features.feature[name]
        if field.raw_dtype:
            feature.bytes_list.value.append(values.tobytes())
        else:
            kind = getattr(feature, field.stored_as)
            kind.SetInParent()
            kind.value.extend(values.astype(np.int64) if field.dtype == "bool" else values.tolist())
    return example.SerializeToString(deterministic=True)


def sample(dtype, store_as):
    schema = {f"f{n}é": as_stored(Field(dtype, shape), store_as) for n, shape in enumerate(SHAPES)}
    return schema, random_rows(np.random.default_rng(DTYPES.index(dtype)), schema, 40)


@pytest.mark.parametrize("store_as", ["list", "bytes"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_files_equal_those_of_tensorflows_writer(dtype, store_as, tmp_path):
    schema, rows = sample(dtype, store_as)
    if dtype == "float32":  # Python's protobuf goes through doubles, which changes a NaN's bits.
        rows = [{name: np.nan_to_num(value) for name, value in row.items()} for row in rows]
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for row in rows:
            writer.write(protobuf_example(row, schema))
    assert (
        encode_records(as_columns(rows, schema), schema).data == (tmp_path / "theirs").read_bytes()
    )


@pytest.mark.parametrize("store_as", ["list", "bytes"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_both_readers_give_back_every_bit(dtype, store_as, tmp_path):
    schema, rows = sample(dtype, store_as)
    (tmp_path / "ours").write_bytes(encode_records(as_columns(rows, schema), schema).data)
    payloads = list(tf.data.TFRecordDataset(str(tmp_path / "ours")).as_numpy_iterator())
    assert_same_rows(rows_of(decode_records(payloads, schema, "ours"), schema), rows)
    parsed = parse_records(tf.constant(payloads), schema)
    for name, field in schema.items():
        if field.is_ragged:
            assert parsed[name].shape.as_list()[1:] == [None if n < 0 else n for n in field.shape]
            assert parsed[name].row_lengths(field.shape.index(-1) + 1).shape[0] == len(rows)
            assert_same_value(
                parsed[name].flat_values.numpy().ravel(), as_columns(rows, schema)[name].values
            )
            assert [len(each) for each in parsed[name].merge_dims(1, -1).to_list()] == [
                row[name].size for row in rows
            ]
        else:
            assert_same_value(parsed[name].numpy(), as_columns(rows, schema)[name])


@pytest.mark.parametrize("bits", [7, 8, 14, 16, 17, 28, 31, 35, 63])
def test_varints_of_every_width_across_pieces(bits):
    rng = np.random.default_rng(bits)
    values = rng.integers(2**bits, size=100_000, dtype=np.uint64) >> rng.integers(
        bits, size=100_000, dtype=np.uint64
    )
    values = values.astype(np.min_scalar_type(2**bits - 1) if bits < 33 else np.int64)
    splits = np.array([0, 0, 5, 32768, 32769, 65536, 100_000, 100_000])
    data, byte_splits = varint.encode(values, splits)
    assert tf.train.Int64List(value=values.tolist()).SerializeToString().endswith(bytes(data))
    decoded, decoded_splits = varint.decode(data, byte_splits)
    assert decoded.tolist() == values.tolist()
    assert decoded_splits.tolist() == splits.tolist()


def test_unpacked_numbers_and_unknown_fields_are_read():
    def nested(tag, body):
        return bytes([tag, len(body)]) + body

    numbers = nested(0x1A, b"\x08\x05\x08\xac\x02" + nested(0x0A, b"\x07"))
    entry = nested(0x12, numbers) + nested(0x0A, b"x")  # The value comes before the key.
    record = nested(0x0A, nested(0x0A, entry)) + b"\x10\x01"
    assert tf.train.Example.FromString(record).features.feature["x"].int64_list.value == [5, 300, 7]
    assert decode_records([record], {"x": Field("int64", (3,))}, "f")["x"].tolist() == [[5, 300, 7]]


def test_mutated_examples_decode_or_raise_a_dataset_error():
    schema = {
        "a": Field("int16", (-1,)),
        "b": Field("float32", (2,)),
        "c": Field("string"),
        "d": Field("float64"),
    }
    rows = random_rows(np.random.default_rng(0), schema, 20)
    payloads = framing.unframe(encode_records(as_columns(rows, schema), schema).data, "f")
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        payload = bytearray(rng.choice(payloads))
        payload[rng.randrange(len(payload))] = rng.randrange(256)
        try:
            decode_records(
                [payload[: rng.choice([None, rng.randrange(len(payload))])]], schema, "f"
            )
        except tfshards.DatasetError as error:
            refused += str(error).startswith("f: ")
    assert 1500 < refused < 3000


def test_any_changed_byte_of_a_frame_is_noticed():
    data = framing.frame([b"abc", b"", b"defg"]).data
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(tfshards.DatasetError, match="file: the record at byte"):
            framing.unframe(damaged, "file")
    with pytest.raises(tfshards.DatasetError, match="at byte 35 is cut short"):
        framing.unframe(data[:-1], "file")
