"""The few array operations that the order is written in, so that it runs in numpy and in a graph.

Arithmetic, comparisons and slices are Python's own operators, which both libraries take.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# An int64 or bool array or tensor. It is a vector unless its description gives a shape.
Array = Any

LOWEST = np.iinfo(np.int64).min


@dataclasses.dataclass(frozen=True)
class Ops:
    """The array operations of one library. Those not described here work as they do in numpy.

    Attributes:
        int64: Converts to int64.
        float32: Converts to float32.
        unsigned: Gives the same bits as uint64, whose arithmetic wraps around.
        signed: Undoes `unsigned`.
        owners: `owners(sizes)` gives each member's group, for groups of these sizes laid end to
            end.
        take: `take(values, indices)` is `values[indices]`.
        put: `put(values, indices, new)` returns a copy in which `values[indices]` is `new`.
        interleave: Alternates the rows of two matrices.
        row_sums: Adds up each row of a matrix.
        before: Returns the sum of the values before each value (an exclusive cumulative sum).
        nonzero: Returns the indices of the true values.
        count_to: `count_to(ascending, values)` counts, for each value, the items of `ascending`
            that are not above it.
        argsort: Returns the indices that sort a vector. Equal values keep their order.
        argsort_within: `argsort_within(values, sizes)` is `argsort` within each of the consecutive
            groups of these sizes.
        unique: Returns the distinct values in order of appearance, and each value's index in them.
        group_max: `group_max(values, groups, count)` is each group's largest value, or `LOWEST`.
        loop: `loop(count, body, state)` runs `state = body(number, state)` for each number.
        table: Turns a list of named tuples of one type into a table that can be indexed by one of
            the library's scalars.
    """

    int64: Callable[[Any], Array]
    float32: Callable[[Array], Array]
    unsigned: Callable[[Any], Array]
    signed: Callable[[Array], Array]
    right_shift: Callable[[Array, int], Array]
    arange: Callable[[Any], Array]
    size: Callable[[Array], Any]
    reshape: Callable[[Array, Sequence[Any]], Array]
    concatenate: Callable[[Sequence[Array]], Array]
    owners: Callable[[Array], Array]
    repeat: Callable[[Array, Array], Array]
    where: Callable[[Array, Any, Any], Array]
    equal: Callable[[Any, Any], Array]
    minimum: Callable[[Any, Any], Array]
    maximum: Callable[[Any, Any], Array]
    take: Callable[[Array, Array], Array]
    put: Callable[[Array, Array, Array], Array]
    interleave: Callable[[Array, Array], Array]
    row_sums: Callable[[Array], Array]
    before: Callable[[Array], Array]
    nonzero: Callable[[Array], Array]
    count_to: Callable[[Array, Array], Array]
    argsort: Callable[[Array], Array]
    argsort_within: Callable[[Array, Array], Array]
    unique: Callable[[Array], tuple[Array, Array]]
    group_max: Callable[[Array, Array, Any], Array]
    loop: Callable[[Any, Callable[[Any, Any], Any], Any], Any]
    table: Callable[[Sequence[Any]], Any]

    def spread(self, sizes: Array) -> tuple[Array, Array]:
        """For groups of these sizes, returns each member's group and its index within the group.

        >>> [each.tolist() for each in NUMPY.spread(np.array([2, 0, 1]))]
        [[0, 0, 2], [0, 1, 0]]
        """
        groups = self.owners(sizes)
        return groups, self.arange(self.size(groups)) - self.take(self.before(sizes), groups)

    def distinct(self, keys: Array) -> tuple[Array, Array]:
        """Groups equal keys. Returns the index of one member of each group, and each key's group.

        >>> [each.tolist() for each in NUMPY.distinct(np.array([7, 3, 7]))]
        [[2, 1], [0, 1, 0]]
        """
        values, groups = self.unique(keys)
        return self.group_max(self.arange(self.size(keys)), groups, self.size(values)), groups

    def repeats_before(self, values: Array) -> Array:
        """Counts, for each value, the equal ones that precede it.

        >>> NUMPY.repeats_before(np.array([5, 2, 5, 5, 2])).tolist()
        [0, 0, 1, 2, 1]
        """
        order = self.argsort(values)
        ascending = self.take(values, order)
        places = self.arange(self.size(values)) - self.count_to(ascending, ascending - 1)
        return self.put(values, order, places)

    def rows(self, columns: Any, indices: Array) -> Any:
        """Takes the same indices from each array of a named tuple."""
        return type(columns)(*(self.take(column, indices) for column in columns))


def _put(values: np.ndarray, indices: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = values.copy()
    result[indices] = new
    return result


def _argsort_within(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    result, firsts = np.empty(len(values), np.int64), np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        starts = firsts[sizes == size][:, None]
        places = starts + np.arange(size)
        result[places] = starts + np.argsort(values[places], kind="stable")
    return result


def _unique(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, firsts, groups = np.unique(values, return_index=True, return_inverse=True)
    is_first = np.zeros(len(values), bool)
    is_first[firsts] = True
    return values[is_first], (np.cumsum(is_first) - 1)[firsts][groups]


def _group_max(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    result = np.full(count, LOWEST)
    np.maximum.at(result, groups, values)
    return result


def _loop(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    for number in range(count):
        state = body(number, state)
    return state


NUMPY = Ops(
    int64=lambda values: np.asarray(values, np.int64),
    float32=lambda values: values.astype(np.float32),
    # numpy warns when a scalar's arithmetic wraps around, so scalars become arrays.
    unsigned=lambda values: np.atleast_1d(np.asarray(values, np.int64)).view(np.uint64),
    signed=lambda bits: bits.view(np.int64),
    right_shift=lambda bits, count: bits >> count,
    arange=np.arange,
    size=len,
    reshape=np.reshape,
    concatenate=np.concatenate,
    owners=lambda sizes: np.repeat(np.arange(len(sizes)), sizes),
    repeat=np.repeat,
    where=np.where,
    equal=np.equal,
    minimum=np.minimum,
    maximum=np.maximum,
    take=lambda values, indices: values[indices],
    put=_put,
    interleave=lambda even, odd: np.stack([even, odd], 1).reshape(2 * len(even), -1),
    row_sums=lambda values: values.sum(axis=1),
    before=lambda values: np.cumsum(values) - values,
    nonzero=np.flatnonzero,
    count_to=lambda ascending, values: np.searchsorted(ascending, values, "right"),
    argsort=lambda values: np.argsort(values, kind="stable"),
    argsort_within=_argsort_within,
    unique=_unique,
    group_max=_group_max,
    loop=_loop,
    table=list,
)
