"""Running a user's own function, which yields the rows of one task."""

import contextlib
import itertools
import random
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, UserCodeError
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Task
from tfshards._format.schema import Schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.user.dicts import RowRules
from tfshards._sources.user.inference import SAMPLE_ROWS, infer_schema, take_sample

_SAMPLED_TASKS = 8
_OUR_FILES = (f"{Path(__file__).parents[2]}/", contextlib.__file__, "<frozen importlib")

ReadTask = Callable[[Any], Iterable[Mapping[str, Any]]]


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Reports an exception with the user's own part of the traceback."""
    try:
        yield
    except SystemExit as error:  # As `argparse` raises, once it has printed its message.
        raise UserCodeError(f"{what} called sys.exit({error.code!r}).") from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame
            for frame in report.stack
            if not frame.filename.startswith(_OUR_FILES) and "/importlib/" not in frame.filename
        ]
        raise UserCodeError(f"{what} failed:\n{''.join(report.format()).rstrip()}") from None


def seed_globally(seed: int) -> None:
    """Seeds `random` and `np.random`, so a task's rows do not depend on which worker runs it."""
    random.seed(seed)
    np.random.seed(seed)


def task_name(number: int, task: Any) -> str:
    is_its_number = type(task) is int and task == number
    return f"task {number}" if is_its_number else f"task {number} ({reprlib.repr(task)})"


def _rows(read_task: ReadTask, number: int, task: Any) -> Iterator[Any]:
    name = task_name(number, task)
    seed_globally(number)
    with user_code(f"Reading {name}"):
        rows: Any = read_task(task)
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise InputError(f"{name} gave a {type(rows).__name__}. It must yield rows, a dict each.")
    with user_code(f"Reading {name}"):
        yield from rows


def sampled_schema(read_task: ReadTask, tasks: Sequence[Any]) -> Schema:
    """Infers a schema from the first rows of tasks that are spread over the whole list."""
    step = max(len(tasks) // _SAMPLED_TASKS, 1)
    numbers = (n for start in range(step) for n in range(start, len(tasks), step))
    count = SAMPLE_ROWS // min(max(len(tasks), 1), _SAMPLED_TASKS)
    rows = (row for n in numbers for row in itertools.islice(_rows(read_task, n, tasks[n]), count))
    return infer_schema(take_sample(rows))


def flow_of(read_task: ReadTask, tasks: Sequence[Any], rules: RowRules, first: int = 0) -> Flow:
    """Returns a flow of the user's tasks, numbered from `first`. Each is seeded by its number."""

    def read(work: tuple[int, Any], skipped: Skipped) -> Iterator[Batch]:
        return rules.batches(_rows(read_task, *work), f"{task_name(*work)}, ", skipped)

    planned = (Task(task_name(*work), work, 1) for work in enumerate(tasks, first))
    return Flow(planned, read, len(tasks), "task", Content(rules.schema), runs_user_code=True)
