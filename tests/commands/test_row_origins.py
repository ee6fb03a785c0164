"""Each row's file and line, through everything that may happen to it."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfshards
from tests.support.corpus import word_tokenizer
from tests.support.jobs import files_of
from tests.support.tables import as_tar, save

COUNT = 300


def write_table(path):
    """Writes rows that say where they lie. Text formats get blank lines between them."""
    rows, first = [], 2 if path.suffix == ".csv" else 1
    is_text = path.suffix in (".csv", ".jsonl")
    for n in range(COUNT):
        rows.append({"name": path.name, "n": first + n + n // 7 * is_text, "text": "w1 w2"})
    if not is_text:
        return pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=40)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        if path.suffix == ".csv":
            writer.writeheader()
        for n, row in enumerate(rows, 1):
            writer.writerow(row) if path.suffix == ".csv" else print(json.dumps(row), file=file)
            if n % 7 == 0:
                print(file=file)


def assert_rows_know_their_place(data, count):
    places = [(Path(o["file"]).name, o["row"]) for o in map(data.origin, range(len(data)))]
    assert places == [(row["name"], row["n"]) for row in data]
    assert len(set(places)) == count


@pytest.mark.parametrize("seed", [None, 3])
def test_tables(seed, tmp_path, out, sizes, small_tasks):
    sizes(300, 1500)
    paths = [tmp_path / name for name in ("a.csv", "b.jsonl", "c.parquet", "d.jsonl")]
    for path in paths:
        write_table(path)
    options = {"seed": seed, "num_shards": 3}
    data = tfshards.import_table(paths[:3], out, workers=1, **options)
    assert_rows_know_their_place(data, 3 * COUNT)
    tfshards.import_table(paths[:3], tmp_path / "other", workers=2, **options)
    assert files_of(out) == files_of(tmp_path / "other")
    data = tfshards.import_table(paths, out, append=True, workers=1, **options)
    assert_rows_know_their_place(data, 4 * COUNT)
    copy = tfshards.reshard(data, tmp_path / "copy", seed=1, num_shards=2, workers=1)
    assert_rows_know_their_place(copy, 4 * COUNT)
    assert f"{4 * COUNT:,} records" in tfshards.verify(copy)


def test_a_holdout_a_trace_and_rows_as_documents(tmp_path, out):
    write_table(path := tmp_path / "a.jsonl")
    tokenizer = word_tokenizer(tmp_path)["tokenizer"]
    data = tfshards.import_table(
        path, out, holdout=0.3, holdout_key="n", tokenize="text", tokenizer=tokenizer, workers=1
    )
    assert 150 < len(data) < COUNT
    assert_rows_know_their_place(data, len(data))
    traced = tfshards.trace(tfshards.Plan(data, global_batch_size=4, seed=0), 2)
    assert [row["origin"] for row in traced] == [
        {"file": str(path), "row": row["values"]["n"]} for row in traced
    ]
    assert f"a.jsonl:{traced[0]['origin']['row']}" in str(traced)
    ids = tfshards.reshard(data, tmp_path / "ids", token_key="text", document_per_record=True)
    assert [ids.origin(n) for n in range(len(data))] == [data.origin(n) for n in range(len(data))]


@pytest.mark.parametrize("kind", ["npy", "h5"])
def test_arrays(kind, tmp_path, out, small_tasks):
    for first in (1000, 2000):
        values, path = np.arange(first + 1, first + COUNT), tmp_path / f"{first}.{kind}"
        if kind == "npy":
            np.save(path, values)
        else:
            with h5py.File(path, "w") as file:
                file["n"] = values
    pattern, options = f"{tmp_path}/*.{kind}", {"seed": 1, "workers": 1}
    if kind == "npy":
        data = tfshards.import_memmap({"n": pattern}, out, **options)
    else:
        data = tfshards.import_hdf5(pattern, out, **options)
    found = [int(Path(o["file"]).stem) + o["row"] for o in map(data.origin, range(len(data)))]
    assert found == [row["n"] for row in data] != sorted(found)


def test_files_and_tars(tmp_path, out):
    folder = save(tmp_path / "in", {f"{label}/{n}.jpg": "x" for label in "ab" for n in range(3)})
    data = tfshards.import_files(folder, out, seed=1, workers=1)
    expected = [{"file": str(folder / row["file"]), "row": 1} for row in data]
    assert list(map(data.origin, range(6))) == expected
    (tar := tmp_path / "a.tar").write_bytes(as_tar([(f"{n}.cls", b"%d" % n) for n in (1, 2, 3)]))
    data = tfshards.import_files(tar, out, seed=1, workers=1, overwrite=True)
    assert list(map(data.origin, range(3))) == [{"file": str(tar), "row": r["cls"]} for r in data]


def test_the_rows_of_an_iterable_have_none(out):
    with pytest.raises(tfshards.Error, match="origin"):
        tfshards.write([{"n": 1}], out).origin(0)
