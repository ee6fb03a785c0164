"""Sharded arrays, and `load_memory`."""

import concurrent.futures
import json
import random
import subprocess
import sys
from pathlib import Path

import ml_collections
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.rows import assert_same_value, random_values
from tfshards._format.schema import NUMBERS
from tfshards.memory import load_memory, load_sharded_array, save_sharded_array


def padded_shards(array, count, multiple):
    parts = np.array_split(array, count)
    size = -(-len(parts[0]) // multiple) * multiple
    return [np.concatenate([p, np.zeros((size - len(p), *p.shape[1:]), p.dtype)]) for p in parts]


@pytest.mark.parametrize("format", ["tfrecord", "npy"])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_names_padding_and_order(dtype, format, tmp_path):
    rng = np.random.default_rng(NUMBERS.index(dtype))
    stride, each, multiple = rng.integers(1, 4, 3).tolist()
    shape, count = [(), (3,), (2, 2)][rng.integers(3)], stride * each
    files = {}
    for offset in range(stride):
        rows = int(rng.integers(30))
        array = random_values(rng, dtype, rows * int(np.prod(shape))).reshape(rows, *shape)
        save_sharded_array(array, tmp_path / "a", count, stride, offset, multiple, format=format)
        for n, shard in enumerate(padded_shards(array, each, multiple)):
            files[f"a-{offset + n * stride:05}-of-{count:05}"] = shard
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)
    shards = [files[name] for name in sorted(files)]
    for step, first in [(1, 0), (2, 0), (1, count - 1)]:
        loaded = load_sharded_array(tmp_path / "a-*", step, first)
        assert_same_value(loaded, np.concatenate(shards[first::step]))
    for name in files if format == "npy" else ():
        assert np.load(tmp_path / name).tobytes() == files[name].tobytes()


def test_padding_is_dropped_exactly_and_tensorflow_reads_the_files(tmp_path):
    array = np.asfortranarray(np.array([[1, 2], [0, 0]] * 7, ">f4"))
    (path, *_) = save_sharded_array(array, tmp_path / "a", 3, 1, 0, 4)
    assert load_sharded_array(tmp_path / "a", 1, 0, drop_padding=True).tolist() == array.tolist()
    header, *records = (
        tf.train.Example.FromString(record).features.feature
        for record in tf.data.TFRecordDataset(path).as_numpy_iterator()
    )
    about = json.loads(header["tfshards_array"].bytes_list.value[0])
    assert (about["rows"], about["padded_rows"], about["dtype"]) == (5, 8, "float32")
    data = b"".join(record["values"].bytes_list.value[0] for record in records)
    assert data == array[:5].astype("<f4").tobytes()


def test_a_shard_of_several_records(tmp_path):
    array = np.arange(3 * 220_001, dtype=np.int32).reshape(-1, 3)
    path = Path(save_sharded_array(array, tmp_path / "a", 1, 1, 0, 1000)[0])
    assert_same_value(load_sharded_array(path, 1, 0), padded_shards(array, 1, 1000)[0])
    _, *records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    features = [tf.train.Example.FromString(record).features.feature for record in records]
    assert b"".join(each["values"].bytes_list.value[0] for each in features) == array.tobytes()
    assert len(records) == 3
    # A record has 12 bytes before it and 4 after it.
    whole = path.read_bytes()
    last = len(whole) - len(records[-1]) - 16
    places = [*range(last - 8, last + 30, 2), len(whole) // 2, len(whole) - 1]
    for place in places:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(tfshards.Error, match=path.name):
                load_sharded_array(path, 1, 0)


def test_processes_save_at_once_without_tensorflow(tmp_path):
    program = """
import sys, tfshards
tfshards.memory.save_sharded_array([int(sys.argv[2])] * 2, sys.argv[1], 6, 3, int(sys.argv[2]), 1)
assert "tensorflow" not in sys.modules
"""
    commands = [[sys.executable, "-c", program, tmp_path / "new/a", str(n)] for n in range(3)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(subprocess.check_call, commands))
    assert load_sharded_array(tmp_path / "new/a*", 1, 0).tolist() == [0, 1, 2] * 2


def test_plain_npy_files_load_and_are_never_replaced(tmp_path):
    for n in (1, 0):
        with open(tmp_path / f"a-{n:05}-of-00002", "wb") as file:
            np.save(file, np.full(2, n, ml_dtypes.bfloat16))
    assert_same_value(
        load_sharded_array(tmp_path / "a*", 1, 0), np.array([0, 0, 1, 1], ml_dtypes.bfloat16)
    )
    with pytest.raises(tfshards.OptionError, match="does not say where its padding"):
        load_sharded_array(tmp_path / "a*", 1, 0, drop_padding=True)
    with pytest.raises(tfshards.DatasetError, match="in the way"):
        save_sharded_array([1], tmp_path / "a", 2, 1, 0, 1)
    for n, format in enumerate(["npy", "tfrecord", "npy"]):
        save_sharded_array([n], tmp_path / "b", 1, 1, 0, 1, format=format)
        assert load_sharded_array(tmp_path / "b", 1, 0) == [n]


def test_mistakes(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    save_sharded_array([1], a, 4, 2, 0, 1)
    for count in (1, 2):
        save_sharded_array([1], b, count, 1, 0, 1)
    save_sharded_array([1.5], tmp_path / "bb", 1, 1, 0, 1)
    (tmp_path / "c").write_text("No array.")
    for arguments, message in [
        ((f"{a}*", 2, 0), "a-00001-of-00004 is missing"),
        ((f"{b}-*", 1, 0), "saved in 1 shards and also in 2"),
        ((f"{b}*-of-00001", 1, 0), "is int64 in .* but float64"),
        ((f"{b}-*-of-00002", 1, 2), "offset 2 gets none"),
        ((tmp_path / "z*", 1, 0), "matches no file"),
        ((tmp_path / "c", 1, 0), "neither an npy file nor"),
    ]:
        with pytest.raises(tfshards.InputError, match=message):
            load_sharded_array(*arguments)
    for arguments in [([1], a, 3, 2, 0, 1), ([1], a, 2, 2, 2, 1), (["x"], a, 1, 1, 0, 1)]:
        with pytest.raises(tfshards.OptionError):
            save_sharded_array(*arguments)


def test_any_damage_is_found(tmp_path):
    path = Path(save_sharded_array(np.arange(20), tmp_path / "a", 1, 1, 0, 1)[0])
    whole, rng = path.read_bytes(), random.Random(0)
    for place in range(len(whole)):
        flipped = bytes([whole[place] ^ rng.randrange(1, 256)])
        for damaged in (whole[:place], whole[:place] + flipped + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(tfshards.Error, match=path.name):
                load_sharded_array(path, 1, 0)


@pytest.fixture
def memory(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "key": rng.random((120, 4)),
        "id": rng.integers(2**62, size=120),
        "entity_id": rng.integers(99, size=120),
        "value": rng.random((120, 6), np.float32),
        "text_entities": rng.integers(99, size=(120, 3)),
    }
    encoder = {"rows": 2, "memory_key_dim": 4, "dtype": "bfloat16", "separate_memory_values": True}
    config = {"model_config": {"encoder_config": encoder}, "same_entity_set_retrieval_weight": 0.1}
    for name, array in arrays.items():
        format = "npy" if name == "value" else "tfrecord"
        save_sharded_array(array, tmp_path / name, 8, 1, 0, 8, format=format)
        config[f"memory_{name}_pattern"] = f"{tmp_path}/{name}-*"
    return config, arrays


@pytest.mark.parametrize("kind", [dict, ml_collections.ConfigDict])
@pytest.mark.parametrize(("reduction", "share"), [(None, None), (2, None), (1, 0.38)])
def test_load_memory(reduction, share, kind, memory):
    config, arrays = memory
    config = kind({**config, "memory_reduction": reduction, "memory_prop": share})
    loaded = load_memory(config, process_index=1, process_count=2, local_device_count=2)
    names = ["keys", "identifiers", "entity_ids", "values", "text_entities"]
    assert list(loaded) == [f"memory_{name}" for name in names]
    for (name, array), found in zip(arrays.items(), loaded.values(), strict=True):
        rows = np.concatenate(padded_shards(array, 8, 8)[1 :: 2 * (reduction or 1)])
        rows = rows[: int((share or 1) * len(rows))]
        shape = (2, 2, -1, 4) if name == "key" else (2, -1, *rows.shape[1:])
        dtype = ml_dtypes.bfloat16 if rows.dtype.kind == "f" else np.int32
        assert_same_value(found, rows.reshape(shape).astype(dtype))


def test_load_memory_explains_itself(memory, tmp_path):
    config, _ = memory
    save_sharded_array(np.arange(8), tmp_path / "short", 1, 1, 0, 1)
    save_sharded_array(np.full(120, 2**31), tmp_path / "wide", 8, 1, 0, 8)
    save_sharded_array(np.arange(120), tmp_path / "other", 1, 1, 0, 128)

    def load(encoder=(), **changes):
        nested = {"encoder_config": {**config["model_config"]["encoder_config"], **dict(encoder)}}
        changed = {**config, **changes, "model_config": nested}
        return load_memory(changed, process_index=0, process_count=1, local_device_count=2)

    fewer = load(
        {"separate_memory_values": False, "dtype": np.float32}, same_entity_set_retrieval_weight=0
    )
    assert (len(fewer), fewer["memory_keys"].dtype) == (3, np.float32)
    for changes, message in [
        ({"encoder": {"rows": 5}}, r"128 rows .* local_device_count \(2\) x .*rows \(5\)"),
        ({"memory_prop": 0.3}, r"38 rows .*memory_prop 0.3 of 128.*Choose a memory_prop"),
        ({"encoder": {"memory_key_dim": 8}}, r"float64\[4\], but .*memory_key_dim is 8"),
        ({"memory_id_pattern": tmp_path / "other"}, "with the same arguments"),
        ({"memory_value_pattern": None}, "has no memory_value_pattern"),
        ({"memory_id_pattern": tmp_path / "short"}, "memory_id_pattern has 8"),
        ({"memory_entity_id_pattern": tmp_path / "wide-*"}, "no int32 entity id"),
    ]:
        with pytest.raises(tfshards.Error, match=message):
            load(**changes)
