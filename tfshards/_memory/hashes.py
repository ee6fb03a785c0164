"""The hashes that key a memory. Existing memories depend on every constant here."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._base.choices import HashBits
from tfshards._base.errors import OptionError, check_choice
from tfshards._flow.values import MisfitError, as_array

_BASE = 100003


def integers(values: Any) -> np.ndarray:
    """Converts to an array, and keeps integers as integers.

    numpy alone would make floats of an empty list, and of 2**63 beside a smaller number.
    """
    try:
        array = as_array(values)
    except MisfitError as error:
        raise OptionError(f"{values!r:.80} {error}.") from None
    return array if array.size or hasattr(values, "dtype") else array.astype(np.int64)


def as_int64(values: Any, name: str) -> tf.Tensor:
    """Converts integers to an int64 tensor. A uint64 keeps its bits, and may become negative."""
    if not any(map(tf.is_tensor, values if isinstance(values, list | tuple) else [values])):
        values = integers(values)
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_integer:
        raise OptionError(f"{name} must be integers; got {values.dtype.name}.")
    return tf.bitcast(values, tf.int64) if values.dtype == tf.uint64 else tf.cast(values, tf.int64)


def text_hash(text_ids: Any) -> tf.Tensor:
    """Returns each passage's int64 identifier.

    The identifier is a polynomial in 100003 whose coefficients are the passage's ids, including the
    padding.

    >>> text_hash([[0, 7], [2, 1]]).numpy().tolist()
    [7, 200007]

    Args:
        text_ids: The passages' token ids, with the tokens on the last axis.
    """
    ids = as_int64(text_ids, "text_ids")
    bases = tf.fill(tf.shape(ids)[-1:], tf.constant(_BASE, tf.int64))
    return tf.reduce_sum(ids * tf.math.cumprod(bases, exclusive=True, reverse=True), -1)


def mention_hash(start_positions: Any, text_identifiers: Any, *, bits: HashBits = 32) -> tf.Tensor:
    """Returns each mention's hash, which is its key in a memory.

    >>> mention_hash([1], [2]).numpy().tolist()
    [14]

    Args:
        start_positions: The position of each mention's first token in its passage.
        text_identifiers: The `text_hash` of each mention's passage.
        bits: 32 for int32 hashes, or 64 for int64 hashes, which seldom collide.
    """
    check_choice("bits", bits, HashBits)
    identifiers = as_int64(text_identifiers, "text_identifiers")
    total = as_int64(start_positions, "start_positions") + identifiers
    return tf.cast(total * (total + 1) + identifiers, f"int{bits}")
