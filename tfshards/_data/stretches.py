"""How the graph reads selected documents: it cuts their tokens out of the stored records."""

from typing import NamedTuple

import tensorflow as tf

from tfshards._data.graph import int64
from tfshards._data.ops import GRAPH
from tfshards._data.shards import split_at_shards
from tfshards._format.documents import NEAR_TOKENS
from tfshards._format.ranges import Ranges


class Stretches(NamedTuple):
    """Stored tokens that, end to end, are some ranges of a selection's stream.

    Attributes:
        starts: Where each stretch begins among the stored tokens.
        lengths: The number of tokens in each.
        lows: Where each range of stored tokens begins that must be read for them.
        highs: Where each of those ends.
    """

    starts: tf.Tensor
    lengths: tf.Tensor
    lows: tf.Tensor
    highs: tf.Tensor


class ChosenTokens:
    """The positions of selected tokens, as tensors."""

    def __init__(self, tokens: Ranges) -> None:
        self._splits, self._starts = int64(tokens.splits), int64(tokens.starts)

    def stretches(self, lows: tf.Tensor, highs: tf.Tensor) -> Stretches:
        """Finds ranges of the selection's stream. They must ascend, and not overlap."""
        number, first, after = split_at_shards(self._splits, lows, highs)
        starts, lengths = GRAPH.take(self._starts, number) + first, after - first
        is_apart = starts[1:] - (starts + lengths)[:-1] > NEAR_TOKENS
        begins, ends = tf.concat([[True], is_apart], 0), tf.concat([is_apart, [True]], 0)
        read = GRAPH.take(starts, GRAPH.nonzero(begins))
        return Stretches(starts, lengths, read, GRAPH.take(starts + lengths, GRAPH.nonzero(ends)))


def moved(found: tf.Tensor, places: tf.Tensor, lengths: tf.Tensor, *, as_spans: bool) -> tf.Tensor:
    """Returns where positions lie once all but the stretches at `places` has been cut out.

    A position in a gap is dropped, or with `as_spans` moved to the gap's end.
    """
    own = tf.maximum(GRAPH.count_to(places, found) - 1, 0)
    within, length = found - GRAPH.take(places, own), GRAPH.take(lengths, own)
    result = GRAPH.take(GRAPH.before(lengths), own) + tf.minimum(tf.maximum(within, 0), length)
    if as_spans:
        return result
    return GRAPH.take(result, GRAPH.nonzero((within >= 0) & (within < length)))
