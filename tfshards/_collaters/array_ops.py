"""What masking is written in, in numpy. `graph_ops` has the same names, and describes them."""

import math
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._collaters.philox import random_words

array, arange, concatenate, where, is_among = (
    np.asarray,
    np.arange,
    np.concatenate,
    np.where,
    np.isin,
)
sizes, take = np.shape, np.take


def cast(values: Any, dtype: Any) -> np.ndarray:
    return np.asarray(values).astype(dtype)


def count(flags: np.ndarray) -> np.ndarray:
    return flags.sum(axis=1, keepdims=True)


def as_seed(seed: Any) -> np.ndarray:
    pair = np.random.default_rng().integers(2**62, size=2) if seed is None else np.ravel(seed)
    if pair.dtype.kind not in "iu" or len(pair) not in (1, 2):
        raise OptionError(f"seed must be an integer or a pair of them; got {seed!r:.80}.")
    return np.broadcast_to(pair.astype(np.int64), 2)


def draws(seed: np.ndarray, stream: int, shape: Any, limit: int) -> np.ndarray:
    words = random_words((int(seed[0]), int(seed[1]) + (stream << 32)), math.prod(shape))
    return (words % limit).astype(np.int32).reshape(shape)


def best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    scores = np.pad(scores, [(0, 0), (0, max(count - scores.shape[1], 0))], constant_values=-1)
    # With its place in it, each key differs, so a quick sort orders equal scores as `top_k` does.
    keys = np.sort((-scores.astype(np.int64) << 32) + np.arange(scores.shape[1]))[:, :count]
    return -(keys >> 32), keys & (2**32 - 1)


def scattered(places: np.ndarray, values: np.ndarray, shape: Any) -> np.ndarray:
    result = np.zeros(math.prod(shape), values.dtype)
    np.add.at(result, places.ravel(), values.ravel())
    return result.reshape(shape)
