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


@pytest.mark.parametrize("bits", [1, 7, 14, 21, 28, 35, 42, 49, 56, 57, 63])
def test_scalars_of_every_width(bits):
    rng, schema = random.Random(bits), {"x": Field("int64")}
    values = [2**bits - 1, 0, *(rng.getrandbits(rng.randint(1, bits)) for _ in range(200))]
    payloads = [protobuf_example({"x": np.int64(value)}, schema) for value in values]
    assert decode_records(payloads, schema, "f")["x"].tolist() == values


def nested(tag, body):
    return bytes([tag]) + varint.encode_one(len(body)) + body


def test_unpacked_numbers_and_unknown_fields_are_read():
    numbers = nested(0x1A, b"\x08\x05\x08\xac\x02" + nested(0x0A, b"\x07"))
    entry = nested(0x12, numbers) + nested(0x0A, b"x")  # The value comes before the key.
    record = nested(0x0A, nested(0x0A, entry)) + b"\x10\x01"
    assert tf.train.Example.FromString(record).features.feature["x"].int64_list.value == [5, 300, 7]
    assert decode_records([record], {"x": Field("int64", (3,))}, "f")["x"].tolist() == [[5, 300, 7]]


FUZZED = {
    "a": Field("int64", (-1,)),
    "b": Field("float32", (2,)),
    "c": Field("bytes"),
    "d": Field("bytes", (-1,)),
    "e": Field("int64"),
}


def fuzzed_example(rng, is_foreign):
    """A foreign one has any order, and lacks, repeats or adds features or leaves them unpacked."""
    numbers = [rng.getrandbits(rng.choice([3, 20, 64])) for _ in range(rng.choice([0, 1, 3, 40]))]
    numbers = list(map(varint.encode_one, numbers))
    strings = [nested(0x0A, rng.randbytes(rng.randrange(3))) for _ in range(rng.randrange(3))]
    bits = rng.choice([9, 22] * 100 + [35, 56, 64])
    features = [
        (b"a", nested(0x1A, nested(0x0A, b"".join(numbers)) if numbers else b"")),
        (b"b", nested(0x12, nested(0x0A, np.float32([rng.random(), -1]).tobytes()))),
        (b"c", nested(0x0A, nested(0x0A, rng.randbytes(rng.choice([0, 5, 130]))))),
        (b"d", nested(0x0A, b"".join(strings))),
        (b"e", nested(0x1A, nested(0x0A, varint.encode_one(rng.getrandbits(bits))))),
    ]
    if is_foreign:
        unpacked = b"a", nested(0x1A, b"".join(b"\x08" + each for each in numbers))
        features[:1] = rng.choice([[], [unpacked], [(b"a", b"")], features[:1], features[-1:]])
        features += rng.choice([[], [(b"z", features[0][1])]])
        if rng.random() < 0.5:
            rng.shuffle(features)
    entries = (nested(0x0A, nested(0x0A, key) + nested(0x12, value)) for key, value in features)
    return nested(0x0A, b"".join(entries))


def damaged(rng, payload):
    place = rng.randrange(len(payload))
    new = bytes([rng.choice([rng.randrange(256), payload[place] ^ 1 << rng.randrange(8)])])
    tail = rng.choice([new + payload[place + 1 :]] * 8 + [b"", new + payload[place:]])
    return payload[:place] + tail


def as_protobuf_reads(payload):
    features = tf.train.Example.FromString(payload).features.feature
    return {name: list(getattr(features[name], f.stored_as).value) for name, f in FUZZED.items()}


@pytest.mark.parametrize("count", [1, 30])
def test_foreign_and_damaged_records_give_tensorflows_values_or_an_error(count, rounds=300):
    rng, refused = random.Random(count), 0
    usual = [fuzzed_example(rng, False) for _ in range(200)]
    parse = tf.function(lambda records: parse_records(records, FUZZED), autograph=False)
    for number in range(rounds):
        payloads, place = rng.sample(usual, count), rng.choice([0, count // 2, count - 1])
        payloads[place] = fuzzed_example(rng, number % 3 == 0)
        if is_damaged := number % 6 > 0:
            payloads[place] = damaged(rng, payloads[place])
        try:
            ours = decode_records(payloads, FUZZED, "f")
        except tfshards.DatasetError as error:
            assert is_damaged
            refused += str(error).startswith("f: ")
            continue
        try:
            theirs = parse(tf.constant(payloads))
        except (tf.errors.InvalidArgumentError, UnicodeDecodeError):
            # It is stricter than protocol buffers are, and its message may quote the record.
            row = list(rows_of(ours, FUZZED))[place]
            found = {name: np.array(value, object).ravel().tolist() for name, value in row.items()}
            np.testing.assert_equal(found, as_protobuf_reads(payloads[place]))
            continue
        for name, field in FUZZED.items():
            if field.is_ragged:
                assert ours[name].values.tolist() == theirs[name].values.numpy().tolist()
                assert ours[name].splits.tolist() == theirs[name].row_splits.numpy().tolist()
            else:
                assert_same_value(ours[name], theirs[name].numpy())
    assert rounds / 4 < refused < rounds * 3 / 4


def test_any_changed_byte_of_a_frame_is_noticed():
    data = framing.frame([b"abc", b"", b"defg"]).data
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(tfshards.DatasetError, match="file: the record at byte"):
            framing.unframe(damaged, "file")
    with pytest.raises(tfshards.DatasetError, match="at byte 35 is cut short"):
        framing.unframe(data[:-1], "file")
