"""`--append`, on every writing command."""

import json
import os
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

import tfshards
from tests.support import jobs
from tests.support.corpus import ids_of, word_tokenizer, write_lines
from tests.support.datasets import listed, write_files
from tests.support.jobs import files_of
from tests.support.text import documents_of

RELEASED = Path(__file__).parents[1] / "fixtures/format-1"
_PLUGIN = """
import sys
mindrecord_schema = {"n": {"type": "int64"}}
def mindrecord_task_number():
    return 1
def mindrecord_dict_data(task_id):
    first = int(sys.argv[-1])
    yield from ({"n": n} for n in range(first, first + 10))
"""


def read_task(first):
    return ({"n": n} for n in range(first, first + 10))


def add_input(command, folder, name, first):
    """Adds the numbers from `first` to a command's inputs. Returns a call that reads them all."""
    numbers, path = np.arange(first, first + 10), folder / name
    folder.mkdir(exist_ok=True)
    inputs, options = [folder], {}
    if command == "import_table":
        path.with_suffix(".csv").write_text("\n".join(map(str, ["n", *numbers])))
    elif command == "import_hdf5":
        with h5py.File(path.with_suffix(".hdf5"), "w") as file:
            file["n"] = numbers
    elif command == "import_memmap":
        np.save(path, numbers)
        inputs = [[f"n={folder}/*.npy"]]
    elif command == "import_datastore":
        np.ones((10, 4), "f4").tofile(folder / f"d.subset.{first // 10}_keys.npy")
        numbers.astype("i8").tofile(folder / f"d.subset.{first // 10}_vals.npy")
        inputs, options = [folder / "d"], {"preset": "fp32"}
    elif command == "import_files":
        path.mkdir()
        for n in numbers:
            (path / f"{n}.bin").write_text(str(n))
    elif command == "import_tokens":
        numbers.astype("u2").tofile(path.with_suffix(".bin"))
        options = {"dtype": "uint16"}
    elif command in ("adopt", "reshard"):
        write_files(folder, read_task(first), [10], name=f"{name}.tfrecord")
    elif command == "write":
        return lambda out, **more: tfshards.write(read_task(first), out, **more)
    elif command == "write_tasks":
        inputs, options = [read_task, list(range(first, -1, -10))], {"version": 1}
    elif command == "convert":
        (folder / "mr_api.py").exists() or (folder / "mr_api.py").write_text(_PLUGIN)
        options = {"args": [str(first)]}
    return lambda out, **more: getattr(tfshards, command)(*inputs, out, **options, **more)


def numbers_in(data):
    if data.manifest["kind"] == "tokens":
        return data.tokens().tolist()
    name = next(name for name in ("n", "vals", "data") if name in data.schema)
    return [int(np.ravel(row[name])[0]) for row in data]


@pytest.mark.parametrize(
    "command",
    [
        *("import_table", "import_hdf5", "import_memmap", "import_datastore", "import_files"),
        *("import_tokens", "adopt", "reshard", "write", "write_tasks", "convert"),
    ],
)
def test_every_command_adds_only_what_is_new(command, tmp_path, out):
    before = {}
    for part, name in enumerate("mza"):
        call = add_input(command, tmp_path / "in", name, 10 * part)
        data = call(out, append=True, workers=1)
        assert numbers_in(data) == list(range(10 * part + 10))
        assert before.items() <= files_of(out).items()
        before = {k: v for k, v in files_of(out).items() if k != "manifest.json"}
    tfshards.verify(data)
    if command != "write":
        whole = files_of(out)
        assert call(out, append=True, workers=1).manifest == data.manifest
        assert files_of(out) == whole


@pytest.fixture
def words(tmp_path):
    return word_tokenizer(tmp_path) | {"shard_tokens": 500, "record_tokens": 64, "keep": "id"}


def test_text_with_origins_while_readers_are_open(words, tmp_path, out):
    records = write_lines(tmp_path / "in/m.jsonl", 90)
    old = tfshards.tokenize(tmp_path / "in", out, **words)
    sizes = {"global_batch_size": 2, "seq_len": 8, "seed": 0, "epochs": 2}
    graph, plain = tfshards.train_batches(out, **sizes), tfshards.numpy.train_batches(out, **sizes)
    expected, stamps = listed(graph), {path: path.stat() for path in out.glob("*-0*")}
    records += write_lines(tmp_path / "in/a.jsonl", 50)
    data = tfshards.tokenize(tmp_path / "in", out, append=True, **words)
    assert documents_of(data) == [ids_of(each["text"]) for each in records]
    assert [data.origin(n)["id"] for n in range(140)] == [each["id"] for each in records]
    assert data.origin(139)["file"] == str(tmp_path / "in/a.jsonl")
    assert all(path.stat().st_mtime_ns == was.st_mtime_ns for path, was in stamps.items())
    assert documents_of(old) == documents_of(data)[:90]
    assert listed(graph) == expected
    assert [batch["inputs"].tolist() for batch in plain] == [each["inputs"] for each in expected]
    whole = listed(tfshards.eval_batches(data, global_batch_size=500, seq_len=8))[0]
    assert np.ravel(whole["targets"])[: data.num_tokens - 1].tolist() == data.tokens(1).tolist()
    assert "1 time, from 1 more input" in str(tfshards.inspect(data))
    assert data.manifest["format_version"] == 1


def test_any_number_of_files_in_a_folder_that_moves(words, tmp_path, out):
    for n in range(1100):
        write_lines(tmp_path / f"in/{n}.jsonl", 1)
    tfshards.tokenize(tmp_path / "in", out, **words)
    write_lines(tmp_path / "in/00.jsonl", 3)
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    assert tfshards.tokenize(moved, out, append=True, **words).num_documents == 1103


def test_what_is_refused_leaves_the_dataset_alone(words, tmp_path, out):
    write_lines(tmp_path / "in/a.jsonl", 9)
    tfshards.tokenize(tmp_path / "in", out, **words)
    write_lines(tmp_path / "in/b.jsonl", 9)
    before = files_of(out)
    for change, message in [
        ({"append": False}, "Pass --append to add to it"),
        ({"overwrite": True}, "Pass one"),
        ({"tokenizer": "gpt2", "eos": "auto"}, "another tokenizer"),
        ({"store_as": "bytes"}, "its store_as is 'list'"),
        ({"holdout": 0.5}, "its holdout is None"),
    ]:
        with pytest.raises(tfshards.Error, match=message):
            tfshards.tokenize(tmp_path / "in", out, **{"append": True} | words | change)
    with pytest.raises(tfshards.DatasetError, match="was made by tokenize"):
        tfshards.import_table(tmp_path / "in", out, append=True)
    write_lines(tmp_path / "in/a.jsonl", 10)
    with pytest.raises(tfshards.InputError, match=r"a\.jsonl has changed"):
        tfshards.tokenize(tmp_path / "in", out, append=True, **words)
    assert files_of(out) == before


def test_field_indexes_and_the_schema(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    (folder / "b.csv").write_text("label,score,code\ncat,0.5,007\ndog,1.5,x\n")
    tfshards.import_table(folder, out, index_fields="label", workers=1)
    (folder / "a.csv").write_text("label,score,code\nant,2,1\ncat,3,2\n")
    data = tfshards.import_table(folder, out, append=True, workers=1)
    assert data.counts("label") == {"ant": 1, "cat": 2, "dog": 1}
    assert [(row["score"], row["code"]) for row in data.where("label", "cat")] == [
        (0.5, "007"),
        (3, "2"),
    ]
    assert len(listed(tfshards.read(data.where("label", "cat")))) == 2
    assert data.manifest["format_version"] == 2  # The first release would find one cat.
    for content in ("label,score,code\nant,high,1\n", "label,score\nant,1\n"):
        (folder / "c.csv").write_text(content)
        with pytest.raises(tfshards.InputError, match=r"score|code"):
            tfshards.import_table(folder, out, append=True, workers=1)
    assert tfshards.open(out).manifest == data.manifest


def test_a_released_dataset_grows_under_its_reader(tmp_path, out):
    shutil.copytree(RELEASED / "tokens-list", out)
    old, options = (
        tfshards.open(out),
        json.loads((out / "manifest.json").read_text())["recipe"]["options"],
    )
    sizes = {"global_batch_size": 2, "seq_len": 8, "seed": 0, "epochs": 1}
    expected = listed(batches := tfshards.train_batches(out, **sizes))
    (tmp_path / "new.txt").write_text("four one")
    data = tfshards.tokenize(
        tmp_path / "new.txt",
        out,
        tokenizer=RELEASED / "tokens-list/tfshards-tokenizer.json",
        eos="<eos>",
        record_tokens=options["record_tokens"],
        append=True,
    )
    assert documents_of(data) == [*documents_of(old), [4, 1, 0]]
    assert data.origin(29) == {"file": str(tmp_path / "new.txt"), "row": 1}
    assert listed(batches) == expected
    with pytest.raises(tfshards.DatasetError, match="no origins for document 28"):
        data.origin(28)


@pytest.mark.parametrize("kind", ["tokenize", "import-hdf5"])
def test_a_kill_leaves_the_old_dataset_whole(kind, tmp_path, out):
    arguments = jobs.job(kind, tmp_path)
    later = sorted(arguments[1].iterdir())[:2]
    for path in later:
        os.rename(path, tmp_path / path.name)
    jobs.complete(arguments, out)
    old = files_of(shutil.copytree(out, tmp_path / "clean"))
    for path in later:
        os.rename(tmp_path / path.name, path)
    new = jobs.clean_run(arguments, tmp_path / "clean", "--append")[0]
    with jobs.Running(arguments, out, "--append") as running:
        running.wait_for("receipts", 12)
        running.signal_group(signal.SIGKILL)
    state = jobs.state_of(out, old=old, new=new)
    assert state != "unfinished"
    tfshards.verify(out)
    assert "Resuming" in jobs.complete(arguments, out, "--append") or state == "new"
    assert files_of(out) == new
