"""The documents or rows that a plan gives weight 0."""

import base64
import contextlib
import dataclasses
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, RangeError
from tfshards._base.words import counted
from tfshards._format import documents
from tfshards._format.stored import Stored
from tfshards._plan.datasets import content_digest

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
        numbers = _checked(data, given)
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


def _checked(data: Stored, given: Any) -> np.ndarray:
    has_tokens = data.manifest.kind == "tokens"
    noun, count = ("document", data.document_splits[-1]) if has_tokens else ("row", data.num_rows)
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    numbers = np.array([None])
    with contextlib.suppress(ValueError, TypeError):
        is_array = not is_listed or hasattr(given, "__array__")
        numbers = np.atleast_1d(np.asarray(given if is_array else list(given)))
    if numbers.ndim > 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise OptionError(f"numbers must list {noun}s by their whole numbers; got {given!r:.80}.")
    if (is_outside := (numbers < 0) | (numbers >= count)).any():
        raise RangeError(
            f"{data.path} has {counted(int(count), noun)}, numbered from 0; asked to exclude "
            f"number {numbers[is_outside][0]:,}."
        )
    numbers = np.sort(numbers.astype(np.int64))
    return numbers[np.diff(numbers, prepend=-1) > 0]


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
            f"{MAX_EXCLUDED:,}. Write a dataset without them."
        )


def merged(exclusions: Sequence[Exclusion], dataset: str) -> np.ndarray:
    """Returns `[3, n]`: the start, stop and first step of each excluded document or row."""
    own = sorted((each for each in exclusions if each.dataset == dataset), key=lambda e: e.step)
    if not own:
        return np.zeros((3, 0), np.int64)
    _, firsts = np.unique(np.concatenate([each.numbers for each in own]), return_index=True)
    steps = np.repeat([each.step for each in own], [len(each.numbers) for each in own])
    return np.vstack([np.concatenate([each.bounds for each in own])[firsts].T, steps[firsts]])
