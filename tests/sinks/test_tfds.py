"""Folders that the real TFDS writes, and datasets that it reads, against what it reads back."""

import json
import os
import shutil
import socket

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import tfshards
from tests.support import chat
from tests.support.datasets import numbered_rows
from tests.support.rows import DTYPES, assert_same_rows, assert_same_value, random_rows
from tfshards._format.schema import parse_schema

F = tfds.features
PLAIN = [name for name in DTYPES if not name.startswith(("complex", "bfloat", "string", "bytes"))]
FEATURES = {
    "matrix": F.Tensor(shape=(2, 3), dtype=np.int16),
    "label": F.ClassLabel(names=["cat", "dog", "émeu"]),
    "text": F.Text(),
    "image": F.Image(shape=(2, 2, 3)),
    "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(names=["car", "bus"])}),
    "deep": {"er": {name: F.Tensor(shape=(2,), dtype=np.dtype(name).type) for name in PLAIN}},
    "raw": F.Tensor(shape=(None, 2), dtype=np.float64, encoding="bytes"),
    "zipped": F.Tensor(shape=(3,), dtype=np.uint8, encoding="zlib"),
    "frames": F.Sequence(F.Tensor(shape=(2,), dtype=np.int32, encoding="bytes")),
    "pair": F.Translation(["de", "en"]),
    "lists": F.Sequence(F.Sequence(np.int32)),
    "free": F.Tensor(shape=(None, None), dtype=np.int8, encoding="zlib"),
}
SIZES = {"train": 9, "extra": 4}


def example(n):
    extreme = {"uint64": 2**64 - 1 - n, "int64": -(2**63), "float16": 0.1, "float64": 0.1}
    return {
        "matrix": np.arange(6, dtype=np.int16).reshape(2, 3) - n,
        "label": n % 3,
        "text": f"é {n}",
        "image": np.full((2, 2, 3), n, np.uint8),
        "objects": [{"box": F.BBox(0.0, 0.1, 0.5, 0.9), "kind": k % 2} for k in range(n % 3)],
        "deep": {"er": {name: np.array([n, extreme.get(name, 1)], name) for name in PLAIN}},
        "raw": np.full((n % 4, 2), 1 / 3),
        "zipped": np.array([n, 255, 0], np.uint8),
        "frames": [np.array([n, -k], np.int32) for k in range(n % 2 * 3)],
        "pair": {"de": "ja", "en": "yes"},
        "lists": [[n] * k for k in range(n % 4)],
        "free": np.ones((n % 2 + 1, n % 3 + 1), np.int8),
    }


@pytest.fixture(scope="module", autouse=True)
def offline():
    """TFDS would otherwise ask its bucket about every dataset."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It looked for a host."))
        yield


@pytest.fixture(scope="module")
def folder(offline, tmp_path_factory):
    class Zoo(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(FEATURES))

        def _split_generators(self, _):
            return {name: self._generate_examples(count) for name, count in SIZES.items()}

        def _generate_examples(self, count):
            return ((n, example(n)) for n in range(count))

    builder = Zoo(data_dir=tmp_path_factory.mktemp("tfds"))
    config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder.data_dir


def flat(row, prefix=""):
    for name, value in row.items():
        yield from (
            flat(value, f"{prefix}{name}/") if type(value) is dict else [(prefix + name, value)]
        )


def read_back(folder, split, **options):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    rows = tfds.builder_from_directory(folder).as_dataset(split, read_config=config, **options)
    return [dict(flat(row)) for row in rows]


def arrays(rows):
    return [{name: value.numpy() for name, value in row.items()} for row in rows]


@pytest.fixture(scope="module")
def wanted(folder):
    """What has two free axes is flat here, with its lengths or its shape beside it."""
    rows = read_back(folder, "train", decoders={"image": tfds.decode.SkipDecoding()})
    for row in rows:
        lists, free = row.pop("lists"), row.pop("free")
        row["lists/ragged_flat_values"] = lists.flat_values
        row["lists/ragged_row_lengths_0"] = lists.row_lengths()
        row["free/value"], row["free/shape"] = tf.reshape(free, [-1]), tf.shape(free)
    return arrays(rows)


def test_a_split_has_the_values_that_tfds_reads(folder, wanted, tmp_path):
    assert_same_rows(arrays(tfshards.read(folder, split="train")), wanted)
    assert_same_rows(tfshards.head(folder, split="train", count=99), wanted)
    adopted = tfshards.adopt(folder, tmp_path / "adopted", split="train", workers=1)
    assert_same_rows(arrays(tfshards.read(adopted)), wanted)
    copies = [
        tfshards.reshard(folder, tmp_path / "a", split="train", workers=1),
        tfshards.reshard(adopted, tmp_path / "b", workers=1),
    ]
    for data in (adopted, *copies):
        assert_same_rows(data, wanted)
        assert data.class_names == {"label": ["cat", "dog", "émeu"], "objects/kind": ["car", "bus"]}
        assert (data.manifest["skipped"], data.manifest["noted"]) == ({}, {})
    assert (adopted.manifest["format_version"], copies[0].manifest["format_version"]) == (2, 1)
    for source in (folder, adopted):
        assert "label: cat, dog, émeu" in str(tfshards.inspect(source))
        assert "label: 1 (dog)" in str(tfshards.head(source, count=9))


def test_several_splits_are_merged_only_when_asked(folder, tmp_path):
    for command in (tfshards.adopt, tfshards.reshard):
        with pytest.raises(tfshards.InputError, match=r"splits extra, train.*--split=all"):
            command(folder, tmp_path / command.__name__, workers=1)
        data = command(folder, tmp_path / command.__name__, split="all", workers=1)
        assert len(data) == 13
    with pytest.raises(tfshards.InputError, match="splits extra, train"):
        tfshards.read(folder)
    assert tfshards.inspect(folder)["splits"] == SIZES
    with pytest.raises(tfshards.OptionError, match="one of extra, train; got 'test'"):
        tfshards.read(folder, split="test")
    with pytest.raises(tfshards.OptionError, match="split"):
        tfshards.read(data, split="test")


@pytest.mark.parametrize("fault", ["missing", "short", "stray", "features"])
def test_the_shards_are_checked_against_the_metadata(fault, folder, tmp_path, out):
    shard = shutil.copytree(folder, copy := tmp_path / "copy") / "zoo-train.tfrecord-00001-of-00002"
    problem = {"missing": "is missing", "short": "has 1 records", "stray": "is no shard that"}
    if fault == "missing":
        shard.unlink()
    elif fault == "short":
        shard.write_bytes((data := shard.read_bytes())[: int.from_bytes(data[:8], "little") + 16])
    elif fault == "stray":
        shutil.copy(shard, copy / "zoo-train.tfrecord-00000-of-00001")
    else:
        (copy / "features.json").write_text(json.dumps({"featuresDict": 1}))
    for command in (tfshards.read, tfshards.verify, lambda path: tfshards.adopt(path, out)):
        with pytest.raises(tfshards.Error, match=problem.get(fault, "features.json is damaged")):
            command(copy)


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_tfds_reads_every_dtype_where_it_lies(store_as, out):
    shapes = {"one": (), "some": (2, 3), "any": (2, -1)}
    given = {f"{d}/{n}": (d, shape) for d in DTYPES for n, shape in shapes.items()}
    rows = random_rows(np.random.default_rng(0), schema := parse_schema(given), 10)
    for row in rows:  # TensorFlow's floats keep no NaN's bits, and it decodes no raw uint32.
        row |= {n: np.nan_to_num(v) for n, v in row.items() if n.startswith("float32")}
        row |= {n: v >> np.uint32(1) for n, v in row.items() if n.startswith("uint32")}
    data = tfshards.write(rows, out, schema=schema, store_as=store_as, num_shards=3, workers=1)
    tfshards.export(data, to="tfds")
    found = arrays(read_back(out, "train[2:-1]"))
    for row in found if store_as == "bytes" else ():
        row |= {f"uint32/{name}": row[f"uint32/{name}"].view(np.uint32) for name in ("some", "any")}
    assert_same_rows(found, rows[2:-1])
    tfshards.verify(data)


def test_tokens_classes_and_shards_with_other_names(folder, tmp_path):
    talks = chat.chat_dataset(tmp_path, chat.conversations(50), store_as="bytes", shard_tokens=999)
    tfshards.export(talks, tmp_path / "beside", to="tfds", split="validation")
    found = np.concatenate([row["text"] for row in read_back(tmp_path / "beside", "validation")])
    assert_same_value(found.astype(np.int32), talks.tokens())
    adopted = numbered_rows(tmp_path / "odd {names}", [2, 0, 3])
    tfshards.export(adopted, to="tfds")
    assert [int(row["n"]) for row in read_back(adopted.path, "train[40%:]")] == [2, 3, 4]
    tfshards.export(tfshards.reshard(folder, tmp_path / "zoo", split="extra", workers=1), to="tfds")
    features = tfds.builder_from_directory(tmp_path / "zoo").info.features
    assert features["objects"]["kind"].names == ["car", "bus"]


def test_large_raw_uint32_values_are_refused(out):
    data = tfshards.write([{"a": np.array([2**31], np.uint32)}], out, store_as="bytes", workers=1)
    with pytest.raises(tfshards.DatasetError, match="--store_as=list"):
        tfshards.export(data, to="tfds")


@pytest.mark.parametrize("to", ["tfds", "dali"])
@pytest.mark.parametrize("how", ["overwrite", "append"])
def test_metadata_goes_with_the_shards_that_it_describes(to, how, out, messages):
    data = tfshards.write([{"a": np.float32([1, 2])}], out, store_as="bytes", workers=1)
    files = tfshards.export(data, out, to=to)
    tfshards.write([{"a": np.float32([3, 4])}], out, store_as="bytes", workers=1, **{how: True})
    assert not any(map(os.path.exists, files))
    tfshards.verify(f"{out}/*.tfrecord")
    assert "so it is removed" in str(messages) and "missing shards" not in str(messages)
    assert tfshards.export(out, out, to=to)


def test_an_export_says_where_its_shards_lie(tmp_path, out):
    data = tfshards.write([{"x": 1}], tmp_path / "data", workers=1)
    tfshards.export(data, out, to="tfds")
    with pytest.raises(tfshards.InputError, match=f"belong in {data.path}"):
        tfshards.reshard(out, tmp_path / "copy")


def test_splits_gather_in_one_folder(tmp_path, out):
    for split, sizes in [("train", [2, 0, 3]), ("test", [1, 0, 1])]:
        tfshards.export(numbered_rows(tmp_path / split, sizes), out, to="tfds", split=split)
    assert [len(list(read_back(out, split))) for split in ("train", "test")] == [5, 2]
    with pytest.raises(tfshards.DatasetError, match="earlier export"):
        tfshards.export(tmp_path / "test", out, to="tfds", split="test")
    other = tfshards.write([{"x": 1.0}], tmp_path / "other", workers=1)
    with pytest.raises(tfshards.DatasetError, match="other fields or classes"):
        tfshards.export(other, out, to="tfds", split="validation")
