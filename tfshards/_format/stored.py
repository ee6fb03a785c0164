"""Reading ranges of a finished dataset, without TensorFlow."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, Error, StorageError
from tfshards._format import framing, index, layout, storage
from tfshards._format.columns import Columns, slice_rows, splits_of
from tfshards._format.decode import decode_rows
from tfshards._format.manifest import MARK, Shard, load_manifest
from tfshards._format.outages import GaveUpError
from tfshards._format.schema import Schema
from tfshards._format.verify import size_problems

_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 23
_INDEX_RECORDS = 1 << 16  # Entries in memory at once, when going through a shard.
REMEDY = "Copy the dataset again, or rebuild it."
REPLACED = "was replaced or removed while it was being read. Open it again, or put it back."
EDITED = "fails its checksum. It has been edited or damaged, so values may be read wrongly."


class Stored:
    """A dataset's manifest, and its records by number. It holds no open file."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.to_url(path)
        self.real_path = storage.real_url(self.path)
        self.manifest = load_manifest(self.path)
        if self.manifest.is_edited:
            log.warning(f"{storage.join(self.path, layout.MANIFEST)} {EDITED}")
        self.record_splits = splits_of([shard.records for shard in self.manifest.shards])
        self.num_records = int(self.record_splits[-1])
        self.num_rows = self.num_records * self.manifest.samples_per_record
        self.num_tokens = sum(shard.tokens for shard in self.manifest.shards)
        self.size = sum(shard.size for shard in self.manifest.shards)
        self.record_bytes = self.size // max(self.num_records, 1)

    def check_unchanged(self) -> None:
        """Proves that all that was read so far is this dataset's.

        A writer removes the manifest before it replaces any file, and writes the new one last.
        """
        url = storage.join(self.path, layout.MANIFEST)
        try:
            is_same = storage.read(url, MARK.start, MARK.stop) == self.manifest.mark
        except GaveUpError:
            raise
        except StorageError:
            is_same = False
        # A store that keeps the file compressed cannot send a range of it.
        if not is_same and (storage.read_if_present(url) or b"")[MARK] != self.manifest.mark:
            raise DatasetError(f"{self.path} {REPLACED}") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A dataset that is being replaced looks damaged."""
        try:
            yield
        except GaveUpError:
            raise
        except Error:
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
        if problems := list(size_problems(self.path, self.manifest).values()):
            more = f" In all, {len(problems):,} files are damaged." if len(problems) > 1 else ""
            raise DatasetError(f"{problems[0]}{more} {REMEDY}")

    def check_copyable(self) -> None:
        """A copy would give wrongly read values a checksum of their own."""
        if self.manifest.is_edited:
            raise DatasetError(f"{storage.join(self.path, layout.MANIFEST)} {EDITED} {REMEDY}")
        self.check_sizes()

    def check_readable(self) -> None:
        """Checks the sizes before a reader starts, and mentions what it will not read."""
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
        with self._reading():
            return index.read(self.url(shard.index), self.manifest.index_width, start, stop)

    def records(
        self, start: int, stop: int
    ) -> Iterator[tuple[framing.Records, list[memoryview], str]]:
        """Yields checked records in batches: framed, as payloads, and with their file's URL."""
        while start < stop:
            number = int(np.searchsorted(self.record_splits, start, "right")) - 1
            shard, first = self.manifest.shards[number], start - int(self.record_splits[number])
            count = min(stop - start, shard.records - first, _INDEX_RECORDS)
            offsets = self.entries(shard, first, first + count)[:, index.OFFSET]
            size = _READ_BYTES if storage.is_local(self.url(shard.name)) else _REMOTE_READ_BYTES
            while len(offsets) > 1:
                after = max(int(np.searchsorted(offsets[:-1], offsets[0] + size)), 1)
                data, payloads, url = self.between(shard, offsets[: after + 1])
                self.check_unchanged()
                yield framing.Records(data, np.diff(offsets[: after + 1])), payloads, url
                offsets = offsets[after:]
            start += count

    def between(self, shard: Shard, offsets: np.ndarray) -> tuple[bytes, list[memoryview], str]:
        """Reads the records between some offsets: framed, as payloads, and with their URL."""
        url, start, stop = self.url(shard.name), int(offsets[0]), int(offsets[-1])
        with self._reading():
            if not 0 <= start <= stop <= shard.size:
                raise DatasetError(f"{self.url(shard.index)} is not the index of {url}. {REMEDY}")
            data = storage.read(url, start, stop)
            if len(data) < stop - start:
                problem = f"is cut short: it should have {shard.size:,} bytes"
                raise DatasetError(f"{url} {problem}. {REMEDY}")
            payloads = framing.unframe(data, url, start)
            if len(payloads) != len(offsets) - 1:
                raise DatasetError(
                    f"{url} does not hold the records that its index lists. {REMEDY}"
                )
        return data, payloads, url

    def rows(self, start: int, stop: int, schema: Schema) -> Iterator[Columns]:
        """Yields rows in batches. Each is a record, unless an adopted file packs them."""
        each = self.manifest.samples_per_record
        position = start // each * each
        for _, payloads, url in self.records(start // each, -(-stop // each)):
            columns = decode_rows(payloads, self.manifest, schema, url)
            if each > 1:
                wanted = max(start - position, 0), stop - position
                columns = {name: slice_rows(values, *wanted) for name, values in columns.items()}
                position += len(payloads) * each
            yield columns
