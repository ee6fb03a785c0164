"""Writing one shard, with the checksum and index that describe it."""

import collections
from typing import BinaryIO

import numpy as np

from tfshards._format import framing, index
from tfshards._format.manifest import Shard
from tfshards._storage.storage import Buffer


def checksum_text(crc: int) -> str:
    return f"{crc:08x}"


class SummingFile:
    """Passes writes on to a file, and keeps their size and checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._crc = file, 0
        self.size = 0

    def write(self, data: Buffer) -> None:
        self._file.write(data)
        self._crc = framing.crc32c(data, self._crc)
        self.size += len(data)

    @property
    def checksum(self) -> str:
        return checksum_text(self._crc)


class ShardWriter:
    """Appends records to an open file. `index_width` is 1 for rows and 3 for tokens."""

    def __init__(self, file: BinaryIO, index_width: int) -> None:
        self._file = SummingFile(file)
        self.marked = collections.Counter[str]()  # The shard's counts of `targets` and `padding`.
        self._counts = [np.empty((0, index_width), np.int64)]

    def write(self, records: framing.Records, *counts: np.ndarray) -> None:
        """Appends records. For tokens, `counts` are each record's tokens and document starts."""
        self._file.write(records.data)
        self._counts.append(np.column_stack([records.sizes, *counts]))

    def finish(self, name: str, index_name: str) -> tuple[Shard, Buffer]:
        """Returns the shard's manifest entry and the content of its index."""
        counts = np.concatenate(self._counts)
        size, *totals = counts.sum(axis=0).tolist()
        checksum = self._file.checksum
        shard = Shard(name, size, checksum, index_name, len(counts), *totals, **self.marked)
        return shard, index.encode(counts)
