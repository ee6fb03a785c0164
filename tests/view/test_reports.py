"""`inspect`, `head` and `verify`."""

import html
import json
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import tfshards

TEXTS = [
    "Hello there, \x1b[2Jworld.",
    "",
    "A second document that is a little longer than the first.",
]


@pytest.fixture
def data(out):
    return tfshards.tokenize(iter(TEXTS), out, shard_tokens=4, record_tokens=2)


def test_inspect(data):
    report = tfshards.inspect(data)
    assert (report["num_documents"], report["num_tokens"], report["num_shards"]) == (2, 24, 6)
    for fact in [
        "2 documents, 24 tokens in 6 shards",
        "gpt2",
        "empty documents: 1",
        "text: int32[-1]",
    ]:
        assert fact in str(report)
    assert json.loads(str(tfshards.inspect(data, json=True))) == report


def test_head(data):
    assert tfshards.head(data, count=2) == ["Hello there", ", "]
    assert tfshards.head(data, documents=True, start=1, max_length=3) == ["A second document"]
    shown = tfshards.head(data, documents=True)
    assert shown == [f"{text}<|endoftext|>" for text in TEXTS if text]
    assert "\\x1b[2J" in str(shown)
    with pytest.raises(tfshards.Error, match="has 12 records; --start is 12"):
        tfshards.head(data, start=12)


def test_verify_names_every_damaged_file(data, out):
    assert "is whole" in tfshards.verify(data)
    first = Path(data.files[0]).read_bytes()
    first_record = first[: 16 + struct.unpack_from("<Q", first)[0]]
    Path(data.files[0]).write_bytes(first_record)
    os.remove(data.files[2])
    for path in [Path(data.files[3]), out / "index-00004.bin", out / "tfshards-tokenizer.json"]:
        content = bytearray(path.read_bytes())
        content[20] ^= 1
        path.write_bytes(content)
    by_size = ["tokens-00000.tfrecord", "tokens-00002.tfrecord"]
    by_content = ["tokens-00003.tfrecord", "index-00004.bin", "tfshards-tokenizer.json"]
    for quick, damaged in [(True, by_size), (False, by_size + by_content)]:
        with pytest.raises(tfshards.DatasetError) as raised:
            tfshards.verify(data, quick=quick)
        names = [path.name for path in out.iterdir()] + by_size
        assert {name for name in names if name in str(raised.value)} == set(damaged)


def test_every_view_and_export_keeps_to_a_version(tmp_path, out):
    for name in ("early", "late"):
        tfshards.write([{"name": name}], out, index_fields="name", append=True, workers=1)
    first = tfshards.open(out, version=1)
    assert tfshards.head(first) == [{"name": "early"}]
    assert tfshards.query(first, field="name") == [("early", 1)]
    assert tfshards.query(first, field="name", value="late") == []
    assert tfshards.inspect(first)["num_records"] == 1 and tfshards.inspect(out)["num_records"] == 2
    page = html.unescape(first._repr_html_())
    assert "'early" in page and "'late" not in page
    plan = tfshards.Plan(first, global_batch_size=1, seed=0)
    assert {tfshards.trace(plan, step)[0]["values"]["name"] for step in range(4)} == {"early"}
    assert tfshards.trace(plan, document=0, dataset=first)[0]["step"] == 0
    (path,) = tfshards.export(first, tmp_path / "npy", to="npy", workers=1)
    assert np.load(path).tolist() == ["early"]
    (path,) = tfshards.export(first, tmp_path / "parquet", to="parquet", workers=1)
    assert pyarrow.parquet.read_table(path).to_pylist() == [{"name": "early"}]
    assert len(tfshards.export(first, tmp_path / "dali", to="dali")) == 1
