"""Jobs whose inputs change or are broken: nothing wrong is written, and no good work is lost."""

import json
import os

import numpy as np
import pytest

import tfshards
from tests.support import jobs
from tests.support.jobs import WORK, files_of
from tfshards._build import parts
from tfshards._sinks import token_steps

SMALL = {"shard_tokens": 300, "workers": 1}


def lines(name, count=200):
    return "".join(json.dumps({"text": f"Line {n} of {name}."}) + "\n" for n in range(count))


@pytest.fixture
def ran(monkeypatch):
    """The names of the tasks and shards that are run in this process. `hook` follows each."""

    class Names(list):
        def hook(self):
            pass

    names = Names()
    for kind in (parts.WriteParts, token_steps.WriteTokenShard):

        def run(step, context, run=kind.run):
            result = run(step, context)
            names.append(os.path.basename(step.name))
            names.hook()
            return result

        monkeypatch.setattr(kind, "run", run)
    return names


@pytest.fixture
def corpus(sizes, tmp_path):
    sizes(block=500, task=2000)
    (folder := tmp_path / "corpus").mkdir()
    for name in "abc":
        (folder / f"{name}.jsonl").write_text(lines(name))
    return folder


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_by_a_twin(path):
    """Even the size and the time are the same."""
    found, twin = path.stat(), path.with_suffix(".new")
    twin.write_bytes(path.read_bytes().replace(b"7", b"8").replace(b"\x07", b"\x08"))
    os.utime(twin, ns=(found.st_atime_ns, found.st_mtime_ns))
    twin.replace(path)


def grow(path):
    with path.open("ab") as file:
        file.write(b"\n\n")


@pytest.mark.parametrize("change", [cut, replace_by_a_twin, grow, os.remove])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.npy", "a.bin"])
def test_an_input_that_changes_in_mid_run(name, change, ran, sizes, small_tasks, tmp_path, out):
    sizes(block=500, task=2000)
    path = tmp_path / name
    if name == "a.npy":
        np.save(path, np.arange(900))
    elif name == "a.bin":
        np.arange(3000, dtype=np.uint16).tofile(path)
    else:
        path.write_text(lines("a"))
    write = {
        "a.npy": lambda to: tfshards.import_memmap({"x": path}, to, workers=1),
        "a.bin": lambda to: tfshards.import_tokens(path, to, dtype="uint16", workers=1),
    }.get(name, lambda to: tfshards.tokenize(path, to, **SMALL))
    ran.hook = lambda: len(ran) == 1 and change(path)
    with pytest.raises(tfshards.InputError, match=f"{name} (changed|was removed) while"):
        write(out)
    assert jobs.state_of(out) == "unfinished"
    if change is replace_by_a_twin:
        assert files_of(write(out).path) == files_of(write(tmp_path / "clean").path)


def test_skipping_a_broken_last_line_keeps_the_work(corpus, ran, tmp_path, out):
    (corpus / "c.jsonl").write_text(lines("c") + '{"text": "cut')
    with pytest.raises(tfshards.InputError, match=r"c\.jsonl, line 201.*work is kept"):
        tfshards.tokenize(corpus, out, **SMALL)
    ran.clear()
    tfshards.tokenize(corpus, out, bad_rows="skip", **SMALL)
    again = len(ran)
    clean = tfshards.tokenize(corpus, tmp_path / "clean", bad_rows="skip", **SMALL)
    assert files_of(out) == files_of(clean.path)
    assert again <= 4 < 16 <= len(ran) - again


@pytest.mark.parametrize("broken", "abc")
@pytest.mark.parametrize("mended", [0, 150, 200, 400])
def test_mending_a_file_redoes_only_what_it_affects(broken, mended, corpus, ran, tmp_path, out):
    (corpus / f"{broken}.jsonl").write_text(lines(broken) + "{")
    with pytest.raises(tfshards.InputError, match="line 201"):
        tfshards.tokenize(corpus, out, **SMALL)
    (corpus / f"{broken}.jsonl").write_text(lines("another", mended))
    ran.clear()
    tfshards.tokenize(corpus, out, **SMALL)
    # A shard that the mended file begins in needs the end of the file before it again.
    assert sum(name < broken for name in ran) <= 2
    assert ("tokens-00000.tfrecord" in ran) == (broken == "a")
    assert files_of(out) == files_of(tfshards.tokenize(corpus, tmp_path / "clean", **SMALL).path)


def test_a_removed_input_leaves_no_shard_behind(corpus, tmp_path, out):
    (corpus / "c.jsonl").write_text(lines("c") + "{")
    with pytest.raises(tfshards.InputError):
        tfshards.tokenize(corpus, out, **SMALL)
    tfshards.tokenize(corpus / "a.jsonl", out, **SMALL)
    clean = tfshards.tokenize(corpus / "a.jsonl", tmp_path / "clean", **SMALL)
    assert files_of(out) == files_of(clean.path)


def test_other_options_after_a_failure_start_afresh(corpus, tmp_path, out):
    (corpus / "c.jsonl").write_text("{")
    with pytest.raises(tfshards.InputError):
        tfshards.tokenize(corpus, out, **SMALL)
    options = {**SMALL, "bad_rows": "skip", "eos": "none"}
    tfshards.tokenize(corpus, out, **options)
    assert files_of(out) == files_of(tfshards.tokenize(corpus, tmp_path / "clean", **options).path)


@pytest.mark.parametrize("seed", [None, 1])
def test_bad_rows_of_tasks_can_be_skipped_without_running_the_others(seed, ran, tmp_path, out):
    def write(to, **options):
        read_task = lambda task: [{"x": task}, {"x": 0.5 if task == 9 else 1}]  # noqa: E731
        options |= {"schema": {"x": "int8"}, "seed": seed, "version": 1, "workers": 1}
        return files_of(tfshards.write_tasks(read_task, range(10), to, **options).path)

    with pytest.raises(tfshards.InputError, match="task 9"):
        write(out)
    receipts = {path: path.stat().st_ino for path in (out / WORK / "receipts").glob("*.json")}
    assert len(receipts) == 9
    assert write(out, bad_rows="skip") == write(tmp_path / "clean", bad_rows="skip")


@pytest.fixture
def stopped(corpus, ran, out):
    def stop():
        if len(ran) == 9:
            raise KeyboardInterrupt

    ran.hook = stop
    with pytest.raises(KeyboardInterrupt):
        tfshards.tokenize(corpus, out, **SMALL)


def test_a_job_resumes_with_no_progress_bar(corpus, run, monkeypatch, out):
    (corpus / "c.jsonl").write_text(lines("c", 200_000) + "{")
    monkeypatch.setenv("TQDM_DISABLE", "1")
    run("tokenize", corpus, f"--out_dir={out}", "--workers=1", code=1)
    assert "Resuming" in run("tokenize", corpus, f"--out_dir={out}", "--bad_rows=skip").stderr


@pytest.mark.parametrize("content", ['{"command": "tok', "[]", '{"command": "tokenize"}', "\xff"])
def test_a_damaged_job_file(content, stopped, corpus, tmp_path, out):
    (out / WORK / "job.json").write_text(content, "latin-1")
    for call in (lambda: tfshards.tokenize(corpus, out, **SMALL), lambda: tfshards.inspect(out)):
        with pytest.raises(tfshards.DatasetError, match=r"job\.json is damaged.*--overwrite"):
            call()
    tfshards.tokenize(corpus, out, overwrite=True, **SMALL)
    assert files_of(out) == files_of(tfshards.tokenize(corpus, tmp_path / "clean", **SMALL).path)
