"""Runs over datasets that are only sizes, and a reader of them that keeps count."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from tfshards._order.blocks import Stream
from tfshards._order.host import Host
from tfshards._order.ops import NUMPY
from tfshards._order.pool import empty_pool, refill, runs_of
from tfshards._order.spans import TrainingSpans
from tfshards._order.timeline import Change, Settings, Timeline

BASE = 2**40  # Source `n` begins at `n * BASE`.


def tokens(size, name="tokens"):
    return Stream(name, size, None)


def rows(size, name="rows", row_bytes=8, record_rows=1):
    return Stream(name, size, row_bytes, record_rows)


def weighted(weights):
    weights = weights if isinstance(weights, dict) else {weights: 1}
    return tuple(((stream,), Fraction(weight)) for stream, weight in weights.items())


def timeline(
    weights, size, *changes, seq_len=1, max_seq_len=None, lanes=None, shuffle="fine", **settings
):
    run = Timeline(Settings(5, lanes or size, shuffle, max_seq_len or seq_len, **settings))
    for change in (Change(0, weighted(weights), size, seq_len), *changes):
        run = run.changed(change)
    return run


class Reader:
    """Does what a real reader does, but its slots hold each piece's start in place of its data."""

    def __init__(self, run, steps, stride=1, offset=0, unit_bytes=2, lengths=None):
        count, steps = len(run.sources), steps if isinstance(steps, range) else range(steps)
        bases, sizes = [n * BASE for n in range(count)], [unit_bytes] * count
        spans = TrainingSpans(NUMPY, run, Host(stride, offset), steps, bases, sizes, lengths)
        pool, memory = empty_pool(NUMPY), np.zeros(0, np.int64)
        self.batches, self.runs, self.most_held = [], [], 0
        for number in np.arange(spans.count):
            span = spans[number]
            pool, missing, slots = refill(NUMPY, pool, span)
            memory = np.resize(memory, len(pool.starts))
            memory[missing.slots] = missing.starts
            firsts = runs_of(NUMPY, missing, span.seq_len, 0, 2**30, 1).firsts
            ends = missing.starts[firsts[:-1]], missing.starts[firsts[1:] - 1] + span.seq_len
            self.runs += np.column_stack(ends).tolist()
            self.batches += list(memory[slots])
            self.most_held = max(self.most_held, len(memory))

    def units_read(self, record, extra=0):
        """The tokens or rows in the records that were read."""
        starts, stops = np.array(self.runs).T % BASE
        return int((-(-(stops + extra) // record) - starts // record).sum()) * record


def global_batches(run, steps, stride=1):
    hosts = [Reader(run, steps, stride, offset).batches for offset in range(stride)]
    return [np.concatenate(parts).tolist() for parts in zip(*hosts, strict=True)]


@st.composite
def timelines(draw, steps=60, skips=True, hosts=1):
    """Small runs with every kind of change, whose batches `hosts` divides."""
    has_tokens = draw(st.booleans())
    window = draw(st.sampled_from([1, 4, 6])) if has_tokens else 1
    counts = draw(st.lists(st.integers(1, 9) | st.integers(10, 400), min_size=1, max_size=5))
    packing = draw(st.sampled_from([1, 1, 3]))
    streams = [
        tokens(count * window + 1, str(n)) if has_tokens else rows(count, str(n), 8, packing)
        for n, count in enumerate(counts)
    ]
    weights = st.dictionaries(
        st.sampled_from(streams), st.sampled_from([1, 1, 2, 0.3, 7, 0.01]), min_size=1
    )
    sizes = st.integers(1, 12 // hosts).map(lambda size: size * hosts)
    lengths = st.sampled_from([n for n in range(1, 7) if window % n == 0])
    changes = st.builds(
        Change,
        st.integers(0, steps),
        st.none() | weights.map(weighted),
        st.none() | sizes,
        st.none() | lengths,
        st.sampled_from([0, 0, 0, 1, 9] if skips else [0]),
    )
    return timeline(
        draw(weights),
        draw(sizes),
        *draw(st.lists(changes, max_size=draw(st.sampled_from([3, 30])))),
        seq_len=draw(lengths),
        max_seq_len=window,
        lanes=draw(st.none() | st.integers(1, 12)),
        shuffle=draw(st.sampled_from(["fine", "fine", "coarse", "full"])),
    )
