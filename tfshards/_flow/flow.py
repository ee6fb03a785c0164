"""The flow: batches, divided into tasks, with what is known about them beforehand."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfshards._format.schema import Schema
from tfshards._inputs.skipped import Skipped

TASK_BYTES = 1 << 25
BATCH_BYTES = 1 << 20
BLOCK_SIZE = 1 << 19  # About how many bytes of text are read and encoded at once.
_MAX_BATCH_ROWS = 1 << 12
_TARGET_TASKS = 4096

# Turns the batches of a task into others, and counts what it leaves out.
Transform = Callable[[Iterator[Any], Skipped], Iterator[Any]]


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
        work: What the flow's `read` needs. It is sent to a worker.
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
class Content:
    """What the batches of a flow hold.

    Attributes:
        schema: For rows, their fields. Tokens and a file's own records have none.
        class_names: The names of the classes, for each field whose numbers stand for classes.
        index_fields: The fields to index, unless the user names others.
        tokenizer: What the manifest should say of the tokenizer that made any ids.
        max_id: For tokens, a bound on the ids, if one is known.
        span_keys: If the tokens have marks, the fields that store them.
        pack_length: If the tokens are packs, their length.
        origins_root: If the records have origins, the folder that all their files lie in.
        noun: What to call a record in the message that there is none, if that is worth one.
    """

    schema: Schema | None = None
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    index_fields: Sequence[str] = ()
    tokenizer: dict[str, Any] | None = None
    max_id: int | None = None
    span_keys: tuple[str, ...] = ()
    pack_length: int | None = None
    origins_root: str | None = None
    noun: str | None = None


@dataclasses.dataclass(frozen=True)
class Flow:
    """Batches, divided into tasks.

    Neither the tasks nor what `read` yields for one may depend on the number of workers or on
    timing. That is what makes the output reproducible, and a task safe to run again.

    Attributes:
        tasks: Iterated once, in the driver, as workers become free.
        read: Yields one task's batches, in a worker. It is sent to each worker once.
        total_weight: The sum of the tasks' weights, if known.
        unit: What a weight counts.
        content: What the batches hold.
        label: What the progress bar says, if not the command's name.
        num_rows: Exactly how many rows there are, if known. Shards can then be written early.
        num_bytes: Their size as records, if known.
        bad_rows: Whether a stage should `fail` at a bad record, or `skip` it.
        runs_user_code: Whether `read` calls the user's code. Such code may change or end its
            process, so it runs in a worker even if there is only one.
        per_file: For files of records, returns the source's own flow anew, with transforms that run
            on each file's batches as it is read. That may be in the driver.
        early: While a record may be a `LongText`, which only its reader can go through, the
            transforms that run there. Otherwise None.
    """

    tasks: Iterable[Task]
    read: Callable[[Any, Skipped], Iterator[Any]]
    total_weight: int | None
    unit: str = "B"
    content: Content = Content()
    label: str = ""
    num_rows: int | None = None
    num_bytes: int | None = None
    bad_rows: str = "fail"
    runs_user_code: bool = False
    per_file: Callable[[Sequence[Transform]], "Flow"] | None = None
    early: tuple[Transform, ...] | None = None

    def then(self, transform: Transform, **content: Any) -> "Flow":
        """Returns the flow with a transform after it. The keywords replace those of `content`."""
        changed = dataclasses.replace(self, content=dataclasses.replace(self.content, **content))
        if self.per_file is None or self.early is None:
            read = self.read  # A worker gets this function, and must not get the tasks with it.
            return dataclasses.replace(changed, read=lambda work, s: transform(read(work, s), s))
        anew = self.per_file(early := (*self.early, transform))
        return dataclasses.replace(changed, tasks=anew.tasks, read=anew.read, early=early)

    def mapped(self, convert: Callable[[Any], Any], **content: Any) -> "Flow":
        """Like `then`, for a function of one batch."""
        return self.then(lambda batches, _: map(convert, batches), **content)
