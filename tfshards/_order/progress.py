"""How far each lane has got in one source."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tfshards._order.shuffle import Source, Widening

_MAX_LEAD = 3  # When a mixture begins, no lane may be more examples ahead of another than this.

Place = tuple[int, int]  # A lane, and a position in it.


@dataclasses.dataclass(frozen=True, eq=False)
class Progress:
    """A source's state when a mixture begins.

    A **piece** is what one row gets: `seq_len` tokens of a window, or a row.

    Attributes:
        source: The source.
        seq_len: The length of a piece, or 1 for rows.
        base: The position, in pieces, of the lane that is furthest behind.
        ahead: How far each lane is ahead of `base`. A source with no blocks has a single entry.
        widenings: How many blocks its lanes mix, and from which block on.
        used: No lane has begun an example at or past this position.
        borrowed: Maps each place that has taken over another place's example to that other place.
            See `levelled`.
        passed_over: The number of tokens that changes of `seq_len` have left out so far.
    """

    source: Source
    seq_len: int
    base: int
    ahead: np.ndarray
    widenings: tuple[Widening, ...]
    used: int = 0
    borrowed: Mapping[Place, Place] = dataclasses.field(default_factory=dict)
    passed_over: int = 0

    @classmethod
    def start(cls, source: Source, seq_len: int, lanes: int) -> "Progress":
        ahead = np.zeros(lanes if source.blocks else 1, np.int8)
        mixed = source.blocks.mixed if source.blocks else 1
        return cls(source, seq_len, 0, ahead, (Widening(0, mixed),))

    @property
    def pieces(self) -> int:
        """The number of pieces in one example."""
        return self.source.window // self.seq_len

    @property
    def positions(self) -> np.ndarray:
        return self.ahead.astype(np.int64) + self.base

    @property
    def total(self) -> int:
        """The number of pieces that all lanes together have gone through."""
        return int(self.ahead.sum(dtype=np.int64)) + self.base * len(self.ahead)

    @property
    def epochs(self) -> float:
        return self.total / (self.source.epoch_size(len(self.ahead)) * self.pieces)

    def after(self, counts: np.ndarray) -> "Progress":
        """Returns the state after each lane has had `counts` more pieces."""
        return self._at(self.positions + (counts if self.source.blocks else counts.sum()))

    def at_length(self, seq_len: int) -> "Progress":
        """Returns the state for a new piece length.

        A lane that stands inside a piece of the new length skips ahead to the start of the next
        one.
        """
        if seq_len == self.seq_len:
            return self
        tokens = self.positions * self.seq_len
        passed_over = self.passed_over + int((-tokens % seq_len).sum())
        changed = dataclasses.replace(self, seq_len=seq_len, passed_over=passed_over)
        return changed._at(-(-tokens // seq_len))

    def levelled(self) -> "Progress":
        """Lets the lanes that are furthest ahead take over examples of those furthest behind.

        Each mixture rounds each lane's share, and over many mixtures the rounding errors would add
        up. Some lanes would then be in the next epoch long before the others had finished this one.
        """
        if not self.borrowed and self.ahead.max() <= _MAX_LEAD:
            return self
        examples, begun = np.divmod(self.positions, self.pieces)
        borrowed = {p: other for p, other in self.borrowed.items() if p[1] >= examples[p[0]]}

        def upcoming(lane: int, count: int) -> list[Place]:
            places = ((lane, int(examples[lane]) + n) for n in range(count))
            return [borrowed.pop(place, place) for place in places]

        def move(lane: int, by: int, queue: list[Place]) -> None:
            examples[lane] += by
            borrowed.update({(lane, int(examples[lane]) + n): each for n, each in enumerate(queue)})

        while np.ptp(examples) > _MAX_LEAD:
            ends = (np.flatnonzero(examples == end) for end in (examples.min(), examples.max()))
            for behind, ahead in zip(*map(np.ndarray.tolist, ends), strict=False):
                # An example that a lane has begun stays first in that lane.
                *kept, handed = upcoming(behind, 1 + bool(begun[behind]))
                move(behind, 1, kept)
                move(ahead, -1, [*upcoming(ahead, bool(begun[ahead])), handed])
        return dataclasses.replace(self, borrowed=borrowed)._at(examples * self.pieces + begun)

    def _at(self, positions: np.ndarray) -> "Progress":
        base, last = int(positions.min()), int(positions.max())
        ahead = (positions - base).astype(np.min_scalar_type(base - last - 1))
        used = max(self.used, -(-last // self.pieces))
        return dataclasses.replace(self, base=base, ahead=ahead, used=used)
