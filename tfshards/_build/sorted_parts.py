"""Parts whose records are sorted by a 64-bit key, so that a range of keys is a slice of the file.

The records are followed by a table, with each one's key, its end and its origin.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tfshards._build.parts import Part, read_into
from tfshards._format.columns import splits_of
from tfshards._format.framing import Records
from tfshards._format.origins import Origins
from tfshards._format.shard import SummingFile
from tfshards._storage import storage

SORTED_BYTES = 1 << 26  # The size of a part or a bucket. The order does not depend on it.
RECORD_OVERHEAD = 48  # The bytes of memory that sorting takes for each record, besides its origin.
_BATCH_BYTES = 1 << 22


class Keyed(NamedTuple):
    """Records, each with a uint64 key. Sorting is quickest if the keys are spread evenly.

    Of `origins`, only the files and the rows go through a sort.
    """

    records: Records
    keys: np.ndarray
    origins: Origins


def _entry(name_bytes: int) -> np.dtype:
    return np.dtype([("key", "<u8"), ("end", "<i8"), ("row", "<i8"), ("file", f"S{name_bytes}")])


class _Buffer:
    """Collects bytes in one array, which is cheaper to fill than a bytearray that keeps growing."""

    def __init__(self) -> None:
        self._array, self.size = np.empty(SORTED_BYTES * 9 // 8, np.uint8), 0

    def room_for(self, count: int) -> np.ndarray:
        start, self.size = self.size, self.size + count
        if self.size > len(self._array):
            earlier, self._array = self._array, np.empty(2 * self.size, np.uint8)
            self._array[:start] = earlier[:start]
        return self._array[start : self.size]

    @property
    def data(self) -> memoryview:
        return self._array[: self.size].data


class SortedPartWriter:
    """Holds a part's records in memory, and writes them in the order of their keys.

    The files' names are stored without `root`, the folder that they share.
    """

    def __init__(self, root: str, file: SummingFile) -> None:
        self._root, self._file, self._held = root, file, _Buffer()
        self._sizes, self._keys = list[np.ndarray](), list[np.ndarray]()
        self._rows, self._files = list[np.ndarray](), list[np.ndarray]()
        self._count, self._name_bytes = 0, 1

    def add(self, batch: Keyed) -> None:
        names = (name.removeprefix(self._root) for name in batch.origins.names)
        files = np.array([name.encode(errors="surrogatepass") for name in names], "S")
        self._held.room_for(len(batch.records.data))[:] = np.frombuffer(batch.records.data, "u1")
        self._sizes.append(batch.records.sizes)
        self._keys.append(batch.keys)
        self._rows.append(batch.origins.rows)
        self._files.append(files[batch.origins.files])
        self._count += len(batch.keys)
        self._name_bytes = max(self._name_bytes, files.itemsize)

    @property
    def is_full(self) -> bool:
        return self._held.size + self._count * (RECORD_OVERHEAD + self._name_bytes) >= SORTED_BYTES

    def finish(self) -> tuple[int, ...]:
        keys, sizes = np.concatenate(self._keys), np.concatenate(self._sizes)
        order = _stable_order(keys)
        for records, _ in _reordered(Records(self._held.data, sizes), order):
            self._file.write(records.data)
        table = np.empty(self._count, _entry(self._name_bytes))
        table["key"], table["end"] = keys[order], np.cumsum(sizes[order])
        table["row"] = np.concatenate(self._rows)[order]
        table["file"] = np.concatenate(self._files)[order]
        self._file.write(table.view(np.uint8).data)
        return self._count, self._held.size, self._name_bytes


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Equals a stable `argsort`, which is quick only if the keys are nearly in order already.

    >>> _stable_order(np.array([9, 3, 9, 2], np.uint64)).tolist()
    [3, 1, 0, 2]
    """
    # numpy sorts 16-bit numbers by radix.
    rough = np.argsort((keys >> np.uint64(48)).astype(np.uint16), kind="stable")
    return rough[np.argsort(keys[rough], kind="stable")]


def _reordered(records: Records, order: np.ndarray) -> Iterator[tuple[Records, np.ndarray]]:
    """Yields the records in batches, each with its part of `order`."""
    view, splits = memoryview(records.data), splits_of(records.sizes)
    step = min(max(len(order) * _BATCH_BYTES // max(len(view), 1), 1), 1 << 14)
    has_one_size = (records.sizes == records.sizes[0]).all()
    for first in range(0, len(order), step):
        rows = order[first : first + step]
        if has_one_size:
            data = np.frombuffer(view, np.uint8).reshape(len(order), -1).take(rows, 0).tobytes()
        else:
            bounds = zip(splits[rows].tolist(), splits[rows + 1].tolist(), strict=True)
            data = b"".join([view[start:stop] for start, stop in bounds])
        yield Records(data, records.sizes[rows]), rows


def read_slices(
    parts: Sequence[tuple[Part, str]], held: tuple[int, int], wanted: tuple[int, int], root: str
) -> Iterator[Keyed]:
    """Yields, in order, the records whose keys lie in the range `wanted`.

    Each part comes with its URL, and holds keys in the range `held`. A range includes both ends.
    """
    low, high = wanted
    if low == high and len(parts) > 1:  # One key needs no sorting, however many records have it.
        for each in parts:
            yield from read_slices([each], held, wanted, root)
    elif isinstance(found := _gathered(parts, held, wanted, root), int):
        for narrower in [(low, found - 1), (found, found), (found + 1, high)]:
            if narrower[0] <= narrower[1]:
                yield from read_slices(parts, held, narrower, root)
    elif len(found.keys):
        order = np.argsort(found.keys, kind="stable")
        for records, rows in _reordered(found.records, order):
            yield Keyed(records, found.keys[rows], found.origins.at(rows))


def _gathered(
    parts: Sequence[tuple[Part, str]], held: tuple[int, int], wanted: tuple[int, int], root: str
) -> Keyed | int:
    """Reads the wanted records. If they are too many, returns a key at which to divide them."""
    buffer, sizes, keys = _Buffer(), [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
    origins, size = list[Origins](), 0
    for part, url in parts:
        with storage.reporting(url), storage.open_file(url, buffered=False) as file:
            entries, start = _entries(file, url, part, held, wanted)
            if not len(entries):
                continue
            keys.append(entries["key"].copy())
            data_bytes = int(entries["end"][-1]) - start
            size += data_bytes + len(entries) * RECORD_OVERHEAD
            if origins and size > SORTED_BYTES * 3 // 2:
                middle = len(all_keys := np.concatenate(keys)) // 2
                return int(np.partition(all_keys, middle)[middle])
            read_into(file, url, start, buffer.room_for(data_bytes))
            sizes.append(np.diff(entries["end"], prepend=start))
            origins.append(_origins(entries, root).shifted(*part.shift))
    records = Records(buffer.data, np.concatenate(sizes))
    return Keyed(records, np.concatenate(keys), Origins.joined(origins))


def _origins(entries: np.ndarray, root: str) -> Origins:
    files, found = entries["file"], Origins.of("", entries["row"].copy())
    names, numbers = files[:1], found.files
    if (files != files[0]).any():  # Sorting names is slow, and most parts have only one.
        names, numbers = np.unique(files, return_inverse=True)
    texts = [name.decode(errors="surrogatepass") for name in names.tolist()]
    return found._replace(names=[text and root + text for text in texts], files=numbers)


def _entries(
    file: BinaryIO, url: str, part: Part, held: tuple[int, int], wanted: tuple[int, int]
) -> tuple[np.ndarray, int]:
    """Returns the table's entries for the wanted keys, and where their data starts.

    Where the keys are spread evenly, a key's position in a table of n entries can be predicted to
    within about sqrt(n). Only that window is read. If it misses, the table is bisected.
    """
    (low, high), entry = wanted, _entry(part.largest)

    def read(first: int, after: int) -> np.ndarray:
        window = np.empty(after - first, entry)
        return read_into(file, url, part.data_bytes + first * entry.itemsize, window)

    def key_at(number: int) -> int:
        return int(read(number, number + 1)["key"][0])

    margin, width = 2 * math.isqrt(part.items) + 1, held[1] + 1 - held[0]
    first = max(part.items * (low - held[0]) // width - margin, 0)
    after = min(part.items * (high - held[0]) // width + margin, part.items)
    window = read(first, after)
    if (first and int(window["key"][0]) >= low) or (
        after < part.items and int(window["key"][-1]) <= high
    ):
        first = bisect.bisect_left(range(part.items), low, key=key_at)
        after = bisect.bisect_right(range(part.items), high, first, key=key_at)
        window = read(max(first - 1, 0), after)
    start = int(np.searchsorted(window["key"], np.uint64(low), "left"))
    stop = int(np.searchsorted(window["key"], np.uint64(high), "right"))
    return window[start:stop], int(window["end"][start - 1]) if start else 0
