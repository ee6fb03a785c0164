"""Runs steps as Apache Beam pipelines.

A **wave** is all the steps that can run now, and is one pipeline. Its elements are only byte ranges
of a file in the work folder, so a pipeline stays small however large the job or the tokenizer is.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import re
import secrets
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from tfshards._base import errors
from tfshards._base.errors import OptionError, WorkerError
from tfshards._build import beam_worker
from tfshards._build.beam_worker import Piece, Wave
from tfshards._build.local import pickled
from tfshards._build.options import WriteOptions
from tfshards._build.parts import RemoveParts
from tfshards._build.steps import OnDone, Step
from tfshards._build.workspace import BEAM, Workspace
from tfshards._storage import storage
from tfshards._storage.outages import patiently

MAX_BUNDLES = 10_000  # Dataflow limits the size of a pipeline's description.
_DASK = "apache_beam.runners.dask.dask_runner.DaskRunner"  # Beam knows it by no shorter name.
_BLOCKING = ("FnApiRunner", "SwitchingDirectRunner", "BundleBasedDirectRunner", "DaskRunner")
# The time that local workers get to end cleanly. Otherwise they print tracebacks.
_STOP_SECONDS = 5.0
_POLL_SECONDS = 1.0
# The wait between two listings grows by `_POLL_SECONDS` for each this many bundles.
_POLLED_BUNDLES = 500

# Holds the error with which a pipeline failed, or None if it succeeded.
Outcome = concurrent.futures.Future[BaseException | None]


class Waves:
    def __init__(self, options: WriteOptions, out_dir: str, packages: Sequence[str]) -> None:
        self._options, self._workspace = options, Workspace(out_dir)
        self._versions = beam_worker.versions(packages)

    def run(self, steps: Iterable[Step], context: Any, on_done: OnDone, *, isolated: bool) -> None:
        ready, content = list(steps), pickled(context)
        while ready:
            # Parts stay until the commit, since a step that runs twice needs them again.
            with _noticing_dead_workers() as outcome:
                following = self._run_wave(ready, content, on_done, isolated, outcome)
            ready = [step for step in following if not isinstance(step, RemoveParts)]

    def _run_wave(
        self, steps: list[Step], context: bytes, on_done: OnDone, isolated: bool, outcome: Outcome
    ) -> list[Step]:
        size = -(-len(steps) // MAX_BUNDLES)
        bundles = [steps[start : start + size] for start in range(0, len(steps), size)]
        url, key = self._workspace.url(BEAM, uuid.uuid4().hex), secrets.token_bytes(32)
        storage.make_folder(storage.parent(url))
        first, *pieces = patiently(_save, url, key, [context, *map(pickled, bundles)])
        wave = Wave(url, key, first, self._versions, isolated)
        waiting = {wave.result_url(each): bundles[n] for n, each in enumerate(pieces)}
        following: list[Step] = []
        pipeline = _Pipeline(self._options, wave, pieces, outcome)
        try:
            while waiting:
                has_ended = pipeline.wait(_POLL_SECONDS * (1 + len(pieces) // _POLLED_BUNDLES))
                for step, result in _collect(storage.parent(url), waiting):
                    following += on_done(step, result) or ()
                if has_ended and waiting:
                    raise pipeline.failure(sum(map(len, waiting.values())), url)
            pipeline.wait(None)
        except BaseException as error:
            with contextlib.suppress(errors.Error):
                # Once the wave's file is gone, the remaining bundles do nothing.
                storage.remove(url)
            pipeline.cancel()
            # After an error the caller may remove what the workers write, so wait until they have
            # stopped.
            pipeline.wait(None if isinstance(error, Exception) else _STOP_SECONDS)
            raise
        finally:
            with contextlib.suppress(errors.Error):
                self._workspace.remove_folder(BEAM)
                storage.remove_empty_folder(self._workspace.url())
        return following


@contextlib.contextmanager
def _noticing_dead_workers() -> Iterator[Outcome]:
    """Yields an outcome that is set to the error if a local Beam worker dies.

    Beam itself only raises the error in a thread of its own, and then waits forever.
    """
    outcome, previous = Outcome(), threading.excepthook

    def notice(failure: threading.ExceptHookArgs) -> None:
        if failure.thread and failure.thread.name == "run_worker":
            _settle(outcome, failure.exc_value)
        else:
            previous(failure)

    threading.excepthook = notice
    try:
        yield outcome
    finally:
        threading.excepthook = previous


def _settle(outcome: Outcome, error: BaseException | None) -> None:
    # If there is an outcome already, it is kept.
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        outcome.set_result(error)


def _save(url: str, key: bytes, contents: list[bytes]) -> list[Piece]:
    pieces, start = [], 0
    with storage.create(url, sync=False) as file:
        for content in contents:
            file.write(beam_worker.masked(content, key, start))
            digest = hashlib.sha256(content).hexdigest()
            pieces.append(Piece(start, start := start + len(content), digest))
    return pieces


def _collect(folder: str, waiting: dict[str, list[Step]]) -> Iterable[tuple[Step, Any]]:
    """Takes the finished bundles out of `waiting`, and yields each step with its result."""
    present = (storage.join(folder, name) for name, size in storage.sizes(folder).items() if size)
    urls = sorted(url for url in present if url in waiting)
    for url, content in zip(urls, storage.for_each(storage.read, urls, folder), strict=True):
        report = json.loads(content)
        if "error" in report:
            kinds = {k.__name__: k for k in (*errors.Error.__subclasses__(), errors.DisputeError)}
            raise kinds.get(report["error"], WorkerError)(report["message"])
        yield from zip(waiting.pop(url), report["results"], strict=True)


class _Pipeline:
    """A pipeline that is waited for in a thread.

    Runners that start a job server set a signal handler, which only the main thread may do, so
    their pipelines are submitted from the calling thread. Runners that work in this process block
    until they are done, so their pipelines are also started in the waiting thread.
    """

    def __init__(
        self, options: WriteOptions, wave: Wave, pieces: list[Piece], outcome: Outcome
    ) -> None:
        try:
            pipeline = beam.Pipeline(argv=_flags(options))
            pipeline.options.get_all_options()  # Beam parses them only when asked.
        except SystemExit:
            raise OptionError("Beam refuses --beam_options, as it says above.") from None
        except (ValueError, ImportError) as error:
            raise OptionError(f"Beam refuses --beam_options: {error}") from None
        pipeline | beam.Create(list(map(tuple, pieces))) | beam.Map(beam_worker.run_bundle, wave)
        self._result: Any = None
        self._outcome = outcome
        if not any(kind.__name__ in _BLOCKING for kind in type(pipeline.runner).__mro__):
            self._submit(pipeline)
        if not outcome.done():
            threading.Thread(target=self._run, args=[pipeline], daemon=True).start()

    def _submit(self, pipeline: Any) -> None:
        try:
            self._result = pipeline.run()
        except Exception as error:
            _settle(self._outcome, error)

    def _run(self, pipeline: Any) -> None:
        try:
            self._result = self._result or pipeline.run()
            self._result.wait_until_finish()
            _settle(self._outcome, None)
        except BaseException as error:
            _settle(self._outcome, error)
        finally:
            if client := getattr(self._result, "client", None):  # Dask's runner leaves it open.
                client.close()

    def wait(self, seconds: float | None) -> bool:
        return bool(concurrent.futures.wait([self._outcome], seconds).done)

    def cancel(self) -> None:
        with contextlib.suppress(Exception):  # It may not have started, or may have ended.
            self._result.cancel()

    def failure(self, missing: int, url: str) -> WorkerError:
        if error := self._outcome.result():
            return WorkerError(
                f"The Beam pipeline failed: {str(error).strip() or repr(error)}\n"
                "Run the command again to go on; finished work is kept."
            )
        return WorkerError(
            f"The Beam pipeline ended with {missing:,} steps not done. If nobody cancelled it, "
            f"its workers cannot see {url}: choose an out_dir that they share."
        )


def _flags(options: WriteOptions) -> list[str]:
    """Returns Beam's flags. The user's come last, so that they override the defaults."""
    given = [re.sub("(?i)^(--runner=|)DaskRunner$", rf"\1{_DASK}", f) for f in options.beam_options]
    if any(flag.endswith(_DASK) for flag in given):
        is_divided = any(flag.startswith("--dask_npartitions") for flag in given)
        # By default, Dask would give 128 bundles to a single worker.
        return given if is_divided else ["--dask_partition_size=1", *given]
    # Beam's default runner may download a program, and runs on one core.
    local = ["--runner=FnApiRunner", "--direct_running_mode=multi_processing"]
    return [*local, f"--direct_num_workers={options._processes}", *given]
