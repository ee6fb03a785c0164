"""The same jobs as Beam pipelines."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import tfshards
from tests.support import jobs
from tests.support.jobs import Running, complete, files_of, wait_until
from tests.support.s3 import HOST, free_ports

pytestmark = pytest.mark.slow
BEAM = "--runner=beam"
IN_THREADS = {"runner": "beam", "beam_options": ["--direct_running_mode=in_memory"], "workers": 1}


@pytest.mark.parametrize("kind", ["tokenize", "convert"])  # Dask's two processes get the third.
def test_two_processes_give_the_bytes_of_a_local_run(kind, tmp_path, out):
    arguments = jobs.job(kind, tmp_path)
    complete(arguments, out, BEAM, "--beam_options=--runner=FnApiRunner --direct_num_workers=2")
    assert files_of(out) == jobs.clean_run(arguments, tmp_path / "clean")[0]


@pytest.fixture
def dask(tmp_path):
    """A scheduler's address and its two workers, which have no tokenizer and no way to the hub."""
    address = f"tcp://{HOST}:{free_ports(1)[0]}"
    quiet = ["--no-dashboard", f"--dashboard-address={HOST}:0"]
    worker = ["worker", address, f"--host={HOST}", "--no-nanny", "--nthreads=1", *quiet]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-cache")}
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in (["scheduler", f"--host={address}", *quiet], worker, worker):
            command = [sys.executable, "-m", "dask", *arguments]
            process = subprocess.Popen(command, env=environment, cwd=tmp_path)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        from distributed import Client

        with Client(address, timeout=90) as client:
            client.wait_for_workers(2, timeout=90)
        yield address, processes[1:]


@pytest.mark.parametrize("kind", ["tokenize", "import-hdf5"])
def test_a_dask_worker_is_killed(kind, dask, tmp_path, out):
    (address, workers), arguments = dask, jobs.job(kind, tmp_path)
    options = f"--beam_options=--runner=DaskRunner --dask_client_address={address}"
    with Running(arguments, out, BEAM, options) as running:
        running.wait_for("receipts", 6)
        assert running.process.poll() is None
        workers[0].kill()
        running.finish()
    assert files_of(out) == jobs.clean_run(arguments, tmp_path / "clean")[0]


def test_every_step_runs_twice_at_once_and_again_later(small_tasks, monkeypatch, tmp_path):
    from tfshards._build import beam_worker

    def write(name, **options):
        def read_task(task):
            return ({"n": task * 100 + n, "label": n % 3} for n in range(100))

        rows = {"seed": 3, "num_shards": 4, "index_fields": "label"}
        tfshards.write_tasks(read_task, range(5), tmp_path / name / "rows", **rows, **options)
        tfshards.tokenize(__file__, tmp_path / name / "tokens", shard_tokens=300, **options)
        return files_of(tmp_path / name)

    load, earlier = beam_worker.Wave.load, []

    class Repeated:
        def __init__(self, step):
            self._step = step

        def run(self, context):
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                first, second = pool.map(self._step.run, [context] * 2)
            assert first == second == self._step.run(context)
            earlier.append(self._step)
            return first

    def load_repeated(wave, piece):
        loaded = load(wave, piece)
        return loaded if piece == wave.context else list(map(Repeated, loaded))

    monkeypatch.setattr(beam_worker.Wave, "load", load_repeated)
    assert write("beam", **IN_THREADS) == write("local")
    assert len(earlier) > 15


def test_an_empty_report_is_waited_for(monkeypatch, out):
    from tfshards._build import beam_worker

    load = beam_worker.Wave.load

    def load_after_a_cut_upload(wave, piece):
        if piece != wave.context:
            open(wave.result_url(piece), "w").close()
            time.sleep(0.3)
        return load(wave, piece)

    monkeypatch.setattr(beam_worker.Wave, "load", load_after_a_cut_upload)
    monkeypatch.setattr("tfshards._build.beam._POLL_SECONDS", 0.01)
    data = tfshards.write_tasks(lambda task: [{"n": task}], [7], out, **IN_THREADS)
    assert list(data) == [{"n": 7}]


def test_a_worker_that_outlives_its_wave_ends_quietly(monkeypatch, tmp_path):
    from tfshards._build import beam, beam_worker

    (folder := tmp_path / "beam").mkdir()
    context, bundle = beam._save(str(folder / "wave"), b"key", [b"context", b"steps"])

    def load_as_the_driver_leaves(_, piece):
        if piece == bundle:
            shutil.rmtree(folder)
        return []

    monkeypatch.setattr(beam_worker.Wave, "load", load_as_the_driver_leaves)
    beam_worker.run_bundle(
        bundle, beam_worker.Wave(str(folder / "wave"), b"key", context, {}, False)
    )
    assert not folder.exists()


def test_a_stopped_pipeline_leaves_no_worker_and_a_local_run_finishes_it(tmp_path, out):
    command, folder, *flags = jobs.job("import-hdf5", tmp_path)
    arguments = [command, *[folder] * 4, *flags]
    with Running(arguments, out, BEAM) as running:
        running.wait_for("receipts", 3)
        running.process.send_signal(signal.SIGTERM)
        assert "Traceback" not in running.finish(128 + signal.SIGTERM)
        wait_until(lambda: not running.survivors(), 30)
    assert "Resuming" in complete(arguments, out)
    assert files_of(out) == jobs.clean_run(arguments, tmp_path / "clean")[0]


def test_mistakes_are_reported_as_in_a_local_run(tmp_path, out):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    with pytest.raises(tfshards.InputError, match=r'a\.jsonl, line 2: no "text"'):
        tfshards.tokenize(tmp_path / "a.jsonl", out, **IN_THREADS)
    assert not out.exists()
    with pytest.raises(tfshards.OptionError, match="pipe or an iterable"):
        tfshards.tokenize(iter(["a"]), out, runner="beam")
    with pytest.raises(tfshards.OptionError, match="Unexpected pipeline runner"):
        tfshards.tokenize(__file__, out, runner="beam", beam_options="--runner=Mistyped")
    with pytest.raises(tfshards.OptionError, match="without --runner=beam"):
        tfshards.tokenize(__file__, out, beam_options="--runner=DaskRunner")
    with pytest.raises(tfshards.OptionError, match="Beam refuses"):
        tfshards.tokenize(__file__, out, runner="beam", beam_options="--direct_num_workers=x")


def test_a_runner_that_sets_a_signal_handler_can_start(monkeypatch, out):
    """Flink, Spark and Prism do so as they start their job server."""
    from apache_beam.runners.portability import job_server, prism_runner

    class Server(job_server.JobServer):
        def start(self):
            return None

        def stop(self):
            pass

    def run_pipeline(runner, pipeline, options):
        job_server.StopOnExitJobServer(Server()).start()
        raise RuntimeError("The job server has started.")

    monkeypatch.setattr(prism_runner.PrismRunner, "run_pipeline", run_pipeline)
    handler = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(tfshards.Error, match="The job server has started"):
            tfshards.tokenize(__file__, out, runner="beam", beam_options="--runner=PrismRunner")
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_local_worker_that_dies_ends_the_job(tmp_path, out):
    command, folder, *flags = jobs.job("convert", tmp_path)
    plugin = folder / "mr_api.py"
    dying = "    if task_id == 4: import os; os.kill(os.getpid(), 9)\n    rng ="
    plugin.write_text(plugin.read_text().replace("    rng =", dying))
    with Running([command, folder, *flags], out, BEAM) as running:
        assert "Worker subprocess exited" in running.finish(1).rpartition("Error: ")[2]
        wait_until(lambda: not running.survivors(), 60)


def test_a_waves_file_shows_nothing_of_the_tasks(out):
    def read_task(url):
        waves = [file.read_bytes() for file in out.glob("*/beam/*") if not file.suffix]
        yield {"waves": len(waves), "is_shown": b"SECRET" in b"".join(waves)}

    data = tfshards.write_tasks(read_task, ["https://me:SECRET@host/a"], out, **IN_THREADS)
    assert data[0] == {"waves": 1, "is_shown": False}
