"""The rarer types of Parquet, Arrow, CSV and MATLAB."""

import datetime
import json
import pickle
import shutil
import struct
import uuid

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfshards
from tests.support import chat
from tests.support.tables import as_arrow, as_jsonl, as_parquet, plain_rows, save
from tests.support.text import one_shot

TEXTS = ["one", "one", None, "a text that is too long for a view"]
PACKED = {
    "runs": pa.RunEndEncodedArray.from_arrays([2, 3, 4], TEXTS[1:]),
    "views": pa.array(TEXTS, pa.string_view()),
    "dictionary": pa.array(TEXTS).dictionary_encode(),
}


@pytest.fixture
def table(tmp_path, out):
    def table(name, content, **options):
        path = save(tmp_path, {name: content}) / name
        return tfshards.import_table(path, out, workers=1, overwrite=True, **options)

    return table


def exported(data, folder):
    return pq.read_table(tfshards.export(data, folder / "p", to="parquet", overwrite=True)[0])


@pytest.mark.parametrize("kind", PACKED)
def test_packed_values_at_any_depth(kind, table, tmp_path, sizes):
    sizes(30, 1000)
    texts, offsets = PACKED[kind], pa.array([0, 1, 1, 3, 4], pa.int32())
    columns = {
        "text": texts,
        "in": pa.StructArray.from_arrays([texts], ["t"], mask=pa.array([True, False] * 2)),
        "list": pa.ListArray.from_arrays(offsets, texts),
        "view": pa.ListViewArray.from_arrays([2, 0, 0, 1], [2, 1, 0, 3], texts),
        "map": pa.MapArray.from_arrays(offsets, list("abcd"), texts),
    }
    original = pa.table(columns)
    data = table("a.arrow", as_arrow(original), holdout=0.0, holdout_key="list")
    assert exported(data, tmp_path).to_pylist() == original.to_pylist()
    options = {"keep": "list", "holdout": 0.0, "holdout_key": "in", "bad_rows": "skip"}
    data = tfshards.tokenize(tmp_path / "a.arrow", tmp_path / "tokens", workers=1, **options)
    assert data.document(2).tolist()[:-1] == one_shot(TEXTS[3], "gpt2")
    assert [data.origin(n)["list"] for n in range(3)] == [["one"], [], TEXTS[3:]]


def test_conversations_of_views(tmp_path):
    expected = chat.chat_dataset(tmp_path, talks := chat.conversations(3))
    kind = pa.list_(pa.struct({"role": pa.string_view(), "content": pa.string_view()}))
    columns = {"messages": pa.array(talks, kind), "at": pa.array([1, 2, 3], pa.timestamp("ns"))}
    path = save(tmp_path, {"a.arrow": as_arrow(pa.table(columns))}) / "a.arrow"
    data = tfshards.tokenize_chat(
        path, tmp_path / "arrow", tokenizer=tmp_path / "tokenizer", keep="at", workers=1
    )
    assert data.tokens().tolist() == expected.tokens().tolist()


def test_int96_times_of_any_year(table, tmp_path):
    far, near = datetime.datetime(9999, 12, 31, 0, 0, 0, 5), datetime.datetime(2020, 1, 2)
    early = datetime.datetime(1, 1, 1)
    original = pa.table({"text": ["a", "b"], "t": [far, None], "in": [[near, early], []]})
    options = {"store_schema": False, "compression": "none", "write_statistics": False}
    pq.write_table(
        original, path := tmp_path / "x", use_deprecated_int96_timestamps=True, **options
    )
    data = table("a.parquet", path.read_bytes())
    assert exported(data, tmp_path).to_pylist() == original.to_pylist()
    content = path.read_bytes().replace(struct.pack("<q", 5000), struct.pack("<q", 5678))
    assert plain_rows(table("a.parquet", content))[0] == {
        "text": "a",
        "t": ["9999-12-31 00:00:00.000005678"],
        "in": ["2020-01-02 00:00:00.000000000", "0001-01-01 00:00:00.000000000"],
    }
    data = tfshards.tokenize(tmp_path / "a.parquet", tmp_path / "tokens", keep="t", workers=1)
    assert data.origin(0)["t"] == str(far)


def test_kept_values_that_python_lacks(tmp_path, out):
    columns = {
        "text": ["a"],
        "at": pa.array([[1]], pa.list_(pa.timestamp("ns"))),
        "day": pa.array([3_000_000], pa.date32()),
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2)),
    }
    path = save(tmp_path, {"a.parquet": as_parquet(pa.table(columns))}) / "a.parquet"
    origin = tfshards.tokenize(path, out, keep="at,day,grid", workers=1).origin(0)
    assert origin["at"] == ["1970-01-01 00:00:00.000000001"]
    assert (origin["day"], origin["grid"]) == ("10183-09-21", [[0, 1], [2, 3]])


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="pyarrow is too old")
def test_uuids(table, tmp_path):
    ids = pa.array([uuid.UUID(int=7).bytes, None], pa.uuid())
    data = table("a.arrow", as_arrow(original := pa.table({"text": ["a", "b"], "id": ids})))
    assert exported(data, tmp_path).equals(original)
    data = tfshards.tokenize(tmp_path / "a.arrow", tmp_path / "tokens", keep="id", workers=1)
    assert data.origin(0)["id"] == str(uuid.UUID(int=7))


def test_arrows_tensors(table, tmp_path):
    grids = np.arange(48, dtype="int32").reshape(2, 2, 3, 4)
    original = pa.table({"g": pa.FixedShapeTensorArray.from_numpy_ndarray(grids)})
    data = table("a.parquet", as_parquet(original))
    assert [row["g"] for row in plain_rows(data)] == grids.tolist()
    assert exported(data, tmp_path)["g"].chunk(0).to_numpy_ndarray().tolist() == grids.tolist()
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=[2, 0, 1])
    flat = pa.array([None, grids[1].ravel().tolist()], kind.storage_type)
    data = table("a.arrow", as_arrow(pa.table({"g": pa.ExtensionArray.from_storage(kind, flat)})))
    assert [row["g"] for row in plain_rows(data)] == [[], [grids[1].transpose(2, 0, 1).tolist()]]


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("ray.data.arrow_tensor", pa.list_, json.dumps([2, 3])),
        ("ray.data.arrow_tensor_v2", pa.large_list, pickle.dumps((2, 3), 5)),
    ],
    ids=["json", "pickle"],
)
def test_rays_tensors(name, kind, shape, table):
    about = {"ARROW:extension:name": name, "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("g", kind(pa.uint8()), metadata=about)])
    data = table("a.parquet", as_parquet(pa.table([[list(range(6))]], schema=schema)))
    assert plain_rows(data) == [{"g": [[0, 1, 2], [3, 4, 5]]}]


def test_a_struct_is_media_only_if_it_has_a_files_bytes(table):
    rows = [{"file": {"path": "a.py", "bytes": 12}}]
    for name, write in [("a.parquet", as_parquet), ("a.jsonl", as_jsonl)]:
        assert plain_rows(table(name, write(rows))) == [{"file/path": "a.py", "file/bytes": 12}]
    images = [{"bytes": b"1", "path": None}, None, {"bytes": None, "path": None}]
    data = table("a.parquet", as_parquet(pa.table({"i": images})))
    assert [row["i"] for row in plain_rows(data)] == [[b"1"], [], []]
    content = as_parquet(pa.table({"i": [images[0], {"bytes": None, "path": "a.png"}]}))
    with pytest.raises(tfshards.InputError, match="put i/bytes,i/path among the --columns"):
        table("a.parquet", content)
    data = table("a.parquet", content, columns="i/bytes,i/path")
    assert plain_rows(data)[1] == {"i/bytes": [], "i/path": ["a.png"]}


def test_a_comma_marks_decimals_only_if_the_dtype_says_so(table):
    content = "kg\tsum\n8,20\t1,250\n1,250\t2,500\n"
    data = table("a.tsv", content)
    assert data[0] == {"kg": "8,20", "sum": "1,250"}
    assert "--dtype=kg:float64 reads them as decimals" in data.manifest["warnings"][0]
    assert [row["kg"] for row in table("a.tsv", content, dtype="kg:float64")] == [8.2, 1.25]
    for flag in ("sum:float64", "kg:int64"):
        with pytest.raises(tfshards.InputError, match="line 2"):
            table("a.tsv", content, dtype=flag)
    with pytest.raises(tfshards.InputError, match=r"holds '1\.000'"):
        table("a.csv", "a;n\nx;1.000\n", dtype="n:int64")


def test_matlabs_arrays(tmp_path, out):
    cube, flags = np.arange(24.0).reshape(4, 2, 3), np.array([[1], [0], [0], [1]], "u1")
    saved = {"x": (cube, "double"), "ok": (flags, "logical"), "rate": (np.ones((1, 1)), "double")}
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, (array, kind) in (saved | {"name": (flags.astype("u2"), "char")}).items():
            dataset = file.create_dataset(name, data=array.T, compression="gzip")
            dataset.attrs["MATLAB_class"] = np.bytes_(kind)
    with pytest.raises(tfshards.InputError, match=r'"name" is a MATLAB char.*--columns'):
        tfshards.import_hdf5(path, out, workers=1)
    data = tfshards.import_hdf5(path, out, columns="x,ok", workers=1)
    assert plain_rows(data)[3] == {"x": cube[3].tolist(), "ok": [True]}
    assert str(data.schema["ok"]) == "bool[1]"
    data = tfshards.import_hdf5(path, out, columns="x", matlab_rows="last", overwrite=True)
    assert [row["x"] for row in plain_rows(data)] == cube.T.tolist()


def test_an_empty_class_name_keeps_its_place(table, tmp_path):
    label = {"names": ["cat", "", "two\nlines", "dog"], "_type": "ClassLabel"}
    about = {"huggingface": json.dumps({"info": {"features": {"y": label}}})}
    data = table("a.parquet", as_parquet(pa.table({"y": [3]}, metadata=about)))
    tfshards.export(data, to="tfds")
    folder = shutil.copytree(data.path, tmp_path / "tfds", ignore=lambda *_: ["manifest.json"])
    assert (folder / "y.labels.txt").read_text() == "cat\n(1)\ntwo lines\ndog\n"
    (folder / "y.labels.txt").write_text("cat\n\nfox\ndog\n")
    copy = tfshards.reshard(folder, tmp_path / "copy", workers=1)
    assert copy.class_names == {"y": ["cat", "", "fox", "dog"]}
    data = table("a.parquet", as_parquet(pa.table({"y": [[3], None]}, metadata=about)))
    files = tfshards.export(data, tmp_path / "p", to="parquet")
    expected = {"y/ragged_flat_values": label["names"]}
    assert tfshards.import_table(files, tmp_path / "back").class_names == expected
