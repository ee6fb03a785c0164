"""Hive's folders, Delta tables, and what other programs leave among their data."""

import datetime
import json
import shutil
import struct
import uuid
import zlib

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.dataset
import pytest

import tfshards
from tests.support.tables import as_arrow, as_csv, as_jsonl, as_parquet, plain_rows, save
from tests.support.text import documents_of, gpt2_documents

TABLE = pa.table(
    {
        "text": ["a", "b", "c", "d"],
        "city": ["São Paulo/SP", "a=b%", "São Paulo/SP", "x:y"],
        "year": [2024, -1, 2025, 2024],
        "month": ["09", "10", "09", "11"],
    }
)
ONE = as_parquet([{"n": 1}])


def imported(inputs, out, **options):
    data = tfshards.import_table(inputs, out, workers=1, overwrite=True, **options)
    return sorted(plain_rows(data), key=lambda row: str(next(iter(row.values()))))


def appended(inputs, out, **options):
    return plain_rows(tfshards.import_table(inputs, out, workers=1, append=True, **options))


def partitioned(folder, format="parquet", table=TABLE):
    keys = table.column_names[1:]
    pyarrow.dataset.write_dataset(
        table, folder, format=format, partitioning=keys, partitioning_flavor="hive"
    )
    return folder


def kept(data):
    origins = map(data.origin, range(data.num_documents))
    return [{k: v for k, v in each.items() if k not in ("file", "row")} for each in origins]


@pytest.mark.parametrize("format", ["parquet", "csv", "arrow"])
def test_folders_are_columns(tmp_path, out, format):
    folder = partitioned(tmp_path / "run=7" / "in", format)
    assert imported(folder, out) == TABLE.to_pylist()
    assert imported(f"{folder}/*/year=2024/*/*", out) == TABLE.take([0, 3]).to_pylist()
    months = imported(folder, out, columns="month,year", dtype=["month:int32", "year:string"])
    assert {(row["month"], row["year"]) for row in months} >= {(9, "2025"), (10, "-1")}
    # A file or a partition that is named alone still lies in its folders.
    (file,) = folder.glob("*/year=2025/*/*")
    assert imported(file, out) == imported(file.parent, out) == TABLE.take([2]).to_pylist()


@pytest.mark.parametrize("format", ["parquet", "csv", "delta"])
def test_a_null_partition_is_a_null(tmp_path, out, format):
    table = pa.table({"text": ["a", "b"], "city": ["Oslo", None], "year": [None, 7]})
    if format == "delta":
        deltalake.write_deltalake(tmp_path / "in", table, partition_by=["city", "year"])
    else:
        partitioned(tmp_path / "in", format, table)
    rows = imported(tmp_path / "in", out)
    assert [(row["city"], row["year"]) for row in rows] == [(["Oslo"], []), ([], [7])]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.txt"])
def test_folders_are_kept_with_documents(tmp_path, out, name, messages):
    write = {"a.jsonl": as_jsonl, "a.csv": as_csv, "a.parquet": as_parquet}.get(name)
    content = write([{"text": "Hello"}]) if write else "Hello"
    files = {f"n={n}/{name}": content for n in (7, "__HIVE_DEFAULT_PARTITION__")}
    data = tfshards.tokenize(save(tmp_path / "in", files), out, keep="n", workers=1)
    assert kept(data) == [{"n": 7}, {"n": None}]
    assert not any("no effect" in message for message in messages)
    data = tfshards.tokenize(tmp_path / "in/n=7", tmp_path / "b", text_key="n", workers=1)
    assert documents_of(data) == gpt2_documents(["Hello" if name == "a.txt" else "7"])


def test_a_folder_gives_the_text_or_the_holdout_key(tmp_path, out):
    folder = save(tmp_path / "in", {f"word={n}/a.parquet": ONE for n in range(12)})
    data = tfshards.tokenize(folder, out, text_key="word", workers=1)
    assert sorted(documents_of(data)) == sorted(gpt2_documents(list(map(str, range(12)))))
    plain = save(tmp_path, {"a.jsonl": as_jsonl([{"n": 1, "word": n} for n in range(12)])})
    held = [
        sorted(
            row["word"] for row in imported(each, tmp_path / "b", holdout=0.5, holdout_key="word")
        )
        for each in (folder, plain / "a.jsonl")
    ]
    assert held[0] == held[1]
    assert 0 < len(held[0]) < 12


def test_a_key_may_have_any_characters(tmp_path, out):
    table = pa.table({"text": ["a"], "dc:größe (cm)": [1]})
    assert imported(partitioned(tmp_path / "in", table=table), out) == table.to_pylist()


def test_conversations_keep_their_folders(tmp_path, out):
    folder = save(
        tmp_path / "in", {"lang=de/a.jsonl": as_jsonl([{"prompt": "a", "completion": "b"}])}
    )
    assert kept(tfshards.tokenize_chat(folder, out, tokenizer="gpt2", keep="lang")) == [
        {"lang": "de"}
    ]


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_parquet])
def test_a_file_keeps_its_own_column(tmp_path, out, write):
    name = f"a.{write.__name__[3:]}"
    files = {f"n=01/{name}": write([{"n": 1}]), f"n=2/{name}": write([{"n": 2}, {"n": 3}])}
    assert imported(save(tmp_path / "in", files), out) == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert tfshards.open(out).manifest["noted"] == {"values_that_differ_from_their_folders": 1}


def test_appends_tell_partitions_apart(tmp_path, out):
    folder = save(tmp_path / "in", {"month=08/a.parquet": ONE, "month=09/a.parquet": ONE})
    appended(folder, out)
    moved = save(folder.rename(tmp_path / "moved"), {"month=07/a.parquet": ONE})
    assert [row["month"] for row in appended(moved, out)] == ["08", "09", "07"]
    save(moved, {"month=10/a.parquet": ONE})
    assert [row["month"] for row in appended(moved / "month=10", out)] == ["08", "09", "07", "10"]
    (moved / "month=10").rename(moved / "month=11")
    with pytest.raises(tfshards.InputError, match="renamed"):
        appended(moved, out)
    (moved / "month=11").rename(moved / "month=10")
    assert len(appended(moved, out)) == 4


def test_a_file_that_merely_lies_in_such_a_folder(tmp_path, out):
    folder = save(tmp_path, {"lr=0.1/a.parquet": ONE, "lr=0.2/a.parquet": ONE})
    first, second = sorted(folder.glob("lr=*/a.parquet"))
    assert imported(first, out) == imported(f"{first.parent}/*", out) == [{"n": 1}]
    for options in {"columns": "n,lr"}, {"dtype": "lr:float64"}:
        assert imported(first, out, **options) == [{"n": 1, "lr": 0.1}]
    assert imported(f"{folder}/lr=*1/a.parquet", out) == [{"n": 1, "lr": 0.1}]
    assert [row["lr"] for row in imported([first, second], out)] == [0.1, 0.2]


def test_an_append_keeps_the_columns_and_types_of_its_dataset(tmp_path, out):
    """Release 0.2.0 gave folders no columns, as `columns` does here."""
    folder = save(tmp_path / "in", {"month=12/a.parquet": ONE})
    appended(folder, tmp_path / "older", columns="n")
    appended(folder, out)
    save(folder, {"month=01/a.parquet": as_parquet([{"n": 2}])})
    assert appended(folder, tmp_path / "older") == [{"n": 1}, {"n": 2}]
    assert tfshards.open(tmp_path / "older").manifest["skipped"] == {"columns_of_folders": 1}
    assert appended(folder, out) == [{"n": 1, "month": 12}, {"n": 2, "month": 1}]


def test_databricks_files_that_are_replaced_or_not_committed(tmp_path, out):
    names = {n: f"part-00000-tid-{n}-ab-1-1-c000.snappy.parquet" for n in (1, 2, 3)}
    files = {name: as_parquet([{"n": n}]) for n, name in names.items()}
    files |= {f"_started_{n}": "" for n in names}
    files["_committed_1"] = json.dumps({"added": [names[1]], "removed": []})
    files["_committed_2"] = json.dumps({"added": [names[2]], "removed": [names[1]]})
    appended(folder := save(tmp_path / "in", {names[1]: files[names[1]]}), out)
    with pytest.raises(tfshards.InputError, match="has since replaced"):
        appended(save(folder, files), out)
    for inputs in folder, f"{folder}/*.parquet", list(folder.glob("*.parquet")):
        assert imported(inputs, out) == [{"n": 2}]


def test_leftovers_are_no_data(tmp_path, out):
    other = as_parquet([{"n": 2}])
    left = ["_temporary/0/b.parquet", "__magic/b.parquet", "b.parquet._COPYING_", "x_$folder$"]
    folder = save(tmp_path / "in", {"a.parquet": ONE} | dict.fromkeys(left, other))
    for inputs in folder, f"{folder}/*", f"{folder}/**/*", list(folder.iterdir()):
        assert imported(inputs, out) == [{"n": 1}]
        assert tfshards.open(out).manifest["skipped"]["leftovers"] >= 4
    (folder / "a.parquet").unlink()
    with pytest.raises(tfshards.InputError, match="another program has left"):
        imported(folder, out)
    assert imported(folder / "_temporary", out) == [{"n": 2}]


def test_a_stream_of_sparks_is_its_committed_files(tmp_path, out):
    files = {f"k=1/part-{n}.json": as_jsonl([{"n": n}]) for n in range(4)}
    for name, numbers in {"8": [0], "9.compact": [0, 1], "10": [3]}.items():
        lines = (json.dumps({"path": f"file:///old/k=1/part-{n}.json"}) for n in numbers)
        files[f"_spark_metadata/{name}"] = "\n".join(["v1", *lines])
    assert [row["n"] for row in imported(save(tmp_path / "in", files), out)] == [0, 1, 3]


def test_the_caches_of_datasets_are_no_data(tmp_path, out):
    caches = ["cache-5f2b9c01d3e4a678.arrow", "cache-5f2b9c01d3e4a679_00000_of_00002.arrow"]
    files = dict.fromkeys([*caches, "indices.arrow", "tmpa1_c3d4e"], as_arrow([{"n": 2}]))
    folder = save(tmp_path / "in", files | {"toy-train.arrow": as_arrow([{"n": 1}])})
    assert imported(folder, out) == [{"n": 1}]
    assert tfshards.open(out).manifest["skipped"] == {"other_files": 4}
    assert imported(list(folder.glob("*.arrow")), out) == [{"n": 1}]
    assert imported(folder / caches[0], out) == [{"n": 2}]
    state = {"_data_files": [{"filename": "toy-train.arrow"}], "_indices_data_files": [{}]}
    save(folder, {"state.json": json.dumps(state | {"_indices_data_files": []})})
    assert imported(list(folder.iterdir()), out) == [{"n": 1}]
    with pytest.raises(tfshards.InputError, match="flatten_indices"):
        imported(save(folder, {"state.json": json.dumps(state)}), out)


def test_a_delta_table_is_its_live_files(tmp_path, out):
    folder = tmp_path / "a [1] 100%"
    table = TABLE.append_column("day", [[datetime.date(2020, 1, 2)] * 4])
    table = table.append_column("code", [["1", "2", "3", "4"]])
    for mode in "error", "overwrite":
        deltalake.write_deltalake(
            tmp_path / "in", table, mode=mode, partition_by=["city", "day", "code"]
        )
    deltalake.DeltaTable(tmp_path / "in").create_checkpoint()
    deltalake.DeltaTable(tmp_path / "in").delete("text = 'b'")
    pyarrow.parquet.write_table(table.take([0, 2, 3]), tmp_path / "live.parquet")
    live = imported(tmp_path / "live.parquet", out)
    (tmp_path / "in").rename(folder)
    for inputs in folder, f"{folder}/**/*.parquet", list(folder.iterdir()):
        assert imported(inputs, out) == live
    assert imported(next(folder.glob("city=x*")), out) == live[2:]
    with pytest.raises(tfshards.InputError, match="no file that its table now lists"):
        imported(next(folder.glob("city=a*")), out)
    shutil.rmtree(next(folder.glob("city=x*")))
    with pytest.raises(tfshards.InputError, match="which is missing"):
        imported(folder, out)


def test_a_delta_table_that_gains_a_column(tmp_path, out):
    deltalake.write_deltalake(tmp_path / "in", pa.table({"text": ["a"]}))
    later = pa.table({"text": ["b"], "n": [1]})
    deltalake.write_deltalake(tmp_path / "in", later, mode="append", schema_mode="merge")
    data = tfshards.tokenize(tmp_path / "in", out, keep="n", workers=1)
    assert sorted(kept(data), key=str) == [{"n": 1}, {"n": None}]
    assert [row["n"] for row in imported(tmp_path / "in", tmp_path / "rows")] == [[], [1]]


def test_a_delta_table_may_only_grow_between_appends(tmp_path, out):
    for n in range(3):
        deltalake.write_deltalake(tmp_path / "in", pa.table({"n": [n % 2]}), mode="append")
        assert len(appended(tmp_path / "in", out)) == n + 1
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    deltalake.DeltaTable(moved).optimize.compact()
    with pytest.raises(tfshards.InputError, match="has since replaced"):
        appended(moved, out)
    assert imported(moved, out) == [{"n": 0}, {"n": 0}, {"n": 1}]


def _delete_first_row(folder):
    """Commits a deletion vector, as Delta's protocol lays it out."""
    roaring = struct.pack("<IIHHIH", 12346, 1, 0, 0, 16, 0)
    vector = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    framed = b"\1" + struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))
    save(folder, {f"deletion_vector_{uuid.UUID(int=0)}.bin": framed})
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    (add,) = (each["add"] for each in map(json.loads, lines) if "add" in each)
    about = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "cardinality": 1}
    actions = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": about | {"sizeInBytes": len(vector)}}},
    ]
    save(folder, {f"_delta_log/{1:020}.json": as_jsonl(actions)})


@pytest.mark.parametrize("feature", ["deletion vectors", "column mapping"])
def test_delta_features_that_are_refused(tmp_path, out, feature):
    folder, rows = tmp_path / "in", [{"n": 1}, {"n": 2}]
    is_mapped = feature == "column mapping"
    setting = (
        {"delta.columnMapping.mode": "name"}
        if is_mapped
        else {"delta.enableDeletionVectors": "true"}
    )
    deltalake.write_deltalake(folder, pa.Table.from_pylist(rows), configuration=setting)
    if not is_mapped:
        assert imported(folder, out) == rows
        _delete_first_row(folder)
        del rows[0]
    with pytest.raises(tfshards.InputError, match=feature):
        imported(folder, out)
    scan = pa.RecordBatchReader.from_stream(deltalake.DeltaTable(folder).scan())
    pyarrow.dataset.write_dataset(scan, tmp_path / "copy", format="parquet")
    assert imported(tmp_path / "copy", out) == rows


@pytest.mark.parametrize(
    ("format", "data", "log"),
    [
        ("Iceberg", "data/k=1/a.parquet", "metadata/v1.metadata.json"),
        ("Iceberg", "data/a.parquet", f"metadata/00001-{uuid.UUID(int=1)}.gz.metadata.json"),
        ("Hudi", "k=1/a.parquet", ".hoodie/hoodie.properties"),
        ("Lance", "data/a.lance", "_versions/1.manifest"),
        ("MDS", "shard.00000.mds.zstd", "index.json"),
    ],
)
def test_other_tables_are_refused_by_name(tmp_path, out, format, data, log):
    folder = save(tmp_path / "in/table", {data: ONE, log: "{}"})
    for inputs in folder, folder.parent, folder / data, f"{(folder / data).parent}/*":
        for command in tfshards.import_table, tfshards.tokenize:
            with pytest.raises(tfshards.InputError, match=f"the {format} format"):
                command(inputs, out)


def test_a_folder_called_metadata_makes_no_iceberg_table(tmp_path, out):
    folder = save(tmp_path / "in", {"data/a.parquet": ONE, "metadata/a.metadata.json": "{}"})
    assert imported(folder / "data", out) == [{"n": 1}]


def test_tables_in_a_store(tmp_path, out, bucket):
    partitioned(tmp_path / "in/hive")
    for mode in "error", "overwrite":
        deltalake.write_deltalake(tmp_path / "in/delta", TABLE, mode=mode, partition_by=["city"])
    save(
        tmp_path / "in",
        {"hive/_temporary/a.parquet": ONE, "hudi/.hoodie/a": "a", "hudi/a.parquet": ONE},
    )
    fsspec.filesystem("s3").put(str(tmp_path / "in"), bucket, recursive=True)
    for name in "hive", "delta", "delta/*/*.parquet", "hive/*/year={-1,2024,2025}":
        assert imported(f"{bucket}/{name}", out) == TABLE.to_pylist()
    with pytest.raises(tfshards.InputError, match="Hudi"):
        imported(f"{bucket}/hudi/a.parquet", out)
