"""A selection, read as its copy would be."""

import functools
from collections.abc import Iterator

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._format import documents, fetching, framing, taking
from tfshards._format.choice import Choice
from tfshards._format.columns import Columns, splits_of
from tfshards._format.encode import encode_records
from tfshards._format.manifest import RECORD_TOKENS, SHARD_TOKENS, Manifest
from tfshards._format.schema import Field, Schema
from tfshards._format.stored import Stored

_BATCH_RECORDS = 128
_BATCH_ROWS = 1 << 16


class Chosen(Stored):
    """Some of a dataset's documents or rows, end to end.

    Its counts, and the numbers of its records, tokens and documents, are those of its copy. Its
    manifest and its files are those of the `whole` dataset.
    """

    choice: Choice

    def __init__(self, data: Stored, choice: Choice) -> None:
        has_grown, count = len(data.manifest.shards) > choice.shards, choice.numbers.count
        whole = data.first_version_with(choice.shards) if has_grown else data
        vars(self).update(vars(whole))
        self._whole, self.choice, self.record_splits = whole, choice, splits_of([count])
        share = count / max(whole.count, 1)
        if choice.tokens:
            self.num_tokens, self.document_splits = choice.tokens.count, splits_of([count])
            shards = np.append(np.arange(0, self.num_tokens, SHARD_TOKENS), self.num_tokens)
            self.record_splits = -(-shards // RECORD_TOKENS)
            share = self.num_tokens / max(whole.num_tokens, 1)
        self.num_rows = self.num_records = int(self.record_splits[-1])
        self.size = int(np.ceil(whole.size * share))
        self.record_bytes = self.size // max(self.num_records, 1)

    @property
    def whole(self) -> Stored:
        return self._whole

    @property
    def name(self) -> str:
        return f"{self.path} where {self.choice.description}"

    def numbers_at(self, indexes: np.ndarray) -> np.ndarray:
        return self.choice.numbers.at(indexes)

    def check_has_copy(self) -> None:
        if self.manifest.is_packed:
            raise OptionError(
                f"{self.name} is a selection of packed documents, which would leave holes in the "
                "packs. Run `tfshards pack` on it, or have a plan exclude the other documents."
            )

    def before(self, record: int) -> tuple[int, int]:
        if not (token := record * RECORD_TOKENS):
            return 0, 0
        return token, documents.read_tokens(self, token - 1, token).first_document + 1

    @functools.cached_property
    def record_schema(self) -> Schema:
        """The fields as `records` stores them."""
        manifest = self.manifest
        if self.choice.tokens:
            fields = manifest.token_fields(str(manifest.token_key))
            return {name: Field(field.dtype, (-1,)) for name, field in fields.items()}
        plain = {name: Field(field.dtype, field.shape) for name, field in manifest.schema.items()}
        return plain if manifest.adopted else manifest.schema

    @property
    def record_manifest(self) -> Manifest:
        """What a reader needs in order to parse `records`."""
        return Manifest("rows", self.record_schema, [])

    def records(
        self, start: int, stop: int
    ) -> Iterator[tuple[framing.Records, list[memoryview], str]]:
        if self.choice.tokens or self.manifest.adopted:
            for columns in self.rows(start, stop, self.record_schema):
                records = encode_records(columns, self.record_schema)
                yield records, framing.unframe(records.data, self.path, 0), self.path
            return
        for numbers in self._batches(start, stop):
            for payloads, _, name in fetching.fetch(self._whole, numbers):
                yield framing.frame(payloads), [memoryview(each) for each in payloads], name

    def rows(self, start: int, stop: int, schema: Schema) -> Iterator[Columns]:
        if self.choice.tokens:
            for first in range(start, stop, _BATCH_RECORDS):
                columns = self._token_records(first, min(first + _BATCH_RECORDS, stop))
                yield {name: columns[name] for name in schema}
            return
        for numbers in self._batches(start, stop):
            yield from taking.rows_at(self._whole, numbers, schema)

    def _token_records(self, start: int, stop: int) -> Columns:
        low, high = start * RECORD_TOKENS, min(stop * RECORD_TOKENS, self.num_tokens)
        # Only the token before them shows whether their first one starts a document.
        lead = min(low, 1)
        found = documents.read_tokens(self, low - lead, high)
        ids, starts, marks = found.ids[lead:], found.starts[lead:] - lead, found.marks[lead:]
        return documents.as_records(ids, starts, marks, RECORD_TOKENS, self.record_schema)

    def _batches(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for first in range(start, stop, _BATCH_ROWS):
            yield self.choice.numbers.part(first, min(first + _BATCH_ROWS, stop)).rows()
