"""What a plan promises, on random plans."""

import collections
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plan_oracle import Simulation
from tests.support.timelines import (
    BASE,
    Reader,
    global_batches,
    rows,
    timeline,
    timelines,
    tokens,
    weighted,
)
from tfshards._order.timeline import Change, Timeline, trained

pytestmark = pytest.mark.usefixtures("small_blocks")


def described(run, batches, first_step=0):
    return [
        sorted((*divmod(start, BASE), run.stage_at(step).mixture.seq_len) for start in batch)
        for step, batch in enumerate(batches, first_step)
    ]


def check_against_the_oracle(run, steps):
    simulation = Simulation(run)
    expected = list(itertools.islice(simulation, steps))
    assert described(run, global_batches(run, steps)) == expected
    for progress in run.stage_at(steps - 1).mixture.progress:
        assert progress.passed_over == simulation.sources[progress.source.stream].passed_over
    given = collections.Counter()
    for source, _, length in itertools.chain(*expected):
        given[source] += length
    assert trained(run, steps) == [given[n] for n in range(len(run.sources))]
    return expected


@given(timelines())
@settings(max_examples=200)
def test_the_order_is_the_oracles(run):
    check_against_the_oracle(run, 80)


@given(timelines(), st.data())
@settings(max_examples=40)
def test_a_change_alters_no_earlier_step(run, data):
    changes = [stage.change for stage in run.stages]
    left_out = data.draw(st.sampled_from(changes))
    shorter = Timeline(run.settings)
    for change in changes:
        shorter = shorter if change is left_out and change.step else shorter.changed(change)
    steps = left_out.step or 1
    assert global_batches(shorter, steps) == global_batches(run, 70)[:steps]


@given(
    st.sampled_from([2, 3, 4, 12]).flatmap(lambda n: st.tuples(st.just(n), timelines(hosts=n))),
    st.integers(0, 69),
)
@settings(max_examples=40)
def test_any_hosts_from_any_step_give_the_same_batches(hosts_and_run, start):
    hosts, run = hosts_and_run
    assert global_batches(run, range(start, 70), hosts) == global_batches(run, 70)[start:]


def check_nothing_repeats_early(run, batches, overlap):
    """When a source first repeats a piece, few of its windows have not been begun."""
    lanes, seen = run.settings.lanes, collections.defaultdict(set)
    windows, repeated = collections.defaultdict(set), set()
    for batch in batches:
        for number, start, length in batch:
            windows[number].add(start // run.sources[number].window)
            if not seen[number].isdisjoint(units := range(start, start + length)):
                repeated.add(number)
            seen[number].update(units)
        for source in map(run.sources.__getitem__, repeated):
            allowed = source.count % lanes + overlap * lanes if source.blocks else 0
            assert source.count - len(windows[source.number]) <= allowed


@given(timelines(steps=200, skips=False))
@settings(max_examples=100)
def test_nothing_repeats_before_the_rest_has_come(run):
    check_nothing_repeats_early(run, described(run, global_batches(run, 300)), overlap=3)


@pytest.mark.parametrize("kind", ["random", "alternating", "one by one", "lengths"])
@pytest.mark.slow
def test_a_thousand_stages_leave_the_lanes_together(kind):
    rng, streams = random.Random(0), [tokens(4 * 1500 + 1, name) for name in "abc"]
    changes = {
        "random": lambda n: Change(
            2 * n, weighted({s: rng.random() for s in streams}), rng.randint(1, 24)
        ),
        "alternating": lambda n: Change(
            n, weighted(dict(zip(streams, [(1, 5, 2), (7, 1, 3)][n % 2], strict=True))), 7 + n % 2
        ),
        "one by one": lambda n: Change(2 * n, weighted(streams[n % 2]), 4),
        "lengths": lambda n: Change(2 * n, None, 4, 4 - 3 * (n % 2)),
    }
    run = timeline(streams[0], 16, *map(changes[kind], range(1, 1000)), seq_len=4)
    batches = check_against_the_oracle(run, 2000)
    check_nothing_repeats_early(run, batches, overlap=3)
    assert max(each.epochs for each in run.progress_before(2000)) > 1.5
    assert (
        any(each.borrowed for stage in run.stages for each in stage.mixture.progress)
        or kind == "lengths"
    )
    for stage in run.stages:
        active = map(stage.mixture.progress.__getitem__, stage.mixture.leaves)
        assert all(np.ptp(each.positions) < 4 * each.pieces for each in active)


@given(timelines(skips=False))
@settings(max_examples=60)
def test_a_change_of_length_passes_over_less_than_a_window_in_each_lane(run):
    for before, after in itertools.pairwise(stage.mixture for stage in run.stages):
        for old, new in zip(before.progress, after.progress, strict=False):
            most = run.settings.lanes * (new.seq_len - 1) * (new.seq_len != old.seq_len)
            assert 0 <= new.passed_over - old.passed_over <= most
    for progress, used in zip(run.progress_before(70), trained(run, 70), strict=True):
        assert progress.total * progress.seq_len == used + progress.passed_over


@given(timelines(steps=20), st.integers(1, 3))
@settings(max_examples=60)
def test_no_example_comes_more_often_than_the_epochs(run, epochs):
    stop = run.steps_within(epochs)
    if steps := min(stop, 400):
        pieces = itertools.chain(*described(run, global_batches(run, steps)))
        counts = collections.Counter((n, t) for n, s, size in pieces for t in range(s, s + size))
        assert max(counts.values()) <= epochs
    # It stops no more than a few turns of each lane early.
    later, lanes = run.progress_before(stop + 1), run.settings.lanes
    assert any(each.epochs + 5 * lanes / each.source.count > epochs for each in later)


def test_a_skip_gives_the_later_steps_data():
    weights = {rows(900, "a"): 2, rows(5, "b"): 1}
    plain = global_batches(timeline(weights, 6, Change(9, batch_size=4)), 50)
    skipping = timeline(weights, 6, Change(9, skip=3), Change(20, skip=7), Change(9, batch_size=4))
    assert global_batches(skipping, 40) == plain[:9] + plain[12:23] + plain[30:]


@pytest.mark.parametrize(
    ("sources", "size", "most"), [(2, 512, 1), (3, 512, 5), (7, 512, 9), (2, 200, 5), (3, 768, 9)]
)
def test_weights_hold_within_each_stage(sources, size, most):
    rng, streams = random.Random(sources), [rows(10**6, str(n)) for n in range(sources)]
    mixtures = [{stream: rng.random() for stream in streams} for _ in range(6)]
    changes = (Change(37 * n, weighted(weights), size) for n, weights in enumerate(mixtures))
    batches = np.array(global_batches(timeline(streams[0], 512, *changes, lanes=512), 37 * 6))
    for stage, weights in zip(np.split(batches // BASE, 6), mixtures, strict=True):
        for number, weight in enumerate(weights.values()):
            ideal = np.arange(1, 38) * size * weight / sum(weights.values())
            assert np.abs((stage == number).sum(axis=1).cumsum() - ideal).max() < most + 0.01


@pytest.mark.parametrize("shuffle", ["fine", "coarse"])
def test_a_source_smaller_than_a_batch_goes_through_whole_epochs(shuffle):
    small, large = rows(37, "small"), rows(10**6, "large")
    later = Change(300, weighted({large: 9, rows(999, "third"): 5, small: 1}), 96)
    run = timeline({small: 0.01, large: 1}, 128, later, shuffle=shuffle)
    drawn = [start for batch in global_batches(run, 400, 4) for start in batch if start < BASE]
    epochs = [drawn[n : n + 37] for n in range(0, len(drawn) - 37, 37)]
    assert len(set(map(tuple, epochs))) == len(epochs) > 20
    assert all(sorted(epoch) == list(range(37)) for epoch in epochs)


def test_a_full_pool_drops_pieces_and_changes_no_batch():
    run = timeline({rows(999, str(n)): 1 + n % 3 for n in range(40)}, 8)
    roomy = Reader(run, 900)
    tight = Reader(run, 900, unit_bytes=2**30 // 300)  # The pool has 1 GB.
    assert np.array_equal(roomy.batches, tight.batches)
    assert tight.most_held < 2 * 300 < roomy.most_held
    assert len(tight.runs) > len(roomy.runs)
