"""How well the order shuffles and how much it reads, at sizes that would be slow as files."""

import random

import numpy as np
import pytest

from tests.support.order import epoch_order
from tests.support.timelines import BASE, Reader, rows, timeline, tokens, weighted
from tfshards._order.hashing import permute
from tfshards._order.ops import NUMPY
from tfshards._order.timeline import Change


def examples_of(run, steps):
    """Returns `[steps, rows]` example numbers."""
    return np.array(Reader(run, steps).batches) // run.settings.max_seq_len


@pytest.mark.parametrize("size", [1, 2, 3, 1000, 65_537, 262_145])
def test_permute_is_a_permutation(size):
    places = permute(NUMPY, np.arange(size), size, 7)
    assert np.array_equal(np.sort(places), np.arange(size))
    assert size < 1000 or abs(np.corrcoef(places, np.arange(size))[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(25))
def test_epochs_follow_the_oracle_and_hold_each_example_once(seed):
    rng = random.Random(seed)
    # A block of rows has 256 KB, and the lanes mix 512 blocks, or 128 MB of larger rows.
    batch, (row_bytes, block, mixed) = (
        rng.choice([1, 2, 6, 16]),
        [(2**23, 1, 16), (2**21, 1, 64), (2**17, 2, 512), (2**15, 8, 512), (8, 256, 512)][seed % 5],
    )
    more = rng.randrange(2100, 2400) if block == 2 else rng.randrange(700)  # 2 rounds take 2,048.
    count, first = batch + rng.choice([0, 1, more, more]), rng.choice([0, 10**6])
    run, steps = timeline(rows(count, row_bytes=row_bytes), batch, shuffle="coarse"), count // batch
    epochs = np.split(examples_of(run, range(first * steps, (first + 2) * steps)), 2)
    for epoch, examples in enumerate(epochs, first):
        assert examples.tolist() == epoch_order(count, batch, 5, epoch, block, mixed)
        assert len(set(examples.ravel())) == count - count % batch
    assert count % batch == 0 or set(epochs[0].ravel()) != set(epochs[1].ravel())
    assert count < 20 or epochs[0].tolist() != epochs[1].tolist()


def check_it_is_global(run, count):
    def mean_sources(examples):
        sources = examples * 100 // count
        return np.mean(
            [len(set(sources[n : n + 2048])) for n in range(0, len(sources) - 2048, 997)]
        )

    ours = examples_of(run, min(count, 300_000) // run.settings.lanes).ravel()
    assert mean_sources(ours) >= 0.95 * mean_sources(np.random.default_rng(0).permutation(count))


@pytest.mark.parametrize("shuffle", ["coarse", "fine", "full"])
@pytest.mark.parametrize(
    ("count", "batch", "seq_len"),
    [
        (20_000, 1, 4096),
        (19_400, 64, 4096),
        (100_000, 64, 4096),
        (100_000, 7, 32),
        (100_000, 300, 256),
        (200_000, 512, 2048),
        (49_000, 512, 2048),
        (100_000, 8192, 256),
        (600_000, 2048, 256),
    ],
)
def test_the_shuffle_is_global(count, batch, seq_len, shuffle):
    run = timeline(tokens(count * seq_len + 1), batch, seq_len=seq_len, shuffle=shuffle)
    check_it_is_global(run, count)


@pytest.mark.parametrize("batch", [8, 32, 256, 1024])
@pytest.mark.parametrize("row_bytes", [64, 13_000])
def test_packed_rows_are_shuffled_globally_and_read_once(batch, row_bytes):
    run = timeline(rows(count := 128 * 9000, "packed", row_bytes, 128), batch)
    check_it_is_global(run, count)
    assert Reader(run, count // batch, 8, 3).units_read(128) < 1.2 * count / 8


def test_sorted_rows_are_well_mixed():
    labels = examples_of(timeline(rows(10**6), 1024), 200) // 1000
    assert len(np.unique(labels)) >= 990
    assert np.mean(labels[1:] == labels[:-1]) <= 0.1
    assert len(np.unique(labels[:, :32])) >= 300


def share_near(windows, seq_len):
    """The share of a lane's successive windows that are close enough to be in one block."""
    return np.mean(np.abs(np.diff(windows, axis=0)) * seq_len < 2**17)


@pytest.mark.parametrize(
    ("size", "batch", "seq_len"),
    [
        (10**9, 16, 2048),
        (10**9, 512, 2048),
        (10**10, 4096, 512),
        (10**9, 64, 32_768),
        (3 * 10**7, 1024, 256),
    ],
)
def test_a_lanes_successive_windows_seldom_share_a_block(size, batch, seq_len):
    run = timeline(tokens(size), batch, seq_len=seq_len)
    windows = np.array(Reader(run, 300, batch // 16).batches) // seq_len
    assert share_near(windows, seq_len) < 0.2


def test_a_light_source_is_mixed_well_once_it_is_heavy():
    heavy, light = tokens(10**9, "heavy"), tokens(10**9, "light")
    run = timeline({heavy: 99, light: 1}, 512, Change(500, weighted(light)), seq_len=2048)
    assert run.sources[1].blocks.mixed == 1
    assert share_near(np.array(Reader(run, range(520, 900), 16).batches) // 2048, 2048) < 0.2


def test_the_full_shuffle_is_a_permutation_with_no_structure():
    examples = examples_of(timeline(rows(50_001), 100, shuffle="full"), 1001).ravel()
    first, second = examples[:50_001], examples[50_001:100_002]
    assert sorted(first) == sorted(second) == list(range(50_001))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[100:], first[:-100])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.02
        assert np.mean(np.abs(a - b) < 250) < 0.015


A, B, C = (tokens(2 * 10**8, name) for name in "abc")
GROWING = [Change(300 * n, batch_size=size) for n, size in enumerate([32, 48, 64, 96, 256])]
WIGGLING = [Change(9 * n, weighted({A: 3, B: 1 + n % 7, C: 2})) for n in range(300)]


@pytest.mark.parametrize("shuffle", ["fine", "coarse"])
@pytest.mark.parametrize(
    ("changes", "hosts"),
    [
        ([], 64),
        ([Change(0, batch_size=16)], 16),
        ([Change(0, batch_size=96)], 32),
        ([Change(0, batch_size=100)], 5),
        ([Change(700, batch_size=192), Change(999, skip=3)], 64),
        ([Change(0, seq_len=512), Change(1500, seq_len=2048)], 8),
        (GROWING, 16),
        (WIGGLING, 8),
    ],
)
def test_a_host_reads_about_its_share(changes, hosts, shuffle):
    run = timeline(A, 64, *changes, seq_len=2048, shuffle=shuffle)
    reader = Reader(run, 6000, hosts, hosts // 2)
    used = sum(len(b) * run.stage_at(n).mixture.seq_len for n, b in enumerate(reader.batches))
    assert reader.units_read(8192, extra=1) < 1.3 * used


def test_a_host_of_a_large_mixture_reads_about_its_share():
    run = timeline({tokens(10**9, str(n)): 1 for n in range(100)}, 512, seq_len=2048)
    reader = Reader(run, 40_000, 256, 7)
    assert len(set(np.ravel(reader.batches) // BASE)) == 100
    assert reader.units_read(8192, extra=1) < 1.3 * 40_000 * 2 * 2048
