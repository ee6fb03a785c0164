"""Jobs that are killed, stopped or starved, and then run again."""

import functools
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import tfshards
from tests.support import jobs
from tests.support.jobs import WORK, Running, complete, files_of, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", jobs.KINDS)
def test_a_killed_job_finishes_with_the_bytes_of_a_clean_run(kind, tmp_path):
    arguments, rng = jobs.job(kind, tmp_path), np.random.default_rng(jobs.KINDS.index(kind))
    clean, seconds = jobs.clean_run(arguments, tmp_path / "clean")
    states = []
    for n in range(4):
        out = tmp_path / f"out{n}"
        states += jobs.kill_and_resume(arguments, out, clean, seconds / 2, rng, overwrite=n % 2)
    assert states


def _killed_at(number, write):
    """In a child: dies just before it renames or removes a file for the nth time."""
    calls = itertools.count()

    def counted(function, *arguments):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    for name in ("replace", "remove", "rmdir"):
        setattr(os, name, functools.partial(counted, getattr(os, name)))
    write()


def _killed_in_upload(number, write):
    """Dies in the write of that number, and leaves its file empty, as SeaweedFS can."""
    calls, replace = itertools.count(), os.replace

    def counted(source, target):
        if source.endswith(".partial") and next(calls) == number:
            os.truncate(source, 0)
            replace(source, target)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = counted
    write()


@pytest.mark.parametrize("kill", [_killed_at, _killed_in_upload])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_each_change_to_the_folder(kill, overwrite, small_tasks, tmp_path, out):
    np.save(tmp_path / "x.npy", np.arange(300) % 7)
    write = functools.partial(
        tfshards.import_memmap, f"x={tmp_path}/x.npy", seed=1, index_fields="x", workers=1
    )
    new, old = (files_of(write(tmp_path / str(n), num_shards=n).path) for n in (2, 3))
    write = functools.partial(write, out, num_shards=2, overwrite=overwrite)
    states = []
    for number in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            shutil.copytree(tmp_path / "3", out)
        if not _is_killed(number, write, kill):
            break
        states.append(jobs.state_of(out, new=new, old=old))
        if list(out.glob("*.tfrecord")):
            assert tfshards.inspect(out)["finished"] == (states[-1] != "unfinished")
        write()
        assert files_of(out) == new
        assert not (out / WORK).exists()
    order = [state for state, _ in itertools.groupby(states)]
    # The manifest is the last write, and only removals follow it.
    assert order == ["old", "unfinished", "new"][not overwrite : 3 if kill is _killed_at else 2]


def _is_killed(number, write, kill=_killed_at):
    child = multiprocessing.get_context("fork").Process(target=kill, args=(number, write))
    child.start()
    child.join()
    return child.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("pattern", ["", "/*.tfrecord"])
def test_a_reshard_in_place_survives_a_kill_at_each_change(pattern, tmp_path, out):
    old = tfshards.write(({"n": n} for n in range(50)), tmp_path / "old", num_shards=3, workers=1)
    options = {"num_shards": 2, "seed": 1, "overwrite": True, "workers": 1}
    expected = list(tfshards.reshard(old.path + pattern, tmp_path / "new", **options))
    write = functools.partial(tfshards.reshard, f"{out}{pattern}", out, **options)
    for number in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out)
        assert _is_killed(number, write)
        is_over = len(list(out.glob("*-of-00002.*"))) and not (out / WORK / "commit.json").exists()
        assert list(tfshards.open(out) if is_over else write()) == expected
        if is_over:
            break


@pytest.fixture
def half_written(tmp_path, out):
    """Kills a job when `out` has its first shard, and returns the job."""
    np.save(tmp_path / "x.npy", np.arange(300))
    write = functools.partial(
        tfshards.import_memmap, f"x={tmp_path}/x.npy", out, num_shards=3, workers=1
    )
    for number in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        assert _is_killed(number, write)
        if list(out.glob("*.tfrecord")):
            return write


def test_the_shards_of_an_unfinished_dataset_are_no_input(half_written, tmp_path, out):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.tfrecord").symlink_to(next(out.glob("*.tfrecord")))
    shards = f"{out}/*.tfrecord"
    for use in (
        lambda: tfshards.adopt(out, overwrite=True),
        lambda: tfshards.adopt(out, tmp_path / "other"),
        lambda: tfshards.adopt(tmp_path / "links", out, overwrite=True),
        lambda: tfshards.reshard(shards, out, overwrite=True),
        lambda: tfshards.reshard(shards, tmp_path / "other"),
    ):
        with pytest.raises(tfshards.DatasetError, match="unfinished"):
            use()
    half_written()
    with pytest.raises(tfshards.OptionError, match="is a dataset already"):
        tfshards.adopt(tmp_path / "links", out, overwrite=True)
    tfshards.verify(out)


def test_a_resumed_job_spares_a_file_that_came_meanwhile(half_written, out):
    (mine := out / "rows-00002-of-00003.tfrecord").write_text("mine")
    with pytest.raises(tfshards.DatasetError, match="is in the way"):
        half_written()
    assert mine.read_text() == "mine"


def test_a_job_resumes_after_a_power_cut_has_emptied_its_receipts(half_written, out):
    for receipt in (out / WORK / "receipts").iterdir():
        receipt.write_text("")
    assert [row["x"] for row in half_written()] == list(range(300))


@pytest.fixture
def tokenize(tmp_path):
    """A job that is long enough to be caught at work."""
    command, folder, size = jobs.job("tokenize", tmp_path)
    return [command, *[folder] * 8, size]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_worker_and_finished_work_is_kept(number, tokenize, tmp_path, out):
    with Running(tokenize, out) as running:
        running.wait_for("receipts", 20)
        if number == signal.SIGINT:  # A terminal sends this one to the whole group.
            running.signal_group(number)
        else:
            running.process.send_signal(number)
        output = running.finish(128 + number)
        assert not running.survivors()
    assert "Run the same command again" in output
    assert "Traceback" not in output
    report = tfshards.inspect(out)
    assert 0 < report["share_read"] < 1
    assert "unfinished" in str(report)
    for opener in (tfshards.open, tfshards.verify):
        with pytest.raises(tfshards.DatasetError, match="unfinished"):
            opener(out)
    assert "shard_tokens was 100000" in complete(tokenize, out, "--shard_tokens=9", code=1)
    kept = {path: path.stat().st_ino for path in out.glob("*.tfrecord")}
    assert kept
    assert "Resuming" in complete(tokenize, out)
    assert kept == {path: path.stat().st_ino for path in kept}
    assert files_of(out) == jobs.clean_run(tokenize, tmp_path / "clean")[0]
    assert "nothing to do" in complete(tokenize, out)


def test_a_second_writer_is_refused(tokenize, out):
    with Running(tokenize, out) as first:
        first.wait_for("receipts")
        first.signal_group(signal.SIGSTOP)
        assert "Another tfshards process" in complete(tokenize, out, "--overwrite", code=1)
        first.signal_group(signal.SIGCONT)
        first.finish()
    tfshards.verify(out)


def test_a_killed_worker_is_reported(tokenize, out):
    with Running(tokenize, out) as running:
        running.wait_for("receipts", 5)
        next(each for each in running.survivors() if each.pid != running.process.pid).kill()
        assert "killed by SIGKILL" in running.finish(1)
        wait_until(lambda: not running.survivors())
    assert "Resuming" in complete(tokenize, out)


@pytest.mark.parametrize("kind", jobs.KINDS)
def test_a_full_disk(kind, tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=2m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.call([*namespace, "sh", "-c", mount, disk]):
        pytest.skip("cannot mount a small file system")
    script = f'{mount}; ! "$@" && mount -o remount,size=99m "$0" && "$@" && cp -r "$0/out" "$0/.."'
    arguments = jobs.job(kind, tmp_path)
    with Running(arguments, disk / "out", before=[*namespace, "sh", "-c", script, disk]) as running:
        output = running.finish()
    assert "No space left on device. Once that is put right, run the same command" in output
    assert "Resuming" in output
    assert "Traceback" not in output
    assert files_of(tmp_path / "out") == jobs.clean_run(arguments, tmp_path / "clean")[0]


def test_data_is_synced_before_the_manifest_names_it(monkeypatch, out):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(b), replace(a, b)))
    tfshards.write([{"n": n} for n in range(9)], out, num_shards=3, index_fields="n", workers=1)
    named = events.index(str(out / "manifest.json"))
    for path in out.iterdir():
        placed = events.index(str(path))
        assert events[:placed].count(path.stat().st_ino)
        assert placed == named or out.stat().st_ino in events[placed:named]
    assert out.stat().st_ino in events[named:]
