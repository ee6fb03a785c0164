"""What a job may do to `out_dir`."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

import tfshards
from tests.support.text import documents_of, gpt2_documents

SMALL = {"shard_tokens": 4, "workers": 1}


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("one two three four five six seven eight nine ten")
    return tmp_path / "a.txt"


def test_a_finished_job_does_nothing(text, out, messages):
    tfshards.tokenize(text, out, **SMALL)
    times = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    tfshards.tokenize(text, out, shard_tokens=4, workers=2)
    assert times == {path: path.stat().st_mtime_ns for path in out.iterdir()}
    tfshards.tokenize(text, out, overwrite=True, **SMALL)
    assert str(messages).count("already finished") == 1


def test_a_different_dataset_is_refused_and_the_difference_named(text, out):
    tfshards.tokenize(text, out, **SMALL)
    before = snapshot(out)
    for inputs, options, message in [
        (text, {"shard_tokens": 5}, "shard_tokens was 4 and is now 5"),
        (text, {**SMALL, "tokenizer": "FacebookAI/roberta-base"}, "tokenizer changed"),
        ([text, __file__], SMALL, "test_job.py is a new input"),
        (iter(["a"]), SMALL, "cannot be compared"),
    ]:
        with pytest.raises(
            tfshards.DatasetError, match=f"different dataset.*{message}.*--overwrite"
        ):
            tfshards.tokenize(inputs, out, **options)
    text.write_text(text.read_text().upper())
    os.utime(text, (0, 0))
    with pytest.raises(tfshards.DatasetError, match=r"a\.txt was modified"):
        tfshards.tokenize(text, out, **SMALL)
    assert snapshot(out) == before


def test_overwrite_removes_only_what_tfshards_wrote(text, tmp_path, out):
    tfshards.tokenize(text, out, **SMALL)
    mine = {"notes.txt": b"1", "tokenizer.json": b"2", "mine.tfrecord": b"3"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"] |= {name: {"size": 1, "crc32c": ""} for name in ["../a.txt", "notes.txt"]}
    (out / "manifest.json").write_text(json.dumps(manifest))
    tfshards.tokenize(text, out, overwrite=True)
    tfshards.tokenize(text, tmp_path / "clean")
    assert snapshot(out) == snapshot(tmp_path / "clean") | mine


@pytest.mark.parametrize("name", ["tokens-00007.tfrecord", "manifest.json"])
def test_somebody_elses_file_is_never_replaced(name, text, out):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(tfshards.DatasetError, match=name):
        tfshards.tokenize(text, out, overwrite=True)
    assert snapshot(out) == {name: b"{}"}


def test_the_old_dataset_is_readable_until_the_new_one_is_complete(sizes, out):
    sizes(block=10, task=10)
    tfshards.tokenize(iter(["the old one"]), out)
    before, seen = snapshot(out), []

    def texts(last):
        for _ in range(20):
            yield "some new text"
            seen.append(documents_of(tfshards.open(out)))
            assert [path.name for path in out.rglob("*.tfrecord*")] == ["tokens-00000.tfrecord"]
        yield last

    with pytest.raises(tfshards.InputError):
        tfshards.tokenize(texts(None), out, overwrite=True, **SMALL)
    assert snapshot(out) == before
    assert tfshards.tokenize(texts("end"), out, overwrite=True, **SMALL).num_documents == 21
    assert seen == [gpt2_documents(["the old one"])] * 40


def test_shards_appear_whole_and_parts_do_not_pile_up(sizes, out):
    sizes(block=10, task=10)
    appeared = {}

    def texts():
        for _ in range(50):
            yield "some new text"
            appeared.update({path.name: path.read_bytes() for path in out.glob("*.tfrecord")})
            assert len(list(out.glob(".tfshards-work/parts/*"))) <= 2
            with pytest.raises(tfshards.DatasetError, match="unfinished"):
                tfshards.open(out)

    tfshards.tokenize(texts(), out, shard_tokens=7, workers=1)
    assert len(appeared) > 20
    assert appeared.items() <= snapshot(out).items()


def test_out_dir_is_a_file(text):
    with pytest.raises(tfshards.DatasetError, match="is a file"):
        tfshards.tokenize(text, text)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method_works_and_tensorflow_stays_out(method, text, out):
    program = f"""
import multiprocessing, sys, tfshards
multiprocessing.set_start_method({method!r})
data = tfshards.tokenize({str(text)!r}, {str(out)!r}, workers=2, shard_tokens=3, engine="gigatoken")
data.document(0), tfshards.inspect(data), tfshards.head(data), tfshards.verify(data)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert documents_of(tfshards.open(out)) == gpt2_documents([text.read_text()])


def test_workers_fork_safely_after_the_tokenizers_pool_has_run(text, out):
    program = f"""
import tokenizers, tfshards
tokenizer = tokenizers.Tokenizer.from_pretrained("gpt2")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
tokenizer.encode_batch(["some words " * 1000] * 200)
tfshards.tokenize(iter(["some words " * 100_000] * 5), {str(out)!r}, workers=2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert tfshards.open(out).num_documents == 5


@pytest.mark.parametrize("word", ["no", "False", "0"])
def test_text_that_says_no_does_not_overwrite(word, text, out):
    with pytest.raises(tfshards.OptionError, match="overwrite must be True or False"):
        tfshards.tokenize(text, out, overwrite=word)
