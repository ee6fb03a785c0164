import functools
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import hypothesis
import pytest
from loguru import logger

from tests.support import s3
from tests.support.cloud import Cloud
from tests.support.text import built_tokenizers
from tfshards._base import log
from tfshards._cli.main import main
from tfshards._tokenizers import files

# oneDNN searches every new graph for floating-point ops, which is a sixth of a pipeline's start.
# The manual and the notebooks run with it, as users do.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # The manual's TRL trainers would report to the hub.
os.environ.pop("TFSHARDS_CACHE_DIR", None)  # Tests count what is fetched.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # With TensorFlow loaded, looking for cycles among its objects takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def shared_tokenizers():
    """Hundreds of tests load the same few tokenizers, which takes longer than the tests."""
    load = functools.lru_cache(12)(files.load)

    def shared(content, name, **options):
        return (load if len(content) > 100_000 else load.__wrapped__)(content, name, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "load", shared)
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives a few thousand tokens many blocks and rounds."""
    sizes = {"BLOCK_TOKENS": 40, "_FINE_BLOCK_TOKENS": 20, "MAX_BLOCK_ROWS": 5, "MIXED_BLOCKS": 16}
    for name, value in sizes.items():
        monkeypatch.setattr(f"tfshards._order.blocks.{name}", value)


@pytest.fixture
def messages():
    """What tfshards logs."""
    handler = logger.add(lambda message: found.append(message.record["message"]))
    yield (found := [])
    logger.remove(handler)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sizes(monkeypatch):
    """Shrinks blocks and tasks, so that a few kilobytes take the paths of a large input."""

    def shrink(block, task):
        monkeypatch.setattr("tfshards._flow.flow.BLOCK_SIZE", block)
        monkeypatch.setattr("tfshards._sources.records.options.TASK_SIZE", task)

    return shrink


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The paths of the tokenizers built for these tests, by name."""
    folder = tmp_path_factory.mktemp("tokenizers")
    for name, description in built_tokenizers().items():
        (folder / f"{name}.json").write_text(json.dumps(description))
    return {path.stem: path for path in folder.iterdir()}


@pytest.fixture
def run(tmp_path):
    """Runs the command, or a script in `tools/`, as a process in the test's folder."""

    def run(*arguments, stdin=b"", code=0):
        script = Path(__file__).parents[1] / "tools" / str(arguments[0])
        start = [script] if script.suffix == ".py" else ["-m", "tfshards", arguments[0]]
        command = [sys.executable, *map(str, [*start, *arguments[1:]])]
        done = subprocess.run(command, input=stdin, capture_output=True, cwd=tmp_path, timeout=300)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture
def call(tmp_path, capfd):
    """Like `run`, but in this process, which saves half a second. `code` may be a tuple of codes.

    The command takes over the log, so use its `stderr` in place of `messages`.
    """

    def call(*arguments, code=0):
        capfd.readouterr()
        handler, found = signal.getsignal(signal.SIGTERM), 0
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            try:
                main(list(map(str, arguments)))
            except SystemExit as stop:
                found = stop.code
            finally:
                signal.signal(signal.SIGTERM, handler)
                log.use_only(None)
        done = subprocess.CompletedProcess(arguments, found, *capfd.readouterr())
        assert found in (code if isinstance(code, tuple) else [code]), done.stderr
        return done

    yield call
    logger.remove()
    logger.add(lambda message: sys.stderr.write(message))


@pytest.fixture
def small_tasks(monkeypatch):
    """The same for rows and token files: many tasks, batches, parts and buckets."""
    monkeypatch.setattr("tfshards._flow.flow.TASK_BYTES", 900)
    monkeypatch.setattr("tfshards._flow.flow.BATCH_BYTES", 200)
    monkeypatch.setattr("tfshards._sources.tokens.files._BATCH_TOKENS", 37)
    monkeypatch.setattr("tfshards._sources.tokens.ids.CHUNK", 32)
    monkeypatch.setattr("tfshards._format.stored._READ_BYTES", 300)
    monkeypatch.setattr("tfshards._build.sorted_parts.SORTED_BYTES", 40_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    server = s3.Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(server, monkeypatch):
    s3.aim_at(server.port, monkeypatch)
    s3.wait_for_bucket("s3://data")
    return f"s3://data/{uuid.uuid4().hex}"


@pytest.fixture
def cloud(tmp_path_factory, monkeypatch):
    server = Cloud(tmp_path_factory.mktemp("cloud"))
    server.aim(monkeypatch)
    yield server
    server.close()


@pytest.fixture
def no_refcount_errors(capfd):
    """TensorFlow logs these for views, and they would flood a training log."""
    yield
    assert "Tensor RefCount not reliable" not in capfd.readouterr().err
