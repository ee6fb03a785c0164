"""The readers in the hands of what consumes them."""

import collections
import itertools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import listed, numbered_rows, numpy_listed, token_dataset, write_files

pytestmark = pytest.mark.slow
OPTIONS = {"global_batch_size": 8, "seq_len": 4, "seed": 0}


@pytest.fixture
def data(out):
    return token_dataset(out, range(1 + 4 * 80))


def test_only_graph_ops_are_used(data, tmp_path):
    rows = numbered_rows(tmp_path / "rows", [20])
    for dataset in [
        tfshards.train_batches(
            {data: 1, token_dataset(tmp_path / "b", range(99)): 1}, segments=True, **OPTIONS
        ),
        tfshards.train_batches(rows, global_batch_size=2, seed=0),
        tfshards.eval_batches(data, global_batch_size=8, seq_len=4),
        tfshards.read(rows),
        tfshards.read(tmp_path / "rows/*.tfrecord"),
    ]:
        graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
        ops = {node.op for function in graph.library.function for node in function.node_def}
        assert any(op.startswith("TFRecordDataset") for op in ops)
        assert not any("PyFunc" in op or "Generator" in op for op in ops)


def test_keras_fits_and_evaluates(out):
    data = token_dataset(out, np.arange(4001) % 10)
    model = keras.Sequential([keras.layers.Embedding(10, 10)])
    model.compile(
        keras.optimizers.SGD(5.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    pairs = tfshards.train_batches(
        data, epochs=1, collate=lambda b, _: (b["inputs"], b["targets"]), **OPTIONS
    )
    model.fit(pairs, epochs=2, verbose=0, shuffle=False)
    assert model.optimizer.iterations.numpy() == 250
    triples = tfshards.eval_batches(
        data,
        global_batch_size=8,
        seq_len=7,
        collate=lambda b, _: (b["inputs"], b["targets"], b["weights"]),
    )
    assert model.evaluate(triples, verbose=0) < 0.1


@pytest.mark.parametrize("padding", ["repeat", "none"])
def test_padding_that_can_be_decoded(padding, out):
    def decode(batch, _):
        pixel = tf.map_fn(tf.io.decode_image, batch["image"], fn_output_signature=tf.uint8)
        return tf.reduce_sum(tf.cast(tf.reshape(pixel, [-1]), tf.float32) * batch["weights"])

    rows = [{"image": tf.io.encode_png(np.full((1, 1, 1), n, np.uint8)).numpy()} for n in range(7)]
    data, options = tfshards.write(rows, out, workers=1), {"padding": padding, "collate": decode}
    assert list(tfshards.eval_batches(data, global_batch_size=4, **options)) == [6, 15]


@pytest.mark.parametrize("reader", ["train", "uneven", "rows", "eval", "read"])
def test_a_checkpoint_saves_and_restores_an_iterator(reader, small_blocks, data, tmp_path):
    rows = numbered_rows(tmp_path / "rows", [70, 90])
    uneven = write_files(tmp_path / "u", ({"ids": range(n % 9 + 1)} for n in range(300)), [300])
    batches = {
        "train": lambda: tfshards.train_batches(data, segments=True, stop_step=99, **OPTIONS),
        "uneven": lambda: tfshards.train_batches(
            tfshards.adopt(uneven, token_key="ids"), epochs=1, **OPTIONS
        ),
        "rows": lambda: tfshards.train_batches(rows, global_batch_size=2, seed=0, epochs=2),
        "eval": lambda: tfshards.eval_batches(data, global_batch_size=2, seq_len=3),
        "read": lambda: tfshards.read(rows, stride=2, offset=1, cycle_length=2),
    }[reader]()
    found, path = [], None
    for count in (0, 13, 1, 999):
        checkpoint = tf.train.Checkpoint(iterator=iter(batches))
        checkpoint.read(path).assert_consumed() if path else None
        found += listed(itertools.islice(checkpoint.iterator, count))
        path = checkpoint.write(tmp_path / f"after-{count}")
    assert found == listed(batches)


def test_numpy_batches(data):
    batch = next(tfshards.train_batches(data, **OPTIONS).as_numpy_iterator())
    assert {name: (type(v), v.dtype, v.shape) for name, v in batch.items()} == dict.fromkeys(
        ("inputs", "targets"), (np.ndarray, np.int32, (8, 4))
    )


def test_two_logical_devices_split_each_batch_once_and_share_its_loss(data, tmp_path):
    program = f"""
import tensorflow as tf, tfshards
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
def make(stride=1, offset=0):
    path, options = {data.path!r}, {OPTIONS}
    return tfshards.train_batches(path, epochs=1, stride=stride, offset=offset, **options)
def per_replica(context):
    return make(context.num_input_pipelines, context.input_pipeline_id).rebatch(4, True)
expected = [batch["inputs"].numpy().tolist() for batch in make()]
assert len(expected) == 10
whole = strategy.experimental_distribute_dataset(make())
for spread in whole, strategy.distribute_datasets_from_function(per_replica):
    assert [strategy.gather(batch["inputs"], 0).numpy().tolist() for batch in spread] == expected
assert make().options().experimental_distribute.auto_shard_policy.name == "OFF"

# The two devices get 1 and 4 rows that count, and Keras takes a step on the mean of all 5.
import keras, numpy as np
rows = tfshards.write([{{"y": n + 1.0}} for n in range(8)], {str(tmp_path / "rows")!r}, workers=1)
plan = tfshards.Plan(rows, global_batch_size=8, seed=0)
order = np.array([each.start for each in plan.examples(0)])
plan, kept = plan.exclude(0, rows, order[:3]), order[3:] + 1
with strategy.scope():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.25), "mse", metrics=["mae"])
collate = lambda batch, seed: (tf.ones([8, 1]), batch["y"][:, None])
found = tfshards.keras.fit(model, plan, 1, validation=rows, collate=collate, verbose=0).history
assert np.allclose(model.get_weights()[0], kept.mean() / 2)
assert np.allclose([found["loss"], found["mae"]], [[np.mean(kept**2)], [kept.mean()]])
assert np.allclose(found["val_loss"], np.mean((np.arange(1, 9) - kept.mean() / 2) ** 2))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


@pytest.fixture(scope="module")
def service():
    api = tf.data.experimental.service
    dispatcher = api.DispatchServer()
    address = dispatcher.target.partition("://")[2]
    assert address.startswith("localhost:")
    workers = [api.WorkerServer(api.WorkerConfig(address)) for _ in range(2)]
    yield lambda policy: api.distribute(api.ShardingPolicy[policy], dispatcher.target)
    for server in [*workers, dispatcher]:
        server._stop()


def tally(batches):
    return collections.Counter(str(batch["inputs"]) for batch in batches)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_data_service_with_two_workers(mixed, data, service, tmp_path):
    source = {data: 1, token_dataset(tmp_path / "b", range(500, 900)): 1} if mixed else data
    finite = tfshards.train_batches(source, epochs=2, start_step=3, **OPTIONS)
    once = numpy_listed(tfshards.numpy.train_batches(source, epochs=2, start_step=3, **OPTIONS))
    assert tally(listed(finite.apply(service("OFF")))) == tally(once * 2)
    endless = tfshards.train_batches(source, **OPTIONS)
    shared = tally(listed(endless.apply(service("DYNAMIC")).take(60)))
    assert len(shared) == 60
    run = numpy_listed(tfshards.numpy.train_batches(source, stop_step=400, **OPTIONS))
    assert set(shared) <= set(tally(run))
