"""Logging through loguru, which is imported only when there is something to say.

Its import is a tenth of a command's start-up, and most runs log nothing.
"""

from collections.abc import Callable
from typing import Any

_pending_sink: Callable[[Any], None] | None = None


def use_only(sink: Callable[[Any], None]) -> None:
    """Sends every message to `sink`, in place of loguru's own handlers."""
    global _pending_sink
    _pending_sink = sink


def info(message: str) -> None:
    _logger().info(message)


def warning(message: str) -> None:
    _logger().warning(message)


def _logger() -> Any:
    global _pending_sink
    from loguru import logger

    if _pending_sink:
        logger.remove()
        logger.add(_pending_sink, level="INFO")
        _pending_sink = None
    return logger.opt(depth=1)
