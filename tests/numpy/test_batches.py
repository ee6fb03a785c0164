"""The numpy readers must give the batches of the `tf.data` readers, bit for bit."""

import itertools
import pickle
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import numbered_rows, token_dataset, write_files
from tests.support.rows import DTYPES, SHAPES, assert_same_value, random_rows
from tfshards import Field, Plan

pytestmark = pytest.mark.usefixtures("small_blocks")


def assert_same(reader, source, **options):
    ours, graph = (getattr(each, reader)(source, **options) for each in (tfshards.numpy, tfshards))
    assert len(ours) == len(graph) > 0
    for got, wanted in zip(ours, graph, strict=True):
        assert set(got) == set(wanted)
        for name, values in wanted.items():
            if not isinstance(values, tf.RaggedTensor):
                assert_same_value(got[name], values.numpy())
                continue
            assert [row.shape[0] for row in got[name]] == values.row_lengths().numpy().tolist()
            flat = [np.ravel(row) for row in got[name]]
            if flat:
                assert_same_value(np.concatenate(flat), values.flat_values.numpy().ravel())


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Token datasets in every way that they can be stored."""
    folder, rng = tmp_path_factory.mktemp("texts"), np.random.default_rng(0)
    kinds = itertools.product([2**16, 2**31], ["bytes", "list"])
    made = [
        token_dataset(
            folder / str(n), rng.integers(top, size=2000), range(0, 2000, 7 + n), 700, 16, store_as
        )
        for n, (top, store_as) in enumerate(kinds)
    ]
    uneven = ({"ids": rng.integers(99, size=n % 9 + 1), "other": n} for n in range(400))
    return [*made, tfshards.adopt(write_files(folder / "u", uneven, [300, 100]), token_key="ids")]


def test_a_plan_with_every_kind_of_change(texts):
    """`tests/data/test_plans.py` compares the readers under the other shuffles."""
    rng = random.Random("fine")
    plan = Plan(texts, global_batch_size=6, seq_len=3, max_seq_len=12, seed=1, shuffle="fine")
    for step in range(20, 300, 20):
        chosen = rng.sample(texts, rng.randint(1, len(texts)))
        plan = plan.change(step, source={each: rng.random() for each in chosen})
        sizes = {"global_batch_size": rng.choice([2, 6, 14]), "seq_len": rng.choice([2, 3, 12])}
        plan = plan.change(step, **sizes).skip(step + 3, rng.randrange(3))
    options = {"start_step": 4, "stop_step": 500, "stride": 2, "offset": 1}
    assert_same("train_batches", plan, segments=True, with_ids=True, **options)


@pytest.mark.parametrize(("padding", "offset"), [("zeros", 1), ("repeat", 2), ("none", 1)])
def test_evaluation_of_tokens(padding, offset, texts):
    options = {"global_batch_size": 9, "seq_len": 50, "stride": 3, "offset": offset}
    assert_same("eval_batches", texts[offset], segments=True, padding=padding, **options)


@pytest.mark.parametrize("store_as", ["list", "bytes"])
@pytest.mark.slow
def test_rows_of_every_dtype_and_shape(store_as, out):
    kinds = zip(DTYPES, itertools.cycle(SHAPES[store_as == "list" :]), strict=False)
    schema = {dtype: Field(dtype, shape) for dtype, shape in kinds}
    rows = random_rows(np.random.default_rng(0), schema, 61)
    data = tfshards.write(rows, out, schema=schema, store_as=store_as, num_shards=3, workers=1)
    assert_same("train_batches", data, global_batch_size=4, seed=2, epochs=2, with_ids=True)
    padding = "zeros" if store_as == "list" else "none"
    assert_same("eval_batches", data, global_batch_size=8, stride=2, offset=1, padding=padding)


def test_packed_rows_beside_plain_ones(tmp_path):
    plain = tfshards.write(
        ({"n": n, "pair": [n, -n]} for n in range(90)), tmp_path / "0", store_as="bytes"
    )
    packs = ({"n": [n, n + 1], "pair": [n, -n, n + 1, -n - 1]} for n in range(1000, 1080, 2))
    packed = tfshards.adopt(write_files(tmp_path / "1", packs, [25, 15]), samples_per_example=2)
    plan = Plan({plain: 1, packed: 2}, global_batch_size=4, seed=0)
    assert_same("train_batches", plan, stop_step=70)
    for step, batch in enumerate(tfshards.numpy.train_batches(plan, stop_step=70)):
        numbers = [each.start + 1000 * int(each.dataset[-1]) for each in plan.examples(step)]
        assert batch["n"].tolist() == numbers
        assert batch["pair"].tolist() == [[n, -n] for n in numbers]


@pytest.mark.parametrize(
    ("padding", "numbers", "weights"),
    [
        ("zeros", [8, 9, 0, 0], [1, 1, 0, 0]),
        ("repeat", [8, 9, 9, 9], [1, 1, 0, 0]),
        ("none", [8, 9], [1, 1]),
    ],
)
def test_padding(padding, numbers, weights, out):
    data = numbered_rows(out, [10])
    *_, last = tfshards.numpy.eval_batches(data, global_batch_size=4, padding=padding)
    assert (last["n"].tolist(), last["weights"].tolist()) == (numbers, weights)
    assert_same("eval_batches", data, global_batch_size=4, padding=padding)


@pytest.mark.parametrize("size", [None, 2])
def test_collate_gets_the_same_groups_and_seeds(size, out):
    plan = Plan(numbered_rows(out, [50]), global_batch_size=8, seed=5)
    options = {"collate": lambda batch, seed: {"n": batch["n"], "seed": seed}, "collate_size": size}
    plan = plan.change(3, global_batch_size=12)
    assert_same("train_batches", plan, stride=2, offset=1, stop_step=6, **options)


def test_collate_threads_work_at_once_and_keep_the_order_up_to_an_error(texts):
    meeting = threading.Barrier(3, timeout=60)
    options = {"global_batch_size": 4, "seq_len": 8, "seed": 0, "stop_step": 9}
    plain = tfshards.numpy.train_batches(texts[0], collate=lambda _, s: s.tolist(), **options)
    seeds = list(plain)

    def collate(batch, seed):
        meeting.wait()
        if seed.tolist() == seeds[7]:
            raise KeyError("the eighth")
        return seed.tolist()

    batches = iter(
        tfshards.numpy.train_batches(texts[0], collate=collate, collate_threads=3, **options)
    )
    assert list(itertools.islice(batches, 7)) == seeds[:7]
    with pytest.raises(KeyError, match="the eighth"):
        next(batches)


def test_the_graph_calls_collate_on_every_core(texts, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    meeting = threading.Barrier(12, timeout=60)

    def collate(batch, seed):
        return tf.numpy_function(lambda: np.int64(meeting.wait()), [], tf.int64)

    options = tf.data.Options()
    options.threading.private_threadpool_size = 16  # As TensorFlow would have on such a machine.
    batches = tfshards.train_batches(
        texts[0], global_batch_size=4, seq_len=8, seed=0, stop_step=12, collate=collate
    )
    assert sorted(batches.with_options(options).as_numpy_iterator()) == list(range(12))


def test_a_batch_belongs_to_the_caller(texts):
    batches = tfshards.numpy.train_batches(
        texts[0], global_batch_size=4, seq_len=5, seed=0, epochs=3, segments=True
    )
    kept = list(batches)
    for batch, again in zip(kept, pickle.loads(pickle.dumps(batches)), strict=True):
        for name, values in again.items():
            assert values.flags.c_contiguous
            assert np.array_equal(values, batch[name])
            values[:] = -1


@pytest.mark.parametrize("store_as", ["list", "bytes"])
@pytest.mark.parametrize("name", ["tokens-00001.tfrecord", "index-00001.bin"])
def test_any_changed_byte_is_named(name, store_as, out):
    token_dataset(out, range(241), shard_tokens=80, record_tokens=32, store_as=store_as)
    content = (out / name).read_bytes()
    batches = tfshards.numpy.eval_batches(out, global_batch_size=4, seq_len=8)
    for place in range(len(content)):
        (out / name).write_bytes(
            content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]
        )
        with pytest.raises(tfshards.DatasetError, match=name):
            list(batches)


def test_threads_end_with_the_iteration(texts):
    def threads():
        return [each for each in threading.enumerate() if each.name.startswith("tfshards")]

    batches = tfshards.numpy.train_batches(texts[0], global_batch_size=4, seq_len=5, seed=0)
    next(iterator := iter(batches))
    assert threads()
    del iterator
    deadline = time.monotonic() + 60
    while threads():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with pytest.raises(TypeError, match="never end"):
        len(batches)


def test_tensorflow_is_not_imported_and_a_script_can_end_midway(texts):
    program = f"""
import sys, tfshards
plan = tfshards.Plan({texts[1].path!r}, global_batch_size=4, seq_len=5, seed=0)
batches = iter(tfshards.numpy.train_batches(plan))
next(batches)
assert not {{"tensorflow", "torch"}} & set(sys.modules)
sys.modules["tensorflow"] = None
try:
    tfshards.train_batches
except tfshards.MissingExtraError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, b"Traceback" in done.stderr) == (0, False)
    assert b"tfshards.train_batches needs TensorFlow" in done.stdout
