"""Jobs as real processes, and ways to end them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import h5py
import numpy as np
import psutil

import tfshards

KINDS = ("tokenize", "import-hdf5", "convert")
ROOT = Path(__file__).parents[2]
WORK = ".tfshards-work"
_PLUGIN = """
import random
mindrecord_schema = {"label": {"type": "int32"}, "data": {"type": "bytes"}}
def mindrecord_task_number():
    return 30
def mindrecord_dict_data(task_id):
    rng = random.Random(task_id)
    for n in range(300):
        yield {"label": (task_id + n) % 7, "data": rng.randbytes(300)}
"""


def job(kind, folder):
    """Writes inputs to `folder`, and returns the arguments of a command that reads them."""
    rng = np.random.default_rng(0)
    folder = folder / f"{kind}-inputs"
    folder.mkdir()
    if kind == "tokenize":
        for n in range(3):
            words = rng.choice(["the ", "naïve ", "мир ", "of ", "2026", ".\n"], 300_000)
            (folder / f"{n}.txt").write_text("".join(words))
        return [kind, folder, "--shard_tokens=100000"]
    if kind == "import-hdf5":
        for n in range(3):
            with h5py.File(folder / f"{n}.hdf5", "w") as file:
                file["ids"] = rng.integers(30_000, size=(5000, 64), dtype="i4")
                file["label"] = rng.integers(5, size=5000)
        return [kind, folder, "--seed=1", "--num_shards=9", "--index_fields=label"]
    (folder / "mr_api.py").write_text(_PLUGIN)
    return [kind, folder, "--num_shards=7", "--version=1"]


def files_of(folder):
    """Every file under a path or URL, by relative name."""
    fs, root = fsspec.core.url_to_fs(str(folder))
    fs.invalidate_cache()
    return {name[len(root) + 1 :]: fs.cat_file(name) for name in fs.find(root)}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.003)


class Running:
    """A command in a process group of its own, which is ended when the block is left."""

    def __init__(self, arguments, out, *flags, before=()):
        self._fs, self._work = fsspec.core.url_to_fs(f"{out}/{WORK}")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "tests.support.small", *arguments, f"--out_dir={out}"]
        self.process = subprocess.Popen(
            list(map(str, [*before, *command, "--workers=2", *flags])),
            cwd=ROOT,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        self._log.close()

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def survivors(self):
        found = []
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(each.pid) == self.process.pid and each.status() != "zombie":
                    found.append(each)
        return found

    def wait_for(self, folder, count=1):
        """Waits until a part of the work folder has so many files, or the process has ended."""

        def is_reached():
            self._fs.invalidate_cache()
            with contextlib.suppress(FileNotFoundError):
                return len(self._fs.ls(f"{self._work}/{folder}")) >= count

        wait_until(lambda: is_reached() or self.process.poll() is not None)

    def finish(self, code=0):
        self.process.wait(240)
        self._log.seek(0)
        output = self._log.read().decode()
        assert self.process.returncode == code, output
        return output


def complete(arguments, out, *flags, code=0):
    with Running(arguments, out, *flags) as running:
        return running.finish(code)


def clean_run(arguments, out, *flags):
    """Returns a job's files, and the seconds from its first write to its end."""
    with Running(arguments, out, *flags) as running:
        running.wait_for("")
        start = time.monotonic()
        running.finish()
    return files_of(out), time.monotonic() - start


def kill_once(arguments, out, flags, rng, seconds):
    """Kills the driver or its whole group at a random moment. Returns whether it was running."""
    with Running(arguments, out, *flags) as running:
        running.wait_for("")
        time.sleep(rng.uniform(0, seconds))
        if rng.random() < 0.5:
            running.signal_group(signal.SIGKILL)
        running.process.kill()
        was_running = running.process.wait() == -signal.SIGKILL
        if "--runner=beam" in flags:
            # A Beam worker that was still starting waits two minutes for its driver. Busy workers
            # get time to write, and leaving the block then ends the rest, as the manual asks.
            psutil.wait_procs(running.survivors(), timeout=5)
        else:
            wait_until(lambda: not running.survivors())
    return was_running


def state_of(out, **datasets):
    """Says which of some datasets `out` opens as, whole, or that it does not open."""
    try:
        tfshards.open(out)
    except tfshards.DatasetError:
        return "unfinished"
    found = {name: data for name, data in files_of(out).items() if not name.startswith(WORK)}
    (name,) = [name for name, files in datasets.items() if files.items() <= found.items()]
    return name


def kill_and_resume(arguments, out, clean, seconds, rng, *, overwrite, flags=(), most=2):
    """Kills a job, and perhaps its reruns too, then finishes it. Returns the state after each."""
    datasets, states = {"new": clean}, []
    if overwrite:
        complete(arguments, out, "--store_as=bytes")
        datasets["old"], flags = files_of(out), [*flags, "--overwrite"]
    for _ in range(rng.integers(1, most + 1)):
        if kill_once(arguments, out, flags, rng, seconds):
            states.append(state_of(out, **datasets))
        if not overwrite and state_of(out, **datasets) == "new":
            break
    complete(arguments, out, *flags)
    assert files_of(out) == clean
    return states
