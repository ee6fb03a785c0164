"""Datasets as each format version wrote them. The files in `fixtures` must never change."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support.chat import expected, masked, talk
from tests.support.datasets import listed
from tests.support.rows import DTYPES, assert_same_rows
from tfshards import memory

ONE, TWO, THREE = (Path(__file__).parents[1] / f"fixtures/format-{n}" for n in (1, 2, 3))
WORDS = ["<eos>", "one", "two", "three", "four"]
DOCUMENTS = [[1 + (n * k) % 4 for k in range(n)] for n in range(1, 30)]
ARRAY = np.arange(30, dtype=np.float32).reshape(10, 3) / 4
NUMBERS = [name for name in DTYPES if name not in ("string", "bytes")]
SCHEMA = {
    **{name: (name, [2]) for name in NUMBERS},
    **{"label": "int64", "name": "string", "blob": "bytes", "ids": ("int32", [-1])},
}
ROWS = [
    {
        **{name: np.array([n, n % 2]).astype(name) for name in NUMBERS},
        "label": np.int64(n % 3),
        "name": f"née {n}",
        "blob": bytes(range(n)),
        "ids": np.arange(n % 4, dtype=np.int32),
    }
    for n in range(12)
]


def digest(batches, name):
    return hashlib.sha256(str([batch[name] for batch in listed(batches)]).encode()).hexdigest()[:12]


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_tokens(store_as):
    data = tfshards.open(ONE / f"tokens-{store_as}")
    tfshards.verify(data)
    found = [data.document(n).tolist() for n in range(data.num_documents)]
    assert found == [[*ids, 0] for ids in DOCUMENTS]
    assert tfshards.head(data, documents=True, start=1, count=1) == ["one three <eos>"]
    batches = tfshards.train_batches(data, global_batch_size=4, seq_len=8, seed=0, epochs=2)
    assert digest(batches, "inputs") == "60de44764175"


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_rows(store_as):
    data = tfshards.open(ONE / f"rows-{store_as}")
    tfshards.verify(data)
    assert_same_rows(list(data), ROWS)
    assert data.counts("label") == {0: 4, 1: 4, 2: 4}
    assert_same_rows(list(data.where("name", "née 5")), [ROWS[5]])
    batches = tfshards.train_batches(data, global_batch_size=4, seed=0, epochs=2)
    assert digest(batches, "int32") == "34c1f8b5a2c5"


def test_adopted_files():
    tfshards.verify(ONE / "adopted")
    assert tfshards.open(ONE / "adopted").tokens().tolist() == list(range(12))


def test_a_sharded_array():
    loaded = memory.load_sharded_array(f"{ONE}/array/values-*", 1, 0, drop_padding=True)
    np.testing.assert_array_equal(loaded, ARRAY, strict=True)


def test_conversations_and_their_packs(tmp_path):
    wanted = [expected(talk("q" * n, "a" * (n % 5 + 1), "more", "yes")) for n in range(1, 13)]
    chat, packs = (tfshards.open(TWO / name) for name in ("chat", "packs"))
    assert masked(chat) == wanted
    assert masked(packs) == [wanted[packs.origin(n)["id"]] for n in range(12)]
    again = tfshards.pack(chat, tmp_path / "packs", seq_len=160, store_as="bytes", workers=1)
    assert again.manifest["shards"] == packs.manifest["shards"]
    batches = tfshards.numpy.train_batches(
        packs, global_batch_size=2, seed=0, stop_step=4, with_ids=True
    )
    assert [(each["example_start"] // 160).tolist() for each in batches] == [
        [2, 0],
        [3, 5],
        [1, 4],
        [4, 2],
    ]


def test_indexed_rows_that_were_appended_to():
    tfshards.verify(data := tfshards.open(TWO / "appended"))
    assert data.where("label", 1).row_numbers().tolist() == [1, 3, 5, 7]


def test_a_selection_and_a_plan_that_groups_it_by_length():
    selection = tfshards.open(THREE / "selection")
    assert selection.row_numbers().tolist() == [n for n in range(24) if n % 3]
    batches = tfshards.numpy.train_batches(THREE / "plan-with-groups.json", stop_step=5)
    assert [each["n"].tolist() for each in batches] == [
        [11, 22, 8, 16],
        [2, 4, 1, 17],
        [19, 5, 13, 10],
        [7, 23, 20, 14],
        [22, 8, 19, 5],
    ]


def test_a_knn_index():
    found = memory.load_knn(THREE / "knn").search([[7.25, 1]], 2, fields=["n"])
    assert found["n"].tolist() == [[7, 8]] and found["distances"].tolist() == [[0.0625, 0.5625]]
