"""The SQLite file that lists, for each value of an indexed field, the rows that have it.

All row numbers form one long list, ordered by field, value and row. `counts` says where each
value's part of that list lies, so any page of any value is found without a scan.
"""

import bisect
import collections
import contextlib
import functools
import math
import numbers
import shlex
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError, OptionError
from tfshards._format import layout
from tfshards._format.framing import crc32c
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._format.shard import checksum_text
from tfshards._format.stored import REMEDY, Stored
from tfshards._storage import storage

_COPY_BYTES = 1 << 23
CHUNK_ROWS = 500  # Fills one of SQLite's pages.
TABLES = """
CREATE TABLE counts (
    field INTEGER, value, count INTEGER, first INTEGER, PRIMARY KEY (field, value)
) WITHOUT ROWID;
CREATE TABLE chunks (number INTEGER PRIMARY KEY, rows BLOB);
"""
ONLY_ROWS = (
    "Only rows can be indexed. To search the fields that --keep has stored with documents, write "
    "them to a table with `tfshards export --to=parquet`."
)
_NAN = "nan"


def check_index_fields(names: Sequence[str], schema: Schema) -> None:
    for name in names:
        if name not in schema:
            raise OptionError(f'There is no field "{name}" to index (found: {", ".join(schema)}).')
        if schema[name].shape or "complex" in schema[name].dtype:
            raise OptionError(
                f'Field "{name}" is {schema[name]}. Only a single real number, string or bytes '
                "value can be indexed. If it is a table's column with nulls, import it with --fill."
            )


def to_key(value: Any) -> Any:
    """Returns a value as SQLite stores it. It cannot hold NaN or integers from 2**63 up."""
    if isinstance(value, int) and value >= 2**63:
        return value.to_bytes(8, "big")
    return value if value == value else _NAN


def _from_key(key: Any, field: Field) -> Any:
    if field.dtype in STRINGS:
        return key.decode("utf-8", "surrogateescape") if field.dtype == "string" else key
    if isinstance(key, bytes):
        return int.from_bytes(key, "big")
    return bool(key) if field.dtype == "bool" else math.nan if key == _NAN else key


def _key_for(value: Any, name: str, field: Field) -> Any:
    """Returns the key that a row with this value would have, or None if no row can have it."""
    if hasattr(value, "__array__") and np.ndim(value) == 0:
        value = np.asarray(value).item()
    if field.dtype in STRINGS and isinstance(value, str | bytes):
        with contextlib.suppress(UnicodeEncodeError):
            return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        return None
    if field.dtype in STRINGS or not isinstance(value, numbers.Real):
        raise OptionError(f'Field "{name}" is {field}; got the {type(value).__name__} {value!r}.')
    if "float" in field.dtype:
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            rounded = float(np.array(float(value)).astype(numpy_dtype(field.dtype)))
            return to_key(rounded) if math.isinf(rounded) == math.isinf(value) else None
        return None
    whole: Any = value
    return to_key(int(whole)) if -(2**63) <= whole < 2**64 and int(whole) == whole else None


def as_stored_value(value: Any, name: str, field: Field) -> Any:
    """Returns one plain value for all the ways to write it, such as 1 for `np.int8(1)` and 1.0."""
    return None if (key := _key_for(value, name, field)) is None else _from_key(key, field)


class FieldIndex:
    """Queries a dataset's field index, which has one file per write or append.

    With `shards`, it leaves out the files that cover none of them.
    """

    def __init__(self, stored: Stored, shards: range | None = None) -> None:
        self._stored, firsts = stored, stored.manifest.first_shards
        parts = range(len(firsts))
        if shards:
            parts = parts[bisect.bisect(firsts, shards[0]) - 1 : bisect.bisect(firsts, shards[-1])]
        self._files = [_File(stored, layout.field_index(part)) for part in parts]

    def counts(self, name: str, start: int = 0, count: int = -1) -> dict[Any, int]:
        """Returns how many rows have each value, for `count` values from number `start` on."""
        number, field = self._field(name)
        sql = "SELECT value, count FROM counts WHERE field = ? ORDER BY value LIMIT ? OFFSET ?"
        if len(self._files) == 1:
            found = self._files[0].query(sql, number, count, start)
        else:
            stop, totals = None if count < 0 else start + count, collections.Counter[Any]()
            for file in self._files:
                totals.update(dict(file.query(sql, number, -1 if stop is None else stop, 0)))
            found = sorted(totals.items(), key=_in_sqlites_order)[start:stop]
        return {_from_key(key, field): rows for key, rows in found}

    def find(self, name: str, value: Any) -> "Matches":
        number, field = self._field(name)
        sql = "SELECT first, first + count FROM counts WHERE field = ? AND value = ?"
        key = _key_for(value, name, field)
        return Matches([(f, range(*row)) for f in self._files for row in f.query(sql, number, key)])

    def _field(self, name: str) -> tuple[int, Field]:
        manifest = self._stored.manifest
        if manifest.kind == "tokens":
            raise OptionError(f"{self._stored.path} holds tokens. {ONLY_ROWS}")
        if name not in manifest.index_fields:
            check_index_fields([name], manifest.schema)
            raise OptionError(
                f'{self._stored.path} has no index on "{name}" (indexed: '
                f"{', '.join(manifest.index_fields) or 'nothing'}). "
                f"Write it, or reshard it, with --index_fields={shlex.quote(name)}."
            )
        return manifest.index_fields.index(name), manifest.schema[name]


def _in_sqlites_order(item: tuple[Any, int]) -> tuple[int, Any]:
    """SQLite puts numbers first, then text, and then blobs."""
    return 2 if isinstance(item[0], bytes) else 1 if isinstance(item[0], str) else 0, item[0]


class Matches:
    """The rows that have one value. They are one range of the row list in each index file."""

    def __init__(self, ranges: list[tuple["_File", range]]) -> None:
        self._ranges = ranges
        self.count = sum(len(entries) for _, entries in ranges)

    def rows(self, wanted: range) -> np.ndarray:
        """Returns the row numbers of some of the matches."""
        if not wanted:
            return np.zeros(0, np.int64)
        (low, high), parts = sorted((wanted[0], wanted[-1])), []
        for file, entries in self._ranges:
            if own := entries[max(low, 0) : max(high + 1, 0)]:
                parts.append(file.rows(own))
            low, high = low - len(entries), high - len(entries)
        return np.concatenate(parts)[:: wanted.step]


class _File:
    """One SQLite file of the index. It holds no connection between queries."""

    def __init__(self, stored: Stored, name: str) -> None:
        self._stored, self._name, self._url = stored, name, stored.url(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _File, (self._stored, self._name)

    def rows(self, entries: range) -> np.ndarray:
        sql = "SELECT rows FROM chunks WHERE number BETWEEN ? AND ? ORDER BY number"
        chunks = self.query(sql, entries[0] // CHUNK_ROWS, entries[-1] // CHUNK_ROWS)
        rows = np.frombuffer(b"".join(chunk for (chunk,) in chunks), "<i8")
        return rows[entries.start % CHUNK_ROWS :][: len(entries)]

    def query(self, sql: str, *values: Any) -> list[Any]:
        path = Path(self._url if storage.is_local(self._url) else self._copy.name)
        try:
            # `immutable` takes no locks, which network drives and read-only folders may refuse.
            uri = f"{path.as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
                return connection.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise DatasetError(f"{self._url} cannot be read: {error}. {REMEDY}") from None
        finally:
            if storage.is_local(self._url):
                self._stored.check_unchanged()

    @functools.cached_property
    def _copy(self) -> Any:
        """A local copy, since SQLite reads only local files. It is deleted with this object."""
        copy = tempfile.NamedTemporaryFile(prefix="tfshards-")  # noqa: SIM115
        entry, crc = self._stored.manifest.files[self._name], 0
        for start in range(0, entry["size"], _COPY_BYTES):
            stop = min(start + _COPY_BYTES, entry["size"])
            with self._stored.reading(), self._stored.files.fetching(entry["crc32c"]) as read:
                crc = crc32c(data := read(self._url, start, stop), crc)
                if stop == entry["size"] and checksum_text(crc) != entry["crc32c"]:
                    raise DatasetError(f"{self._url} fails its checksum. {REMEDY}")
            with storage.reporting(copy.name):
                copy.write(data)
                copy.flush()
        self._stored.check_unchanged()
        return copy
