"""Odd surroundings and extreme inputs get a result, or a message with the real cause."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest

import tfshards
from tests.support.datasets import listed
from tests.support.text import documents_of, gpt2_documents


def command(*arguments, **options):
    arguments = [sys.executable, "-m", "tfshards", *map(str, arguments)]
    return subprocess.run(arguments, timeout=120, **{"stderr": subprocess.PIPE, **options})


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("some words\n" * 1000)
    return tmp_path / "a.txt"


def test_a_folder_whose_name_is_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "a.txt").write_text("one two three four five")
    assert not command("tokenize", folder, f"--out_dir={folder}/out").returncode
    for name in ("inspect", "head", "verify"):
        assert not command(name, folder / "out").returncode
    tfshards.inspect(folder / "out", html=folder / "page.html")
    tfshards.Plan(folder / "out", global_batch_size=1, seq_len=2, seed=0).save(folder / "plan.json")
    (batch,) = listed(tfshards.train_batches(folder / "plan.json", stop_step=1))
    assert len(batch["inputs"][0]) == 2
    assert listed(tfshards.read(folder / "out")) == listed(
        tfshards.read(f"{folder}/out/*.tfrecord")
    )
    rows = tfshards.write([{"n": 1}], folder / "rows", index_fields="n", workers=1)
    assert rows.counts("n") == {1: 1}


def test_too_many_open_files(tmp_path, out):
    (text := tmp_path / "a.txt").write_text("Some words. " * 400_000)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    arguments = ["-m", "tests.support.small", "tokenize", text, f"--out_dir={out}"]
    done = subprocess.run(
        [sys.executable, *arguments, "--workers=16"], preexec_fn=limit, capture_output=True
    )
    assert done.returncode == 1
    assert b"Too many open files. Raise the limit" in done.stderr
    assert b"Traceback" not in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_error_stops_no_job(text, out):
    with open("/dev/full", "w") as full:
        assert not command("tokenize", text, f"--out_dir={out}", stderr=full).returncode
        assert command("verify", text, stderr=full).returncode == 1
        done = command("head", out, stdout=full)
    assert documents_of(tfshards.open(out)) == gpt2_documents([text.read_text()])
    assert done.stderr == b"Error: No space left on device. Standard output cannot be written.\n"


def test_a_field_of_17_axes(out):
    with pytest.raises(tfshards.Error, match='"x" has 17 axes, and the limit is 16'):
        tfshards.write([{"x": np.zeros([1] * 17)}], out)


@pytest.mark.parametrize("junk", ["[" + "[]," * 99 + "0]", "{" + '"a":1,' * 199 + '"a":1}'])
def test_a_json_line_of_too_many_values(junk, monkeypatch, tmp_path, out):
    monkeypatch.setattr("tfshards._sources.records.options.MAX_JSON_VALUES", 100)
    fine = '{"text": "' + r"\"[,\\" * 200 + '"}\n'
    (tmp_path / "a.jsonl").write_text(f'{fine}{{"text": "b", "junk": {junk}}}\n')
    with pytest.raises(tfshards.InputError, match="line 2: a record of over 100 JSON values"):
        tfshards.tokenize(tmp_path / "a.jsonl", out, workers=1)
