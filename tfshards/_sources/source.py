"""What the write path asks of a source."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from tfshards._format.columns import splits_of
from tfshards._format.sides import Sides
from tfshards._inputs.skipped import Skipped

Batch = TypeVar("Batch", covariant=True)
Other = TypeVar("Other")

TASK_BYTES = 1 << 25
BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 1 << 12
_TARGET_TASKS = 4096


class Tokens(NamedTuple):
    """A stretch of the token stream.

    Attributes:
        starts: The positions in `ids` at which documents start.
        sides: The side data of those documents (their origins and kept fields), if the source has
            any.
        next_row: In a task's last batch, the row at which the next task continues in the same file,
            and otherwise 0. Like `Sides.rows`, it is negative if it counts from the start of this
            task.
        marks: If the source has a loss mask, the mark of each id. See `_format/marks.py`.
        keys: If the source decides the order, a uint64 for each document, by which they are sorted.
    """

    ids: np.ndarray
    starts: np.ndarray
    sides: Sides | None = None
    next_row: int = 0
    marks: np.ndarray | None = None
    keys: np.ndarray | None = None

    def between(self, start: int, stop: int) -> "Tokens":
        first, after = np.searchsorted(self.starts, [start, stop]).tolist()
        return Tokens(
            self.ids[start:stop],
            self.starts[first:after] - start,
            None if self.sides is None else self.sides.between(first, after),
            marks=None if self.marks is None else self.marks[start:stop],
        )

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        """Joins one or more stretches. All or none must have side data, and likewise marks."""
        if len(parts) == 1:
            return parts[0]
        offsets = splits_of([len(part.ids) for part in parts])
        sides = [part.sides for part in parts if part.sides is not None]
        marks = [part.marks for part in parts if part.marks is not None]
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.starts + at for part, at in zip(parts, offsets, strict=False)]),
            Sides.joined(sides) if sides else None,
            marks=np.concatenate(marks) if marks else None,
        )


class Reads(NamedTuple):
    """What a task reads: some input files, and a description of which part of them.

    Together with the options, this decides the task's batches.
    """

    urls: Sequence[str]
    part: str


class Task(NamedTuple):
    """A share of the input.

    Attributes:
        name: The task's name in messages.
        work: What the source's `read` needs. It is sent to a worker.
        weight: How far it moves the progress bar.
        rows: If known, the numbers of its rows within the whole input.
        reads: If known, the input that the task depends on. Its finished work is then kept when
            another input is corrected.
    """

    name: str
    work: Any
    weight: int
    rows: range | None = None
    reads: Reads | None = None


def task_rows(row_bytes: int, total_rows: int) -> int:
    """Returns the number of rows in a task. A very large job's tasks are up to 8 times larger."""
    rows = max(TASK_BYTES // max(row_bytes, 1), 1)
    return min(max(total_rows // _TARGET_TASKS, rows), 8 * rows)


def batch_rows(row_bytes: int) -> int:
    """Returns the number of rows to encode at once, which is few enough for the CPU's cache."""
    return min(max(BATCH_BYTES // max(row_bytes, 1), 1), _MAX_BATCH_ROWS)


@dataclasses.dataclass(frozen=True)
class Source(Generic[Batch]):
    """An input, divided into tasks.

    Neither the tasks nor what `read` yields for one may depend on the number of workers or on
    timing. That is what makes the output reproducible, and a task safe to run again.

    Attributes:
        tasks: Iterated once, in the driver, as workers become free.
        read: Yields one task's batches, in a worker. It is sent to each worker once.
        total_weight: The sum of the tasks' weights, if known.
        unit: What a weight counts.
        skipped: What was already left out when the tasks were planned.
        label: What the progress bar says, if not the command's name.
        num_rows: Exactly how many rows there are, if known. Shards can then be written early.
        num_bytes: Their size as records, if known.
        runs_user_code: Whether `read` calls the user's code. Such code may change or end its
            process, so it runs in a worker even if there is only one.
        form: A description of how the batches are stored, such as their schema. It is part of each
            task's identity, since correcting one input may change it for all tasks.
        origins_root: If its documents have side data, the folder that all their files lie in.
        span_keys: If its tokens have marks, the fields that store them.
    """

    tasks: Iterable[Task]
    read: Callable[[Any, Skipped], Iterator[Batch]]
    total_weight: int | None
    unit: str = "B"
    skipped: Skipped = dataclasses.field(default_factory=Skipped)
    label: str = ""
    num_rows: int | None = None
    num_bytes: int | None = None
    runs_user_code: bool = False
    form: str = ""
    origins_root: str | None = None
    span_keys: tuple[str, ...] = ()

    def mapped(self, convert: Callable[[Any], Other], form: object) -> "Source[Other]":
        """Returns the source with `convert` applied to each batch. `form` describes the result."""
        changed: Any = functools.partial(_read_mapped, self.read, convert)
        return cast("Source[Other]", dataclasses.replace(self, read=changed, form=repr(form)))


def _read_mapped(read: Callable[..., Any], convert: Callable[..., Any], *arguments: Any) -> Any:
    return map(convert, read(*arguments))
