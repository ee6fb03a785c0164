"""Which lane fills each row of a batch.

A **lane** is an independent sequence of examples. The lanes take **turns**, one example each, in
the order of their **ranks**: turn number `n` of the run belongs to the lane of rank `n % lanes`. A
batch is the next `batch_size` turns, so no batch size repeats or misses a turn. The rows of a batch
are arranged so that each row stays with the same few lanes at every step, which lets a host read
only its own share.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tfshards._order.ops import Array, Ops

MAX_LANES = 1 << 22


@functools.lru_cache(maxsize=64)
def ranks(lanes: int) -> np.ndarray:
    """Returns each lane's rank: its number with the digits reversed, in a base of prime factors.

    As a result, any 2, 4 or 8 consecutive turns have one turn in each half, quarter or eighth of
    the lanes.

    >>> ranks(8).tolist(), ranks(6).tolist()
    ([0, 4, 2, 6, 1, 5, 3, 7], [0, 2, 4, 1, 3, 5])
    """
    result, factor = np.zeros(1, np.int64), 2
    while (done := len(result)) < lanes:
        while lanes // done % factor:
            factor += 1
        result = (result[:, None] + np.arange(factor) * done).ravel()
    return result


class Teams(NamedTuple):
    """The lanes, divided into `gcd(lanes, batch_size)` teams that each fill equally many rows.

    A team consists of the lanes whose ranks have the same remainder modulo the number of teams.

    Attributes:
        remainders: Each team's remainder, in the order of the teams' rows.
    """

    remainders: Array


def teams(lanes: int, batch_size: int) -> Teams:
    """Returns the teams in order of their first lanes.

    That order lets a host keep its lanes when the batch size changes.

    >>> teams(8, 12).remainders.tolist()
    [0, 2, 1, 3]
    """
    _, first_lanes = np.unique(ranks(lanes) % math.gcd(lanes, batch_size), return_index=True)
    return Teams(np.argsort(first_lanes))


def turns_of_rows(
    ops: Ops, lanes: int, teams: Teams, batch_size: Any, first_turn: Array, rows: Array
) -> Array:
    """Returns the turn that each row gets, in the batch that begins with `first_turn`.

    With 4 lanes and 2 rows, row 0 stays with ranks 0 and 2, which are lanes 0 and 1:

    >>> from tfshards._order.ops import NUMPY
    >>> turns_of_rows(NUMPY, 4, teams(4, 2), 2, np.array([[0], [2], [5]]), np.arange(2)).tolist()
    [[0, 1], [2, 3], [6, 5]]
    """
    count = ops.size(teams.remainders)
    team_rows, team_lanes = batch_size // count, lanes // count
    first = first_turn + (ops.take(teams.remainders, rows // team_rows) - first_turn) % count
    # `team_rows` and `team_lanes` have no common factor, so this gives each of a team's turns to
    # exactly one of its rows. Whatever `first` is, a row gets one of about
    # `team_lanes / team_rows + 1` lanes.
    return first + (rows * team_lanes - first // count % team_lanes) % team_rows * count


def turns_taken(ops: Ops, lanes: int, start: Any, stop: Any) -> Array:
    """Returns how many of the turns from `start` up to `stop` each lane has.

    >>> from tfshards._order.ops import NUMPY
    >>> turns_taken(NUMPY, 4, 1, 7).tolist()
    [1, 2, 2, 1]
    """
    return (stop - start + lanes - 1 - (ops.int64(ranks(lanes)) - start) % lanes) // lanes
