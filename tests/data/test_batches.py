"""`train_batches` and `eval_batches` on real files, against plain loops."""

import collections
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import (
    global_batches,
    listed,
    numbered_rows,
    numpy_listed,
    share_of,
    token_dataset,
    write_files,
)
from tests.support.order import epoch_order
from tfshards import eval_batches, train_batches


def window_batch(ids, starts, numbers, seq_len, padded=False):
    batch = collections.defaultdict(list)
    for number in numbers:
        row, segment, position = collections.defaultdict(list), 1, 0
        for place in range(number * seq_len, (number + 1) * seq_len):
            if place in starts and place > number * seq_len:
                segment, position = segment + 1, 0
            values = (
                [*ids[place : place + 2], segment, position, 1] if place + 1 < len(ids) else [0] * 5
            )
            names = ["inputs", "targets", "segment_ids", "positions", "weights"][: 4 + padded]
            for name, value in zip(names, values, strict=False):
                row[name].append(value)
            position += 1
        for name, values in row.items():
            batch[name].append(values)
    return dict(batch)


def row_batch(numbers):
    return {
        "n": numbers,
        "twice": [[n, n] for n in numbers],
        "some": [[n] * (n % 3) for n in numbers],
    }


def random_tokens(seed, path):
    rng = random.Random(seed)
    ids = [
        rng.randrange(rng.choice([2**16, 2**20]) if seed % 2 else 2**16)
        for _ in range(rng.randint(900, 2500))
    ]
    starts = sorted({0, *rng.sample(range(len(ids)), 150)})
    layout = rng.choice([37, 500, 9999]), rng.choice([1, 3, 10]), ["list", "bytes"][seed // 2 % 2]
    return token_dataset(path, ids, starts, *layout), ids, set(starts), rng


@pytest.mark.parametrize("seed", range(6))
def test_token_batches_on_any_hosts_from_any_step(seed, small_blocks, out):
    data, ids, starts, rng = random_tokens(seed, out)
    seq_len, size = [1, 7, 10, 16, 50, 111][seed], rng.choice([4, 6])
    count, block = (len(ids) - 1) // seq_len, -(-40 // seq_len)
    mixed = min(16 * 40 // seq_len, 16)
    order = [
        batch for epoch in range(2) for batch in epoch_order(count, size, seed, epoch, block, mixed)
    ]
    expected = [window_batch(ids, starts, numbers, seq_len) for numbers in order]
    options = {
        "global_batch_size": size,
        "seed": seed,
        "seq_len": seq_len,
        "segments": True,
        "epochs": 2,
    }
    # Two cases are whole runs on one host. The others resume, each as another of several hosts.
    step, stride = (rng.randrange(len(order) // 2), size // 2) if seed % 3 else (0, 1)
    host = {"stride": stride, "offset": seed % stride}
    found = listed(train_batches(data, start_step=step, **host, **options))
    assert found == share_of(expected[step:], **host)


@pytest.mark.parametrize(
    ("counts", "start", "stride", "offset"),
    [
        ([300], 11, 4, 0),
        ([1, 0, 170, 64, 65], 0, 1, 0),
        ([1, 0, 170, 64, 65], 10**6, 4, 3),
        ([3] * 40, 11, 2, 1),
    ],
)
@pytest.mark.slow
def test_row_batches_on_any_hosts_from_any_step(counts, start, stride, offset, small_blocks, out):
    data, count = numbered_rows(out, counts), sum(counts)
    first, step = divmod(start, count // 8)
    expected = [
        row_batch(numbers)
        for epoch in (first, first + 1)
        for numbers in epoch_order(count, 8, 3, epoch, 5, 16)
    ]
    options = {"global_batch_size": 8, "seed": 3, "start_step": start, "epochs": first + 2}
    found = listed(train_batches(data, stride=stride, offset=offset, **options))
    assert found == share_of(expected[step:], stride, offset)


@pytest.mark.usefixtures("no_refcount_errors")
def test_the_order_is_pinned(tmp_path):
    """Users' checkpoints depend on these numbers. A change to them is a broken promise."""
    tokens = token_dataset(tmp_path / "tokens", np.arange(3_000_001), [0], 2**20, 8192)
    rows = numbered_rows(tmp_path / "rows", [5000])
    options = {"global_batch_size": 4, "seed": 42, "start_step": 1000}
    # `tests/released` pins the graph's order for single sources.
    first = next(iter(tfshards.numpy.train_batches(tokens, seq_len=1000, **options)))
    assert (
        (first["inputs"][:, 0] // 1000).tolist()
        == epoch_order(3000, 4, 42, 1, 132)[250]
        == [1947, 2340, 720, 195]
    )
    assert next(iter(tfshards.numpy.train_batches(rows, **options)))["n"].tolist() == [
        3145,
        4438,
        4622,
        925,
    ]
    mixed = train_batches({rows: 0.6, numbered_rows(tmp_path / "more", [70], 9000): 0.4}, **options)
    assert mixed.cardinality() == tf.data.INFINITE_CARDINALITY
    assert next(iter(mixed))["n"].numpy().tolist() == [9038, 9027, 4607, 545]


def test_cardinality_shapes_and_the_logged_remainder(out, messages):
    data = numbered_rows(out, [30])
    batches = train_batches(
        data, global_batch_size=4, seed=0, stride=2, offset=0, epochs=3, start_step=5
    )
    assert "7 steps per epoch. A remainder of 2 " in messages[0]
    assert len(batches) == len(list(batches)) == 16
    assert batches.element_spec == {
        "n": tf.TensorSpec([2], tf.int64),
        "twice": tf.TensorSpec([2, 2], tf.int64),
        "some": tf.RaggedTensorSpec([2, None], tf.int64),
    }
    assert list(train_batches(data, global_batch_size=4, seed=0, epochs=1, start_step=99)) == []


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_eval_weighs_every_target_once(seed, small_blocks, out):
    data, ids, starts, _ = random_tokens(seed, out)
    cases = [(len(ids) - 1, 3, 0), (7, 1, 0), (64, 6, 4), (5000, 2, 0), (5000, 2, 1)]
    seq_len, stride, offset = cases[seed]
    steps = -(-(len(ids) - 1) // (seq_len * 6))
    expected = [
        window_batch(ids, starts, range(6 * n, 6 * n + 6), seq_len, True) for n in range(steps)
    ]
    options = {"global_batch_size": 6, "seq_len": seq_len, "segments": True}
    batches = eval_batches(data, stride=stride, offset=offset, **options)
    assert listed(batches) == share_of(expected, stride, offset)
    assert sum(np.sum(batch["weights"]) for batch in expected) == len(ids) - 1
    assert len(batches) == steps


@pytest.mark.parametrize(
    ("counts", "stride", "offset"), [([1], 4, 3), ([20, 4], 1, 0), ([7, 0, 90], 4, 0)]
)
def test_eval_weighs_every_row_once(counts, stride, offset, small_blocks, out):
    count = sum(counts)
    numbers = [n if n < count else 0 for n in range(count + -count % 8)]
    expected = [
        {**row_batch(numbers[n : n + 8]), "weights": [float(m < count) for m in range(n, n + 8)]}
        for n in range(0, count, 8)
    ]
    data = numbered_rows(out, counts)
    found = listed(eval_batches(data, global_batch_size=8, stride=stride, offset=offset))
    assert found == share_of(expected, stride, offset)


def test_a_mixture_of_rows(small_blocks, tmp_path):
    sizes, weights = [200, 48, 16], [0.5, 0.3, 0.2]
    sources = {numbered_rows(tmp_path / str(n), [sizes[n]], 1000 * n): weights[n] for n in range(3)}
    options = {"global_batch_size": 8, "seed": 1}
    batches = global_batches(train_batches, sources, 1, 60, **options)
    resumed = train_batches(sources, start_step=31, stride=2, offset=1, **options)
    assert listed(resumed.take(20)) == share_of(batches[31:51], 2, 1)
    assert batches == [row_batch(batch["n"]) for batch in batches]
    numbers = np.array([batch["n"] for batch in batches])
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        is_mine = numbers // 1000 == source
        assert np.abs(is_mine.sum(axis=1).cumsum() - np.arange(1, 61) * 8 * weight).max() <= 2
        blocks = int(np.ceil(16 * weight))
        own = np.concatenate(
            [epoch_order(size, 8, 1, epoch, 5, blocks, source) for epoch in range(9)]
        )
        for slot in range(8):
            taken = numbers[is_mine[:, slot], slot] % 1000
            assert taken.tolist() == own[: len(taken), slot].tolist()
    finite = numpy_listed(tfshards.numpy.train_batches(sources, epochs=2, **options))
    assert finite == batches[:20]
    assert max(collections.Counter(n for batch in finite for n in batch["n"]).values()) == 2


@pytest.mark.usefixtures("no_refcount_errors")
def test_a_mixture_of_tokens_stored_in_different_ways(tmp_path):
    a = token_dataset(tmp_path / "a", range(1000), store_as="bytes")
    b = token_dataset(tmp_path / "b", range(70_000, 71_000))
    options = {"global_batch_size": 4, "seq_len": 5, "seed": 0, "segments": True}
    for batch in (
        train_batches({a: 3, b: 1, tmp_path / "unused": 0}, **options).take(70).as_numpy_iterator()
    ):
        assert (batch["inputs"][:, 0] < 1000).sum() == 3
        assert np.array_equal(batch["targets"], batch["inputs"][:, :1] + np.arange(1, 6))
    weighted, alone = (tfshards.numpy.train_batches(s, stop_step=3, **options) for s in ({a: 2}, a))
    assert numpy_listed(weighted) == numpy_listed(alone)


def test_mixtures_of_unlike_datasets_are_refused(built, tmp_path):
    def tokenized(name, tokenizer):
        return tfshards.tokenize(
            iter(["some words"] * 9), tmp_path / name, tokenizer=tokenizer, eos="none"
        )

    gpt2, other = tokenized("gpt2", "gpt2"), tokenized("other", built["prefix-space"])
    copy = tmp_path / "copy.json"
    copy.write_text(Path(gpt2.path, "tfshards-tokenizer.json").read_text() + "\n")
    options = {"global_batch_size": 2, "seed": 0, "seq_len": 2}
    alike = {gpt2: 1, tokenized("same", copy): 1}
    assert len(tfshards.numpy.train_batches(alike, epochs=1, **options)) == 8
    rows = numbered_rows(tmp_path / "rows", [9])
    unlike = tfshards.adopt(write_files(tmp_path / "unlike", [{"n": 1.5}] * 9, [9]))
    for sources, message in [
        ({gpt2: 1, other: 1}, "different tokenizers.*gpt2.*prefix-space"),
        ({gpt2: 1, rows: 1}, "one schema"),
        ({rows: 1, unlike: 1}, "n: int64.*n: float32"),
        ({gpt2: -1}, "weight of"),
        ({gpt2: float("nan")}, "weight of"),
        ({}, "needs 1 to"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            train_batches(sources, **options)


@pytest.mark.parametrize("reader", [train_batches, eval_batches])
@pytest.mark.slow
def test_collate_gets_the_same_groups_and_seeds_on_any_hosts(reader, out):
    def collate(batch, seed):
        batch.pop("weights", None)
        assert batch["n"].shape == [2]
        assert batch["some"].shape.as_list() == [2, None]
        return {"n": batch["n"], "seed": seed, "noise": tf.random.stateless_uniform([], seed)}

    data = numbered_rows(out, [50])
    options = {"global_batch_size": 8, **({"seed": 5} if reader is train_batches else {})}
    without = getattr(tfshards.numpy, reader.__name__)(data, **options)
    plain = numpy_listed(itertools.islice(without, 5))
    options |= {"collate": collate, "collate_size": 2}
    whole = reader(data, **options)
    batches = listed(whole.take(5))
    assert [np.ravel(batch["n"]).tolist() for batch in batches] == [batch["n"] for batch in plain]
    assert len({tuple(seed) for batch in batches for seed in batch["seed"]}) == 20
    assert whole.element_spec["n"].shape == [4, 2]
    if reader is train_batches:
        options["start_step"], batches = 3, batches[3:]
    own = reader(data, stride=4, offset=2, **options)
    assert listed(own.take(len(batches))) == share_of(batches, 4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 3, "offset": 0}, "stride 3 does not divide"),
        ({"seq_len": None}, "needs seq_len"),
        ({"seq_len": 0}, "seq_len must"),
        ({"seq_len": 300}, "3 windows, fewer than one global batch of 4"),
        ({"start_step": -1}, "start_step must"),
        ({"epochs": 0}, "epochs must"),
        ({"seed": None}, "seed must"),
        ({"collate_size": 3}, "collate_size is 3"),
    ],
)
def test_bad_options_fail_when_the_reader_is_built(options, message, out):
    data = token_dataset(out, range(1000))
    with pytest.raises(tfshards.Error, match=message):
        train_batches(data, **{"global_batch_size": 4, "seed": 0, "seq_len": 8, **options})


@pytest.mark.parametrize("name", ["tokens-00002.tfrecord", "index-00002.bin"])
def test_damage_is_found_early_or_named(name, tmp_path, out):
    token_dataset(out, range(4000))
    options = {"global_batch_size": 4, "seed": 0, "seq_len": 8, "epochs": 1}
    content = (out / name).read_bytes()
    (out / name).write_bytes(content[:99] + b"??" + content[101:])
    with pytest.raises(tf.errors.OpError, match=f"{name}.*corrupt"):
        list(train_batches(out, **options))
    (out / name).write_bytes(content[:-1])
    with pytest.raises(tfshards.DatasetError, match=f"{name} is cut short"):
        train_batches(out, **options)
    with pytest.raises(tfshards.DatasetError, match="tfshards adopt"):
        train_batches(
            shutil.copytree(out, tmp_path / "bare", ignore=lambda *_: ["manifest.json"]), **options
        )


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("kind", ["tokens", "rows"])
def test_a_host_reads_its_own_share_of_the_bytes(kind, out):
    options = {"global_batch_size": 16, "seed": 0, "epochs": 1, "stride": 8, "offset": 5}
    if kind == "tokens":
        data = token_dataset(out, np.arange(9_000_000) % 50_000, [0], 2**22, 8192)
        options["seq_len"] = 2048
    else:
        file = write_files(out, [{"x": range(128)}], [1]) / "part-000.tfrecord"
        file.write_bytes(file.read_bytes() * 30_000)
        data = tfshards.adopt(out)
    batches = train_batches(data, **options)
    list(batches.take(1))  # Whatever TensorFlow loads on first use.
    before = bytes_read()
    batches.reduce(0, lambda count, _: count + 1)
    assert 0.95 < (bytes_read() - before) / (tfshards.inspect(data)["size"] / 8) < 1.3
