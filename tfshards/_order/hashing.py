"""Hashes and permutations that depend only on a key, written as plain arithmetic.

They are written here because no library promises the same random numbers across versions, and
TensorFlow's `index_shuffle` is not a permutation for some sizes.
"""

from typing import Any

from tfshards._order.ops import Array, Ops

_SWAP_ROUNDS = 32
# SplitMix64's constants, as the int64 values with the same bits. The first is the golden ratio.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_COLLATE_STREAM, GROUPING_STREAM = -1, -2  # No source of a mixture has these numbers.


def keyed(ops: Ops, key: Any, *numbers: Any) -> Array:
    """Hashes integers, which broadcast, to 63 bits. Each number takes one SplitMix64 step."""
    bits = ops.unsigned(key)
    for number in numbers:
        bits = bits + ops.unsigned(number + 1) * ops.unsigned(_GOLDEN)
        for shift, factor in _MIXERS:
            bits = (bits ^ ops.right_shift(bits, shift)) * ops.unsigned(factor)
        bits = ops.right_shift(bits ^ ops.right_shift(bits, 31), 1)
    return ops.signed(bits)


def evenly_spaced(ops: Ops, key: Array, numbers: Array) -> Array:
    """Like `keyed`, but the results for consecutive numbers lie about equally far apart."""
    bits = ops.unsigned(key) * ops.unsigned(2) + ops.unsigned(numbers) * ops.unsigned(_GOLDEN)
    return ops.signed(ops.right_shift(bits, 1))


def permute(ops: Ops, positions: Array, size: Any, key: Array, *, undo: bool = False) -> Array:
    """Maps positions through a keyed permutation of `range(size)`, which is never built.

    This is the swap-or-not shuffle. Each round pairs every position with its mirror image about a
    random point, and swaps each pair or not, so it is a permutation for any size. With `undo`, the
    rounds run in the opposite order, which gives the inverse permutation.
    """

    def swap(number: Any, positions: Array) -> Array:
        round_key = keyed(ops, key, _SWAP_ROUNDS - 1 - number if undo else number)
        partners = (round_key - positions) % size
        swapped = keyed(ops, round_key, ops.maximum(positions, partners)) & 1 > 0
        return ops.where(swapped, partners, positions)

    return ops.loop(_SWAP_ROUNDS, swap, positions)


def collate_seed(ops: Ops, seed: int, step: Any, first_row: Any) -> Array:
    """Returns the seed (two integers) for `collate` on the global batch's rows from `first_row`."""
    return keyed(ops, seed, _COLLATE_STREAM, step, first_row, ops.arange(2))
