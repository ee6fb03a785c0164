"""Reads TFRecord files that other programs wrote, compressed or not."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tfshards._base.errors import DatasetError, InputError
from tfshards._format import framing
from tfshards._format.columns import Ragged
from tfshards._format.decode import Feature, decode_values, parse_features
from tfshards._format.features import DTYPES
from tfshards._format.manifest import MAX_TOKEN_ID, STARTS_KEY
from tfshards._format.marks import TARGETS_KEY
from tfshards._format.schema import Field
from tfshards._storage import storage

_BATCH_BYTES = 1 << 20
_BATCH_RECORDS = 1 << 12


def compression_of(url: str) -> str | None:
    """Returns "", "GZIP" or "ZLIB", as TensorFlow names them, or None if it is no TFRecord file."""
    start = storage.read(url, 0, framing.HEADER_BYTES)
    # The header is tested first, since a record's length can look like GZIP's or zlib's magic.
    if not start or framing.record_length(start) is not None:
        return ""
    if start.startswith(b"\x1f\x8b"):
        return "GZIP"
    try:
        # Text can begin with zlib's two magic bytes, so the inflated bytes must also be a header.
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
        if compression == "GZIP":
            file = gzip.GzipFile(fileobj=raw)
        elif compression:
            file = io.BufferedReader(_Inflater(raw))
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
    field = Field(DTYPES[str(feature[0])], (-1,))
    return decode_values([feature], field).values.tolist()


def document_starts(records: Sequence[dict[str, Feature]], url: str) -> Ragged:
    """Returns where documents start in each record. Only shards from tfshards record that."""
    return _integers(records, STARTS_KEY, url)


def _integers(records: Sequence[dict[str, Feature]], key: str, url: str) -> Ragged:
    features = [record.get(key, (None, [])) for record in records]
    try:
        return decode_values(features, Field("int64", (-1,)))
    except ValueError as error:
        raise InputError(f'{url}: feature "{key}" is damaged: {error}.') from None


def check_ids(ids: np.ndarray, key: str, url: str) -> None:
    for extreme in (int(ids.min(initial=0)), int(ids.max(initial=0))):
        if not 0 <= extreme <= MAX_TOKEN_ID:
            raise InputError(f'{url}: feature "{key}" holds {extreme}, which is no token id.')
