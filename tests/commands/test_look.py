"""`inspect`, `head` and `verify`."""

import json
import os
import struct
from pathlib import Path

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
    Path(data.files[0]).write_bytes(
        first[: 16 + struct.unpack_from("<Q", first)[0]]
    )  # At a boundary.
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
