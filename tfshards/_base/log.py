"""Logging through loguru, which is imported only when there is something to say.

Its import is a tenth of a command's start-up, and most runs log nothing.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from tfshards._base.words import without_secrets

_pending_sink: Callable[[Any], None] | None = None


class _Stderr:
    """Standard error, with failed writes ignored, since they are not worth stopping a job for."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, AttributeError):  # It may be full, or closed.
            sys.stderr.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


STDERR: Any = _Stderr()


def use_only(sink: Callable[[Any], None]) -> None:
    """Sends every message to `sink`, in place of loguru's own handlers."""
    global _pending_sink
    _pending_sink = sink


def info(message: str, *, reuses: bool = False, without_count: str | None = None) -> None:
    """Logs a message. The keywords are facts about it, for the command line's summary.

    Args:
        message: The text.
        reuses: Whether it tells of work that an earlier run did, and that this run keeps.
        without_count: If the message gives a count that the summary repeats, the text to show in
            its place.
    """
    _logger().bind(reuses=reuses, without_count=without_count).info(without_secrets(message))


def warning(message: str, *, without_count: str | None = None) -> None:
    """Logs a warning. `info` describes the keyword."""
    _logger().bind(without_count=without_count).warning(without_secrets(message))


def _logger() -> Any:
    global _pending_sink
    from loguru import logger

    if _pending_sink:
        logger.remove()
        logger.add(_pending_sink, level="INFO")
        _pending_sink = None
    return logger.opt(depth=1)
