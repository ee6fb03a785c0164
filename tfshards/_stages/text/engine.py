"""Fits `--engine=auto` to a job."""

from tfshards._base import log
from tfshards._build.job import Job
from tfshards._build.recipe import is_repeatable
from tfshards._stages.text.cuts import Engine
from tfshards._tokenizers import fast, library

_LARGE_JOB_BYTES = 20_000_000


def prepare(engine: Engine, job: Job) -> None:
    """Lets `auto` change to gigatoken, if the job could start again after a dispute."""
    if not isinstance(engine, fast.Auto):
        return
    size, may_change = job.total_weight or 0, is_repeatable(job.recipe)
    if may_change:
        engine.allow_change(expected_chars=size // job.options._processes)
    if library.IS_V1 or (may_change and size < _LARGE_JOB_BYTES):
        return
    slow = f"tokenizers {library.VERSION} is installed, and 1.x is many times quicker."
    if not engine.has_fitting_rules():
        log.info(slow)
    elif not fast.is_installed():
        log.info(f'{slow} Upgrade it, or install the "fast" extra.')
    elif not may_change:
        log.info(f"{slow} So is --engine=gigatoken, which a pipe or an iterable must ask for.")
