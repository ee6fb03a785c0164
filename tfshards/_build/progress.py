"""The progress bar."""

import importlib
import sys
from typing import Any

from tfshards._base import log

_LOG_FILE_SECONDS = 30


def progress_bar(label: str, total: int | None, unit: str) -> Any:
    """A bar on standard error, or a widget in a notebook. In a log file it is redrawn seldom."""
    in_notebook = "ipykernel" in sys.modules
    tqdm = importlib.import_module("tqdm.auto" if in_notebook else "tqdm").tqdm
    live = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    bar = tqdm(
        file=None if in_notebook else log.STDERR,
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        smoothing=0.05,
        mininterval=0.2 if live else _LOG_FILE_SECONDS,
        maxinterval=2 * _LOG_FILE_SECONDS,
        dynamic_ncols=live and not in_notebook,
    )
    bar.initial = 0  # One that TQDM_DISABLE switches off lacks it.
    return bar
