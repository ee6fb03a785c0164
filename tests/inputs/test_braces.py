"""Brace patterns in the names of inputs."""

import subprocess

import pytest

import tfshards
from tests.support.tables import as_jsonl, save


def names_read(inputs, out):
    data = tfshards.import_table(inputs, out, workers=1, overwrite=True)
    return [row["name"] for row in data]


def saved(folder, names):
    return save(folder, {name: as_jsonl([{"name": name}]) for name in names})


@pytest.mark.parametrize(
    "pattern", ["{b,a}/w-{08..10}", "w-{9..11}", "{2..0}", "w{,-{a,b}}", "{x}{a,b}", "{0..010}"]
)
def test_braces_give_what_bash_gives(tmp_path, out, pattern):
    names = subprocess.check_output(["bash", "-c", f"echo {pattern}.jsonl"], text=True).split()
    folder = saved(tmp_path / "in", [*names, "w-12.jsonl"])
    assert names_read(f"{folder}/{pattern}.jsonl", out) == names


def test_a_name_may_really_have_braces(tmp_path, out):
    folder = saved(tmp_path / "{x,y}", ["{a,b}.jsonl", "a.jsonl", "b.jsonl"])
    assert names_read(folder / "{a,b}.jsonl", out) == ["{a,b}.jsonl"]
    assert names_read(folder / "{b,a}.jsonl", out) == ["b.jsonl", "a.jsonl"]
    assert names_read(folder / "a*.{csv,jsonl}", out) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("{0..2}.jsonl", "1.jsonl does not exist"),
        ("*.{csv,tsv}", "matches no file"),
        ("{0..999}{0..1000}", "over 1,000,000 names"),
        ("{0..999999999999999999}", "over 1,000,000 names"),
    ],
)
def test_what_is_refused(tmp_path, out, pattern, problem):
    with pytest.raises(tfshards.InputError, match=problem):
        names_read(saved(tmp_path / "in", ["0.jsonl", "2.jsonl"]) / pattern, out)


def test_braces_name_datasets(tmp_path, out):
    for name in "abc":
        tfshards.write([{"name": name}], tmp_path / name)
    assert [row["name"] for row in tfshards.reshard(tmp_path / "{c,a}", out)] == ["c", "a"]
    for name in "ab":
        next((tmp_path / name).glob("*.tfrecord")).rename(tmp_path / f"{name}.tfrecord")
    assert tfshards.inspect(tmp_path / "{a,b}.tfrecord")["num_records"] == 2
