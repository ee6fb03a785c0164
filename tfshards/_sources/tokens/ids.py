"""Where a run of token ids lies: in one file, or in the pieces that one file was cut into."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format.origins import Origins
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.probing import is_known_to_exist, optional
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._storage import storage, stores

CHUNK = 1 << 20  # The number of index entries in memory at once.


class Pieces(NamedTuple):
    """Several files that are read as one. The boundary between two may fall inside an id."""

    files: tuple[InputFile, ...]
    dtype: np.dtype
    rows: int

    def __str__(self) -> str:
        return name_of(self.files)

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop, parts = start * self.dtype.itemsize, stop * self.dtype.itemsize, []
        wanted = stop - start
        for url, size, _ in self.files:
            if stop > 0 and start < (size or 0):
                parts.append(storage.read(url, max(start, 0), min(stop, size or 0)))
            start, stop = start - (size or 0), stop - (size or 0)
        if sum(map(len, parts)) != wanted:
            raise InputError(f"{self} shrank while it was being read. Run the command again.")
        return np.frombuffer(b"".join(parts), self.dtype)


Ids = ArrayFile | Pieces


class Mask(NamedTuple):
    """An array with a value for each id, which says whether that id is a target.

    Attributes:
        has_labels: Whether a target has its own id there, rather than a 1.
        is_attention: Whether it only tells the tokens from padding.
    """

    values: Ids
    has_labels: bool
    is_attention: bool


class TokenFile(NamedTuple):
    """A flat run of ids.

    Attributes:
        ids: The file, or the pieces, that hold the ids.
        sidecars: The index and metadata files that describe the ids.
        starts: If there is an index, a function that yields the documents' starts in chunks, and
            lastly the end of the last document.
        eos_leads: Whether the end-of-text token comes before each document rather than after.
        origins: If the index has them, yields the origins of its documents, in the same chunks.
        marks: If there is a loss mask, each mark with the array that says which ids have it.
        pack_length: If the ids are packs, the length of each.
        masks: Other projects' loss masks. An id is a target if all of them say so.
    """

    ids: Ids
    sidecars: tuple[InputFile, ...] = ()
    starts: Callable[[], Iterator[np.ndarray]] | None = None
    eos_leads: bool = False
    origins: Callable[[], Iterator[Origins]] | None = None
    marks: tuple[tuple[int, ArrayFile], ...] = ()
    pack_length: int | None = None
    masks: tuple[Mask, ...] = ()


def beside(file: InputFile, name: str) -> InputFile | None:
    """Returns the file of this name in the same folder as `file`, if there is one."""
    path, mark, query = file.url.partition("?") if stores.is_web(file.url) else (file.url, "", "")
    url = storage.join(storage.parent(path), name) + mark + query
    # A signed link opens only one file, so its neighbours may be refused in any way.
    exists = is_known_to_exist(url) if query else optional(storage.info, url)
    return find_files(url, Skipped())[0] if exists else None


def name_of(files: tuple[InputFile, ...]) -> str:
    return files[0].name + (f" with its {len(files) - 1:,} other pieces" if files[1:] else "")


def read_ids(ids: Ids, start: int, stop: int, step: int) -> Iterator[np.ndarray]:
    if isinstance(ids, Pieces):
        return (ids.read(first, min(first + step, stop)) for first in range(start, stop, step))
    return arrays.read_rows(ids, start, stop, step)


def check_size(name: str, size: int | None, expected: int, reason: str) -> None:
    if size != expected:
        problem = "is cut short" if (size or 0) < expected else "is too long"
        raise InputError(
            f"{name} {problem}: it has {size:,} bytes, and {reason} take {expected:,}."
        )
