"""Inputs that hold the same data in another shape: archives, pieces, joins and copies."""

import gzip
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import fsspec
import numpy as np
import pytest

import tfshards
from tests.build.test_append_by_content import Corpus, compress
from tests.support.corpus import ids_of
from tests.support.datasets import write_files
from tests.support.jobs import files_of
from tests.support.text import documents_of
from tfshards._inputs import content


@pytest.fixture(params=[12, 1500], ids=["small files", "large files"])
def corpus(request, tmp_path):
    return Corpus(tmp_path, request.param)


@pytest.fixture
def small(tmp_path):
    return Corpus(tmp_path, 12)


def archive(folder, format, place):
    return shutil.make_archive(place / "x", format, folder.parent, folder.name)


def with_a_compressed_file(corpus, folder):
    corpus.add(f"{folder}/a.jsonl")
    compress(path := corpus.add(f"{folder}/b.jsonl"), gzip, ".gz")
    path.unlink()
    return corpus.root / folder


@pytest.mark.parametrize("format", ["gztar", "zip"])
def test_inputs_that_are_put_in_an_archive(format, corpus):
    with_a_compressed_file(corpus, "in")
    corpus.check()
    corpus.check(archive(corpus.folder, format, corpus.root))
    corpus.add("in/c.jsonl")
    corpus.check_refused(r"holds in/[ab].*Unpack it", archive(corpus.folder, format, corpus.root))
    corpus.check()


@pytest.mark.parametrize("format", ["gztar", "zip"])
def test_an_archive_that_is_unpacked_and_removed(format, corpus, small_tasks):
    packed = archive(with_a_compressed_file(corpus, "in"), format, corpus.root)
    count = corpus.append(packed).num_documents
    os.remove(packed)
    assert corpus.append().num_documents == count == len(corpus.texts)
    corpus.add("in/c.jsonl")
    assert corpus.append().num_documents == len(corpus.texts)


@pytest.mark.parametrize("state", ["whole", "begun", "cut"])
def test_an_archive_beside_its_folder(state, small):
    archive(folder := with_a_compressed_file(small, "in/x"), "gztar", small.folder)
    if state == "cut":
        os.truncate(folder / "a.jsonl", 200)
        with pytest.raises(tfshards.InputError, match="cut short or out of date"):
            small.append()
    if state != "whole":
        (folder / "a.jsonl").unlink()
    small.check()
    small.check()
    assert small.append().manifest["skipped"] == {"repeated_files": 1}


def test_an_archive_in_two_formats(small):
    folder = with_a_compressed_file(small, "x")
    packed = [archive(folder, format, small.root) for format in ("gztar", "zip")]
    assert small.append(packed).num_documents == len(small.texts)
    small.add("x/c.jsonl")
    archive(folder, "zip", small.root)
    with pytest.raises(tfshards.InputError, match="share some of their files"):
        tfshards.tokenize(packed, small.root / "other", **small.options)


def test_a_file_that_is_split_or_cut_short(corpus):
    lines = (path := corpus.add("in/a.jsonl")).read_bytes().splitlines(True)
    corpus.check()
    path.unlink()
    for name, piece in [("head", lines[: len(lines) // 2]), ("tail", lines[len(lines) // 2 :])]:
        (cut := corpus.root / f"{name}.jsonl").write_bytes(b"".join(piece))
        corpus.check_refused(rf"{name}.jsonl begins or ends with the same data as .*a.jsonl", cut)
    for number in range(3):
        piece = lines[number * len(lines) // 3 : (number + 1) * len(lines) // 3]
        (corpus.folder / f"xa{'abc'[number]}").write_bytes(b"".join(piece))
    corpus.check()
    corpus.add("in/b.jsonl")
    corpus.check()


def test_files_that_are_joined(corpus):
    a, b = (corpus.add(f"in/{name}.jsonl").read_bytes() for name in "ab")
    corpus.check()
    (path := corpus.root / "all.jsonl").write_bytes(a + b)
    corpus.check(path)
    for data, message in [(b + a, "Leave it out"), (b'{"text": "w1"}\n' + a, "same data as")]:
        path.write_bytes(data)
        corpus.check_refused(message, path)


@pytest.mark.parametrize("count", [40, 30_000])
def test_texts_that_share_a_licence(count, small):
    small.folder.mkdir()
    licence = "w1 w2\n" * min(count, 12_000)
    small.texts = [licence + body * count for body in ("w3 w4\n", "w5\nw6\n")]
    small.texts.insert(0, licence[:600])
    for number, text in enumerate(small.texts):
        (small.folder / f"{number}.txt").write_text(text)
        assert small.append().num_documents == number + 1


def test_tables_that_share_a_header_and_columns_of_zeros(tmp_path):
    (folder := tmp_path / "in").mkdir()
    header = ",".join(f"a_long_name_{n}" for n in range(40))
    for day, count in enumerate([2, 1, 3]):
        (folder / f"{day}.csv").write_text(header + f"\n{','.join([str(day)] * 40)}" * count)
        table = tfshards.import_table(folder / "*.csv", tmp_path / "a", append=True, workers=1)
        np.zeros(20_000 * count, "u2").tofile(folder / f"{day}.bin")
        ids = tfshards.import_tokens(
            folder / "*.bin", tmp_path / "b", dtype="uint16", append=True, workers=1
        )
    assert (len(table), ids.num_tokens) == (6, 120_000)


@pytest.mark.parametrize(("command", "options"), [("reshard", {}), ("pack", {"seq_len": 64})])
def test_a_resharded_copy_of_a_source(command, options, small, tmp_path):
    def append(source, name):
        data = getattr(tfshards, command)(source, tmp_path / name, append=True, **options)
        assert sorted(documents_of(data)) == sorted(map(ids_of, small.texts))

    options = options | {"workers": 1}
    first = small.append(small.add("a.jsonl"))
    copy = tfshards.reshard(first, tmp_path / "copy", seed=1, workers=1)
    again = tfshards.reshard(copy, tmp_path / "again", shard_tokens=50, workers=1)
    for source, name in [(first, "one"), (again, "one"), (again, "two"), (first, "two")]:
        append(source, name)
    grown = small.append(small.add("b.jsonl"))
    merged = tfshards.reshard(grown, tmp_path / "merged", seed=1, workers=1)
    with pytest.raises(tfshards.InputError, match="Give the datasets that the copy was made of"):
        append(merged, "one")
    append(grown, "one")
    append(merged, "one")


def test_files_and_their_resharded_copy(tmp_path):
    write_files(files := tmp_path / "in", ({"n": n} for n in range(9)), [4, 5])
    copy = tfshards.reshard(files, tmp_path / "copy", seed=1, workers=1)
    for name, inputs in [("a", [files, copy]), ("b", [copy, files])]:
        for each in inputs:
            assert len(tfshards.reshard(each, tmp_path / name, append=True, workers=1)) == 9


def as_released(data, **options):
    """Takes from a manifest what the first two releases did not record."""
    manifest = data.manifest
    del manifest["recipe"]["inputs"]["taken"]
    manifest["recipe"]["options"] |= options
    with open(f"{data.path}/manifest.json", "w") as file:
        json.dump(manifest, file)


def test_inputs_of_a_released_dataset(small):
    path = small.add("in/a.jsonl")
    as_released(small.append())
    os.utime(path, (5, 5))
    with pytest.raises(tfshards.InputError, match="may be") as error:
        small.append()
    subprocess.run([*re.search("`(.*)`", str(error.value))[1].split(), path], check=True)
    small.check()
    shutil.copystat(path, packed := compress(path, gzip, ".gz"))
    copy = shutil.copy(path, small.root / "renamed.jsonl")
    path.unlink()
    small.check(packed)
    small.check_refused(r"renamed.jsonl may be .*a.jsonl", copy)
    copy.write_text(copy.read_text() + "\n")
    small.texts *= 2
    small.check(copy)


def test_a_rerun_of_a_released_dataset(small, out):
    path, options = small.add("a.jsonl"), small.options | {"split": "train"}
    as_released(tfshards.tokenize(path, out, **small.options), split=None, formats=["jsonl"])
    before = files_of(out)
    tfshards.tokenize(path, out, **options)
    assert files_of(out) == before


def test_documents_from_released_rows_that_have_no_origins(out):
    rows = Path(__file__).parents[1] / "fixtures/format-1/rows-list"
    data = tfshards.reshard(rows, out, token_key="ids", document_per_record=True, workers=1)
    wanted = [{"file": str(rows), "row": n + 1} for n in range(12) if n % 4]
    assert list(map(data.origin, range(data.num_documents))) == wanted


def test_a_released_copy_of_a_dataset_that_grows(small, tmp_path):
    first = small.append(small.add("a.jsonl"))
    as_released(copy := tfshards.reshard(first, tmp_path / "copy", shard_tokens=50, workers=1))
    tfshards.pack(first, tmp_path / "packs", seq_len=64, workers=1)
    assert tfshards.pack(copy.path, tmp_path / "packs", seq_len=64, append=True).version == 1
    for name in "bc":
        grown = small.append(small.add(f"{name}.jsonl"))
        copy = tfshards.reshard(grown, copy.path, append=True, workers=1)
        assert documents_of(copy) == documents_of(grown)


def test_an_append_of_nothing_leaves_no_empty_dataset(small, messages):
    small.append(small.add("a.jsonl"))
    (path := small.root / "b.jsonl").write_text("\n")
    small.check(path)
    assert "empty" not in str(messages)


def test_large_objects_in_a_store(tmp_path, monkeypatch):
    """The store's checksum depends on how an object was uploaded, as an ETag does."""
    corpus, store, url = Corpus(tmp_path, 1500), fsspec.filesystem("memory"), f"memory:/{tmp_path}"
    checksums = {f"{url}/{name}.jsonl": tag for name, tag in zip("abcd", "1123", strict=True)}
    monkeypatch.setattr(content, "_store_checksum", checksums.get)
    data = corpus.add("a.jsonl").read_bytes()
    store.pipe({f"{url}/{name}.jsonl": data for name in "abc"})
    for name in ("a.jsonl", "c.jsonl"):
        corpus.check(f"{url}/{name}")
    corpus.check(tmp_path / "a.jsonl")
    store.rm(f"{url}/a.jsonl")
    corpus.check(f"{url}/b.jsonl")
    corpus.check_refused("same data as", f"{url}/c.jsonl")


def read_numbers(path):
    with open(path) as file:
        yield from ({"n": int(line)} for line in file)


def read_folder(folder):
    for path in sorted(folder.iterdir()):
        yield from read_numbers(path)


def test_a_task_that_is_a_folder(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.txt").write_text("1\n")
    for _ in range(2):
        assert len(tfshards.write_tasks(read_folder, [folder], out, append=True, workers=1)) == 1
    (folder / "b.txt").write_text("2\n")
    with pytest.raises(tfshards.InputError, match="has changed"):
        tfshards.write_tasks(read_folder, [folder], out, append=True, workers=1)


def test_tasks_that_are_paths(tmp_path, out):
    def append(*tasks):
        data = tfshards.write_tasks(read_numbers, tasks, out, append=True, workers=1)
        return [row["n"] for row in data]

    (a := tmp_path / "a.txt").write_text("1\n2\n")
    (b := tmp_path / "b.txt").write_text("3\n")
    assert append(a) == append(str(a)) == [1, 2]
    os.utime(a, (5, 5))
    assert append(a) == [1, 2]
    assert append(a.rename(tmp_path / "moved.txt"), b) == [1, 2, 3]
    b.write_text("4\n")
    with pytest.raises(tfshards.InputError, match="has changed"):
        append(b)
