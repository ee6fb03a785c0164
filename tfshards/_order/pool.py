"""Which pieces a reader holds in memory, and which it must read next.

A block is read once, when a row first needs one of its pieces. The block's other pieces wait in the
**pool** for their steps. The pool is only a cache: whatever it holds or drops, the batches are the
same.
"""

from typing import Any, NamedTuple

from tfshards._order.batches import BLOCK_NUMBERS
from tfshards._order.ops import Array, Ops
from tfshards._order.spans import Span

_LATEST = 2**63 - 1


class Pool(NamedTuple):
    """What each slot of a reader's memory holds.

    Attributes:
        seq_len: The length of the pieces.
        starts: Where each slot's piece begins.
        due: About when each slot's piece is needed, on the clock of `Span.begins`. After that time
            the slot can be reused.
    """

    seq_len: Any
    starts: Array
    due: Array


def empty_pool(ops: Ops) -> Pool:
    return Pool(ops.int64(0), ops.arange(0), ops.arange(0))


class Missing(NamedTuple):
    """Pieces to read, in ascending order, with their blocks and the slots to put them in."""

    starts: Array
    blocks: Array
    slots: Array


def refill(ops: Ops, pool: Pool, span: Span) -> tuple[Pool, Missing, Array]:
    """Returns the new pool for a span, the pieces to read into it, and each pick's slot."""
    pieces, held = span.pieces, ops.size(pool.starts)
    is_valid = ops.equal(pool.seq_len, span.seq_len)
    old = ops.where(is_valid, pool.starts, -1 - ops.arange(held))
    # From here on, each distinct piece has an index. An index below `held` is the piece's slot.
    starts, index = ops.unique(ops.concatenate([old, pieces.starts]))
    index, count, picks = index[held:], ops.size(starts), ops.reshape(span.picks, [-1])
    picked = ops.take(index, picks)
    is_needed = ops.group_max(picked, picked, count) >= 0
    block_count = BLOCK_NUMBERS * ops.size(index)
    missed = ops.group_max(picked, ops.take(pieces.blocks, picks), block_count) >= held

    waits = (pieces.waits >= 0) & ((index < held) | ops.take(missed, pieces.blocks))
    due = ops.group_max(ops.where(waits, span.ends + pieces.waits, -1), index, count)
    earlier = ops.where(due[:held] < -1, ops.where(is_valid, pool.due, -1), due[:held])
    due = ops.concatenate([earlier, due[held:]])
    is_kept = is_needed | ((due >= span.begins) & (due < _horizon(ops, due, span)))

    new = ops.nonzero(is_kept[held:]) + held
    new = ops.take(new, ops.argsort(ops.take(starts, new)))
    free = ops.nonzero(~is_kept[:held])
    added = ops.maximum(ops.size(new) - ops.size(free), 0)
    slots = ops.concatenate([free, held + ops.arange(added)])[: ops.size(new)]
    blocks = ops.take(ops.group_max(pieces.blocks, index, count), new)
    moved = (ops.put(each, slots, ops.take(each, new))[: held + added] for each in (starts, due))
    rows = ops.take(ops.put(ops.arange(count), new, slots), ops.take(index, span.picks))
    return Pool(span.seq_len, *moved), Missing(ops.take(starts, new), blocks, slots), rows


def _horizon(ops: Ops, due: Array, span: Span) -> Any:
    """Returns the due time from which pieces no longer fit, if those needed soonest are kept."""
    waiting = ops.take(due, ops.nonzero(due >= span.begins))
    waiting = waiting[: ops.size(waiting) * ops.int64(ops.size(waiting) > span.capacity)]
    beyond = ops.take(waiting, ops.argsort(waiting)[span.capacity :])
    return ops.concatenate([beyond[:1], ops.int64([_LATEST])])[0]


class Loads(NamedTuple):
    """Missing pieces, divided into runs of neighbours that are each read at once.

    Attributes:
        firsts: The index of each run's first piece, and then the number of pieces.
        loads: A load is a group of runs that is decoded at once. This has the index of each load's
            first run, and then the number of runs.
    """

    firsts: Array
    loads: Array


def runs_of(ops: Ops, missing: Missing, seq_len: Any, near: int, longest: int, load: int) -> Loads:
    """Divides the missing pieces into runs, and the runs into loads.

    A run joins the pieces of one block, and pieces with at most `near` tokens or rows between them.
    It covers at most `longest` tokens or rows, and a load covers about `load`.
    """
    starts, blocks = missing.starts, missing.blocks
    count = ops.size(starts)

    def changes(values: Array) -> Array:
        return ~ops.equal(values[1:], values[:-1])

    def begins_where(flags: Array) -> Array:
        return ops.concatenate([ops.int64([1]), ops.int64(flags)])[:count]

    breaks = changes(blocks) & (starts[1:] - starts[:-1] > seq_len + near)
    begins = begins_where(breaks)
    first = ops.take(ops.take(starts, ops.nonzero(begins > 0)), ops.before(begins) + begins - 1)
    firsts = ops.nonzero(begins_where(breaks | changes((starts - first) // longest)) > 0)
    bounds = ops.concatenate([firsts, [count]])
    lengths = ops.take(starts, bounds[1:] - 1) - ops.take(starts, firsts) + seq_len + near
    groups = begins_where(changes(ops.before(lengths) // load))[: ops.size(firsts)]
    return Loads(bounds, ops.concatenate([ops.nonzero(groups > 0), [ops.size(firsts)]]))
