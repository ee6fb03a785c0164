"""Building the index of fields.

The step that writes a shard also writes **notes** to a temporary file: which of the shard's rows
have which value. One last step merges the notes with SQLite's own sort, which needs little memory.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tfshards._base.errors import StorageError
from tfshards._build.workspace import PARTS, Workspace
from tfshards._format import framing
from tfshards._format.columns import splits_of
from tfshards._format.decode import decode_values
from tfshards._format.encode import scalar_spans
from tfshards._format.field_index import CHUNK_ROWS, TABLES, to_key
from tfshards._format.framing import Records
from tfshards._format.schema import STRINGS, Field, Schema
from tfshards._storage import storage

_NOTED_BYTES = 1 << 25  # Notes are written out once they take about this much memory.
_ROW_OVERHEAD = 128


@contextlib.contextmanager
def noting(
    workspace: Workspace, shard: int, schema: Schema, names: Sequence[str]
) -> Iterator[Callable[[Records], None]]:
    """Yields a function that takes the notes. Call it with all the shard's records, in order."""
    if not names:
        yield lambda _: None
        return
    # The file is synced, because a rerun that finds the shard's receipt relies on it.
    with storage.create(_notes_url(workspace, shard)) as file:
        notes = _Notes(file, schema, names)
        yield notes.add
        notes.flush()


def _notes_url(workspace: Workspace, shard: int) -> str:
    return workspace.part_url(f"values-{shard}")


class _Notes:
    """Groups a shard's rows by value.

    The part is a series of notes, one for each field in turn. A note is four framed records: the
    encoded values, their sizes, how many rows each has, and those rows' numbers in the shard.
    """

    def __init__(self, file: BinaryIO, schema: Schema, names: Sequence[str]) -> None:
        self._file, self._schema = file, schema
        self._groups: dict[str, dict[bytes, list[int]]] = {
            name: collections.defaultdict(list) for name in names
        }
        self._rows = self._held = 0

    def add(self, records: Records) -> None:
        data = memoryview(records.data)
        spans = scalar_spans(records, self._schema, list(self._groups))
        for name, (starts, stops) in spans.items():
            groups = self._groups[name]
            rows = itertools.count(self._rows)
            for row, start, stop in zip(rows, starts.tolist(), stops.tolist(), strict=False):
                groups[data[start:stop].tobytes()].append(row)
            self._held += int((stops - starts).sum()) + len(starts) * _ROW_OVERHEAD
        self._rows += len(records.sizes)
        if self._held > _NOTED_BYTES:
            self.flush()

    def flush(self) -> None:
        for groups in self._groups.values():
            rows = groups.values()
            tables = map(len, groups), map(len, rows), itertools.chain.from_iterable(rows)
            note = [b"".join(groups), *(np.fromiter(each, "<i8").tobytes() for each in tables)]
            self._file.write(framing.frame(note).data)
            groups.clear()
        self._held = 0


@dataclasses.dataclass(frozen=True)
class BuildFieldIndex:
    """The step that merges the notes into the index file, and returns its manifest entry.

    Attributes:
        shards: The number of each shard, and the number of its first row.
    """

    fields: list[Field]
    shards: list[tuple[int, int]]
    name: str

    def run(self, workspace: Workspace) -> dict[str, Any]:
        folder = workspace.url(PARTS) if storage.is_local(workspace.out_dir) else None
        with storage.reporting(self.name), tempfile.NamedTemporaryFile(dir=folder) as database:
            try:
                with contextlib.closing(sqlite3.connect(database.name)) as connection:
                    self._fill(connection, workspace)
            except sqlite3.OperationalError as error:
                raise StorageError(
                    f"{self.name}: {error}. It needs room in out_dir and in TMPDIR."
                ) from None
            return workspace.write_file(self.name, functools.partial(shutil.copyfileobj, database))

    def _fill(self, connection: sqlite3.Connection, workspace: Workspace) -> None:
        connection.executescript(
            "PRAGMA page_size = 4096; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; "
            f"{TABLES}"
            "CREATE TEMP TABLE notes (field, value, rows);"
        )
        connection.executemany("INSERT INTO notes VALUES (?, ?, ?)", self._notes(workspace))
        notes = connection.execute("SELECT * FROM notes ORDER BY field, value, rowid")
        connection.executemany("INSERT INTO counts VALUES (?, ?, ?, ?)", _merged(notes, connection))
        connection.commit()

    def _notes(self, workspace: Workspace) -> Iterator[tuple[int, Any, bytes]]:
        for shard, first in self.shards:
            url = _notes_url(workspace, shard)
            with storage.reporting(url), storage.open_file(url) as file:
                notes = zip(*[framing.scan(file, url)] * 4, strict=True)
                for (number, field), note in zip(itertools.cycle(enumerate(self.fields)), notes):
                    sizes, counts, rows = (np.frombuffer(each, "<i8") for each in note[1:])
                    keys = _keys(_pieces(note[0].tobytes(), sizes), field)
                    lists = _pieces((rows + first).tobytes(), counts * 8)
                    yield from zip(itertools.repeat(number), keys, lists)


def _pieces(data: bytes, sizes: np.ndarray) -> list[Any]:
    return [data[start:stop] for start, stop in itertools.pairwise(splits_of(sizes).tolist())]


def _keys(encoded: list[Any], field: Field) -> list[Any]:
    if field.dtype in STRINGS:
        return encoded
    values = decode_values([(None, [each]) for each in encoded], field).values
    return list(map(to_key, (values.astype(float) if "float" in field.dtype else values).tolist()))


def _merged(notes: Any, connection: sqlite3.Connection) -> Iterator[tuple[int, Any, int, int]]:
    """Yields the rows of `counts`, and meanwhile fills `chunks`."""
    waiting, size, total, done = bytearray(), 8 * CHUNK_ROWS, 0, 0
    insert = "INSERT INTO chunks VALUES (?, ?)"
    for (field, value), group in itertools.groupby(notes, lambda note: note[:2]):
        first = total
        for _, _, rows in group:
            waiting += rows
            total += len(rows) // 8
            while len(waiting) >= size:
                connection.execute(insert, (done, waiting[:size]))
                del waiting[:size]
                done += 1
        yield field, value, total - first, first
    connection.execute(insert, (done, waiting))
