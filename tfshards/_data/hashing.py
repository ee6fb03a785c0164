"""Keyed randomness as arithmetic. Users' checkpoints depend on every constant here.

TensorFlow's random ops promise no stable stream across versions, and its `index_shuffle` is not a
permutation for some sizes.
"""

from typing import Any

import tensorflow as tf

from tfshards._data.graph import int64

_SWAP_ROUNDS = 32


def _uint64(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint64)


def _shifted(bits: tf.Tensor, count: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, _uint64(count))


def keyed(key: Any, *numbers: Any) -> tf.Tensor:
    """Hashes int64 tensors, which broadcast, to 63 bits. Each number takes one SplitMix64 step."""
    bits = tf.bitcast(int64(key), tf.uint64)
    for number in numbers:
        bits += (tf.bitcast(int64(number), tf.uint64) + _uint64(1)) * _uint64(0x9E3779B97F4A7C15)
        bits = tf.bitwise.bitwise_xor(bits, _shifted(bits, 30)) * _uint64(0xBF58476D1CE4E5B9)
        bits = tf.bitwise.bitwise_xor(bits, _shifted(bits, 27)) * _uint64(0x94D049BB133111EB)
        bits = _shifted(tf.bitwise.bitwise_xor(bits, _shifted(bits, 31)), 1)
    return tf.bitcast(bits, tf.int64)


def permute(positions: tf.Tensor, size: int, key: tf.Tensor) -> tf.Tensor:
    """Maps positions through a keyed permutation of `range(size)`, which is never built.

    This is the swap-or-not shuffle. Each round pairs every position with its mirror image about a
    random point, and swaps each pair or not, so it is a permutation for any size.
    """
    keys = keyed(key, tf.range(_SWAP_ROUNDS, dtype=tf.int64))

    def swap(number: tf.Tensor, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        round_key = tf.gather(keys, number)
        partners = (round_key - positions) % size
        swapped = keyed(round_key, tf.maximum(positions, partners)) % 2 > 0
        return number + 1, tf.where(swapped, partners, positions)

    start = (tf.constant(0), positions)
    return tf.while_loop(lambda number, _: number < _SWAP_ROUNDS, swap, start)[1]
