"""A shard's origins file, which holds the `Origins` of its rows or its documents.

It is a series of compressed pages, and then a table of where each page begins. So one origin
costs two small reads, however many there are.
"""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._base.words import without_secrets
from tfshards._format import layout
from tfshards._format.manifest import Shard
from tfshards._format.origins import Origins
from tfshards._format.ranges import Ranges
from tfshards._format.shard import SummingFile
from tfshards._format.stored import REMEDY, Stored
from tfshards._storage import storage
from tfshards._storage.cache import Read

PAGE_DOCUMENTS = 256
PAGE_ROWS = 4096
_PAGES_AT_ONCE = 64
_LONGEST_READ = 1 << 16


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
    if data.choice:
        return origins_in(data.whole, data.choice.numbers.part(start, stop))
    if data.manifest.kind == "tokens":
        splits, page = data.document_splits, PAGE_DOCUMENTS
    else:
        splits, page = data.record_splits * data.manifest.samples_per_record, PAGE_ROWS
    parts = list[Origins]()
    while start < stop:
        number = int(np.searchsorted(splits, start, "right")) - 1
        first, shard = start - int(splits[number]), data.manifest.shards[number]
        size = int(splits[number + 1] - splits[number])
        count = min(stop - start, size - first)
        with data.reading(), data.files.fetching(shard.crc32c) as read:
            parts += _read_pages(data, read, shard, size, page, first, first + count)
        start += count
    data.check_fetched()
    return Origins.joined(parts)


def origins_in(data: Stored, numbers: Ranges) -> Origins:
    def read(cluster: Ranges) -> Origins:
        return read_origins(data, *cluster.span).only(cluster.flags)

    clusters = numbers.clusters(PAGE_ROWS, _LONGEST_READ)
    return Origins.joined(storage.for_each(read, clusters, data.path))


def _read_pages(
    data: Stored, read: Read, shard: Shard, size: int, page: int, start: int, stop: int
) -> Iterator[Origins]:
    if not (entry := data.manifest.files.get(name := layout.origins_of(shard.index))):
        yield Origins.unknown(stop - start)
        return
    url, table = data.url(name), entry["size"] - 8 * (-(-size // page) + 1)
    low, high, root = start // page, -(-stop // page), entry.get("root", "")
    for first in range(low, high, _PAGES_AT_ONCE):
        after = min(first + _PAGES_AT_ONCE, high)
        try:
            listed = read(url, table + 8 * first, table + 8 * after + 8)
            offsets = np.frombuffer(listed, "<i8")
            if len(offsets) <= after - first or not 0 <= offsets[0] < offsets[-1] <= table:
                raise ValueError("its table of pages is wrong")
            content, bounds = read(url, *offsets[[0, -1]].tolist()), offsets - offsets[0]
            pages = [zlib.decompress(content[a:b]) for a, b in itertools.pairwise(bounds.tolist())]
        except (ValueError, zlib.error) as error:
            raise DatasetError(f"{url} is damaged: {error}. {REMEDY}") from None
        origins, before = Origins.from_bytes(*pages), first * page
        origins = origins.between(max(start - before, 0), min(stop - before, origins.size))
        yield origins._replace(
            names=[name and without_secrets(root + name) for name in origins.names]
        )
