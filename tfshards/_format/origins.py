"""Where records came from: the file and the row of each, and any fields that were kept with it."""

import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._format.columns import Ragged, slice_rows, splits_of, take_rows
from tfshards._storage.storage import Buffer

_HEAD = struct.Struct("<QQ")  # The number of documents, and the size of the names in bytes.
_ENTRY_BYTES = 16
# Among the kept fields, a hash of a conversation's first question, which decides its split.
QUESTION = "_question"


class Origins(NamedTuple):
    """The origins of some documents or rows, in columns.

    Attributes:
        names: The names of the documents' files. Documents from an iterable have the empty name.
        files: Each document's index into `names`.
        rows: Each document's line or row, from 1, or 0 if it has no origin.
        kept: Each document's kept fields as a JSON object, or no bytes if it has none.
    """

    names: Sequence[str]
    files: np.ndarray
    rows: np.ndarray
    kept: Ragged

    @classmethod
    def of(cls, name: str, rows: Any) -> "Origins":
        """Describes documents of one file."""
        if type(rows) is range:
            rows = np.arange(rows.start, rows.stop)
        rows = np.asarray(rows, np.int64)
        return cls([name], np.zeros(len(rows), np.int32), rows, _joined((), len(rows)))

    @classmethod
    def unknown(cls, count: int) -> "Origins":
        return cls.of("", np.zeros(count, np.int64))

    @classmethod
    def listed(cls, names: Sequence[str], rows: Any, kept: Sequence[Buffer]) -> "Origins":
        """Describes documents of any files, given the name of each document's file."""
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        files = np.fromiter(map(numbers.__getitem__, names), np.int32, len(names))
        return cls(list(numbers), files, np.asarray(rows, np.int64), _joined(kept, len(names)))

    @classmethod
    def joined(cls, parts: Sequence["Origins"]) -> "Origins":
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

    def between(self, start: int, stop: int) -> "Origins":
        kept: Any = slice_rows(self.kept, start, stop)
        return Origins(self.names, self.files[start:stop], self.rows[start:stop], kept)

    def only(self, is_taken: Any) -> "Origins":
        return self if len(taken := np.flatnonzero(is_taken)) == self.size else self.at(taken)

    def at(self, taken: np.ndarray) -> "Origins":
        kept: Any = take_rows(self.kept, taken)
        return Origins(self.names, self.files[taken], self.rows[taken], kept)

    def shifted(self, name: str = "", lines: int = 0) -> "Origins":
        """Adds a number of lines to the rows that came from one file."""
        if not lines or name not in self.names:
            return self
        return self._replace(rows=self.rows + lines * (self.files == self.names.index(name)))

    def with_kept(self, kept: Sequence[Buffer]) -> "Origins":
        return self._replace(kept=_joined(kept, self.size))

    def origin(self, index: int) -> dict[str, Any] | None:
        """Returns one origin as users see it, or None if it is not known."""
        if not (row := int(self.rows[index])):
            return None
        return {"file": self.names[self.files[index]] or None, "row": row, **self.fields(index)}

    def fields(self, index: int) -> dict[str, Any]:
        values, splits = self.kept
        content = values[splits[index] : splits[index + 1]].tobytes()
        fields = json.loads(content) if content else {}
        fields.pop(QUESTION, None)
        return fields

    def with_questions(self, hashes: Sequence[str | None]) -> "Origins":
        """Adds `QUESTION` to the kept fields, for each document that has a hash."""
        kept = (self.fields(n) | ({QUESTION: h} if h else {}) for n, h in enumerate(hashes))
        return self.with_kept([json.dumps(each, separators=(",", ":")).encode() for each in kept])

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
    def from_bytes(cls, *pages: Buffer) -> "Origins":
        """Joins what some calls of `to_bytes` gave. Arrays for each small page would be slow."""
        names, counts, shifts, last = list[str](), [], [], b""
        columns: list[list[memoryview]] = [[], [], [], []]
        for page in (memoryview(each) for each in pages):
            count, size = _HEAD.unpack_from(page)
            listed, rest = bytes(page[_HEAD.size :][:size]), page[_HEAD.size + size :]
            if listed != last:
                shift, last = len(names), listed
                names += json.loads(listed)
            counts.append(count)
            shifts.append(shift)
            cuts = 0, 4 * count, 12 * count, _ENTRY_BYTES * count, None
            for column, (start, stop) in zip(columns, itertools.pairwise(cuts), strict=True):
                column.append(rest[start:stop])
        dtypes = "<i4", "<i8", "<u4", "u1"
        files, steps, sizes, values = map(np.frombuffer, map(b"".join, columns), dtypes)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        files = np.array([numbers[n] for n in names], np.int32)[
            files + np.array(shifts, int).repeat(counts)
        ]
        totals = splits_of(steps)  # Each page's steps begin at 0.
        rows = totals[1:] - totals[splits_of(counts)[:-1]].repeat(counts)
        return cls(list(numbers), files, rows, Ragged(values, splits_of(sizes)))


def _joined(kept: Sequence[Buffer], count: int) -> Ragged:
    splits = splits_of(list(map(len, kept))) if kept else np.zeros(count + 1, np.int64)
    return Ragged(np.frombuffer(b"".join(kept), np.uint8), splits)
