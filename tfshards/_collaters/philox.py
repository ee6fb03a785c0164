"""The random integers of `tf.random.stateless_uniform`, in numpy.

TensorFlow uses Philox 4x32 with ten rounds. numpy's own Philox has words of 64 bits.
"""

import numpy as np

_FACTORS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SEED_KEY = 0x3EC8F720, 0x02461E29  # The key with which TensorFlow scrambles a seed.
_WORD = 2**32 - 1


def random_words(seed: tuple[int, int], count: int) -> np.ndarray:
    """Returns `count` numbers of 32 bits."""
    halves = [[each >> shift & _WORD] for each in seed for shift in (0, 32)]
    *key, third, fourth = _philox(np.array(halves, np.uint64), _SEED_KEY)[:, 0].tolist()
    counters = np.empty((4, -(-count // 4)), np.uint64)
    counters[0], counters[1:] = np.arange(counters.shape[1]), [[0], [third], [fourth]]
    return _philox(counters, tuple(key)).T.ravel()[:count]


def _philox(counters: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
    """Hashes each column of four words."""
    a, b, c, d = counters
    for _ in range(10):
        first, second = a * _FACTORS[0], c * _FACTORS[1]
        a, c = (second >> 32) ^ b ^ key[0], (first >> 32) ^ d ^ key[1]
        b, d = second & _WORD, first & _WORD
        key = tuple((word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True))
    return np.stack([a, b, c, d])
