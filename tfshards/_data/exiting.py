"""Lets the readers that call Python from the graph come to rest before Python ends.

Python then stops any thread that calls it, and TensorFlow would wait for that thread for ever.
"""

import atexit
import contextlib
import functools
import time
from collections.abc import Iterator

_LOOKS, _LOOK_SECONDS, _IDLE_CPU_SECONDS = 100, 0.1, 0.002
_calls: set[object] = set()


@contextlib.contextmanager
def called_by_graph() -> Iterator[None]:
    """Goes around a call that one of TensorFlow's threads makes."""
    _wait_at_exit()
    _calls.add(call := object())
    try:
        yield
    finally:
        _calls.remove(call)


@functools.cache
def _wait_at_exit() -> None:
    atexit.register(_wait_for_rest)


def _wait_for_rest() -> None:
    """A pipeline stops once its buffers are full, which only the process's CPU time shows."""
    for _ in range(_LOOKS):
        before, was_calling = time.process_time(), bool(_calls)
        time.sleep(_LOOK_SECONDS)
        if not was_calling and not _calls and time.process_time() - before < _IDLE_CPU_SECONDS:
            return
