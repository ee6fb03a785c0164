"""The documents or rows that a plan gives weight 0."""

import base64
import contextlib
import dataclasses
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._format import documents, origins_file
from tfshards._format.dataset import Dataset
from tfshards._format.references import content_digest, is_same_dataset
from tfshards._format.selection import Selection, checked_numbers
from tfshards._format.stored import Stored

MAX_EXCLUDED = 10_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Exclusion:
    """Some documents or rows of the dataset at the path `dataset`, with weight 0 from `step` on.

    The `numbers` ascend. `bounds` has the token or row at which each starts and stops.
    """

    step: int
    dataset: str
    numbers: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, step: int, data: Stored, given: Any, cache: Any = None) -> "Exclusion":
        """Makes an exclusion of the `given` numbers, and reads where those documents lie.

        Nothing is read if `cache` is what `cached` returned for the same documents of the same
        data.
        """
        numbers = checked_numbers(data, given)
        bounds = numbers[:, None] + np.arange(2)
        if data.manifest.kind == "tokens":
            known = _from_cache(cache, _key(data, numbers), len(numbers))
            if known is None:
                wanted, places = np.unique(bounds.ravel(), return_inverse=True)
                known = documents.starts_of(data, wanted)[places]
            bounds = known.reshape(-1, 2)
        return cls(step, data.path, numbers, bounds)

    def cached(self, data: Stored) -> str:
        steps = np.diff(self.bounds.ravel(), prepend=0).astype("<i8").tobytes()
        return base64.b64encode(zlib.compress(_key(data, self.numbers) + steps, 1)).decode()

    @property
    def value(self) -> tuple[int, str, bytes]:
        return self.step, self.dataset, self.numbers.tobytes()


def _key(data: Stored, numbers: np.ndarray) -> bytes:
    shards = int(np.searchsorted(data.document_splits, numbers.max(initial=-1), "right"))
    content = content_digest(data.manifest, shards).encode()
    return hashlib.sha256(content + numbers.astype("<i8").tobytes()).digest()


def _from_cache(cache: Any, key: bytes, count: int) -> np.ndarray | None:
    size, inflater = len(key) + 16 * count, zlib.decompressobj()
    with contextlib.suppress(TypeError, ValueError, zlib.error):
        content = inflater.decompress(base64.b64decode(cache), size + 1)
        if inflater.eof and len(content) == size and content.startswith(key):
            return np.cumsum(np.frombuffer(content[len(key) :], "<i8"))
    return None


def check_total(exclusions: Sequence[Exclusion]) -> None:
    if (total := sum(len(each.numbers) for each in exclusions)) > MAX_EXCLUDED:
        raise OptionError(
            f"The plan would exclude {total:,} documents or rows, and the limit is "
            f"{MAX_EXCLUDED:,}. Train on a selection without them, or on its copy."
        )


def numbers_in(datasets: Sequence[Stored], selection: Selection) -> dict[Stored, np.ndarray]:
    """Finds a selection's documents or rows in its own dataset, and in those made from it."""
    source, found = selection._stored, dict[Stored, np.ndarray]()
    for data in datasets:
        if (is_own := is_same_dataset(data, source)) or _may_be_copy(data, source):
            numbers = Dataset(data).select(selection)._numbers.rows()
            if len(numbers) or is_own or not selection:
                found[data] = numbers
    if not found:
        raise OptionError(
            f"Nothing of {selection!r} is in the plan's datasets. Select from one of them, or from "
            "a dataset that one was packed or resharded from."
        )
    return found


def _may_be_copy(data: Stored, source: Stored) -> bool:
    """Rules out what needs no reading. A copy's input files lie where its source's do."""
    is_copy = data.manifest.recipe.get("command") in ("pack", "reshard")
    if not is_copy or data.manifest.kind != source.manifest.kind:
        return False
    own, theirs = set(origins_file.roots_of(data)), origins_file.roots_of(source)
    if len(theirs) < len(source.manifest.shards):  # What has no origin may be anywhere.
        return True
    return any(root.startswith(tuple(own)) for root in set(theirs))


def merged(exclusions: Sequence[Exclusion], data: Stored) -> np.ndarray:
    """Returns `[3, n]`: the start, stop and first step of each excluded document or row."""
    own = sorted((each for each in exclusions if each.dataset == data.path), key=lambda e: e.step)
    if not own:
        return np.zeros((3, 0), np.int64)
    _, firsts = np.unique(np.concatenate([each.numbers for each in own]), return_index=True)
    steps = np.repeat([each.step for each in own], [len(each.numbers) for each in own])
    bounds, steps = np.concatenate([each.bounds for each in own])[firsts].T, steps[firsts]
    if data.choice and data.choice.tokens:
        bounds = data.choice.tokens.before(bounds)
    return np.vstack([bounds, steps])[:, bounds[0] < bounds[1]]
