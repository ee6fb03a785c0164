"""The order backwards, against going through every step."""

import collections
import itertools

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
def test_a_search_finds_where_a_piece_next_comes(run, first_step, rng):
    comes = collections.defaultdict(set)
    for step, batch in enumerate(global_batches(run, range(first_step, STEPS)), first_step):
        for start in batch:
            for unit in range(start, start + run.stage_at(step).mixture.seq_len):
                comes[unit].add(step)
    for source in run.sources:
        search = Search(run, source.number, first_step)
        for unit in (rng.randrange(source.stream.size) for _ in range(4)):
            found = [step for step in search.steps(unit, unit + 1) if step < STEPS]
            assert found == sorted(comes[source.number * BASE + unit])[:1]


@pytest.mark.usefixtures("small_blocks")
def test_a_lane_in_a_later_epoch_may_get_a_row_first():
    small, other = rows(9, "small"), rows(1, "other")
    changes = (Change(step, weighted({small: 1, other: step % 7 + 1})) for step in range(3, 40, 3))
    run = timeline({small: 0.01, other: 1}, 12, *changes, lanes=5, shuffle="coarse")
    batches = global_batches(run, STEPS)
    for first_step, row in itertools.product(range(30), range(9)):
        expected = next(n for n in range(first_step, STEPS) if row in batches[n])
        assert Search(run, 0, first_step).steps(row, row + 1) == [expected]
