"""Random access to a finished dataset, without TensorFlow."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, RangeError
from tfshards._base.words import counted, without_secrets
from tfshards._format import documents, taking
from tfshards._format.columns import rows_of
from tfshards._format.field_index import FieldIndex
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.schema import Schema, describe
from tfshards._format.selection import Selectable, Selection, resolved
from tfshards._format.stored import Stored
from tfshards._format.where import Where
from tfshards._storage import storage


class Dataset(Selectable):
    """Gives random access to a dataset's records, tokens and documents.

    `tfshards.open` returns one. It holds no open file, so it can be shared between threads and sent
    to other processes. You can also pass it wherever tfshards wants the path of a dataset.

    Args:
        path: The dataset's folder, or its URL.
        version: The version to open. By default it is the latest.

    Attributes:
        path: The dataset's folder.
        version: 1 after the first write, and one more after each append.
        schema: The `Field` of each feature, by name.
        index_fields: The fields that `counts` and `where` can look in.
        class_names: For each field whose numbers stand for classes, the names of the classes.
    """

    def __init__(self, path: storage.PathLike | Stored, *, version: int | None = None) -> None:
        self._stored = path if isinstance(path, Stored) else Stored(path, version)
        self.version = self._stored.version
        self.path, self._manifest = self._stored.path, self._stored.manifest
        self.schema: Schema = self._manifest.schema
        self.index_fields = list(self._manifest.index_fields)
        self.class_names = dict(self._manifest.class_names)
        self._field_index = FieldIndex(self._stored)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        records = counted(len(self), "record" if len(self) == self._stored.num_records else "row")
        version = f" at version {self.version}" if self._stored.is_pinned else ""
        name = f"{without_secrets(self.path)!r}{version}"
        return f"<tfshards.Dataset {name}: {records} of {describe(self.schema)}>"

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
            order = 1 if numbers.step > 0 else -1
            rows = taking.each_row(self._stored, np.array(numbers[::order], int), self.schema)
            return list(rows)[::order]
        number = self._position("record", number, len(self))
        return next(self._rows(number, number + 1))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._rows(0, len(self))

    def take(
        self, numbers: Iterable[int], fields: str | Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Returns what `data[number]` gives for many numbers, as one batch, and far more quickly.

        The batch is like those of the numpy reader: strings are `bytes`, and a field with a free
        axis is a vector of arrays. For the documents of a token dataset, use `documents`.

        Args:
            numbers: The rows' numbers, in the order that you want. They may repeat, and a negative
                one counts from the end. An array of any shape gives the batch its first axes.
            fields: The fields to give. By default it is all of them.
        """
        noun = "row" if self._manifest.kind == "rows" else "record"
        wanted = self._listed(numbers, noun, len(self), is_flat=False)
        schema = taking.fields_of(self._stored, self.schema, fields)
        return taking.take(self._stored, wanted, schema)

    def counts(self, field: str) -> dict[Any, int]:
        """Returns how many rows have each value of an indexed field, in order of value.

        Args:
            field: The name of one of the `index_fields`.
        """
        return self._field_index.counts(field)

    def where(self, field: str, value: Any) -> Selection:
        """Returns the rows that have a given value in an indexed field, in stored order.

        Args:
            field: The name of one of the `index_fields`.
            value: The value to look for.
        """
        matches = self._field_index.find(field, value)
        found = Selection(self._stored, matches, str(Where.of(self._stored, field, value)))
        found.field, found.value = field, value
        return found

    @property
    def num_tokens(self) -> int:
        """The number of tokens in a token dataset, including the padding of any packs."""
        self._check_has_tokens()
        return self._stored.num_tokens

    @property
    def num_documents(self) -> int:
        """The number of documents in a token dataset."""
        self._check_has_tokens()
        return int(self._stored.document_splits[-1])

    def tokens(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a range of the ids of the whole token stream, as int32.

        Args:
            start: The position of the first token.
            stop: The position after the last token. By default it is the end of the stream.
        """
        self._check_has_tokens()
        return documents.ids_between(self._stored, start, stop)

    def document(self, number: int) -> np.ndarray:
        """Returns the ids of one document, with its BOS and EOS.

        Args:
            number: The document's number, from 0. A negative number counts from the end.
        """
        return self.documents([self._position("document", number, self.num_documents)])[0]

    def document_range(self, number: int) -> tuple[int, int]:
        """Returns where a document starts and stops in the token stream.

        Args:
            number: The document's number, from 0. A negative number counts from the end.
        """
        number = self._position("document", number, self.num_documents)
        start, stop = documents.starts_of(self._stored, np.array([number, number + 1])).tolist()
        if self._manifest.is_packed:
            stop -= int((documents.read_tokens(self._stored, start, stop).marks == PADDING).sum())
        return start, stop

    def loss_mask(self, number: int) -> np.ndarray:
        """Returns a bool for each id of a document, which says whether that id is a target.

        In a dataset that has no loss mask, every id is a target.

        Args:
            number: The document's number, from 0. A negative number counts from the end.
        """
        start, stop = self.document_range(number)
        if start == stop:
            return np.zeros(0, bool)
        return documents.read_tokens(self._stored, start, stop).marks == TARGET

    def document_at(self, token: int) -> int:
        """Returns the number of the document that holds a position of the token stream.

        The padding of a pack counts as part of the document before it.

        Args:
            token: The position, from 0. A negative position counts from the end.
        """
        token = self._position("token", token, self.num_tokens)
        number = documents.read_tokens(self._stored, token, token + 1).first_document
        if number < 0:
            raise RangeError(f"{self.path} records no document that holds token {token:,}.")
        return number

    def origin(self, number: int) -> dict[str, Any]:
        """Returns the `file` and `row` that a document or a row came from, and any kept fields.

        `row` counts the file's lines or rows from 1. For a document that came from an iterable,
        `file` is None.

        Args:
            number: The document's or the row's number, from 0. A negative one counts from the end.
        """
        return self.origins([self._position(self._stored.noun, number, self._stored.count)])[0]

    def _rows(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        for columns in self._stored.rows(start, stop, self.schema):
            yield from rows_of(columns, self.schema)

    def _check_has_tokens(self) -> None:
        if self._manifest.token_key is None:
            raise OptionError(f"{self.path} holds rows, so it has no tokens or documents.")

    def _position(self, what: str, number: int, count: int) -> int:
        number = operator.index(number)
        if not -count <= number < count:
            raise RangeError(f"{self.path} has {count:,} {what}s; asked for number {number:,}.")
        return number % count


def open(path: storage.PathLike | Selection, *, version: int | None = None) -> Any:
    """Opens a dataset for random access, or a saved selection. No shard is read now.

    Args:
        path: The folder, or its URL.
        version: Open the dataset as it was at this version: 1 after the first write, and one more
            after each append. The result then stands for that version wherever you pass it.

    Returns:
        A `Dataset`, or a `Selection`.
    """
    found = resolved(path, version)
    return Dataset(found) if isinstance(found, Stored) else found
