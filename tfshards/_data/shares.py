"""How a mixture's sources share the slots of each step, by arithmetic.

The sources are the leaves of a binary tree. Of a slot's first `n` turns at a fork, the left side
gets `floor(n * share + phase)`. The slots' phases are spread evenly over [0, 1), so at the top fork
their counts add up to exactly `floor(n * share * slots)`. Every slot also goes through every source
at the same pace, which is what lets a source keep its own order and epochs.
"""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import OptionError

_MAX_DENOMINATOR = 1 << 20
_PRIMES = (2, 3, 7, 13, 19, 29, 31, 43, 53, 61)  # Their roots give each depth unrelated phases.
MAX_SOURCES = 2 ** len(_PRIMES)


class _Fork(NamedTuple):
    left: int  # The left side's share is `left / whole`.
    whole: int
    goes_left: bool
    phases: np.ndarray  # Of this host's slots, in units of `1 / whole`.

    @property
    def own(self) -> int:
        return self.left if self.goes_left else self.whole - self.left


@dataclasses.dataclass(frozen=True)
class Share:
    """One source's turns. The methods take ints, arrays or tensors."""

    forks: tuple[_Fork, ...]

    @property
    def fraction(self) -> Fraction:
        return math.prod((Fraction(fork.own, fork.whole) for fork in self.forks), start=Fraction(1))

    def turns(self, steps: Any) -> Any:
        """The examples that each slot has taken from this source after `steps` steps."""
        for fork in self.forks:
            left = (steps * fork.left + fork.phases) // fork.whole
            steps = left if fork.goes_left else steps - left
        return steps

    def fewest_turns(self, steps: Any) -> Any:
        """No slot has had fewer turns than this, or more than `len(forks)` above it."""
        for fork in self.forks:
            steps = steps * fork.own // fork.whole
        return steps

    def first_step_with(self, turns: Any) -> Any:
        """The inverse of `fewest_turns`."""
        for fork in reversed(self.forks):
            turns = -(-turns * fork.whole // fork.own)
        return turns

    def steps_within(self, turns: int) -> int:
        """The steps after which no slot can have had more than `turns`."""
        for fork in reversed(self.forks):
            turns = turns * fork.whole // fork.own
        return turns


def divide(
    weights: Sequence[Fraction], batch_size: int, slots: range, depth: int = 0
) -> list[Share]:
    """Returns each weight's share.

    >>> a, b = divide([Fraction(3), Fraction(1)], 4, range(4))
    >>> a.turns(1).tolist(), b.turns(1).tolist(), a.turns(4).tolist()
    ([0, 1, 1, 1], [1, 0, 0, 0], [3, 3, 3, 3])
    """
    if len(weights) == 1:
        return [Share(())]
    sides = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = Fraction(sum(sides[0]), sum(weights)).limit_denominator(_MAX_DENOMINATOR)
    if not 0 < share < 1:
        raise OptionError("A mixture's weights must each be at least a millionth of their sum.")
    step = math.isqrt(_PRIMES[depth] * batch_size**2)
    while math.gcd(step, batch_size) > 1:
        step += 1
    phases = np.array(slots, np.int64) * step % batch_size * share.denominator // batch_size
    return [
        Share((_Fork(share.numerator, share.denominator, side is sides[0], phases), *below.forks))
        for side in sides
        for below in divide(side, batch_size, slots, depth + 1)
    ]
