"""Parts: what a task makes, on its way to the shards.

Where a shard starts depends on the counts of all earlier tasks. Parts let every task run before
that is known, and keep the data away from the driver.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfshards._base.errors import StorageError
from tfshards._base.words import without_secrets
from tfshards._build.workspace import PARTS, Receipt, Workspace
from tfshards._format import storage
from tfshards._format.shard import SummingFile
from tfshards._format.verify import checksum_problem
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Task


class Part(NamedTuple):
    """A file of data, followed by a table.

    Attributes:
        items: Its tokens or rows.
        data_bytes: Where the table starts.
        largest: Of token ids, the largest.
        next_row: That of the last of its `Tokens` to have one.
    """

    name: str
    size: int
    crc32c: str
    items: int
    data_bytes: int
    largest: int = 0
    next_row: int = 0

    @property
    def task_number(self) -> int:
        return int(self.name.split("-")[-3])


class PartRange(NamedTuple):
    part: Part
    start: int
    stop: int


# Writes some batches to a file, starting with the one given. Returns a `Part`'s last attributes.
Fill = Callable[[SummingFile, Any, Iterator[Any]], tuple[int, ...]]


class Context(NamedTuple):
    workspace: Workspace
    read: Callable[[Any, Skipped], Iterator[Any]]
    fill: Fill


@dataclasses.dataclass(frozen=True)
class WriteParts:
    stage: str
    number: int
    task: Task
    identity: str  # Changes with whatever would change the parts.

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def key(self) -> str:
        return f"{self.stage}-{self.number}"

    def run(self, context: Context) -> Receipt:
        skipped = Skipped()
        batches = context.read(self.task.work, skipped)
        parts: list[Part] = []
        for first in batches:
            name = f"{self.key}-{self.identity[:8]}-{len(parts)}"
            with context.workspace.create_part(name) as raw:
                file = SummingFile(raw)
                facts = context.fill(file, first, batches)
            parts.append(Part(name, file.size, file.checksum, *facts))
        receipt = {"parts": parts, "weight": self.task.weight, "skipped": skipped.to_json()}
        reads = self.task.reads and list(map(without_secrets, self.task.reads.urls))
        saved = {**receipt, "identity": self.identity, "reads": reads}
        context.workspace.save_receipt(self.key, saved)
        return receipt


@dataclasses.dataclass(frozen=True)
class RemoveParts:
    names: list[str]
    name: str = "temporary files"

    def run(self, context: Context) -> None:
        context.workspace.remove_parts(self.names)


def parts_of(receipt: Receipt) -> list[Part]:
    return [Part(*part) for part in receipt.get("parts", ())]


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
