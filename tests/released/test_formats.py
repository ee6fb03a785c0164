"""Datasets as each format version wrote them. The files in `fixtures` must never change."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support.datasets import listed
from tests.support.rows import DTYPES, assert_same_rows
from tfshards import memory

VERSIONS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))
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

pytestmark = pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)


def digest(batches, name):
    return hashlib.sha256(str([batch[name] for batch in listed(batches)]).encode()).hexdigest()[:12]


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_tokens(version, store_as):
    data = tfshards.open(version / f"tokens-{store_as}")
    tfshards.verify(data)
    found = [data.document(n).tolist() for n in range(data.num_documents)]
    assert found == [[*ids, 0] for ids in DOCUMENTS]
    assert tfshards.head(data, documents=True, start=1, count=1) == ["one three <eos>"]
    batches = tfshards.train_batches(data, global_batch_size=4, seq_len=8, seed=0, epochs=2)
    assert digest(batches, "inputs") == "60de44764175"


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_rows(version, store_as):
    data = tfshards.open(version / f"rows-{store_as}")
    tfshards.verify(data)
    assert_same_rows(list(data), ROWS)
    assert data.counts("label") == {0: 4, 1: 4, 2: 4}
    assert_same_rows(list(data.where("name", "née 5")), [ROWS[5]])
    batches = tfshards.train_batches(data, global_batch_size=4, seed=0, epochs=2)
    assert digest(batches, "int32") == "34c1f8b5a2c5"


def test_adopted_files(version):
    tfshards.verify(version / "adopted")
    assert tfshards.open(version / "adopted").tokens().tolist() == list(range(12))


def test_a_sharded_array(version):
    loaded = memory.load_sharded_array(f"{version}/array/values-*", 1, 0, drop_padding=True)
    np.testing.assert_array_equal(loaded, ARRAY, strict=True)
