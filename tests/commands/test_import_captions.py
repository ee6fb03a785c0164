"""The metadata beside files, and the label numbers of sibling splits."""

import json

import fsspec
import pyarrow
import pytest

import tfshards
from tests.support.tables import as_csv, as_jsonl, as_parquet, plain_rows, save

FILES = {f"{n:02}.png": bytes([n]) * 99 for n in range(30)}
ROWS = [{"file_name": f"{n * 7 % 30:02}.png", "text": f"é, {n}", "n": n} for n in range(30)]
JOINED = [
    {"image": FILES[row["file_name"]], "file": row["file_name"], "text": row["text"], "n": row["n"]}
    for row in sorted(ROWS, key=lambda row: row["file_name"])
]


def imported(inputs, out, **options):
    options = {"workers": 1, "overwrite": "append" not in options} | options
    return plain_rows(tfshards.import_files(inputs, out, **options))


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_parquet])
def test_metadata_gives_each_file_its_columns(tmp_path, out, write, small_tasks, sizes):
    sizes(100, 300)
    table = {f"metadata.{write.__name__[3:]}": write(ROWS), "README.md": "# A"}
    folder = save(tmp_path / "in", FILES | table)
    assert imported(folder, out, workers=2) == JOINED
    assert tfshards.open(out).origin(3)["file"].endswith("03.png")
    assert imported(f"{folder}/0*.png", out) == JOINED[:10]
    assert tfshards.open(out).manifest["skipped"] == {"rows_about_other_files": 20}


def test_metadata_in_a_store(tmp_path, out, bucket):
    folder = save(tmp_path / "in", FILES | {"metadata.csv": as_csv(ROWS)})
    fsspec.filesystem("s3").put(str(folder), bucket, recursive=True)
    assert imported(f"{bucket}/{{00..04}}.png", out) == JOINED[:5]


def test_transcripts_with_splits_and_labels(tmp_path, out):
    files = {"train/no/1.wav": "a", "train/yes/1.wav": "b", "val/yes/1.wav": "c"}
    rows = [{"file_name": f"./{name}", "text": said} for name in files for said in ("x", "y")]
    folder = save(tmp_path / "in", files | {"metadata.jsonl": as_jsonl(rows)})
    for found in imported(folder, out, split="val"), imported(folder / "val", out):
        assert [(r["data"], r["label"], r["text"]) for r in found] == [
            (b"c", 1, "x"),
            (b"c", 1, "y"),
        ]
    save(folder, {"metadata.jsonl": as_jsonl([row | {"label": 7} for row in rows])})
    assert {row["label"] for row in imported(folder, out, split="all")} == {7}


def test_the_folder_of_a_split_is_no_label(tmp_path, out):
    files = {"1.png": "a", "metadata.csv": "file_name,text\n1.png,x\n"}
    for split in "train", "test":
        save(tmp_path / "in" / split, files)
    rows = imported(tmp_path / "in", out, split="test")
    assert rows == [{"image": b"a", "file": "test/1.png", "text": "x"}]


def test_holdouts_and_appends_of_captioned_files(tmp_path, out):
    rows = [row | {"group": row["n"] // 3} for row in ROWS]
    folder = save(tmp_path / "in", FILES | {"metadata.jsonl": as_jsonl(rows)})
    held = imported(folder, out, holdout=0.5, holdout_key="group", columns="n")
    groups = [row["n"] // 3 for row in held]
    assert 0 < len(held) < 30
    assert set(map(groups.count, groups)) == {3}
    parts = [imported(folder, out, holdout=0.5, split=split) for split in ("train", "validation")]
    assert sorted(row["n"] for part in parts for row in part) == list(range(30))
    imported(folder, out)
    new = {"file_name": "0.png", "text": "new", "n": 30, "group": 0}
    save(folder, {"0.png": "new", "metadata.jsonl": as_jsonl([new, *rows])})
    assert [row["text"] for row in imported(folder, out, append=True)[29:]] == [
        JOINED[-1]["text"],
        "new",
    ]


@pytest.mark.parametrize(
    ("rows", "problem", "remedy", "count"),
    [
        (ROWS[1:], "00.png: it has no row", {"bad_rows": "skip"}, 29),
        (
            [*ROWS, ROWS[0] | {"file_name": "x.png"}],
            "line 31: there is no",
            {"bad_rows": "skip"},
            30,
        ),
        ([row | {"image": 1} for row in ROWS], 'a column "image"', {"columns": "text"}, 30),
        ([ROWS[0] | {"n": [1]}, *ROWS[1:]], "--dtype=n:json", {"dtype": "n:json"}, 30),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, out, rows, problem, remedy, count):
    folder = save(tmp_path / "in", FILES | {"metadata.jsonl": as_jsonl(rows)})
    with pytest.raises(tfshards.InputError, match=problem):
        imported(folder, out)
    assert len(imported(folder, out, **remedy)) == count


def test_an_append_notices_edited_captions(tmp_path, out):
    folder = save(tmp_path / "in", FILES | {"metadata.jsonl": as_jsonl(ROWS)})
    imported(folder, out)
    again = {"00.png": FILES["00.png"], "metadata.csv": as_csv([ROWS[0] | {"text": "again"}])}
    assert len(imported(save(tmp_path / "more", again), out, append=True)) == 31
    folder = folder.rename(tmp_path / "moved")
    save(folder, {"metadata.jsonl": as_jsonl(ROWS[::-1])})
    assert len(imported(folder, out, append=True)) == 31
    save(folder, {"metadata.jsonl": as_jsonl([*ROWS[:-1], ROWS[-1] | {"text": "edited"}])})
    with pytest.raises(tfshards.InputError, match=r"23\.png, with other values"):
        imported(folder, out, append=True)


def test_metadata_keeps_its_class_names(tmp_path, out):
    features = {"n": {"_type": "ClassLabel", "names": list(map(str, range(100, 130)))}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = as_parquet(pyarrow.Table.from_pylist(ROWS, metadata=about))
    assert imported(save(tmp_path / "in", FILES | {"metadata.parquet": table}), out) == JOINED
    assert tfshards.open(out).manifest["class_names"] == {"n": features["n"]["names"]}


@pytest.mark.parametrize(
    "table", ["class,count\ncat,1\n", "filename,n\n1.png,1\n", b"file;\xe9", ""]
)
def test_labelled_folders_beside_a_table_about_something_else(tmp_path, out, table):
    folder = save(tmp_path / "in", {"cat/1.png": "a", "dog/2.png": "b", "metadata.csv": table})
    assert [row["label_name"] for row in imported(folder, out)] == ["cat", "dog"]
    assert tfshards.open(out).manifest["skipped"] == {"other_files": 1}
    with pytest.raises(tfshards.InputError, match="describes none of the files"):
        imported(save(folder, {"metadata.csv": "file_name,text\n1.png,a\n"}), out)
    assert len(imported(f"{folder}/*/*", out)) == 2


def test_metadata_that_names_no_files_is_not_lost_in_silence(tmp_path, out):
    folder = save(tmp_path / "in", {"wavs/1.wav": "a", "metadata.csv": "id,text\nx,Hello\n"})
    with pytest.raises(tfshards.InputError, match="a column file_name"):
        imported(folder, out)
    assert len(imported(f"{folder}/*/*", out)) == 1


@pytest.mark.parametrize("name", ["{}", "seg_{}", "{}2017"])
def test_sibling_splits_number_their_labels_alike(tmp_path, out, name):
    classes = {"train": "bcd", "val": "de", "test": "ad"}
    files = {f"{name.format(s)}/{c}/1.png": s + c for s, own in classes.items() for c in own}
    folder = save(tmp_path / "in", files | {"other_train/a/1.png": "x"})

    def numbers(split, pattern=""):
        rows = imported(f"{folder}/{name.format(split)}{pattern}", out)
        return {row["label_name"]: row["label"] for row in rows}

    assert numbers("train") == {"b": 0, "c": 1, "d": 2}
    assert (numbers("val"), numbers("test")) == ({"d": 2, "e": 4}, {"a": 3, "d": 2})
    assert numbers("val", "/[cd]/*")["d"] == numbers("train", "/[cd]/*")["d"] == 1
