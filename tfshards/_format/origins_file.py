"""A shard's origins file, which holds the `Origins` of its rows or its documents.

It is a series of compressed pages, and then a table of where each page begins. So one origin
costs two small reads, however many there are.
"""

import itertools
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._base.words import without_secrets
from tfshards._format import fetching, layout
from tfshards._format.manifest import Shard
from tfshards._format.origins import Origins
from tfshards._format.shard import SummingFile
from tfshards._format.stored import REMEDY, Stored

PAGE_DOCUMENTS = 256
PAGE_ROWS = 4096
_PAGES_AT_ONCE = 256
_BOUNDS = struct.Struct("<qq")  # Two neighbours in the table, between which a page lies.


def root_of(names: Iterable[str]) -> str:
    """Returns the folder that some files share.

    Names are stored relative to it, so that they stay the same wherever the folder lies.
    """
    shared = os.path.commonprefix(list(names))  # noqa: RUF071  URLs are no paths.
    return shared[: shared.rfind("/") + 1]


class OriginsWriter:
    def __init__(self, file: SummingFile, root: str, page: int) -> None:
        self._file, self._root, self._page = file, root, page
        self._held, self._offsets = Origins.unknown(0), [0]

    def write(self, origins: Origins) -> None:
        names = [name.removeprefix(self._root) for name in origins.names]
        held = Origins.joined([self._held, origins._replace(names=names)])
        whole = held.size - held.size % self._page
        for start in range(0, whole, self._page):
            self._write_page(held.between(start, start + self._page))
        self._held = Origins.from_bytes(held.between(whole, held.size).to_bytes())

    def _write_page(self, origins: Origins) -> None:
        self._file.write(zlib.compress(origins.to_bytes(), 1))
        self._offsets.append(self._file.size)

    def finish(self) -> dict[str, Any]:
        """Returns the file's entry in the manifest."""
        if self._held.size:
            self._write_page(self._held)
        self._file.write(np.array(self._offsets, "<i8").tobytes())
        return {"size": self._file.size, "crc32c": self._file.checksum, "root": self._root}


def roots_of(data: Stored) -> list[str]:
    """Returns the `root_of` the input files, for each shard that has origins."""
    entries = (data.manifest.files.get(layout.origins_of(s.index)) for s in data.manifest.shards)
    return [without_secrets(entry.get("root", "")) for entry in entries if entry]


def read_origins(data: Stored, start: int, stop: int) -> Origins:
    """Returns the origins of a range of documents or rows. Unknown ones have the row 0."""
    return origins_at(data, np.arange(start, stop))


def origins_at(data: Stored, numbers: np.ndarray) -> Origins:
    """Returns the origins of some documents or rows, which may come in any order."""
    if (numbers[1:] < numbers[:-1]).any():
        distinct, order = np.unique(numbers, return_inverse=True)
        return origins_at(data, distinct).at(order)
    data, numbers = data.whole, data.numbers_at(numbers)
    if data.manifest.kind == "tokens":
        splits, size = data.document_splits, PAGE_DOCUMENTS
    else:
        splits, size = data.record_splits * data.manifest.samples_per_record, PAGE_ROWS
    parts, wanted = list[Origins](), _pages_with(data, numbers, splits, size)
    while pages := list(itertools.islice(wanted, _PAGES_AT_ONCE)):
        contents = _read_pages(data, pages)
        for run in fetching.runs_of([page.shard for page in pages]):
            places = [page.numbers + (n * size - page.first) for n, page in enumerate(pages[run])]
            entry = _entry_of(data, pages[run.start].shard)
            parts.append(_in_pages(entry, contents[run], np.concatenate(places)))
        data.check_fetched()
    return Origins.joined(parts)


class _Page(NamedTuple):
    """A page that begins with the number `first`, and holds the wanted `numbers`."""

    shard: int
    first: int
    numbers: np.ndarray
    file_size: int  # It is 0 if the shard has no origins file.
    table: int  # The byte at which the file's table begins.
    listed: int  # The byte at which that table gives this page's bounds.

    @property
    def is_read_alone(self) -> bool:
        """A small file is read whole, which saves the request for its table."""
        return self.file_size > fetching.NEAR_BYTES

    def bounds_in(self, listed: memoryview, url: str) -> tuple[int, int]:
        start, stop = _BOUNDS.unpack_from(listed)
        if not 0 <= start < stop <= self.table:
            raise DatasetError(f"{url} is damaged: its table of pages is wrong. {REMEDY}")
        return start, stop

    def inflated(self, piece: memoryview, url: str) -> bytes:
        if not self.is_read_alone:
            piece = piece[slice(*self.bounds_in(piece[self.listed :], url))]
        try:
            return zlib.decompress(piece)
        except zlib.error as error:
            raise DatasetError(f"{url} is damaged: {error}. {REMEDY}") from None


def _pages_with(
    data: Stored, numbers: np.ndarray, splits: np.ndarray, size: int
) -> Iterator[_Page]:
    done = after = 0
    while done < len(numbers):
        if (number := int(numbers[done])) >= after:
            shard = int(splits.searchsorted(number, "right")) - 1
            start, after = splits[shard : shard + 2].tolist()
            file_size = _entry_of(data, shard).get("size", 0)
            table = file_size - 8 * (math.ceil((after - start) / size) + 1)
        page = (number - start) // size
        first = start + page * size
        own = numbers[done : numbers.searchsorted(min(first + size, after))]
        yield _Page(shard, first, own, file_size, table, table + 8 * page)
        done += len(own)


def _entry_of(data: Stored, shard: int) -> dict[str, Any]:
    """Returns what the manifest says of a shard's origins file, which is empty if it has none."""
    return data.manifest.files.get(_name_of(data.manifest.shards[shard]), {})


def _name_of(shard: Shard) -> str:
    return layout.origins_of(shard.index)


def _in_pages(entry: dict[str, Any], pages: list[bytes], places: np.ndarray) -> Origins:
    if not entry:
        return Origins.unknown(len(places))
    origins, root = Origins.from_bytes(*pages), entry.get("root", "")
    if (places[1:] == places[:-1] + 1).all():
        origins = origins.between(places[0], places[-1] + 1)
    else:
        origins = origins.at(places)
    return origins._replace(names=[name and without_secrets(root + name) for name in origins.names])


def _read_pages(data: Stored, pages: list[_Page]) -> list[bytes]:
    """Returns some pages, inflated. A shard that has no origins file gives no bytes."""
    alone = [page for page in pages if page.is_read_alone]
    listed = [(page.listed, page.listed + _BOUNDS.size) for page in alone]
    bounds = _read(data, alone, listed, _Page.bounds_in)
    present = [page for page in pages if page.file_size]
    ranges = [next(bounds) if page.is_read_alone else (0, page.file_size) for page in present]
    found = _read(data, present, ranges, _Page.inflated)
    return [next(found) if page.file_size else b"" for page in pages]


def _read(
    data: Stored, pages: list[_Page], ranges: list[tuple[int, int]], parse: Callable[..., Any]
) -> Iterator[Any]:
    """Gives `parse(page, bytes, url)` for one range of the file of each page."""

    def parse_all(block: bytes, lows: Any, highs: Any, url: str, own: slice) -> list[Any]:
        pieces = zip(pages[own], lows.tolist(), highs.tolist(), strict=True)
        return [parse(page, memoryview(block)[low:high], url) for page, low, high in pieces]

    shards, (starts, stops) = np.array([p.shard for p in pages]), np.array(ranges).reshape(-1, 2).T
    return iter(fetching.read_pieces(data, _name_of, shards, starts, stops, parse_all))
