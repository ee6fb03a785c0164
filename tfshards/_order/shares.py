"""How a mixture's sources share each lane's turns.

The sources are the leaves of a binary tree, whose inner nodes are **forks**. Of a lane's first `n`
turns at a fork, the left side gets `floor(n * share + phase)`. Each lane has its own **phase**, and
the phases are spread evenly over [0, 1), so at the top fork the lanes' counts add up to exactly
`floor(n * share * lanes)`. Every lane also goes through every source at the same pace, which is
what lets a source keep its own order and epochs.

The tree is full, and stored level by level: fork `i` leads to `2 * i + 1` and `2 * i + 2`. Below a
source that needs fewer levels, the forks send everything left.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._order.ops import NUMPY, Array, Ops

_MAX_DENOMINATOR = 1 << 20
# Their square roots give each level of the tree unrelated phases.
_PRIMES = (2, 3, 7, 13, 19, 29, 31, 43, 53, 61)
MAX_SOURCES = 2 ** len(_PRIMES)


class Tree(NamedTuple):
    """The forks of a mixture's tree, level by level.

    Attributes:
        depth: The number of levels.
        left: For each fork, the numerator of the left side's share.
        whole: For each fork, the denominator of that share.
        phases: `[forks, lanes]`: each lane's phase at each fork, in units of `1 / lanes`.
    """

    depth: Any
    left: Array
    whole: Array
    phases: Array


def divide(weights: Sequence[Fraction], taken: Sequence[int], lanes: int) -> tuple[Tree, list[int]]:
    """Returns the tree for some weights, and each weight's leaf.

    `taken` counts the pieces that each source has given in earlier mixtures. The phases are shifted
    by these counts, so that a fork's rounding continues where it left off.

    >>> tree, leaves = divide([Fraction(3), Fraction(1)], [0, 0], 4)
    >>> counts(NUMPY, tree, np.array([1, 1, 1, 1])).tolist()
    [[0, 1, 1, 1], [1, 0, 0, 0]]
    """
    depth = (len(weights) - 1).bit_length()
    scale = math.lcm(*(weight.denominator for weight in weights))
    sums = [0, *itertools.accumulate(w.numerator * (scale // w.denominator) for w in weights)]
    phases = np.empty((2**depth - 1, lanes), np.min_scalar_type(-lanes))
    level, shares = [(0, len(weights))], list[tuple[int, int]]()
    for prime in _PRIMES[:depth]:
        above, level, lattice = level, [], _lattice(prime, lanes)
        for low, high in above:
            middle, share = high, Fraction(1)
            if high - low > 1:
                middle = (low + high) // 2
                share = _rounded(Fraction(sums[middle] - sums[low], sums[high] - sums[low]))
            phases[len(shares)] = (lattice + sum(taken[low:middle]) % lanes) % lanes
            shares.append(share.as_integer_ratio())
            level += [(low, middle), (middle, high)]
    left, whole = np.array(shares, np.int64).reshape(-1, 2).T
    leaves = [leaf for leaf, (low, high) in enumerate(level) if low < high]
    return Tree(depth, left, whole, phases), leaves


def _rounded(share: Fraction) -> Fraction:
    if not 0 < (rounded := share.limit_denominator(_MAX_DENOMINATOR)) < 1:
        raise OptionError("A mixture's weights must each be at least a millionth of their sum.")
    return rounded


def _lattice(prime: int, lanes: int) -> np.ndarray:
    """Returns a permutation of `range(lanes)`, in steps of about `sqrt(prime) * lanes`."""
    step = math.isqrt(prime * lanes**2)
    while math.gcd(step, lanes) > 1:
        step += 1
    return np.arange(lanes) * step % lanes


def _to_left(ops: Ops, turns: Array, left: Array, whole: Array, phases: Array, lanes: Any) -> Array:
    return (turns * left + ops.int64(phases) * whole // lanes) // whole


def follow(ops: Ops, tree: Tree, lanes: int, lane: Array, turn: Array) -> tuple[Array, Array]:
    """Returns the leaf that gets each turn, and how many of the lane's earlier turns it got."""
    phases = ops.reshape(tree.phases, [-1])

    def descend(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        fork, turn = state
        share = ops.take(tree.left, fork), ops.take(tree.whole, fork)
        phase = ops.take(phases, fork * lanes + lane)
        earlier = _to_left(ops, turn, *share, phase, lanes)
        goes_left = _to_left(ops, turn + 1, *share, phase, lanes) - earlier
        return 2 * fork + 2 - goes_left, ops.where(goes_left > 0, earlier, turn - earlier)

    fork, turn = ops.loop(tree.depth, descend, (lane * 0, turn))
    return fork - ops.size(tree.left), turn


def counts(ops: Ops, tree: Tree, turns: Array) -> Array:
    """Divides each lane's first `turns` among the leaves. Returns `[leaves, lanes]`."""
    lanes = ops.size(turns)

    def descend(_: Any, turns: Array) -> Array:
        forks = slice(ops.size(turns) - 1, 2 * ops.size(turns) - 1)
        share = tree.left[forks][:, None], tree.whole[forks][:, None]
        left = _to_left(ops, turns, *share, tree.phases[forks], lanes)
        return ops.interleave(left, turns - left)

    return ops.loop(tree.depth, descend, turns[None])


def count_of(tree: Tree, leaf: int, turns: np.ndarray) -> np.ndarray:
    """Returns one row of `counts`, without working out the others. The lanes are the last axis."""
    fork, lanes = 0, turns.shape[-1]
    for level in reversed(range(tree.depth)):
        left = _to_left(NUMPY, turns, tree.left[fork], tree.whole[fork], tree.phases[fork], lanes)
        goes_right = leaf >> level & 1
        fork, turns = 2 * fork + 1 + goes_right, turns - left if goes_right else left
    return turns


def turn_of(tree: Tree, leaf: int, lane: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Undoes `follow`: returns the lane's turn that a leaf gets after `earlier` others."""
    node, lanes, turn = leaf + len(tree.left), tree.phases.shape[1], earlier
    while node:
        node, goes_right = divmod(node - 1, 2)
        left, whole = tree.left[node], tree.whole[node]
        phase = NUMPY.int64(tree.phases[node][lane]) * whole // lanes
        if goes_right:
            turn = (turn * whole + phase) // (whole - left)
        else:
            turn = ((turn + 1) * whole - phase - 1) // left
    return turn


def _path(tree: Tree, leaf: int) -> list[tuple[int, int]]:
    """Returns the numerator and denominator of a leaf's share at each fork, from the bottom up."""
    shares, node = [], leaf + len(tree.left)
    while node:
        node, goes_right = divmod(node - 1, 2)
        left, whole = tree.left.item(node), tree.whole.item(node)
        shares.append((whole - left if goes_right else left, whole))
    return shares


def share_of(tree: Tree, leaf: int) -> Fraction:
    """Returns the share of all turns that a leaf gets."""
    path = _path(tree, leaf)
    return Fraction(math.prod(part for part, _ in path), math.prod(whole for _, whole in path))


def turns_within(tree: Tree, leaf: int, examples: int) -> int:
    """Returns a number of turns in which no lane can get more than `examples` from a leaf."""
    for part, whole in _path(tree, leaf):
        examples = examples * whole // part
    return examples
