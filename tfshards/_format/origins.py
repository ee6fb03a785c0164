"""A shard's origins file, which holds the `Sides` of the documents that start in the shard.

It is a series of compressed pages, and then a table of where each page begins. So one document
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
from tfshards._format.shard import SummingFile
from tfshards._format.sides import Sides
from tfshards._format.stored import REMEDY, Stored
from tfshards._storage import storage

PAGE_DOCUMENTS = 256
_PAGES_AT_ONCE = 64


def root_of(names: Iterable[str]) -> str:
    """Returns the folder that some files share.

    Names are stored relative to it, so that they stay the same wherever the folder lies.
    """
    shared = os.path.commonprefix(list(names))  # noqa: RUF071  URLs are no paths.
    return shared[: shared.rfind("/") + 1]


class OriginsWriter:
    def __init__(self, file: SummingFile, root: str) -> None:
        self._file, self._root = file, root
        self._held, self._offsets = Sides.unknown(0), [0]

    def write(self, sides: Sides) -> None:
        names = [name.removeprefix(self._root) for name in sides.names]
        held = Sides.joined([self._held, sides._replace(names=names)])
        whole = held.size - held.size % PAGE_DOCUMENTS
        for start in range(0, whole, PAGE_DOCUMENTS):
            self._write_page(held.between(start, start + PAGE_DOCUMENTS))
        self._held = Sides.from_bytes(held.between(whole, held.size).to_bytes())

    def _write_page(self, sides: Sides) -> None:
        self._file.write(zlib.compress(sides.to_bytes(), 1))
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


def read_sides(data: Stored, start: int, stop: int) -> Sides:
    """Returns the side data of a range of documents. Those with no origin have the row 0."""
    parts, splits = list[Sides](), data.document_splits
    while start < stop:
        number = int(np.searchsorted(splits, start, "right")) - 1
        first, shard = start - int(splits[number]), data.manifest.shards[number]
        count = min(stop - start, shard.documents - first)
        with data.reading():
            parts += _read_pages(data, shard, first, first + count)
        start += count
    data.check_unchanged()
    return Sides.joined(parts)


def _read_pages(data: Stored, shard: Shard, start: int, stop: int) -> Iterator[Sides]:
    if not (entry := data.manifest.files.get(name := layout.origins_of(shard.index))):
        yield Sides.unknown(stop - start)
        return
    url, table = data.url(name), entry["size"] - 8 * (-(-shard.documents // PAGE_DOCUMENTS) + 1)
    low, high, root = start // PAGE_DOCUMENTS, -(-stop // PAGE_DOCUMENTS), entry.get("root", "")
    for first in range(low, high, _PAGES_AT_ONCE):
        after = min(first + _PAGES_AT_ONCE, high)
        try:
            listed = storage.read(url, table + 8 * first, table + 8 * after + 8)
            offsets = np.frombuffer(listed, "<i8")
            if len(offsets) <= after - first or not 0 <= offsets[0] < offsets[-1] <= table:
                raise ValueError("its table of pages is wrong")
            content, bounds = storage.read(url, *offsets[[0, -1]].tolist()), offsets - offsets[0]
            pages = [zlib.decompress(content[a:b]) for a, b in itertools.pairwise(bounds.tolist())]
        except (ValueError, zlib.error) as error:
            raise DatasetError(f"{url} is damaged: {error}. {REMEDY}") from None
        sides, before = Sides.joined(list(map(Sides.from_bytes, pages))), first * PAGE_DOCUMENTS
        sides = sides.between(max(start - before, 0), min(stop - before, sides.size))
        yield sides._replace(names=[name and without_secrets(root + name) for name in sides.names])


def origin_of(sides: Sides, index: int) -> dict[str, Any] | None:
    if not (row := int(sides.rows[index])):
        return None
    name = sides.names[sides.files[index]] or None
    return {"file": name, "row": row, **sides.fields(index)}
