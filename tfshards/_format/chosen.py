"""A selection, read as its copy would be."""

import functools
from collections.abc import Iterator

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._format import documents, framing
from tfshards._format.choice import Choice
from tfshards._format.columns import Columns, count_rows, splits_of, take_rows
from tfshards._format.encode import encode_records
from tfshards._format.manifest import RECORD_TOKENS, SHARD_TOKENS, Manifest
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Field, Schema
from tfshards._format.stored import Stored
from tfshards._storage import storage

_BATCH_RECORDS = 128
_BATCH_BYTES = 1 << 22
_NEAR_BYTES = 1 << 16  # Reading through a gap of this size is cheaper than another read.
_NEAR_RECORDS = 200  # On a disk, checking more records than these costs more than another read.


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
        for clusters in self._batches(start, stop):
            found = storage.for_each(self._payloads, clusters, self.path)
            payloads = [payload for each in found for payload in each]
            yield framing.frame(payloads), payloads, self.path

    def rows(self, start: int, stop: int, schema: Schema) -> Iterator[Columns]:
        if self.choice.tokens:
            for first in range(start, stop, _BATCH_RECORDS):
                columns = self._token_records(first, min(first + _BATCH_RECORDS, stop))
                yield {name: columns[name] for name in schema}
        elif self.manifest.adopted:
            for clusters in self._batches(start, stop):
                yield from (each for cluster in clusters for each in self._taken(cluster, schema))
        else:
            yield from super().rows(start, stop, schema)

    def _token_records(self, start: int, stop: int) -> Columns:
        low, high = start * RECORD_TOKENS, min(stop * RECORD_TOKENS, self.num_tokens)
        # Only the token before them shows whether their first one starts a document.
        lead = min(low, 1)
        found = documents.read_tokens(self, low - lead, high)
        ids, starts, marks = found.ids[lead:], found.starts[lead:] - lead, found.marks[lead:]
        return documents.as_records(ids, starts, marks, RECORD_TOKENS, self.record_schema)

    def _batches(self, start: int, stop: int) -> Iterator[list[Ranges]]:
        """Divides some rows into batches, and each batch into what is read at once."""
        size = max(self._whole.record_bytes // self.manifest.samples_per_record, 1)
        step, near = max(_BATCH_BYTES // size, 1), _NEAR_BYTES // size
        if storage.is_local(self.path):
            near = min(near, _NEAR_RECORDS * self.manifest.samples_per_record)
        for first in range(start, stop, step):
            yield self.choice.numbers.part(first, min(first + step, stop)).clusters(near, step)

    def _payloads(self, cluster: Ranges) -> list[memoryview]:
        found = [each for _, batch, _ in self._whole.records(*cluster.span) for each in batch]
        # Copies let go of the records in the gaps.
        return [memoryview(bytes(found[n])) for n in np.flatnonzero(cluster.flags).tolist()]

    def _taken(self, cluster: Ranges, schema: Schema) -> Iterator[Columns]:
        flags, done = cluster.flags, 0
        for columns in self._whole.rows(*cluster.span, schema):
            own = np.flatnonzero(flags[done : (done := done + count_rows(columns))])
            if len(own):
                yield {name: take_rows(column, own) for name, column in columns.items()}
