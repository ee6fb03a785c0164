import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.rows import assert_same_value, random_values
from tfshards._format.schema import NUMBERS
from tfshards.memory import MemoryTable, save_sharded_array


def found(table, hashes):
    values, hits = table.lookup(hashes)
    return [v if hit else None for v, hit in zip(values.numpy().tolist(), hits, strict=True)]


@pytest.mark.parametrize("on_collision", ["miss", "first"])
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_lookups_against_a_loop(dtype, on_collision):
    rng = np.random.default_rng(0)
    hashes, values = random_values(rng, dtype, 200), rng.random((200, 2))
    table = MemoryTable(values, hashes, on_collision=on_collision)
    queries = np.concatenate([hashes, random_values(rng, dtype, 100)])
    rows = [np.flatnonzero(hashes == query) for query in queries]
    hits = [len(each) == 1 or (len(each) > 1 and on_collision == "first") for each in rows]
    expected = values[[each[0] if hit else 0 for each, hit in zip(rows, hits, strict=True)]]
    assert len(table.colliding_hashes) == len({each[0] for each in rows if len(each) > 1}) > 0
    mapped = tf.data.Dataset.from_tensors(queries.reshape(3, 4, 25)).map(table.lookup)
    assert mapped.element_spec[0].shape == (3, 4, 25, 2)
    for got, hit in (table.lookup(queries), next(iter(mapped))):
        assert hit.numpy().ravel().tolist() == hits
        assert_same_value(got.numpy().reshape(-1, 2), expected)


def test_a_table_of_ten_megabytes_is_filled_piece_by_piece():
    values = np.arange(2_500_000, dtype=np.int32).reshape(500, -1)
    hashes = np.random.default_rng(0).permutation(500)
    assert_same_value(MemoryTable(values, hashes).lookup(hashes)[0].numpy(), values)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_dtype_of_values(dtype):
    values = random_values(np.random.default_rng(0), dtype, 6).reshape(3, 2)
    assert_same_value(MemoryTable(values, [5, 6, 7]).lookup(7)[0].numpy(), values[2])


def test_lists_of_large_hashes_and_of_none():
    table = MemoryTable([7, 8], [2**63 + 5, 3])
    assert table.lookup([3, 2**63 + 5])[0].numpy().tolist() == [8, 7]
    assert table.lookup([[]])[1].shape == (1, 0)


def test_no_false_hits():
    table = MemoryTable([5, 0, 0], np.int32([7, 0, 0]))
    assert found(table, [7, 7 + 2**32, 2**31 - 1, 0]) == [5, None, None, None]
    assert found(MemoryTable([5, 0, 0], [0, 0, 0]), [0]) == [5]
    assert (len(table), found(table, [])) == (1, [])
    assert found(MemoryTable(np.zeros((0, 2)), []), [0]) == [None]


@pytest.mark.parametrize("formats", [("tfrecord",) * 2, ("npy",) * 2, ("tfrecord", "npy")])
def test_sharded_arrays_leave_their_padding_out(formats, tmp_path):
    for name, format in zip("vh", formats, strict=True):
        save_sharded_array(np.arange(5), tmp_path / name, 2, 1, 0, 4, format=format)
    table = MemoryTable.load(tmp_path / "v-*", tmp_path / "h-*")
    assert found(table, [0, 2, 3, 5]) == [None if "npy" in formats else 0, 2, 3, None]
    assert found(MemoryTable.load(tmp_path / "v", tmp_path / "h", stride=2, offset=0), [2, 3]) == [
        2,
        None,
    ]


def test_an_imported_datastore(tmp_path, out):
    keys = np.float32([[0, 0], [1, 2], [3, 4]])
    keys.tofile(tmp_path / "s_keys.npy")
    np.int64([9, 8, 7]).tofile(tmp_path / "s_vals.npy")
    data = tfshards.import_datastore(tmp_path / "s", out, preset="fp32")
    table = MemoryTable.from_dataset(data, "keys", entity_ids="vals")
    assert found(table, [0, 2, 3]) == [[0, 0], [3, 4], None]
    assert table.lookup_entity_ids([1])[0] == [8]
    assert found(MemoryTable.from_dataset(data, "keys", "vals"), [8]) == [[1, 2]]
    some = MemoryTable.from_dataset(data.select("number > 0"), "keys")
    assert found(some, [0, 2]) == [None, [3, 4]]
    with pytest.raises(tfshards.OptionError, match='no field "values"'):
        MemoryTable.from_dataset(data, "values")


def test_mistakes(tmp_path):
    save_sharded_array(np.arange(5), tmp_path / "v", 2, 1, 0, 4)
    save_sharded_array(np.arange(6), tmp_path / "h", 2, 1, 0, 4)
    for call, message in [
        (lambda: MemoryTable.load(tmp_path / "v", tmp_path / "h"), r"\[3, 2\] rows, but"),
        (lambda: MemoryTable([1, 2], [1]), "each of the 2 rows"),
        (lambda: MemoryTable([1], [1.5]), "hashes must be one integer"),
        (lambda: MemoryTable([1], [1]).lookup([1.0]), "must be integers"),
        (lambda: MemoryTable([1], [1]).lookup_entity_ids(1), "without entity_ids"),
    ]:
        with pytest.raises(tfshards.Error, match=message):
            call()
