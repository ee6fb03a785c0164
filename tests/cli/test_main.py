"""The command and the scripts, as processes."""

import fcntl
import json
import multiprocessing
import os
import struct
import subprocess
import sys
import termios
import time

import pytest
import tensorflow as tf

import tfshards
from tests.support.text import documents_of, gpt2_documents, one_shot
from tfshards._cli.commands import COMMANDS


def test_the_main_job(run, tmp_path, out):
    (tmp_path / "a.txt").write_text("one\n\ntwo words\n")
    done = run("tokenize", "a.txt", "--out-dir", "out", r"--separator=\n", "--shard_tokens=4")
    assert "2 documents, 5 tokens in 2 shards" in done.stdout
    assert "empty documents: 1" in done.stdout
    assert "tokens/s" in done.stdout
    assert done.stderr == ""  # It has neither a bar nor the count that the summary gives.
    assert documents_of(tfshards.open(out)) == gpt2_documents(["one", "two words"])
    assert json.loads(run("inspect", "out", "--json").stdout)["num_tokens"] == 5
    assert "one<|endoftext|>two words" in run("head", "out").stdout
    assert "is whole" in run("verify", "out").stdout
    (out / "tokens-00001.tfrecord").unlink()
    assert "tokens-00001.tfrecord is missing" in run("verify", "out", "--quick", code=1).stderr


@pytest.mark.parametrize(
    ("stdin", "flags", "texts"),
    [
        (b"{braces}\r\ntwo", [], ["{braces}\ntwo"]),
        (b'\xef\xbb\xbf{"text": "a"}\n{"text": "b"}', [], ["a", "b"]),
        ('{"text": "é", "x": NaN}'.encode("utf-16"), ["--text_encoding=utf-16"], ["é"]),
        (b'{"text": "a"\n{"text": "b"}', ["--bad_rows=skip"], ["b"]),
        (b'{"text": "a"}\n', ["--input_format=text"], ['{"text": "a"}\n']),
    ],
)
def test_standard_input(stdin, flags, texts, run, out):
    run("tokenize", "-", "--out_dir=out", *flags, stdin=stdin)
    assert documents_of(tfshards.open(out)) == gpt2_documents(texts)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["tokenize", "*.txt", "--out_dir=out"], 1, "matches no file"),
        (["tokenize", "a.txt"], 2, "--out_dir is required"),
        (["tokenize", "--out_dir=out"], 2, "takes INPUT..."),
        (["tokenize", "-", "--out_dir=out", "--workers=two"], 2, "whole number; got 'two'."),
        (["tokenize", "-", "--out_dir=out", "--workers=0"], 2, "Error: --workers must be"),
        (["tokenize", "-", "--out_dir=out", "--overwrite=maybe"], 2, "true or false"),
        (["tokenize", "-", "-o", "out"], 2, "Unknown flag 'o'. --help lists"),
        (["inspect", ".", "--html", "--json"], 2, "--html needs a value"),
        (["adopt", ".", "--store_as=bytes"], 2, "reshard"),
        (["inspect", ".", "--nojson=1"], 2, "does not take an argument"),
        (["--verison"], 2, "Did you mean --version?"),
        (["tokenize", "-", "--out_dir=out", "--tokeniser=x"], 2, "Did you mean --tokenizer?"),
        (["tokenize", "-", "--out_dir=/proc/none/out"], 1, "/proc/none/out"),
        (["tokenise"], 2, "Did you mean tokenize?"),
        (["head", "."], 1, "is not a dataset"),
    ],
)
def test_a_mistake_gives_a_message_and_no_traceback(arguments, code, message, call):
    done = call(*arguments, code=code)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name, run):
    text = run(name, "--help").stdout
    assert f"Example:\n  tfshards {name} " in text
    selecting = ["select", "split", "dedup", "find", "overlap"]
    others = ["export", "inspect", "trace", "head", "query", "verify"]
    assert ("--append" in text) == (name not in selecting + others)


def test_overview_and_version(run):
    assert all(name in run("--help").stdout for name in COMMANDS)
    assert run("--version").stdout == f"tfshards {tfshards.__version__}\n"


def test_only_a_page_imports_jinja(run, tmp_path, out):
    tfshards.write([{"n": 1}], out, workers=1)
    (tmp_path / "jinja2.py").write_text("raise SystemExit(7)")  # It hides the installed one.
    run("trace", "--help")
    run("inspect", "out")
    run("inspect", "out", "--html=a.html", code=7)


def test_make_tfrecords(run, tmp_path, out):
    text = "Some words, and some more words.\n" * 100
    (tmp_path / "a.jsonl").write_text(text)
    out.mkdir()
    for name in ["tokens-00000.tfrecord", "tokens-00077.tfrecord", "tokens-mine.tfrecord", "notes"]:
        (out / name).write_text("old")
    for chunk_size in (100, 400):
        flags = [f"--chunk_size={chunk_size}", "--read_buffer_size=7"]
        run("make_tfrecords.py", "--txt_fn=a.jsonl", "--out_dir=out", *flags)
    files, ids = sorted(out.glob("tokens-0*")), one_shot(text)
    records = [tf.data.TFRecordDataset(str(path)).get_single_element().numpy() for path in files]
    chunks = [
        tf.train.Example.FromString(r).features.feature["text"].int64_list.value for r in records
    ]
    assert chunks == [ids[:400], ids[400:800], ids[800:]]
    assert (out / "notes").read_text() == (out / "tokens-mine.tfrecord").read_text() == "old"


def test_a_count_appears_once_and_its_example_still_does(call, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + "{\n" * 37)
    done = call("tokenize", "a.jsonl", "--out_dir=out", "--bad_rows=skip")
    assert (done.stdout + done.stderr).count("bad rows: 37") == 1
    assert "a.jsonl, line 2" in done.stderr
    assert "Took" not in call("tokenize", "a.jsonl", "--out_dir=out", "--bad_rows=skip").stdout


def test_a_terminal_gets_a_bar(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [sys.executable, "-m", "tfshards", "tokenize", "a.txt", "--out_dir=out"]
    subprocess.run(command, cwd=tmp_path, stderr=theirs, check=True)
    assert b"100%|" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


def test_a_log_gets_a_line_now_and_then(messages, monkeypatch, out):
    clock = multiprocessing.RawValue("i", 0)  # The tasks run in a worker.

    def read_task(second):
        clock.value = second
        return [{"n": second}]

    monkeypatch.setattr(time, "monotonic", lambda: clock.value)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    tfshards.write_tasks(read_task, [10, 30, 40, 70], out, schema={"n": "int64"}, workers=1)
    assert [each.split()[1:3] for each in messages if "%" in each] == [
        ["50%", "2.00/4.00"],
        ["100%", "4.00/4.00"],
    ]
