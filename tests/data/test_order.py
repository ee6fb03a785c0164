"""The arithmetic of the order, at sizes that would be slow to write as files."""

import random
from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf

from tests.support.order import epoch_order
from tfshards._data.hashing import permute
from tfshards._data.order import ShuffledOrder
from tfshards._data.shares import divide


def examples_of(order, epoch):
    """Returns `[steps, slots]` example numbers."""
    first, after = (
        int(order.round_of(tf.constant(n * order.steps, tf.int64))) for n in (epoch, epoch + 1)
    )
    batches = []
    for number in range(first, after):
        first_step, starts, counts, picks = order.round(tf.constant(number, tf.int64))
        assert first_step == epoch * order.steps + len(batches)
        steps = first_step + tf.range(len(picks), dtype=tf.int64)
        assert set(order.round_of(steps).numpy()) == {number}
        batches += list(tf.ragged.range(starts, starts + counts).values.numpy()[picks.numpy()])
    return np.array(batches)


@pytest.mark.parametrize("size", [1, 2, 3, 1000, 65_537, 262_145])
def test_permute_is_a_permutation(size):
    places = permute(tf.range(size, dtype=tf.int64), size, tf.constant(7, tf.int64)).numpy()
    assert np.array_equal(np.sort(places), np.arange(size))
    assert size < 1000 or abs(np.corrcoef(places, np.arange(size))[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(25))
def test_epochs_follow_the_oracle_and_hold_each_example_once(seed):
    rng = random.Random(seed)
    batch, block, mixed = (
        rng.choice([1, 2, 6, 16]),
        rng.choice([1, 3, 8, 500]),
        rng.choice([16, 40, 512]),
    )
    count, first = batch + rng.choice([0, 1, rng.randrange(700)]), rng.choice([0, 10**6])
    order = ShuffledOrder(count, batch, range(batch), seed, 0, block, mixed)
    epochs = [examples_of(order, epoch) for epoch in (first, first + 1)]
    for epoch, examples in enumerate(epochs, first):
        assert examples.tolist() == epoch_order(count, batch, seed, epoch, block, mixed)
        assert len(set(examples.ravel())) == count - count % batch
    assert count % batch == 0 or set(epochs[0].ravel()) != set(epochs[1].ravel())
    assert count < 20 or epochs[0].tolist() != epochs[1].tolist()


@pytest.mark.parametrize(
    ("count", "batch", "block"),
    [
        (20_000, 1, 32),
        (19_400, 64, 32),
        (100_000, 64, 32),
        (100_000, 7, 4096),
        (100_000, 300, 256),
        (200_000, 512, 32),
        (49_000, 512, 32),
        (100_000, 8192, 256),
        (600_000, 2048, 256),
    ],
)
def test_the_shuffle_is_global(count, batch, block):
    def mean_sources(examples):
        sources = examples * 100 // count
        return np.mean(
            [len(set(sources[n : n + 2048])) for n in range(0, len(sources) - 2048, 997)]
        )

    ours = examples_of(ShuffledOrder(count, batch, range(batch), 1, 0, block, 512), 0).ravel()
    assert mean_sources(ours) >= 0.95 * mean_sources(np.random.default_rng(0).permutation(count))


@pytest.mark.parametrize("seed", range(30))
def test_shares_fill_every_slot_once_and_keep_their_proportions(seed):
    rng = random.Random(seed)
    weights = [
        Fraction(rng.choice([1, 2, 0.3, 0.001, rng.random()]))
        for _ in range(rng.choice([2, 3, 4, 7]))
    ]
    batch, first = rng.choice([1, 4, 30, 64, 512]), rng.choice([0, 10**6])
    shares = divide(weights, batch, range(batch))
    steps = np.arange(first, first + 400)[:, None]
    turns = np.array([share.turns(steps) for share in shares])
    assert (np.diff(turns, axis=1) >= 0).all()
    assert (turns.sum(axis=0) == steps).all()
    for weight, share, counts in zip(weights, shares, turns, strict=True):
        assert float(share.fraction) == pytest.approx(float(weight / sum(weights)), rel=1e-5)
        error = np.abs(counts.sum(axis=1) - steps[:, 0] * batch * float(share.fraction)).max()
        assert error < (1.001 if len(weights) == 2 else 8)
        ahead = counts - share.fewest_turns(steps)
        assert 0 <= ahead.min() <= ahead.max() <= len(share.forks)
        step = share.first_step_with(first + 5)
        assert share.fewest_turns(step - 1) < first + 5 <= share.fewest_turns(step)
        assert share.turns(share.steps_within(77)).max() <= 77
