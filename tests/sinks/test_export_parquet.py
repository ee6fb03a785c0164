"""Parquet files, read by pyarrow and imported again."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import tfshards
from tests.support import chat
from tests.support.rows import DTYPES, assert_same_rows, random_rows
from tfshards._format.schema import parse_schema


def test_rows_of_every_dtype_come_back_the_same(tmp_path, out, monkeypatch):
    shapes = {"one": (), "some": (2, 3), "any": (-1,), "pairs": (-1, 2), "wide": (2, -1)}
    schema = parse_schema({f"{d}/{n}": (d, shape) for d in DTYPES for n, shape in shapes.items()})
    rows = random_rows(np.random.default_rng(0), schema, 20)
    for row in rows:  # A float32 keeps a bfloat16's value, and not the bits of its NaNs.
        row |= {
            n: np.where(v == v, v, v.dtype.type(1))[()] for n, v in row.items() if "bfloat" in n
        }
    data = tfshards.write(rows, out, schema=schema, workers=1)
    monkeypatch.setattr("tfshards._flow.flow.TASK_BYTES", 20_000)
    files = tfshards.export(data, tmp_path / "parquet", to="parquet", workers=2)
    assert len(files) > 2
    table = pyarrow.parquet.read_table(tmp_path / "parquet")
    assert table["int8/pairs"].to_pylist() == [row["int8/pairs"].tolist() for row in rows]
    back = tfshards.import_table(tmp_path / "parquet", tmp_path / "back", workers=1)
    assert back.schema == data.schema
    assert_same_rows(back, rows)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_row_for_each_document(is_packed, tmp_path):
    data = chat.chat_dataset(tmp_path, talks := chat.conversations(40))
    data = tfshards.reshard(data, tmp_path / "small", record_tokens=50, workers=1)
    data = tfshards.pack(data, tmp_path / "packs", seq_len=300, workers=1) if is_packed else data
    rows = pyarrow.parquet.read_table(
        tfshards.export(data, tmp_path / "p", to="parquet")
    ).to_pylist()
    assert len(rows) == 40
    for number, row in enumerate(rows):
        ids, mask = chat.expected(talks[row["id"]])
        assert (row.pop("input_ids"), row.pop("loss_mask")) == (ids, mask)
        assert row.pop("labels") == np.where(mask, ids, -100).tolist()
        assert row == data.origin(number)


@pytest.mark.parametrize(("dtype", "size"), [("bool", -1), ("uint8", 2)])
def test_rows_with_a_loss_mask_get_labels_and_come_back_without(dtype, size, tmp_path, out):
    rows = [{"input_ids": [5, 6], "loss_mask": np.array(m, dtype)} for m in ([0, 1], [1, 0])]
    wanted = [[-100, 6], [5, -100]]
    if size < 0:  # No labels can be made of a mask that has another length.
        rows.insert(0, {"input_ids": [7, 8], "loss_mask": [True]})
        wanted.insert(0, None)
    schema = {"input_ids": ("uint16", [size]), "loss_mask": (dtype, [size])}
    data = tfshards.write(rows, out, schema=schema)
    files = tfshards.export(data, tmp_path / "p", to="parquet")
    assert pyarrow.parquet.read_table(files)["labels"].to_pylist() == wanted
    back = tfshards.import_table(files, tmp_path / "back", workers=1)
    assert back.manifest["schema"] == data.manifest["schema"]
    np.testing.assert_equal(list(back), list(data))
    if size > 0:
        named = tfshards.import_table(files, tmp_path / "named", columns="labels", workers=1)
        assert [row["labels"].tolist() for row in named] == wanted


def test_an_empty_dataset_and_kept_fields_of_several_types(tmp_path, out):
    rows = [{"text": "a", "x": 1, "y": "s"}, {"text": "b", "x": [2]}]
    data = tfshards.tokenize(chat.write_lines(tmp_path / "a.jsonl", rows), out, keep="x,y")
    table = pyarrow.parquet.read_table(tfshards.export(data, tmp_path / "p", to="parquet"))
    assert (table["x"].to_pylist(), table["y"].to_pylist()) == (["1", "[2]"], ["s", None])
    empty = tfshards.write([], tmp_path / "empty", schema={"a": ("int8", [-1, 2])})
    files = tfshards.export(empty, tmp_path / "p", to="parquet", overwrite=True)
    assert pyarrow.parquet.read_table(files).shape == (0, 1)


def test_class_names_come_in_and_go_out(tmp_path, out):
    def save(name, names):
        label = {"names": names, "_type": "ClassLabel"}
        features = {"y": label, "tags": {"feature": label, "_type": "List"}, "s": {"old": [label]}}
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pyarrow.table({"y": [1], "tags": [[0, 1]], "s": [{"old": [0]}]}, metadata=about)
        pyarrow.parquet.write_table(table, tmp_path / name)
        return tmp_path / name

    data = tfshards.import_table(first := save("a.parquet", ["no", "yes"]), out, workers=1)
    assert data.class_names == {name: ["no", "yes"] for name in ("y", "tags", "s/old")}
    files = tfshards.export(data, tmp_path / "p", to="parquet", workers=1)
    assert tfshards.import_table(files, tmp_path / "back").class_names == data.class_names
    with pytest.raises(tfshards.InputError, match='different classes in "y"'):
        tfshards.import_table([first, save("b.parquet", ["yes", "no"])], tmp_path / "mixed")
