"""The progress bar, and the report of what was skipped."""

import sys
from typing import Any

from loguru import logger
from tqdm.auto import tqdm

from tfshards.sources.source import Skipped

_LOG_FILE_SECONDS = 30


def progress_bar(label: str, total: int | None, unit: str) -> Any:
    """A bar on standard error, or a widget in a notebook. In a log file it is redrawn seldom."""
    live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        smoothing=0.05,
        mininterval=0.2 if live else _LOG_FILE_SECONDS,
        maxinterval=2 * _LOG_FILE_SECONDS,
    )


def report_skipped(skipped: Skipped) -> dict[str, int]:
    """Logs what was left out, and returns it in the form that the manifest keeps."""
    for reason, count in sorted(skipped.counts.items()):
        example = skipped.examples.get(reason)
        logger.log(
            "WARNING" if example else "INFO",
            "Skipped {}: {:,}.{}",
            reason.replace("_", " "),
            count,
            f" The first: {example}" if example else "",
        )
    return dict(sorted(skipped.counts.items()))
