"""Random access, and the files as `docs/format.md` describes them."""

import itertools
import json
import pickle
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.text import awkward_text, documents_of, gpt2_documents


@pytest.fixture(scope="module", params=["list", "bytes"])
def made(request, tmp_path_factory):
    rng = random.Random(0)
    texts = [awkward_text(rng, rng.choice([1, 1, 20, 1500])) for _ in range(60)]
    options = {"shard_tokens": 1000, "record_tokens": 7, "store_as": request.param}
    return tfshards.tokenize(
        iter(texts), tmp_path_factory.mktemp("data"), **options
    ), gpt2_documents(texts)


def test_documents_and_token_ranges(made):
    data, documents = made
    stream, rng = list(itertools.chain(*documents)), random.Random(1)
    assert [data.document(n).tolist() for n in range(data.num_documents)] == documents
    assert data.document(-1).tolist() == documents[-1]
    assert (data.num_tokens, data.tokens().dtype) == (len(stream), np.int32)
    edges = [0, 6, 7, 994, 999, 1000, 1001, len(stream), *rng.sample(range(len(stream)), 10)]
    for start, stop in itertools.combinations_with_replacement(sorted(edges), 2):
        assert data.tokens(start, stop).tolist() == stream[start:stop]


def test_records(made):
    data, documents = made
    records = [record["text"].tolist() for record in data]
    assert list(itertools.chain(*records)) == list(itertools.chain(*documents))
    assert [len(ids) for ids in records[:144]] == [7] * 142 + [6, 7]
    assert [data[n]["text"].tolist() for n in (0, 63, 64, 143, -1)] == [
        records[n] for n in (0, 63, 64, 143, -1)
    ]
    assert [row["text"].tolist() for row in data[140:146] + data[9:0:-4]] == records[
        140:146
    ] + records[9:0:-4]
    assert len(pickle.loads(pickle.dumps(data))) == len(records)


def test_numbers_outside_the_dataset(made):
    data, _ = made
    for call in [
        lambda: data[len(data)],
        lambda: data.document(60),
        lambda: data.tokens(5, 4),
        lambda: data.tokens(0, 10**9),
    ]:
        with pytest.raises(IndexError, match="asked for") as raised:
            call()
        assert isinstance(raised.value, tfshards.Error)


def test_another_reader_can_be_written_from_the_format(made):
    data, documents = made
    folder, stream, starts = Path(data.path), [], []
    manifest = json.loads((folder / "manifest.json").read_text())
    assert sorted(p.name for p in folder.glob("*.tfrecord*")) == [
        s["name"] for s in manifest["shards"]
    ]
    assert {shard["tokens"] for shard in manifest["shards"][:-1]} == {1000}
    for shard in manifest["shards"]:
        pages = list(tf.data.TFRecordDataset(str(folder / shard["index"])).as_numpy_iterator())
        assert {len(page) for page in pages[:-1]} <= {64 * 24}
        entries, before = [(0, 0, 0)], (len(stream), len(starts))
        for record in tf.data.TFRecordDataset(str(folder / shard["name"])).as_numpy_iterator():
            features = tf.train.Example.FromString(record).features.feature
            starts += [
                len(stream) + start for start in features["document_starts"].int64_list.value
            ]
            if manifest["schema"]["text"]["stored_as"] == "raw:uint16":
                stream += np.frombuffer(features["text"].bytes_list.value[0], "<u2").tolist()
            else:
                stream += features["text"].int64_list.value
            entries.append(
                (
                    entries[-1][0] + len(record) + 16,
                    len(stream) - before[0],
                    len(starts) - before[1],
                )
            )
        assert list(struct.iter_unpack("<3q", b"".join(pages))) == entries
        assert entries[-1] == (shard["size"], shard["tokens"], shard["documents"])
    assert [stream[a:b] for a, b in itertools.pairwise([*starts, len(stream)])] == documents


def test_the_checksum_is_crc32c(made):
    data, _ = made
    crc = 0xFFFFFFFF
    for byte in Path(data.files[0]).read_bytes():
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    assert data.manifest["shards"][0]["crc32c"] == f"{crc ^ 0xFFFFFFFF:08x}"


def test_a_moved_dataset_opens_and_damage_names_its_file(made, tmp_path):
    data, documents = made
    copy = tfshards.open(shutil.copytree(data, tmp_path / "odd [1] * name"))
    assert documents_of(copy) == documents
    Path(copy.files[1]).write_bytes(Path(copy.files[1]).read_bytes()[:-5])
    with pytest.raises(tfshards.DatasetError, match=r"tokens-00001\.tfrecord is cut short"):
        copy.tokens()


def test_folders_that_are_not_datasets(made, tmp_path):
    for path, message in [(tmp_path / "no", "does not exist"), (tmp_path, "has no manifest.json")]:
        with pytest.raises(tfshards.DatasetError, match=message):
            tfshards.open(path)
    good = made[0].manifest
    shard = good["shards"][0]
    for content, message in [
        ("{", "is damaged"),
        ("[" * 100_000, "is damaged"),
        ('{"name": "web app"}', "was not written by tfshards"),
        (json.dumps({**good, "format_version": 99}), "Upgrade tfshards"),
        (json.dumps({**good, "shards": good["shards"][1:]}), "its shards add up to"),
        (json.dumps({**good, "shards": [{"name": "x"}]}), "is damaged"),
        (json.dumps({**good, "schema": {"text": "int3"}}), "is damaged"),
        (json.dumps({**good, "vocab_size": True}), r"manifest\.json is.*bool.*vocab_size.*Restore"),
        (json.dumps({**good, "shards": [shard | {"size": -1}]}), r"size.*shards\[0\]"),
    ]:
        (tmp_path / "manifest.json").write_text(content)
        with pytest.raises(tfshards.DatasetError, match=message):
            tfshards.open(tmp_path)


def test_unknown_keys_are_ignored_and_nested_ones_are_kept(made, tmp_path):
    kept = json.loads(json.dumps(made[0].manifest))
    for each in (kept["recipe"], kept["recipe"]["inputs"], kept["tokenizer"]):
        each["new"] = [1]
    content = kept | {"new": 1, "shards": [each | {"new": 1} for each in kept["shards"]]}
    del content["checksum"], kept["checksum"]
    (tmp_path / "manifest.json").write_text(json.dumps(content, sort_keys=True))
    assert tfshards.open(tmp_path).manifest == kept
