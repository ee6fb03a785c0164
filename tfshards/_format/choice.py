"""What a selection is made of, apart from its dataset."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfshards._format.ranges import Ranges, packed, unpacked
from tfshards._format.stored import Stored


class Draws(NamedTuple):
    """How many samples and splits have led to a selection, or to the copy of one.

    The counts salt the next one's hash. Otherwise a part of a split would not split again, since
    its members' hashes all lie in one narrow range.
    """

    samples: int = 0
    splits: int = 0

    @classmethod
    def of(cls, data: Stored) -> "Draws":
        if data.choice:
            return data.choice.draws
        return cls(*data.manifest.recipe.get("options", {}).get("draws", ()))

    @classmethod
    def most(cls, several: Iterable["Draws"]) -> "Draws":
        return cls(*map(max, zip(*several, strict=True)))


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """Some documents or rows among those in a dataset's first `shards`.

    Attributes:
        numbers: Their numbers.
        tokens: For documents, the positions of their tokens, with a range for each of `numbers`.
        shards: The number of shards that the dataset had when they were chosen.
        description: How they were chosen, in words. It takes no part in comparisons.
        draws: The samples and splits that led to them. They take no part either.
    """

    numbers: Ranges
    tokens: Ranges | None
    shards: int
    description: str
    draws: Draws

    @functools.cached_property
    def digest(self) -> str:
        found = hashlib.sha256(f"{self.shards} ".encode())
        found.update(np.ascontiguousarray(self.numbers.edges, "<i8").data)
        return found.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def mark(self) -> str:
        """What tells apart, in a name, two selections with one description."""
        return f" [{self.digest[:8]}]"

    def __str__(self) -> str:
        return self.description + self.mark

    def rows(self, data: Stored, shards: range) -> np.ndarray:
        """Returns the chosen rows, as `Where.rows` does."""
        return self.numbers.rows()

    def to_bytes(self) -> bytes:
        numbers, tokens = (packed(e.edges) if e else b"" for e in (self.numbers, self.tokens))
        return len(numbers).to_bytes(8, "little") + numbers + tokens

    @classmethod
    def from_bytes(cls, content: bytes, data: Stored, description: str, draws: Draws) -> "Choice":
        """Raises ValueError unless the content fits the dataset."""
        middle = 8 + int.from_bytes(content[:8], "little")
        numbers, tokens = _ranges(content[8:middle], data.count + 1, data.count), None
        if data.manifest.kind == "tokens":
            tokens = _ranges(content[middle:], len(numbers.edges), data.num_tokens)
            if len(tokens.edges) != len(numbers.edges):
                raise ValueError("its tokens are not those of its documents")
        return cls(numbers, tokens, len(data.manifest.shards), description, draws)


def _ranges(content: bytes, most: int, end: int) -> Ranges:
    edges = unpacked(content, most)
    is_outside = edges.min(initial=0) < 0 or edges.max(initial=0) > end
    if len(edges) % 2 or is_outside or (edges[1:] < edges[:-1]).any():
        raise ValueError("its ranges do not lie in the dataset")
    return Ranges(edges)
