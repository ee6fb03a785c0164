"""Side data, which goes with a document beside its ids: its origin and any kept fields."""

import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._format.columns import Ragged, slice_rows, splits_of, take_rows
from tfshards._storage.storage import Buffer

_HEAD = struct.Struct("<QQ")  # The number of documents, and the size of the names in bytes.
_ONE = struct.Struct("<qI")  # One document's row, and the size of its file's name in bytes.
_ENTRY_BYTES = 16


class Sides(NamedTuple):
    """The side data of some documents, in columns.

    Attributes:
        names: The names of the documents' files. Documents from an iterable have the empty name.
        files: Each document's index into `names`.
        rows: Each document's line or row, from 1, or 0 if it has no origin. A task that begins
            inside a file cannot know the line numbers, so it counts -1, -2 and so on from its own
            first line. `counted_from` corrects those.
        kept: Each document's kept fields as a JSON object, or no bytes if it has none.
    """

    names: Sequence[str]
    files: np.ndarray
    rows: np.ndarray
    kept: Ragged

    @classmethod
    def of(cls, name: str, rows: Any, kept: Sequence[bytes] = ()) -> "Sides":
        """Describes documents of one file."""
        rows = np.asarray(rows, np.int64)
        return cls([name], np.zeros(len(rows), np.int32), rows, _joined(kept, len(rows)))

    @classmethod
    def unknown(cls, count: int) -> "Sides":
        return cls.of("", np.zeros(count, np.int64))

    @classmethod
    def listed(cls, names: Sequence[str], rows: Any, kept: Sequence[Buffer]) -> "Sides":
        """Describes documents of any files, given the name of each document's file."""
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        files = np.fromiter(map(numbers.__getitem__, names), np.int32, len(names))
        return cls(list(numbers), files, np.asarray(rows, np.int64), _joined(kept, len(names)))

    @classmethod
    def joined(cls, parts: Sequence["Sides"]) -> "Sides":
        if len(parts) < 2:
            return parts[0] if parts else cls.unknown(0)
        names = dict.fromkeys(name for part in parts for name in part.names)
        numbers = {name: number for number, name in enumerate(names)}
        files = [np.array([numbers[n] for n in p.names], np.int32)[p.files] for p in parts]
        sizes = np.concatenate([np.diff(part.kept.splits) for part in parts])
        kept = Ragged(np.concatenate([part.kept.values for part in parts]), splits_of(sizes))
        rows = np.concatenate([part.rows for part in parts])
        return cls(list(names), np.concatenate(files), rows, kept)

    @property
    def size(self) -> int:
        return len(self.rows)

    def between(self, start: int, stop: int) -> "Sides":
        kept: Any = slice_rows(self.kept, start, stop)
        return Sides(self.names, self.files[start:stop], self.rows[start:stop], kept)

    def only(self, is_taken: Any) -> "Sides":
        return self if len(taken := np.flatnonzero(is_taken)) == self.size else self.at(taken)

    def at(self, taken: np.ndarray) -> "Sides":
        kept: Any = take_rows(self.kept, taken)
        return Sides(self.names, self.files[taken], self.rows[taken], kept)

    def counted_from(self, first_row: int) -> "Sides":
        """Replaces a task's negative row numbers, given the true number of its row -1."""
        return self._replace(rows=np.where(self.rows < 0, first_row - 1 - self.rows, self.rows))

    def fields(self, index: int) -> dict[str, Any]:
        values, splits = self.kept
        content = values[splits[index] : splits[index + 1]].tobytes()
        return json.loads(content) if content else {}

    def to_bytes(self) -> bytes:
        """Serializes them. The same documents give the same bytes, however they were batched."""
        used, firsts, files = np.unique(self.files, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        names = json.dumps([self.names[number] for number in used[order].tolist()]).encode()
        columns = (
            np.argsort(order)[files].astype("<i4"),
            np.diff(self.rows, prepend=0).astype("<i8"),  # Differences compress far better.
            np.diff(self.kept.splits).astype("<u4"),
            self.kept.values,
        )
        return b"".join([_HEAD.pack(self.size, len(names)), names, *(c.tobytes() for c in columns)])

    @classmethod
    def from_bytes(cls, data: Buffer) -> "Sides":
        count, size = _HEAD.unpack_from(data)
        names, start = json.loads(bytes(data[_HEAD.size : _HEAD.size + size])), _HEAD.size + size
        files, steps, sizes = (
            np.frombuffer(data, dtype, count, start + count * before)
            for dtype, before in [("<i4", 0), ("<i8", 4), ("<u4", 12)]
        )
        values = np.frombuffer(data, np.uint8)[start + count * _ENTRY_BYTES :]
        return cls(names, files, np.cumsum(steps), Ragged(values, splits_of(sizes)))

    def each_as_bytes(self) -> list[bytes]:
        """Serializes each document separately, so that a shuffle can move each on its own."""
        names = [name.encode(errors="surrogatepass") for name in self.names]
        kept = self.kept.values.tobytes()
        bounds = itertools.pairwise(self.kept.splits.tolist())
        return [
            _ONE.pack(row, len(names[file])) + names[file] + kept[start:stop]
            for file, row, (start, stop) in zip(
                self.files.tolist(), self.rows.tolist(), bounds, strict=True
            )
        ]

    @classmethod
    def from_each(cls, documents: Sequence[bytes]) -> "Sides":
        heads = list(map(_ONE.unpack_from, documents))
        ends = [(each, _ONE.size + size) for each, (_, size) in zip(documents, heads, strict=True)]
        names = [each[_ONE.size : end].decode(errors="surrogatepass") for each, end in ends]
        return cls.listed(names, [row for row, _ in heads], [each[end:] for each, end in ends])


def _joined(kept: Sequence[Buffer], count: int) -> Ragged:
    splits = splits_of(list(map(len, kept))) if kept else np.zeros(count + 1, np.int64)
    return Ragged(np.frombuffer(b"".join(kept), np.uint8), splits)
