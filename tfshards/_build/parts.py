"""Parts: the temporary files that hold a task's output until it is cut into shards.

Where a shard starts depends on the counts of all earlier tasks. Parts let every task run before
that is known, and keep the data away from the driver.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from tfshards._base.errors import StorageError
from tfshards._base.words import without_secrets
from tfshards._build.receipts import Receipt
from tfshards._build.workspace import PARTS, Workspace
from tfshards._flow.flow import Task
from tfshards._format.shard import SummingFile
from tfshards._format.verify import checksum_problem
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage


class Part(NamedTuple):
    """A temporary file that holds tokens or records, followed by a table that describes them.

    Attributes:
        items: The number of its tokens or rows.
        data_bytes: The size of the data, which is where the table starts.
        largest: Its largest token id or, in a sorted part, the size of its longest file name.
        shift: If its task began inside a file, that file's name and the number of lines before the
            task. The task could not know that, and counted its origins from its own start.
    """

    name: str
    size: int
    crc32c: str
    items: int
    data_bytes: int
    largest: int = 0
    shift: Sequence[Any] = ()

    @property
    def task_number(self) -> int:
        return int(self.name.split("-")[-3])


class PartRange(NamedTuple):
    part: Part
    start: int
    stop: int


class PartWriter(Protocol):
    """Fills one part. `RowPartWriter`, `TokenPartWriter` and `SortedPartWriter` implement it."""

    def add(self, batch: Any) -> None:
        """Takes the task's next batch."""

    @property
    def is_full(self) -> bool:
        """Whether the next batch should begin another part."""

    def finish(self) -> tuple[Any, ...]:
        """Writes the table, and returns the attributes of the `Part` from `items` on."""


class PartContext(NamedTuple):
    """What all the steps of one phase share. `read` is the flow's `read` function."""

    workspace: Workspace
    read: Callable[[Any, Skipped], Iterator[Any]]
    new_writer: Callable[[SummingFile], PartWriter]


@dataclasses.dataclass(frozen=True)
class WriteParts:
    phase: str
    number: int
    task: Task
    identity: str  # A digest of everything that decides the content of the parts.

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def key(self) -> str:
        return f"{self.phase}-{self.number}"

    def run(self, context: PartContext) -> Receipt:
        skipped = Skipped()
        batches = context.read(self.task.work, skipped)
        parts: list[Part] = []
        for first in batches:
            name = f"{self.key}-{self.identity[:8]}-{len(parts)}"
            with context.workspace.create_part(name) as raw:
                writer = context.new_writer(file := SummingFile(raw))
                for batch in itertools.chain([first], batches):
                    writer.add(batch)
                    if writer.is_full:
                        break
                facts = writer.finish()
            parts.append(Part(name, file.size, file.checksum, *facts))
        receipt = Receipt(parts=parts, weight=self.task.weight, skipped=skipped.to_json())
        reads = self.task.reads and list(map(without_secrets, self.task.reads.urls))
        context.workspace.save_receipt(
            self.key, {**receipt, "identity": self.identity, "reads": reads}
        )
        return receipt


@dataclasses.dataclass(frozen=True)
class RemoveParts:
    names: list[str]
    name: str = "temporary files"

    def run(self, context: PartContext) -> None:
        context.workspace.remove_parts(self.names)


def parts_of(receipt: Receipt) -> list[Part]:
    return [Part(*part[:-1]) for part in receipt.get("parts", ())]


def read_into(file: BinaryIO, url: str, offset: int, out: np.ndarray) -> np.ndarray:
    if not storage.read_into(file, offset, out):
        raise StorageError(f"{url} is cut short.")
    return out


class EarlierParts:
    """Tells which parts of an earlier run are still there, and whole."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return storage.sizes(self._workspace.url(PARTS))

    def has(self, part: Part) -> bool:
        url = self._workspace.part_url(part.name)
        # Local parts are not synced, so a power cut can leave their names without their content.
        is_there = self._sizes.get(part.name) == part.size
        return is_there and not (storage.is_local(url) and checksum_problem(url, part.crc32c))
