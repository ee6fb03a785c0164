"""What the write path asks of a source."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tfshards import log

Batch = TypeVar("Batch")


class Tokens(NamedTuple):
    """A stretch of the token stream, and the positions in it at which documents start."""

    ids: np.ndarray
    starts: np.ndarray


class Task(NamedTuple):
    """A share of the input.

    Attributes:
        name: What to call it in a message.
        work: What the source's `read` needs. It is sent to a worker.
        weight: How far it moves the progress bar.
    """

    name: str
    work: Any
    weight: int


@dataclasses.dataclass
class Skipped:
    """How much was left out, by reason, and a message about the first case of each."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, reason: str, count: int = 1, example: str | None = None) -> None:
        if count:
            self.counts[reason] += count
        if example:
            self.examples.setdefault(reason, example)

    def update(self, counts: dict[str, int], examples: dict[str, str]) -> None:
        for reason, count in counts.items():
            self.add(reason, count, examples.get(reason))

    def report(self) -> dict[str, int]:
        """Logs what was left out, and returns it in the form that a manifest keeps."""
        for reason, count in sorted(self.counts.items()):
            message = f"Skipped {reason.replace('_', ' ')}: {count:,}."
            if example := self.examples.get(reason):
                log.warning(f"{message} The first: {example}")
            else:
                log.info(message)
        return dict(sorted(self.counts.items()))

    def take(self) -> "Skipped":
        """Returns what has been counted so far, and starts again from nothing."""
        taken = Skipped(self.counts, self.examples)
        self.counts, self.examples = collections.Counter(), {}
        return taken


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
    """

    tasks: Iterable[Task]
    read: Callable[[Any, Skipped], Iterator[Batch]]
    total_weight: int | None
    unit: str = "B"
    skipped: Skipped = dataclasses.field(default_factory=Skipped)
