import numpy as np
import pytest

import tfshards
from tfshards._build import sorted_parts
from tfshards._sinks import row_shards
from tfshards._stages import shuffle


@pytest.fixture
def numbers(tmp_path):
    for name, part in zip("abc", np.split(np.arange(5000), [10, 3000]), strict=True):
        np.save(tmp_path / f"{name}.npy", part)
    return {"n": tmp_path / "*.npy"}


def test_the_order_is_that_of_the_keys_however_the_work_is_divided(numbers, request, tmp_path):
    whole = tfshards.import_memmap(numbers, tmp_path / "whole", seed=7, num_shards=7, workers=1)
    request.getfixturevalue("small_tasks")
    divided = tfshards.import_memmap(numbers, tmp_path / "divided", seed=7, num_shards=7, workers=3)
    assert divided.manifest == whole.manifest
    order = [int(row["n"]) for row in divided]
    assert order == np.argsort(shuffle.random_keys(7, 0, 0, np.arange(5000))).tolist()
    assert [shard["records"] for shard in whole.manifest["shards"]] == [715] * 2 + [714] * 5
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05


def test_reads_grow_no_faster_than_n_log_n(monkeypatch, tmp_path):
    monkeypatch.setattr(sorted_parts, "SORTED_BYTES", 7000)
    monkeypatch.setattr("tfshards._flow.flow.TASK_BYTES", 800)
    entries, reads = sorted_parts._entries, []
    monkeypatch.setattr(sorted_parts, "_entries", lambda *args: reads.append(1) or entries(*args))
    for count in (500, 5000, 50_000):
        reads.clear()
        np.save(tmp_path / "n.npy", np.arange(count))
        data = tfshards.import_memmap(
            f"n={tmp_path}/n.npy", tmp_path / str(count), seed=7, workers=1
        )
        order = np.concatenate(
            [b["n"] for b in tfshards.numpy.eval_batches(data, global_batch_size=500)]
        )
        assert order.tolist() == np.argsort(shuffle.random_keys(7, 0, 0, np.arange(count))).tolist()
        parts = count / 100
        assert len(reads) < 8 * parts * np.log2(parts)


def test_all_orders_are_equally_likely():
    orders = [
        tuple(np.argsort(shuffle.random_keys(seed, 0, 0, np.arange(4)))) for seed in range(12_000)
    ]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 50  # Chi-squared, at the 0.1% level.


def test_shard_counts(numbers, monkeypatch, tmp_path, out):
    monkeypatch.setattr(row_shards, "SHARD_BYTES", 50_000)
    data = tfshards.import_memmap(numbers, out)
    assert [row["n"] for row in data] == list(range(5000))
    assert len(data.files) == -(-tfshards.inspect(data)["size"] // 50_000) > 2
    few = tfshards.import_memmap(
        {"n": tmp_path / "a.npy"}, out, num_shards=12, seed=0, overwrite=True
    )
    assert [shard["records"] for shard in few.manifest["shards"]] == [1] * 10 + [0] * 2
    np.save(tmp_path / "a.npy", np.zeros((0, 3)))
    empty = tfshards.import_memmap({"n": tmp_path / "a.npy"}, out, seed=0, overwrite=True)
    assert (len(empty), len(empty.files)) == (0, 1)
