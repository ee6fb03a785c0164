"""Showing how far a job has come."""

import contextlib
import importlib
import os
import sys
import time
from typing import Any

from tfshards._base import log

LINE_SECONDS = 30


def progress_bar(label: str, total: int | None, unit: str) -> Any:
    """Returns a bar in a terminal, a widget in a notebook, or else a logger of progress lines."""
    in_notebook = "ipykernel" in sys.modules
    if not (in_notebook or (sys.stderr is not None and sys.stderr.isatty())):
        return contextlib.nullcontext(_Lines(label, total, unit))
    bar = importlib.import_module("tqdm.auto" if in_notebook else "tqdm").tqdm(
        file=None if in_notebook else log.STDERR,
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        smoothing=0.05,
        mininterval=0.2,
        dynamic_ncols=not in_notebook,
    )
    bar.initial = 0  # A bar that TQDM_DISABLE switches off lacks this attribute.
    return bar


class _Lines:
    """Takes the place of a bar in a log file. `initial` is the work that an earlier run did."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self.initial = self._done = 0
        self._start = self._shown = time.monotonic()
        self._form: dict[str, Any] = {"prefix": label, "total": total, "unit": unit}

    def update(self, weight: int = 1) -> None:
        self._done, now = self._done + weight, time.monotonic()
        if now - self._shown >= LINE_SECONDS and not os.environ.get("TQDM_DISABLE"):
            from tqdm import tqdm  # Late, because a short job logs no line.

            self._shown, form = now, {"ncols": 0, "unit_scale": True, "initial": self.initial}
            log.info(tqdm.format_meter(self._done, elapsed=now - self._start, **self._form, **form))
