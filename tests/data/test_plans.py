"""`train_batches` on plans: the graph must give what `Plan.examples` says."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import (
    listed,
    numbered_rows,
    numpy_listed,
    share_of,
    token_dataset,
)
from tests.support.release import repeated
from tfshards import Plan, train_batches

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """A token is its place plus 10,000 times its dataset's number. Documents have 7 tokens."""
    folder = tmp_path_factory.mktemp("texts")
    sizes = [(3000, "bytes"), (1500, "bytes"), (30, "bytes"), (900, "list")]
    return [
        token_dataset(
            folder / str(n), np.arange(size) + 10_000 * n, range(0, size, 7), 700, 16, kind
        )
        for n, (size, kind) in enumerate(sizes)
    ]


def expected(plan, step):
    batch = {name: [] for name in ("inputs", "targets", "positions", "segment_ids")}
    for dataset, start, stop in plan.examples(step):
        places = np.arange(start, stop)
        batch["inputs"].append((places + 10_000 * int(dataset[-1])).tolist())
        batch["targets"].append([token + 1 for token in batch["inputs"][-1]])
        batch["positions"].append(np.minimum(places % 7, places - start).tolist())
        batch["segment_ids"].append((places // 7 - start // 7 + 1).tolist())
    batch["source_id"] = [plan.datasets.index(each.dataset) for each in plan.examples(step)]
    return batch | {"example_start": [each.start for each in plan.examples(step)]}


@pytest.mark.usefixtures("no_refcount_errors")
@pytest.mark.parametrize("shuffle", ["fine", "coarse", "full"])
def test_a_run_with_every_kind_of_change(shuffle, texts):
    rng = random.Random(shuffle)
    texts = texts if shuffle == "fine" else texts[:3]
    sizes = {"global_batch_size": 6, "seq_len": 3, "max_seq_len": 12}
    plan = Plan({texts[0]: 20, texts[1]: 1}, seed=1, shuffle=shuffle, **sizes)
    for step in range(9, 150, 2):
        chosen = rng.sample(texts, rng.randint(1, len(texts)))
        plan = plan.change(step, source={each: rng.random() for each in chosen})
        plan = plan.change(step, global_batch_size=rng.choice([2, 4, 6, 14]))
        if step % 5 == 0:
            plan = plan.change(step, seq_len=rng.choice([2, 3, 12])).skip(step, rng.randrange(3))
    options = {"start_step": 4, "stop_step": 230, "segments": True, "with_ids": True}
    host = {"stride": 2, "offset": 1} if shuffle == "fine" else {"stride": 1, "offset": 0}
    found = listed(train_batches(plan, **host, **options))
    assert found == share_of([expected(plan, step) for step in range(4, 230)], **host)
    assert numpy_listed(tfshards.numpy.train_batches(plan, **host, **options)) == found


def test_shapes_are_static_where_nothing_changes(texts):
    plan = Plan(texts[0], global_batch_size=4, seq_len=4, max_seq_len=8, seed=0)
    plan = plan.change(10, global_batch_size=6).change(20, seq_len=8)
    for start, stop, shape in [(0, 20, [None, 4]), (10, None, [3, None]), (10, 20, [3, 4])]:
        batches = train_batches(
            plan, start_step=start, stop_step=stop, stride=2, offset=0, with_ids=True
        )
        assert batches.element_spec["targets"] == tf.TensorSpec(shape, tf.int32)
        assert batches.element_spec["source_id"] == tf.TensorSpec(shape[:1], tf.int64)
        assert batches.cardinality() == (stop - start if stop else tf.data.INFINITE_CARDINALITY)


def test_collate_in_groups_while_the_batch_grows(out):
    plan = Plan(numbered_rows(out, [99]), global_batch_size=4, seed=0)
    plan = plan.change(3, global_batch_size=12).change(5, global_batch_size=4)
    options = {"collate": lambda batch, seed: {"n": batch["n"], "seed": seed}, "collate_size": 2}
    batches = listed(train_batches(plan, stop_step=8, **options))
    for step, batch in enumerate(batches):
        assert np.ravel(batch["n"]).tolist() == [each.start for each in plan.examples(step)]
    resumed = train_batches(plan, start_step=3, stop_step=7, stride=2, offset=1, **options)
    assert listed(resumed) == share_of(batches[3:7], 2, 1)


def test_a_released_job_goes_on_under_a_plan(texts):
    source, sizes = {texts[0]: 2, texts[1]: 1}, {"global_batch_size": 4, "seq_len": 5, "seed": 9}
    released = tfshards.numpy.train_batches(source, stop_step=70, **sizes)
    before = [batch["inputs"] for batch in numpy_listed(released)]
    plan = Plan(source, shuffle="coarse", **sizes).change(70, global_batch_size=10)
    plan = plan.change(80, source={texts[0]: 1, texts[1]: 1})
    after = [batch["inputs"] for batch in listed(train_batches(plan, epochs=1))]
    assert after[:70] == before
    rows = [row[0] for batch in after for row in batch]
    assert len(set(rows)) == len(rows)
    assert sum(token >= 10_000 for token in rows) > 299 - 3 * 4 - 10


@pytest.mark.slow
def test_the_most_sources_that_are_allowed(tmp_path):
    first = token_dataset(tmp_path / "0", range(300))
    for number in range(1, 1025):
        (tmp_path / str(number)).mkdir()
        for file in (tmp_path / "0").iterdir():
            (tmp_path / str(number) / file.name).hardlink_to(file)
    paths = [first, *(tmp_path / str(number) for number in range(1, 1025))]
    with pytest.raises(tfshards.OptionError, match="1 to 1,024"):
        Plan(paths, global_batch_size=8, seq_len=4, seed=0)
    plan = Plan(paths[:1024], global_batch_size=8, seq_len=4, seed=0)
    batches = listed(train_batches(plan, start_step=1024, stop_step=2048, with_ids=True))
    assert len({source for batch in batches for source in batch["source_id"]}) == 1024
    assert all([row[0] for row in batch["inputs"]] == batch["example_start"] for batch in batches)
    assert batches[-1]["example_start"] == [each.start for each in plan.examples(2047)]


def test_the_last_steps_of_a_very_large_dataset(out):
    data = repeated(token_dataset(out, range(50_000), shard_tokens=50_000), 90_000)
    plan = Plan(data, global_batch_size=2, seq_len=8, seed=0, lanes=3)
    batches = listed(train_batches(plan, start_step=2**40 - 3, stop_step=2**40))
    for step, batch in zip(range(2**40 - 3, 2**40), batches, strict=True):
        assert [row[0] for row in batch["inputs"]] == [
            e.start % 50_000 for e in plan.examples(step)
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "A plan has its own seed"),
        ({"stride": 4, "offset": 0}, "6 from step 5, which stride 4 does not divide"),
        ({"collate_size": 4}, "batch of 6 rows"),
        ({"stop_step": -1}, "stop_step must"),
        ({"with_ids": True}, 'field "source_id"'),
        ({"segments": True}, "holds rows"),
    ],
)
def test_bad_options(options, message, out):
    data = tfshards.write(itertools.repeat({"source_id": 1}, 9), out, workers=1)
    plan = Plan(data, global_batch_size=4, seed=0).change(5, global_batch_size=6)
    with pytest.raises(tfshards.OptionError, match=message):
        train_batches(plan, **options)
