"""The order backwards, against going through every step."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.timelines import BASE, global_batches, rows, timeline, timelines, weighted
from tfshards._order.search import Search
from tfshards._order.timeline import Change

STEPS = 90


@pytest.mark.usefixtures("small_blocks")
@settings(max_examples=70)
@given(timelines(), st.integers(0, 40), st.randoms(use_true_random=False))
def test_a_search_finds_the_steps_that_get_each_range(run, first_step, rng):
    comes = collections.defaultdict(set)
    for step, batch in enumerate(global_batches(run, range(first_step, STEPS)), first_step):
        for start in batch:
            for unit in range(start, start + run.stage_at(step).mixture.seq_len):
                comes[unit].add(step)
    for source in run.sources:
        search, base = Search(run, source.number), source.number * BASE
        starts = np.array([rng.randrange(source.stream.size) for _ in range(12)])
        stops = starts + [rng.choice([0, 1, 1, 9]) for _ in starts]
        found = [set() for _ in starts]
        for pairs in search.uses(starts, stops, range(first_step, STEPS)):
            for index, step in pairs.T.tolist():
                found[index].add(step)
        ranges = map(range, starts + base, stops + base)
        assert found == [{step for unit in units for step in comes[unit]} for units in ranges]
        firsts = np.minimum(search.next_steps(starts, stops, first_step), STEPS)
        assert firsts.tolist() == [min(steps, default=STEPS) for steps in found]


@pytest.mark.usefixtures("small_blocks")
def test_a_lane_in_a_later_epoch_may_get_a_row_first():
    small, other = rows(9, "small"), rows(1, "other")
    changes = (Change(step, weighted({small: 1, other: step % 7 + 1})) for step in range(3, 40, 3))
    run = timeline({small: 0.01, other: 1}, 12, *changes, lanes=5, shuffle="coarse")
    batches, starts = global_batches(run, STEPS), np.arange(9)
    for first in range(30):
        expected = [next(n for n in range(first, STEPS) if row in batches[n]) for row in starts]
        assert Search(run, 0).next_steps(starts, starts + 1, first).tolist() == expected
