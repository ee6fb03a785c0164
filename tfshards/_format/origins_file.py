"""A shard's origins file, which holds the `Origins` of its rows or its documents.

It is a series of compressed pages, and then a table of where each page begins. So one origin
costs two small reads, however many there are.
"""

import functools
import itertools
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any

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
        splits, page = data.document_splits, PAGE_DOCUMENTS
    else:
        splits, page = data.record_splits * data.manifest.samples_per_record, PAGE_ROWS
    shards, inside = fetching.locate(splits, numbers)
    firsts, ranks = fetching.distinct_pages(shards, inside // page)
    parts, page_counts = list[Origins](), -(-np.diff(splits) // page)
    for low in range(0, len(firsts), _PAGES_AT_ONCE):
        some = firsts[low : low + _PAGES_AT_ONCE]
        pages = _read_pages(data, shards[some], inside[some] // page, page_counts[shards[some]])
        for run in fetching.runs_of(shards[some]):
            own = slice(*ranks.searchsorted([low + run.start, low + run.stop]))
            places = (ranks[own] - ranks[own.start]) * page + inside[own] % page
            parts.append(_in_pages(_entry_of(data, shards[own.start]), pages[run], places))
        data.check_fetched()
    return Origins.joined(parts)


def _entry_of(data: Stored, shard: int) -> dict[str, Any]:
    """Returns what the manifest says of a shard's origins file, which is empty if it has none."""
    return data.manifest.files.get(_name_of(data.manifest.shards[shard]), {})


def _name_of(shard: Shard) -> str:
    return layout.origins_of(shard.index)


def _in_pages(entry: dict[str, Any], pages: list[bytes], places: np.ndarray) -> Origins:
    if not entry:
        return Origins.unknown(len(places))
    origins, root = Origins.from_bytes(*pages), entry.get("root", "")
    if (np.diff(places) == 1).all():
        origins = origins.between(places[0], places[-1] + 1)
    else:
        origins = origins.at(places)
    return origins._replace(names=[name and without_secrets(root + name) for name in origins.names])


def _read_pages(
    data: Stored, shards: np.ndarray, pages: np.ndarray, page_counts: np.ndarray
) -> list[bytes]:
    """Returns some pages, inflated. A shard that has no origins file gives no bytes."""
    sizes = np.array([_entry_of(data, shard).get("size", 0) for shard in shards.tolist()])
    tables = sizes - 8 * (page_counts + 1)
    listed = tables + 8 * pages
    # A small file is read whole, which saves the request for its table.
    is_large, present = sizes > fetching.NEAR_BYTES, np.flatnonzero(sizes)
    large, bounds = np.flatnonzero(is_large), np.stack([np.zeros_like(sizes), sizes], 1)

    def bounds_in(piece: memoryview, url: str, which: int) -> tuple[int, int]:
        start, stop = _BOUNDS.unpack_from(piece)
        if not 0 <= start < stop <= tables[which]:
            raise DatasetError(f"{url} is damaged: its table of pages is wrong. {REMEDY}")
        return start, stop

    def all_bounds(pieces: list[memoryview], url: str, own: slice) -> list[tuple[int, int]]:
        return list(map(bounds_in, pieces, itertools.repeat(url), large[own]))

    def inflated(piece: memoryview, url: str, which: int) -> bytes:
        if not is_large[which]:
            piece = piece[slice(*bounds_in(piece[listed[which] :], url, which))]
        try:
            return zlib.decompress(piece)
        except zlib.error as error:
            raise DatasetError(f"{url} is damaged: {error}. {REMEDY}") from None

    def all_inflated(pieces: list[memoryview], url: str, own: slice) -> list[bytes]:
        return list(map(inflated, pieces, itertools.repeat(url), present[own]))

    read = functools.partial(fetching.read_pieces, data, _name_of)
    if len(large):
        bounds[large] = read(shards[large], listed[large], listed[large] + _BOUNDS.size, all_bounds)
    found = iter(read(shards[present], bounds[present, 0], bounds[present, 1], all_inflated))
    return [next(found) if size else b"" for size in sizes]
