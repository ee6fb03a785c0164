"""Other people's TFRecord files: their compression, their records and their schema."""

import dataclasses
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tfshards._base.errors import DatasetError, InputError
from tfshards._format import framing, storage
from tfshards._format.columns import Ragged
from tfshards._format.decode import Feature, decode_values, parse_features
from tfshards._format.manifest import MAX_TOKEN_ID, STARTS_KEY
from tfshards._format.marks import TARGETS_KEY
from tfshards._format.schema import Field, Schema

_DTYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}
_CONTINUATIONS = bytes(range(128, 256))
_BATCH_BYTES = 1 << 20
_BATCH_RECORDS = 1 << 12


def compression_of(url: str) -> str | None:
    """Returns "", "GZIP" or "ZLIB", as TensorFlow names them, or None if it is no TFRecord file."""
    start = storage.read(url, 0, framing.HEADER_BYTES)
    # A valid header comes first: a record's length can look like either magic number.
    if not start or framing.record_length(start) is not None:
        return ""
    if start.startswith(b"\x1f\x8b"):
        return "GZIP"
    try:
        # Text can begin with zlib's two magic bytes, so what they lead to must be a record.
        header = zlib.decompressobj().decompress(storage.read(url, 0, 1024), framing.HEADER_BYTES)
    except zlib.error:
        return None
    is_empty = not header and start.startswith(b"x") and len(start) == 8
    return "ZLIB" if is_empty or framing.record_length(header) is not None else None


class _Inflater(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._zlib = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._zlib.eof:
            compressed = self._zlib.unconsumed_tail or self._file.read(1 << 16)
            if data := self._zlib.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed:
                raise EOFError("the compressed stream ends early")
        return 0


def payloads(url: str, compression: str) -> Iterator[memoryview]:
    """Yields a file's checked records."""
    with storage.reporting(url), storage.open_file(url) as raw:
        file: Any = raw
        if compression:
            file = (
                gzip.GzipFile(fileobj=raw)
                if compression == "GZIP"
                else io.BufferedReader(_Inflater(raw))
            )
        try:
            yield from framing.scan(file, url)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{url} is not a whole {compression} file: {error}.") from None
        except DatasetError as error:
            raise InputError(str(error)) from None


def in_batches(records: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record)
        if size >= _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def parse_all(records: Sequence[memoryview], url: str) -> list[dict[str, Feature]]:
    try:
        return [parse_features(record, url) for record in records]
    except DatasetError as error:
        raise InputError(str(error)) from None


def token_ids(records: Sequence[dict[str, Feature]], key: str, url: str) -> Ragged:
    """Decodes the ids of records that are said to be a token stream."""
    for record in records:
        if TARGETS_KEY in record:
            raise InputError(
                f"{url} is a shard of a dataset with a loss mask, which would be lost. Name the "
                "dataset's folder instead."
            )
        if key not in record or record[key][0] not in ("int64_list", None):
            found = ", ".join(f"{name} ({kind})" for name, (kind, _) in sorted(record.items()))
            raise InputError(
                f'{url}: a record has no int64 feature "{key}" (found: {found}). Check --token_key.'
            )
    ids = _integers(records, key, url)
    check_ids(ids.values, key, url)
    return ids


def numbers_of(feature: Feature) -> list[Any]:
    field = Field(_DTYPES[str(feature[0])], (-1,))
    return decode_values([feature], field).values.tolist()


def document_starts(records: Sequence[dict[str, Feature]], url: str) -> Ragged:
    """Only shards that tfshards wrote have any."""
    return _integers(records, STARTS_KEY, url)


def _integers(records: Sequence[dict[str, Feature]], key: str, url: str) -> Ragged:
    try:
        return decode_values(
            [record.get(key, (None, [])) for record in records], Field("int64", (-1,))
        )
    except ValueError as error:
        raise InputError(f'{url}: feature "{key}" is damaged: {error}.') from None


def check_ids(ids: np.ndarray, key: str, url: str) -> None:
    for extreme in (int(ids.min(initial=0)), int(ids.max(initial=0))):
        if not 0 <= extreme <= MAX_TOKEN_ID:
            raise InputError(f'{url}: feature "{key}" holds {extreme}, which is no token id.')


@dataclasses.dataclass
class Survey:
    """What some records hold. It is small, and survives JSON.

    Attributes:
        records: How many were seen.
        features: For each name: its kind, the records that have values for it, the fewest and most
            values that they have, and a file that has it.
    """

    records: int = 0
    features: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def see(self, records: Sequence[dict[str, Feature]], url: str) -> None:
        self.records += len(records)
        for record in records:
            for name, (kind, runs) in record.items():
                if kind is not None:
                    count = _count(kind, runs)
                    self._add(name, kind, 1, count, count, url)

    def merge(self, other: "Survey") -> None:
        self.records += other.records
        for name, facts in other.features.items():
            self._add(name, *facts)

    def _add(self, name: str, kind: str, records: int, fewest: int, most: int, url: str) -> None:
        if not name or not name.isprintable():
            raise InputError(f"{url} has a feature called {name!r}. A name must be printable text.")
        known = self.features.setdefault(name, [kind, 0, fewest, most, url])
        if known[0] != kind:
            raise InputError(f'Feature "{name}" is {known[0]} in {known[4]}, but {kind} in {url}.')
        known[1:4] = known[1] + records, min(known[2], fewest), max(known[3], most)

    def schema(self) -> Schema:
        """A feature has a fixed shape if every record has the same number of values."""
        schema = {}
        for name, (kind, records, fewest, most, _) in sorted(self.features.items()):
            is_fixed = records == self.records and 0 < fewest == most
            shape = (-1,) if not is_fixed else () if most == 1 else (most,)
            schema[name] = Field(_DTYPES[kind], shape)
        return schema


def _count(kind: str, runs: list[memoryview]) -> int:
    if kind == "bytes_list":
        return len(runs)
    if kind == "float_list":
        return sum(map(len, runs)) // 4
    if len(runs) == 1 and len(runs[0]) > 1024:
        return int(np.count_nonzero(np.frombuffer(runs[0], np.uint8) < 128))
    return len(b"".join(runs).translate(None, _CONTINUATIONS))
