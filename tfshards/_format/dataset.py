"""Random access to a finished dataset, without TensorFlow."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, RangeError
from tfshards._base.words import counted
from tfshards._format import index, storage
from tfshards._format.columns import flatten, rows_of, splits_of
from tfshards._format.field_index import FieldIndex
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.schema import Schema, describe
from tfshards._format.selection import Selection
from tfshards._format.stored import Stored


class Dataset:
    """A dataset's records, tokens and documents. `tfshards.open` returns one.

    It holds no open file, so it can be shared between threads and sent to other processes. It also
    serves as a path, wherever tfshards wants a dataset.

    Attributes:
        path: The dataset's folder.
        schema: The `Field` of each feature, by name.
        index_fields: The fields that `counts` and `where` can look in.
    """

    _written_afresh = False  # Whether the call that returned this wrote it all, without resuming.

    def __init__(self, path: storage.PathLike) -> None:
        self._stored = Stored(path)
        self.path, self._manifest = self._stored.path, self._stored.manifest
        self.schema: Schema = self._manifest.schema
        self.index_fields = list(self._manifest.index_fields)
        self._field_index = FieldIndex(self._stored)
        shards = self._manifest.shards
        self._token_splits = splits_of([shard.tokens for shard in shards])
        self._document_splits = splits_of([shard.documents for shard in shards])
        self._last_index: tuple[int, np.ndarray] | None = None

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        records = counted(len(self), "record")
        return f"<tfshards.Dataset {self.path!r}: {records} of {describe(self.schema)}>"

    def _repr_html_(self) -> str | None:
        from tfshards import inspect  # The one import that points up: a notebook asks the object.

        return inspect(self)._repr_html_()

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        """The content of `manifest.json`."""
        return self._manifest.to_json()

    @property
    def files(self) -> list[str]:
        """The shards' paths, in order."""
        return [self._stored.url(shard.name) for shard in self._manifest.shards]

    def __len__(self) -> int:
        return self._stored.num_rows

    def __getitem__(self, number: Any) -> Any:
        """Returns a record as a dict of numpy values, or a list of them for a slice."""
        if isinstance(number, slice):
            numbers = range(len(self))[number]
            if numbers.step == 1:
                return list(self._rows(numbers.start, numbers.stop))
            return [self[each] for each in numbers]
        number = self._position("record", number, len(self))
        return next(self._rows(number, number + 1))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._rows(0, len(self))

    def counts(self, field: str) -> dict[Any, int]:
        """Returns how many rows have each value of an indexed field, in order of value."""
        return self._field_index.counts(field)

    def where(self, field: str, value: Any) -> Selection:
        """Returns the rows that have a value in an indexed field, in stored order."""
        return Selection(self._stored, self._field_index, self._field_index.find(field, value))

    @property
    def num_tokens(self) -> int:
        self._token_key()
        return int(self._token_splits[-1])

    @property
    def num_documents(self) -> int:
        self._token_key()
        return int(self._document_splits[-1])

    def tokens(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns ids `start` up to `stop` of the whole stream, as int32."""
        key, total = self._token_key(), self.num_tokens
        start, stop = operator.index(start), total if stop is None else operator.index(stop)
        if not 0 <= start <= stop <= total:
            raise RangeError(f"{self.path} has {total:,} tokens; asked for {start:,} to {stop:,}.")
        ids = np.empty(stop - start, np.int32)
        if start < stop:
            first, position, _ = self._locate(index.TOKENS, start)
            last = self._locate(index.TOKENS, stop - 1)[0]
            for columns in self._stored.rows(first, last + 1, {key: self.schema[key]}):
                values = flatten(columns[key]).values
                wanted = values[max(start - position, 0) : stop - position]
                done = max(position - start, 0)
                ids[done : done + len(wanted)] = wanted
                position += len(values)
        return ids

    def document(self, number: int) -> np.ndarray:
        """Returns the ids of one document, with its BOS and EOS."""
        return self.tokens(*self.document_range(number))

    def document_range(self, number: int) -> tuple[int, int]:
        """Returns where a document starts and stops in the token stream."""
        number = self._position("document", number, self.num_documents)
        return self._document_start(number), self._document_start(number + 1)

    def _document_start(self, number: int) -> int:
        if number == self.num_documents:
            return self.num_tokens
        record, tokens, documents = self._locate(index.DOCUMENTS, number)
        columns = next(self._stored.rows(record, record + 1, {STARTS_KEY: self.schema[STARTS_KEY]}))
        return tokens + int(flatten(columns[STARTS_KEY]).values[number - documents])

    def _locate(self, column: int, number: int) -> tuple[int, int, int]:
        """Finds the record that holds a token or a document's start.

        Returns:
            The records, the tokens and the document starts that precede it in the dataset.
        """
        splits = self._token_splits if column == index.TOKENS else self._document_splits
        shard = int(np.searchsorted(splits, number, "right")) - 1
        last = self._last_index
        if last is None or last[0] != shard:
            entry = self._manifest.shards[shard]
            last = self._last_index = shard, self._stored.entries(entry, 0, entry.records)
        entries = last[1]
        record = int(np.searchsorted(entries[:, column], number - splits[shard], "right")) - 1
        return (
            int(self._stored.record_splits[shard]) + record,
            int(self._token_splits[shard] + entries[record, index.TOKENS]),
            int(self._document_splits[shard] + entries[record, index.DOCUMENTS]),
        )

    def _rows(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        for columns in self._stored.rows(start, stop, self.schema):
            yield from rows_of(columns, self.schema)

    def _token_key(self) -> str:
        if self._manifest.token_key is None:
            raise OptionError(f"{self.path} holds rows, so it has no tokens or documents.")
        return self._manifest.token_key

    def _position(self, what: str, number: int, count: int) -> int:
        number = operator.index(number)
        if not -count <= number < count:
            raise RangeError(f"{self.path} has {count:,} {what}s; asked for number {number:,}.")
        return number % count


def open(path: storage.PathLike) -> Dataset:
    """Opens a dataset for random access. Only its manifest is read now.

    Args:
        path: The dataset's folder, or its URL.
    """
    return Dataset(path)
