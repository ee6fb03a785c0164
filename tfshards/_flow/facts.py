"""Batches of a dataset's own documents or rows, of which only what is asked for is read."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, as_names
from tfshards._flow.batch import Absent, Batch, Table
from tfshards._flow.tokens import Tokens
from tfshards._format import documents, layout, origins_file
from tfshards._format.columns import Columns, concatenated, flatten, ranges, splits_of
from tfshards._format.encode import encode_records
from tfshards._format.manifest import Shard
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.nesting import FLAT_VALUES, ColumnType, leaves_of, python_values
from tfshards._format.origins import Origins
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Field, Schema
from tfshards._format.selection import Selection
from tfshards._format.stored import Stored

_BATCH_BYTES, _BATCH_COUNT = 1 << 23, 1 << 14
_STRETCH_TOKENS = 1 << 21
# What a condition sees of every row, and of every document, with its SQL type.
OF_ROWS = {"number": "BIGINT", "file": "VARCHAR", "row": "BIGINT"}
OF_DOCUMENTS = OF_ROWS | {"num_tokens": "BIGINT", "num_targets": "BIGINT"}


@dataclasses.dataclass(frozen=True)
class Facts(Table):
    """Some documents or rows of a dataset.

    Attributes:
        numbers: Their numbers, which ascend.
        row_type: For rows, how their fields nest.
        labels: The part that each one goes to, once a stage has divided them.
        findings: What a stage has found out about the batch, as a table for `Findings`.
    """

    data: Stored
    numbers: np.ndarray
    row_type: ColumnType | None = None
    labels: list[Any] | None = None
    findings: np.ndarray | None = None

    def as_batch(self) -> Batch["Facts"]:
        return Batch(self, Origins.unknown(len(self.numbers)))

    def take(self, indexes: list[int]) -> "Facts":
        return Facts(self.data, self.numbers[indexes], self.row_type)

    def column(self, name: str) -> list[Any]:
        """Returns a field. One that the user stored hides a fact of the same name."""
        if self.row_type:
            if not (kind := self.row_type.members.get(name)):
                return self._fact(name) if name in OF_ROWS else [Absent] * len(self.numbers)
            schema = self.data.manifest.schema
            own = {key: schema[key] for leaf in leaves_of(kind, name) for key in leaf.fields()}
            return python_values(self.stored(own), kind, name, len(self.numbers))
        if name not in OF_DOCUMENTS:
            return [each.get(name, Absent) for each in self.kept]
        facts = self._fact(name)
        if f'"{name}":'.encode() not in self.kept_json:
            return facts
        return [each.get(name, fact) for each, fact in zip(self.kept, facts, strict=True)]

    def _fact(self, name: str) -> list[Any]:
        if name == "number":
            return self.numbers.tolist()
        if name == "file":
            names = np.array([name or None for name in self.origins.names], object)
            return names[self.origins.files].tolist()
        if name == "row":
            return [row or None for row in self.origins.rows.tolist()]
        if name == "num_targets" and self.data.manifest.has_mask:
            return np.diff(splits_of(self.tokens.marks == TARGET)[self.tokens.bounds]).tolist()
        return self.lengths.tolist()

    @functools.cached_property
    def _chosen(self) -> Stored:
        return Selection(self.data, Ranges.of(self.numbers), "")._chosen

    @functools.cached_property
    def origins(self) -> Origins:
        return origins_file.origins_at(self.data, self.numbers)

    @functools.cached_property
    def kept_json(self) -> bytes:
        """The documents' kept fields as one list, which parses several times faster."""
        values, splits = self.origins.kept
        # A comma goes before each object, and "{}" stands for a document with no fields.
        counts = np.where(np.diff(splits), 1, 3)
        added = np.frombuffer(b",{}", np.uint8)[ranges(counts * 0, counts)]
        return b"[%b]" % np.insert(values, np.repeat(splits[:-1], counts), added)[1:].tobytes()

    @functools.cached_property
    def kept(self) -> list[dict[str, Any]]:
        import msgspec  # Imported late, since it would slow down `--help`.

        try:
            return msgspec.json.decode(self.kept_json)
        except (msgspec.DecodeError, UnicodeError):  # It takes neither NaN nor half a character.
            return json.loads(self.kept_json)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document, without any padding."""
        if self.data.manifest.is_packed:
            return np.diff(self.tokens.bounds)
        bounds = documents.starts_of(
            self.data, np.stack([self.numbers, self.numbers + 1], 1).ravel()
        )
        return bounds[1::2] - bounds[::2]

    @functools.cached_property
    def tokens(self) -> Tokens:
        """The documents, without any padding."""
        return self._unpadded(documents.read_tokens(self._chosen, 0, self._chosen.num_tokens))

    def _unpadded(self, found: documents.TokenRange) -> Tokens:
        if not self.data.manifest.is_packed:
            return Tokens(found.ids, found.starts, found.marks)
        is_real = found.marks != PADDING
        return Tokens(found.ids[is_real], splits_of(is_real)[found.starts], found.marks[is_real])

    def token_ids(self, field: str | None) -> Tokens:
        """Returns all the ids of one of the `token_fields`, with a start for each record."""
        if field is None:
            return self.tokens
        ids, splits = flatten(self.stored({field: self.data.manifest.schema[field]})[field])
        return Tokens(ids, splits[:-1])

    def stretches(self, field: str | None) -> Iterator[Tokens]:
        """Yields `token_ids` in parts of bounded size. A document may go on in the next part."""
        if field is not None:
            yield self.token_ids(field)
            return
        total, begun = self._chosen.num_tokens, 0
        for start in range(0, total, _STRETCH_TOKENS):
            found = documents.read_tokens(self._chosen, start, min(start + _STRETCH_TOKENS, total))
            if found.first_document < begun:
                found = found._replace(starts=found.starts[1:])
            begun += len(found.starts)
            yield self._unpadded(found)

    def contents(self) -> list[memoryview]:
        """Returns each one's ids or values, in a form that does not depend on how it is stored."""
        if self.data.manifest.kind == "tokens":
            view, bounds = self.tokens.ids.astype("<i4", copy=False).data, self.tokens.bounds
        else:
            schema = self.data.manifest.schema
            plain = {name: Field(field.dtype, field.shape) for name, field in schema.items()}
            records = encode_records(self.stored(schema), plain)
            view, bounds = memoryview(records.data), splits_of(records.sizes)
        return [view[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]

    def stored(self, schema: Schema) -> Columns:
        """Returns some fields of the rows, as the dataset stores them."""
        batches = list(self._chosen.rows(0, len(self.numbers), schema))
        return {name: concatenated([each[name] for each in batches]) for name in schema}


def token_fields(data: Stored, field: str | Sequence[str] | None) -> list[str | None]:
    """Returns the fields whose ids to look at, by default all. None stands for a document's own."""
    names = as_names("field", field)
    if data.manifest.kind == "tokens":
        if names:
            raise OptionError(f"--field is for rows, and {data.path} holds documents. Drop it.")
        return [None]
    if not (known := (data.manifest.tokenizer or {}).get("fields")):
        raise OptionError(
            f"{data.path} holds rows with no tokenized field. Import them with --tokenize=COLUMN, "
            "or select them by a condition."
        )
    columns, names = list(map(column_of, known)), [str(column_of(name)) for name in names]
    if unknown := [name for name in names if name not in columns]:
        listed = ", ".join(map(str, columns))
        raise OptionError(f"--field must name tokenized fields ({listed}); got {unknown[0]!r}.")
    return [name for name in known if column_of(name) in names or not names]


def column_of(field: str | None) -> str | None:
    """Returns a token field's name as users know it. One that may be null has a longer name."""
    return field and field.removesuffix(FLAT_VALUES(""))


def hashes(keys: Sequence[Any], salt: str) -> np.ndarray:
    """Returns 64 bits for each key. Those of different salts are independent."""
    salted = hashlib.blake2b(salt.encode() + b"\0", digest_size=8)
    found = bytearray()
    for key in keys:
        (each := salted.copy()).update(key)
        found += each.digest()
    return np.frombuffer(found, "<u8")


def numbers_at_once(data: Stored, shard: Shard) -> int:
    """Returns how many of a shard's documents or rows make a batch."""
    origins = data.manifest.files.get(layout.origins_of(shard.index), {}).get("size", 0)
    count = shard.documents or shard.records * data.manifest.samples_per_record
    # Origins are compressed, and take several times more as objects.
    return min(max(_BATCH_BYTES * count // max(shard.size + 8 * origins, 1), 1), _BATCH_COUNT)
