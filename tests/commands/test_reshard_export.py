import itertools
import json

import h5py
import numpy as np
import pytest

import tfshards
from tests.support.chat import byte_tokenizer, write_lines
from tests.support.corpus import word_tokenizer
from tests.support.datasets import OneBatch, numbered_rows, token_dataset, write_files
from tests.support.rows import DTYPES, as_columns, assert_same_rows, assert_same_value, random_rows
from tests.support.text import documents_of
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._sinks.row_shards import RowShards

SHAPES = [(), (2, 3), (-1,), (2, -1)]


def row_dataset(path, schema, rows, **options):
    source, own = (
        OneBatch(as_columns(rows, schema), len(rows), schema=schema),
        RowOptions(workers=1, **options),
    )
    return build("test", source, [], RowShards(path, own), own)


@pytest.fixture
def every_kind(tmp_path):
    fields = (tfshards.Field(dtype, shape) for dtype in DTYPES for shape in SHAPES)
    schema = {f"{field.dtype}/{len(field.shape)}{'r' * field.is_ragged}": field for field in fields}
    schema = {
        name: field
        for name, field in schema.items()
        if not (field.is_ragged and field.stored_as == "bytes_list")
    }
    rows = random_rows(np.random.default_rng(0), schema, 12)
    return row_dataset(tmp_path / "all", schema, rows, num_shards=2), rows


def test_rows_are_merged_and_re_encoded(every_kind, small_tasks, tmp_path, out):
    data, rows = every_kind
    as_bytes = tfshards.reshard(data, tmp_path / "all-bytes", store_as="bytes", num_shards=5)
    assert as_bytes.schema["int8/2"].stored_as == "raw:int8"
    assert_same_rows(tfshards.reshard(tmp_path / "all*", out, num_shards=3), rows * 2)
    again = tfshards.reshard(as_bytes, as_bytes, num_shards=2, overwrite=True)
    assert again.manifest["shards"] == data.manifest["shards"]


def test_foreign_rows_keep_a_feature_that_only_one_record_has(tmp_path, out):
    rows = [{"n": n, **({"rare": [1.5]} if n == 1200 else {})} for n in range(1500)]
    data = tfshards.reshard(write_files(tmp_path / "in", rows, [1400, 100], "GZIP"), out, seed=1)
    numbers = [int(row["n"]) for row in data]
    assert sorted(numbers) == list(range(1500)) != numbers
    assert [row["n"] for row in data if row["rare"].tolist() == [1.5]] == [1200]


def test_one_record_files_become_a_token_stream(tmp_path, out):
    ids = np.arange(300_000) * 7 % 70_001
    files = write_files(tmp_path / "in", [{"text": ids[:200_000]}, {"text": ids[200_000:]}], [1, 1])
    data = tfshards.reshard(files, out, token_key="text", shard_tokens=70_000, store_as="bytes")
    assert documents_of(data) == [ids.tolist()]
    assert (data.schema["text"].stored_as, len(data.files)) == ("raw:uint32", 5)


@pytest.mark.parametrize(("unended", "seed"), [(0, None), (3, 0), (60, None)])
def test_documents_with_no_eos_are_counted(unended, seed, small_tasks, tmp_path, out):
    rows = [{"ids": [5, 100 + n if n < unended else 0]} for n in range(60)]
    files = write_files(tmp_path / "in", rows, [20, 40])
    data = tfshards.reshard(files, out, token_key="ids", document_per_record=True, seed=seed)
    assert data.manifest["noted"] == ({"documents_with_no_EOS": unended} if unended else {})


@pytest.mark.parametrize(("end", "noted"), [(".", {"documents_with_no_EOS": 2}), ("</s>", {})])
def test_a_tokenizer_tells_an_eos_from_a_full_stop(end, noted, tmp_path, out):
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"a{end}"}, {"text": f"b{end}"}])
    tokenizer = byte_tokenizer(tmp_path / "tokenizer")
    rows = tfshards.import_table(path, tmp_path / "rows", tokenize="text", tokenizer=tokenizer)
    data = tfshards.reshard(rows, out, token_key="text", document_per_record=True, workers=1)
    assert data.manifest["noted"] == noted


def test_token_datasets_are_merged_and_their_documents_shuffled(small_tasks, tmp_path, out):
    texts = [f"{n} " + "word " * [0, 3, 700][n % 3] for n in range(90)]
    a = tfshards.tokenize(iter(texts[:50]), tmp_path / "a", shard_tokens=999, record_tokens=50)
    b = tfshards.tokenize(iter(texts[50:]), tmp_path / "b", store_as="bytes", record_tokens=7)
    whole = tfshards.tokenize(iter(texts), tmp_path / "whole", shard_tokens=5000)
    merged = tfshards.reshard([a, b], out, shard_tokens=5000)
    assert merged.manifest["shards"] == whole.manifest["shards"]
    assert tfshards.head(merged) == tfshards.head(whole)
    one, three = (tfshards.reshard([a, b], tmp_path / f"{n}", seed=4, workers=n) for n in (1, 3))
    assert one.manifest == three.manifest
    assert sorted(documents_of(one)) == sorted(documents_of(whole))
    assert documents_of(one) != documents_of(whole)


def test_what_cannot_be_resharded(tmp_path, out):
    gpt2 = tfshards.tokenize(iter(["a"]), tmp_path / "gpt2")
    bert = tfshards.tokenize(
        iter(["a"]), tmp_path / "bert", tokenizer="google-bert/bert-base-uncased"
    )
    rows, other = (
        numbered_rows(tmp_path / "rows", [5]),
        write_files(tmp_path / "other", [{"n": 1.5}], [1]),
    )
    for inputs, options, message in [
        ([gpt2, bert], {}, "different tokenizers"),
        ([gpt2, rows], {}, "rows is no token dataset"),
        ([rows, other], {}, '"n" is int64 in .*rows, but float32 in .*other'),
        (gpt2, {"num_shards": 2}, "Use --shard_tokens"),
        (rows, {"shard_tokens": 2}, "Use --num_shards"),
        (rows, {"token_key": "text"}, 'no integer field "text"'),
        (rows, {"token_key": "n", "seed": 0}, "records no documents"),
    ]:
        with pytest.raises(tfshards.Error, match=message):
            tfshards.reshard(inputs, out, **options)
    assert not out.exists()


def test_hdf5_goes_out_and_comes_back(every_kind, small_tasks, tmp_path, out):
    data, rows = every_kind
    (path,) = tfshards.export(data, tmp_path / "export", to="hdf5")
    with h5py.File(path) as file:
        assert_same_value(file["uint64/2"][:], np.stack([row["uint64/2"] for row in rows]))
    back = tfshards.import_hdf5(path, out)
    assert back.schema == data.schema
    assert_same_rows(back, rows)


@pytest.mark.parametrize("to", ["npy", "memmap"])
def test_flat_files_hold_every_value(to, every_kind, small_tasks, out):
    data, rows = every_kind
    tfshards.export(data, out, to=to)
    arrays = {}
    for name, about in json.loads((out / "export.json").read_text())["files"].items():
        array = (
            np.load(out / name)
            if to == "npy"
            else np.fromfile(out / name, about["dtype"]).reshape(about["shape"])
        )
        arrays.setdefault(about["column"], []).append(array.view(about["dtype"]))
    for name, column in as_columns(rows, data.schema).items():
        values, *offsets = arrays[name]
        if values.dtype.kind in "US":
            assert_same_value(values.astype(object).ravel(), column.ravel())
        elif data.schema[name].stored_as == "bytes_list":
            texts = [values[a:b].tobytes() for a, b in itertools.pairwise(offsets[0])]
            assert texts == column.ravel().tolist()
        elif offsets:
            assert_same_value(values, column.values)
            assert offsets[0].tolist() == column.splits.tolist()
        else:
            assert_same_value(values, column)


def test_short_strings_become_plain_arrays(tmp_path, out):
    schema = {"../name": tfshards.Field("string", (2,)), "b": tfshards.Field("bytes")}
    data = row_dataset(
        tmp_path / "a", schema, [{"../name": np.array(["é", "long"], object), "b": b"x"}] * 3
    )
    assert [np.load(path).tolist() for path in tfshards.export(data, out, to="npy")] == [
        [["é", "long"]] * 3,
        [b"x"] * 3,
    ]
    assert len(list(out.iterdir())) == 3
    tfshards.export(data, out, to="hdf5", overwrite=True)
    with h5py.File(out / "data.hdf5") as file:
        assert file["../name"].asstr()[2].tolist() == ["é", "long"]


def test_export_replaces_only_its_own_files(call, tmp_path, out):
    data = token_dataset(tmp_path / "a", range(100), [0, 40])
    assert "text.npy" in call("export", "a", "--to=npy", "--out_dir=out").stdout
    np.testing.assert_array_equal(
        np.load(out / "text.npy"), np.arange(100, dtype="u2"), strict=True
    )
    with pytest.raises(tfshards.DatasetError, match="--overwrite"):
        tfshards.export(data, out, to="hdf5")
    (out / "text.bin").write_text("mine")
    with pytest.raises(tfshards.DatasetError, match=r"text\.bin is in the way"):
        tfshards.export(data, out, to="memmap", overwrite=True)
    tfshards.export(data, out, to="hdf5", overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["data.hdf5", "export.json", "text.bin"]
    (out / "data.hdf5").write_text("mine too")
    tfshards.export(data, out, to="npy", overwrite=True)
    assert (out / "data.hdf5").read_text() == "mine too"


def test_a_glob_loses_neither_out_dir_nor_a_schema(tmp_path):
    for name in "ab":
        tfshards.write([{"x": np.float16([1, 2])}], tmp_path / name)
    with pytest.raises(tfshards.OptionError, match="whose data would be lost"):
        tfshards.reshard(tmp_path / "*", tmp_path / "a", overwrite=True)
    with pytest.raises(tfshards.OptionError, match=r"is a dataset of x: float16\[2\]"):
        tfshards.reshard(tmp_path / "a/*.tfrecord", tmp_path / "a", overwrite=True)
    for _ in range(2):
        assert len(tfshards.reshard(tmp_path / "*", tmp_path / "c", overwrite=True)) == 2


def test_ids_past_the_others_vocabulary_are_not_merged(tmp_path, out):
    named = tfshards.tokenize(iter(["w1 w2"]), tmp_path / "named", **word_tokenizer(tmp_path))
    large = token_dataset(tmp_path / "large", [5, 4999])
    for command, options in [(tfshards.reshard, {}), (tfshards.pack, {"seq_len": 8})]:
        with pytest.raises(tfshards.DatasetError, match="has ids up to 4,999"):
            command([named, large], out, workers=1, **options)
    small = token_dataset(tmp_path / "small", [5, 6])
    assert tfshards.reshard([named, small], out, workers=1).tokens().tolist() == [3, 4, 0, 5, 6]
