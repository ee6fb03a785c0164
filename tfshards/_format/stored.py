"""Reading ranges of a finished dataset, without TensorFlow."""

import bisect
import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, Error, RangeError, StorageError, check_int
from tfshards._format import framing, index, layout
from tfshards._format.columns import Columns, slice_rows, splits_of
from tfshards._format.decode import decode_rows
from tfshards._format.manifest import HEAD_BYTES, MARK, Manifest, Shard, load_manifest
from tfshards._format.schema import Schema
from tfshards._format.verify import size_problems
from tfshards._storage import storage
from tfshards._storage.cache import CachedFiles
from tfshards._storage.outages import GaveUpError

if TYPE_CHECKING:
    from tfshards._format.choice import Choice

_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 23
# How many index entries are in memory at once, when going through a shard.
_INDEX_RECORDS = 1 << 16
_KEPT_ENTRIES = 1 << 18
REMEDY = "Copy the dataset again, or rebuild it."
REPLACED = "was replaced or removed while it was being read. Open it again, or put it back."


class Stored:
    """A dataset's manifest, and its records by number. It holds no open file.

    Read ranges of its files through `files`, which has the disk cache.

    `source` is a path or a `Dataset`. By default, `version` is the one that `source` was opened
    with, or else the latest. `is_pinned` says whether the version was asked for by its number.
    """

    choice: "Choice | None" = None  # Only the subclass `Chosen` has one.

    def __init__(self, source: storage.PathLike, version: int | None = None) -> None:
        self.path = storage.to_url(source)
        self.real_path = storage.real_url(self.path)
        if version is None and (pinned := pinned_by(source)):
            version = pinned.version
        self.is_pinned: bool = version is not None
        self._set_manifest(load_manifest(self.path))
        self.files = CachedFiles(self.manifest.first_checksum, self.manifest.adopted)
        if version is not None:
            self._go_back_to(check_int("version", version, 1))

    def _go_back_to(self, version: int) -> None:
        if version > self.version:
            raise RangeError(
                f"{self.path} is at version {self.version:,}; asked for version {version:,}."
            )
        try:
            self._set_manifest(self.manifest.at(version))
        except ValueError as error:
            url = self.url(layout.MANIFEST)
            raise DatasetError(f"{url} is damaged: {str(error).rstrip('.')}. {REMEDY}") from None

    def _set_manifest(self, manifest: Manifest) -> None:
        self.manifest, shards = manifest, manifest.shards
        self.version: int = manifest.version
        self.record_splits = splits_of([shard.records for shard in shards])
        self.token_splits = splits_of([shard.tokens for shard in shards])
        self.document_splits = splits_of([shard.documents for shard in shards])
        self.num_records, self.num_tokens = int(self.record_splits[-1]), int(self.token_splits[-1])
        self.num_rows = self.num_records * manifest.samples_per_record
        self.size = sum(shard.size for shard in shards)
        self.record_bytes = self.size // max(self.num_records, 1)
        self._indexes: dict[int, np.ndarray] = {}

    @property
    def whole(self) -> "Stored":
        """The dataset that a selection was made from. Any other is its own."""
        return self

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path

    @property
    def noun(self) -> str:
        return "document" if self.manifest.kind == "tokens" else "row"

    @property
    def count(self) -> int:
        """The number of its documents, or of its rows."""
        return int(self.document_splits[-1]) if self.manifest.kind == "tokens" else self.num_rows

    def numbers_at(self, indexes: np.ndarray) -> np.ndarray:
        """Returns the numbers that some of its documents or rows have in the `whole` dataset."""
        return indexes

    def check_has_copy(self) -> None:
        """Refuses a selection that cannot be read or written as a dataset of the same kind."""

    def part(self, shards: range) -> "Stored":
        """Returns some of the shards, as if they were the whole dataset."""
        if len(shards) == len(self.manifest.shards):
            return self
        # `dataclasses.replace` would check the whole manifest again, for each of many parts.
        part, manifest = copy.copy(self), copy.copy(self.manifest)
        vars(manifest)["shards"] = manifest.shards[shards.start : shards.stop]
        part._set_manifest(manifest)
        return part

    def first_version_with(self, shards: int) -> "Stored":
        """Returns the dataset at the first version that has this many shards."""
        earlier = copy.copy(self)
        earlier._go_back_to(bisect.bisect_left(self.manifest.first_shards, shards, 1))
        return earlier

    def is_current(self) -> bool:
        """Whether the manifest's first bytes show that the dataset has not changed or grown."""
        if self.is_pinned or not self.manifest.checksum:
            return False
        return self._head(0, HEAD_BYTES) == self.manifest.head

    def _head(self, start: int, stop: int) -> bytes | None:
        try:
            return storage.read(self.url(layout.MANIFEST), start, stop)
        except GaveUpError:
            raise
        except StorageError:
            return None

    def check_unchanged(self) -> None:
        """Raises an error if the dataset was replaced or removed since it was opened.

        If this passes, everything that was read so far came from this dataset. A writer removes the
        manifest before it replaces any file, and writes the new one last. An append replaces no
        file, and keeps the manifest's bytes at `MARK`.
        """
        url, marks = self.url(layout.MANIFEST), self.manifest.marks
        with self.files.confirming():
            is_same = self._head(MARK.start, MARK.stop) in marks
            # A store that keeps the file compressed cannot send a range of it, so try all of it.
            if not is_same and (storage.read_if_present(url) or b"")[MARK] not in marks:
                raise DatasetError(f"{self.path} {REPLACED}") from None

    def check_fetched(self) -> None:
        """Like `check_unchanged`, but asks the store nothing if all came from the disk cache."""
        if not self.files.confirm_hits():
            self.check_unchanged()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """If a read fails because the dataset was replaced, reports that instead of damage."""
        try:
            yield
        except GaveUpError:
            raise
        except Error:
            self._indexes = {}  # The fault may lie in one of them.
            self.check_unchanged()
            raise

    def url(self, name: str) -> str:
        return storage.resolve(self.path, name)

    @property
    def places(self) -> list[str]:
        """The dataset's folder, and any adopted shards, which may lie in another store."""
        adopted = self.manifest.shards if self.manifest.adopted else ()
        return [self.path, *(self.url(shard.name) for shard in adopted)]

    def check_sizes(self) -> None:
        """Fails now, rather than hours later, if a file is missing or short."""
        if problems := list(size_problems(self.path, self.manifest, self.files.infos).values()):
            more = f" In all, {len(problems):,} files are damaged." if len(problems) > 1 else ""
            raise DatasetError(f"{problems[0]}{more} {REMEDY}")

    def check_readable(self) -> None:
        """Checks the file sizes, and warns of any TFRecord files that were not adopted."""
        self.check_sizes()
        if not self.manifest.adopted:
            return
        listed = {shard.name for shard in self.manifest.shards}
        present = storage.listing_if_allowed(self.path) or ()
        if others := sorted(n for n in present if ".tfrec" in n and n not in listed):
            log.warning(
                f"{self.path} has {len(others):,} TFRecord files that were not adopted, such as "
                f"{others[0]}. They are not read."
            )

    def entries(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        with self.reading(), self.files.fetching(shard.crc32c) as read:
            return index.read(self.url(shard.index), self.manifest.index_width, start, stop, read)

    def before(self, record: int) -> tuple[int, int]:
        """Returns how many tokens and document starts precede a record of a token dataset."""
        number = int(np.searchsorted(self.record_splits, record, "right")) - 1
        first = record - int(self.record_splits[number])
        _, tokens, documents = self.entries(self.manifest.shards[number], first, first)[0].tolist()
        tokens += int(self.token_splits[number])
        documents += int(self.document_splits[number])
        return tokens, documents

    def whole_indexes(self, numbers: list[int]) -> list[np.ndarray]:
        """Returns all the index entries of some shards, and keeps those of the latest shards."""
        kept = self._indexes
        if missing := [number for number in numbers if number not in kept]:
            shards = [self.manifest.shards[number] for number in missing]
            near = self.path if len(shards) > 1 else ""
            found = storage.for_each(lambda each: self.entries(each, 0, each.records), shards, near)
            if sum(map(len, kept.values())) > _KEPT_ENTRIES:
                kept = {number: kept[number] for number in numbers if number in kept}
            self._indexes = kept = kept | dict(zip(missing, found, strict=True))
        return [kept[number] for number in numbers]

    def records(
        self, start: int, stop: int
    ) -> Iterator[tuple[framing.Records, list[memoryview], str]]:
        """Yields checked records in batches: framed, as payloads, and with their file's URL."""
        while start < stop:
            number = int(np.searchsorted(self.record_splits, start, "right")) - 1
            shard, first = self.manifest.shards[number], start - int(self.record_splits[number])
            count = min(stop - start, shard.records - first, _INDEX_RECORDS)
            offsets = self.entries(shard, first, first + count)[:, index.OFFSET]
            size = read_bytes(self.url(shard.name))
            while len(offsets) > 1:
                after = max(int(np.searchsorted(offsets[:-1], offsets[0] + size)), 1)
                data, payloads, url = self.between(shard, offsets[: after + 1])
                self.check_fetched()
                yield framing.Records(bytes(data), np.diff(offsets[: after + 1])), payloads, url
                offsets = offsets[after:]
            start += count

    def between(
        self, shard: Shard, offsets: np.ndarray
    ) -> tuple[storage.Buffer, list[memoryview], str]:
        """Reads the records between some offsets: framed, as payloads, and with their URL."""
        url, start, stop = self.url(shard.name), int(offsets[0]), int(offsets[-1])
        with self.reading(), self.files.fetching(shard.crc32c) as read:
            if not 0 <= start <= stop <= shard.size:
                raise DatasetError(f"{self.url(shard.index)} is not the index of {url}. {REMEDY}")
            data = read(url, start, stop)
            if len(data) < stop - start:
                problem = f"is cut short: it should have {shard.size:,} bytes"
                raise DatasetError(f"{url} {problem}. {REMEDY}")
            payloads = framing.unframe_at(data, url, offsets)
            if len(payloads) != len(offsets) - 1:
                raise DatasetError(
                    f"{url} does not hold the records that its index lists. {REMEDY}"
                )
        return data, payloads, url

    def rows(self, start: int, stop: int, schema: Schema) -> Iterator[Columns]:
        """Yields rows in batches. A row is a record, unless adopted records hold several rows."""
        each = self.manifest.samples_per_record
        position = start // each * each
        for _, payloads, url in self.records(start // each, -(-stop // each)):
            columns = decode_rows(payloads, self.manifest, schema, url)
            if each > 1:
                wanted = max(start - position, 0), stop - position
                columns = {name: slice_rows(values, *wanted) for name, values in columns.items()}
                position += len(payloads) * each
            yield columns


def read_bytes(url: str) -> int:
    """Returns the size of a batch of records from a file."""
    return _READ_BYTES if storage.is_local(url) else _REMOTE_READ_BYTES


def pinned_by(source: object) -> Stored | None:
    """Returns the data of a `Dataset` or `Selection` that was opened with a version, or None."""
    data: Stored | None = getattr(source, "_stored", None)
    if data is None or not data.is_pinned:
        return None
    data.check_unchanged()
    return data
