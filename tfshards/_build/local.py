"""Runs steps on this machine's cores.

`concurrent.futures` cannot stop a busy worker or say which step a dead one held, and
`multiprocessing.Pool` hangs when one dies. So the driver talks to each worker over its own pipes.
"""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import gc
import glob
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from tfshards._base.errors import Error, OptionError, WorkerError
from tfshards._build.steps import OnDone, Step
from tfshards._storage.outages import TOO_MANY_FILES, patiently

Result = TypeVar("Result")

_WATCH_SECONDS = 0.5
_NO_MEMORY = (
    "memory ran out. Split any very long document or row there, or pass fewer --workers, and run "
    "the command again."
)
_SIGNALS = {each.value: each.name for each in signal.Signals}


def run_steps(
    steps: Iterable[Step], context: Any, on_done: OnDone, processes: int, *, isolated: bool = False
) -> None:
    """Runs `steps`. The steps that `on_done` returns take priority over the remaining ones.

    With `processes=1` the steps run in the calling process, unless they must be `isolated` from it.
    """
    # A daemon, such as a worker of somebody's pool, may not have children.
    if (processes == 1 and not isolated) or multiprocessing.current_process().daemon:
        for step in steps:
            queue = collections.deque([step])
            while queue:
                step = queue.popleft()
                queue.extend(on_done(step, _run(step, context)) or ())
        return
    pool = _Pool(context, processes)
    try:
        pool.run(steps, on_done)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise WorkerError(f"A worker cannot start: {error.strerror}. {TOO_MANY_FILES}") from None
    finally:
        pool.stop()


def _run(step: Step, context: Any) -> Any:
    try:
        return patiently(step.run, context)
    except MemoryError:
        raise WorkerError(f"At {step.name}, {_NO_MEMORY}") from None


def call_in_worker(function: Callable[[], Result], name: str) -> Result:
    results: list[Result] = []
    run_steps([_Call(name)], function, lambda _, result: results.append(result), 1, isolated=True)
    return results[0]


class _Call(NamedTuple):
    name: str

    def run(self, context: Any) -> Any:
        return context()


@dataclasses.dataclass
class _Seat:
    """A thread of a worker, which holds at most one step.

    Each worker has a second seat for follow-up steps. Those write shards and wait for the disk or
    the network, and meanwhile the first seat keeps the core busy.
    """

    process: Any
    pipe: Connection
    is_first: bool
    step: Step | None = None


class _Pool:
    def __init__(self, context: Any, processes: int) -> None:
        self._context = context
        self._processes = processes
        self._seats: list[_Seat] = []
        self._next_look = 0.0
        # Forked workers start at once, with the tokenizer loaded. They never touch TensorFlow, so
        # its threads in the parent do no harm. A start method that the user has set is respected.
        method = multiprocessing.get_start_method(allow_none=True)
        method = method or ("fork" if sys.platform == "linux" else "spawn")
        self._multiprocessing: Any = multiprocessing.get_context(method)
        self._forks = method == "fork"

    def run(self, steps: Iterable[Step], on_done: OnDone) -> None:
        remaining = iter(steps)
        follow_ups: collections.deque[Step] = collections.deque()
        while True:
            while follow_ups and (seat := self._free_seat(first=False)):
                self._send(seat, follow_ups.popleft())
            while self._free_seat(first=True) or len(self._seats) < 2 * self._processes:
                step = follow_ups.popleft() if follow_ups else next(remaining, None)
                if step is None:
                    break
                self._send(self._free_seat(first=True) or self._start_worker(), step)
            busy = {seat.pipe: seat for seat in self._seats if seat.step is not None}
            if not busy:
                return
            ready: list[Any] = multiprocessing.connection.wait(list(busy), _WATCH_SECONDS)
            for pipe in ready:
                follow_ups.extend(on_done(*self._receive(busy[pipe])) or ())
            self._look_for_deaths()

    def _look_for_deaths(self) -> None:
        """Raises an error if a busy worker has died.

        Waiting on its pipes or its sentinel is not enough: they stay open if a child of the worker
        has inherited them.
        """
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _WATCH_SECONDS
            for seat in self._seats:
                if seat.step is not None and seat.process.exitcode is not None:
                    raise self._death(seat)

    def stop(self) -> None:
        for seat in self._seats:
            seat.process.kill()
        for seat in self._seats:
            seat.process.join()
            seat.pipe.close()

    def _free_seat(self, *, first: bool) -> _Seat | None:
        """Returns a free first or second seat, of a completely idle worker if possible."""
        busy = {seat.process for seat in self._seats if seat.step is not None}
        free = (seat for seat in self._seats if seat.step is None and seat.is_first == first)
        return min(free, key=lambda seat: seat.process in busy, default=None)

    def _start_worker(self) -> _Seat:
        (first, far_first), (second, far_second) = (multiprocessing.Pipe() for _ in range(2))
        context = self._context if self._forks else _ByValue(self._context)
        process = self._multiprocessing.Process(target=_work, args=(context, far_first, far_second))
        with _collector_paused():
            process.start()
        far_first.close()
        far_second.close()
        self._seats += [_Seat(process, first, True), _Seat(process, second, False)]
        return self._seats[-2]

    def _send(self, seat: _Seat, step: Step) -> None:
        seat.step = step
        try:
            seat.pipe.send_bytes(pickled(step))
        except ConnectionError:
            raise self._death(seat) from None

    def _receive(self, seat: _Seat) -> tuple[Step | None, Any]:
        try:
            succeeded, result = seat.pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death(seat) from None
        if not succeeded:
            raise result
        step, seat.step = seat.step, None
        return step, result

    def _death(self, seat: _Seat) -> WorkerError:
        if seat.process.exitcode is None:
            seat.process.join(5)
        code = seat.process.exitcode or 0
        killer = _SIGNALS.get(-code, f"signal {-code}")
        how = f"was killed by {killer}" if code < 0 else f"exited with {code}"
        steps = (each.step for each in self._seats if each.process is seat.process)
        held = [step.name for step in steps if step]
        # The kernel sends SIGKILL when memory runs out, and a Rust library aborts when an
        # allocation fails.
        is_memory = code in (-signal.SIGKILL, -signal.SIGABRT)
        remedy = f"Most likely, {_NO_MEMORY}" if is_memory else "Run the command again to go on."
        return WorkerError(
            f"A worker process {how} while it worked on {' and '.join(held)}. {remedy} "
            "Finished work is kept."
        )


class _ByValue:
    """Sends its content with cloudpickle, which can handle lambdas and a notebook's functions.

    Unpickling gives the content itself, not this wrapper.
    """

    def __init__(self, content: Any) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickled(self._content),)


def pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise OptionError(
            f"The work cannot be sent to a worker: {error}. Open files and the like inside the "
            "function that reads a task, and let a task be plain data."
        ) from None


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection during a fork, so the worker never finalizes the driver's objects.

    If a worker closed an inherited S3 client, that would remove the driver's sockets from the poll
    set that both processes share. The driver would then wait forever for its answers.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _work(context: Any, first: Connection, second: Connection) -> None:
    gc.freeze()  # See `_collector_paused`.
    gc.set_threshold(700)  # The command line collects far less often, for the driver's sake.
    gc.enable()
    # Ctrl-C reaches the whole process group, and the driver decides what happens then.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _reopen_files()
    # Before version 2025.3.2, fsspec in a forked worker would wait for an event loop whose thread
    # exists only in the driver.
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()
    threading.Thread(target=_end_with_driver, daemon=True).start()
    threading.Thread(target=_serve, args=(context, second), daemon=True).start()
    _serve(context, first)


def _reopen_files() -> None:
    """Reopens the inherited files that are open for reading, so each has its own position.

    Forked processes otherwise share one position, and would read each other's bytes.
    """
    for path in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            old = int(os.path.basename(path))
            mode = fcntl.fcntl(old, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if old > 2 and mode in (os.O_RDONLY, os.O_RDWR) and os.path.isfile(path):
                new = os.open(path, mode)
                os.lseek(new, os.lseek(old, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(new, old, inheritable=os.get_inheritable(old))
                os.close(new)


def _end_with_driver() -> None:
    driver = multiprocessing.parent_process()
    if driver is not None:
        driver.join()
        os._exit(1)


def _serve(context: Any, pipe: Connection) -> None:
    while True:
        try:
            message = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            reply = True, _run(pickle.loads(message), context)
        except Error as error:
            error.__context__ = None  # tblib, if it is active, would try to pickle that too.
            reply = False, error
        except BaseException:  # A panic in a Rust library is no `Exception`.
            reply = False, WorkerError(f"A worker process failed:\n{traceback.format_exc()}")
        # Workers are killed at the end, so they get no later chance to flush.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        pipe.send(reply)
