"""The order's array operations, as graph ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import int64
from tfshards._order.ops import Ops


def _int64(values: Any) -> tf.Tensor:
    if not tf.is_tensor(values):
        return int64(np.asarray(values, np.int64))
    return tf.cast(values, tf.int64)


def _unsigned(values: Any) -> tf.Tensor:
    if not tf.is_tensor(values):
        return tf.constant(np.asarray(values, np.int64).view(np.uint64))
    return tf.bitcast(values, tf.uint64)


def _size(values: tf.Tensor) -> tf.Tensor:
    return tf.shape(values, tf.int64)[0] if values.shape.rank > 1 else tf.size(values, tf.int64)


def _take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers with the raw op. `tf.gather` adds a node for the axis, which slows the start."""
    return tf.raw_ops.Gather(params=values, indices=indices)


def _arange(count: Any) -> tf.Tensor:
    return tf.raw_ops.Range(start=int64(0), limit=int64(count), delta=int64(1))


def _owners(sizes: tf.Tensor) -> tf.Tensor:
    """Returns each member's group, for groups of these sizes laid end to end.

    Group `n` gets a range that starts at `n * 2**32`, whose high bits are then the group's number.
    That is quicker than `tf.repeat`.
    """
    firsts = _arange(_size(sizes)) * 2**32
    numbers = tf.raw_ops.RaggedRange(starts=firsts, limits=firsts + sizes, deltas=int64(1))[1]
    return tf.bitwise.right_shift(numbers, 32)


def _argsort(values: tf.Tensor) -> tf.Tensor:
    """Sorts stably, since `top_k` puts the lower index first among equal values."""
    return tf.cast(tf.math.top_k(-values, tf.shape(values)[-1]).indices, tf.int64)


def _argsort_within(values: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Sorts the groups of each size as the rows of one matrix."""
    firsts, distinct = tf.cumsum(sizes, exclusive=True), tf.unique(sizes).y

    def sort(number: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        size = _take(distinct, number)
        starts = _take(firsts, tf.where(tf.equal(sizes, size)))
        places = starts + _arange(size)
        order = starts + _argsort(_take(values, places))
        return tf.tensor_scatter_nd_update(result, places[..., None], order)

    return _loop(_size(distinct), sort, tf.zeros_like(values))


def _loop(count: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    shapes = tf.nest.map_structure(lambda each: tf.TensorShape([None] * each.shape.rank), state)
    return tf.while_loop(
        lambda number, _: number < count,
        lambda number, state: (number + 1, body(number, state)),
        (int64(0), state),
        (tf.TensorShape([]), shapes),
        parallel_iterations=1,
    )[1]


class _Table:
    """A list of named tuples of arrays that a scalar tensor can index.

    Each field's arrays are stored as one constant, joined along their first axis.
    """

    def __init__(self, rows: Sequence[Any]) -> None:
        self._kind, self._columns = type(rows[0]), list[tuple[tf.Tensor, tf.Tensor | None]]()
        for column in zip(*rows, strict=True):
            if np.ndim(column[0]):
                splits = int64(np.cumsum([0, *map(len, column)]))
                self._columns.append((tf.constant(np.concatenate(column)), splits))
            else:
                self._columns.append((int64(column), None))
        self._is_single = len(rows) == 1

    def __getitem__(self, number: tf.Tensor) -> Any:
        return self._kind(*(self._cell(*column, number) for column in self._columns))

    def _cell(self, values: tf.Tensor, splits: tf.Tensor | None, number: tf.Tensor) -> tf.Tensor:
        if splits is None:
            return _take(values, number)
        if self._is_single:
            return values
        return _take(values, tf.range(_take(splits, number), _take(splits, number + 1)))


GRAPH = Ops(
    int64=_int64,
    float32=lambda values: tf.cast(values, tf.float32),
    unsigned=_unsigned,
    signed=lambda bits: tf.bitcast(bits, tf.int64),
    right_shift=tf.bitwise.right_shift,
    arange=_arange,
    size=_size,
    reshape=lambda values, shape: tf.reshape(values, int64(shape)),
    concatenate=lambda parts: tf.concat(list(parts), 0),
    owners=_owners,
    repeat=lambda values, counts: _take(values, _owners(counts)),
    where=lambda flags, yes, no: tf.where(flags, int64(yes), int64(no)),
    equal=tf.equal,
    minimum=tf.minimum,
    maximum=tf.maximum,
    take=_take,
    put=lambda values, indices, new: tf.tensor_scatter_nd_update(values, indices[:, None], new),
    interleave=lambda even, odd: tf.reshape(tf.stack([even, odd], 1), [-1, tf.shape(even)[1]]),
    row_sums=lambda values: tf.reduce_sum(values, 1),
    before=lambda values: tf.cumsum(values, exclusive=True),
    nonzero=lambda flags: tf.reshape(tf.where(flags), [-1]),
    count_to=lambda ascending, values: tf.searchsorted(ascending, values, "right", tf.int64),
    argsort=_argsort,
    argsort_within=_argsort_within,
    unique=lambda values: tuple(tf.unique(values, tf.int64)),
    group_max=tf.math.unsorted_segment_max,
    loop=_loop,
    table=_Table,
)
