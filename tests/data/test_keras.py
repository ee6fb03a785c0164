"""`tfshards.keras.fit`, against losses worked out in numpy and against unbroken runs."""

import keras
import numpy as np
import pytest

import tfshards
from tests.support.chat import chat_dataset, conversations
from tests.support.datasets import token_dataset
from tfshards import OptionError, Plan
from tfshards.keras import fit

pytestmark = pytest.mark.slow
IDS = 300


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    talks = chat_dataset(folder, conversations(23, words=2))
    return tfshards.pack(talks, folder / "packs", seq_len=200, workers=1)


def new_model(*layers, optimizer=None, mask_zero=False, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Embedding(IDS, IDS, mask_zero=mask_zero), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, **options)
    return model


def bigram_figures(table, batches):
    """The mean loss over all targets, its gradient, and the accuracy."""
    inputs, targets = (
        np.concatenate([batch[name][batch["weights"] > 0] for batch in batches])
        for name in ("inputs", "targets")
    )
    odds = np.exp(table.astype(np.float64))[inputs]
    odds /= odds.sum(axis=1, keepdims=True)
    gradient = np.zeros(table.shape)
    np.add.at(gradient, inputs, (odds - np.eye(IDS)[targets]) / len(inputs))
    loss = -np.log(odds[range(len(inputs)), targets]).mean()
    return loss, gradient, (odds.argmax(axis=1) == targets).mean()


@pytest.mark.parametrize("mask_zero", [False, True])
def test_the_loss_and_metrics_count_only_targets(mask_zero, packs):
    model = new_model(mask_zero=mask_zero, metrics=["sparse_categorical_accuracy"])
    model.build([None, None])
    (table,), plan = model.get_weights(), Plan(packs, global_batch_size=4, seed=0)
    found = fit(model, plan, 3, validation=packs, verbose=0).history
    losses, counts = [], []
    for batch in tfshards.numpy.train_batches(plan, stop_step=3):
        loss, gradient, _ = bigram_figures(table, [batch])
        table, losses, counts = table - gradient, [*losses, loss], [*counts, batch["weights"].sum()]
    assert np.allclose(model.get_weights()[0], table, atol=1e-6)
    assert found["loss"] == pytest.approx([np.average(losses, weights=counts)], rel=1e-5)
    everything = list(tfshards.numpy.eval_batches(packs, global_batch_size=1))
    loss, _, accuracy = bigram_figures(table, everything)
    assert found["val_loss"] == pytest.approx([loss], rel=1e-5)
    assert found["val_sparse_categorical_accuracy"] == pytest.approx([accuracy], rel=1e-5)
    assert accuracy > 0.1
    assert "compute_loss" not in vars(model)


def test_a_stopped_run_ends_as_an_unbroken_one(out, tmp_path):
    data = token_dataset(out, np.random.default_rng(0).integers(IDS, size=1000))
    plan = Plan(data, global_batch_size=4, seq_len=8, seed=0)

    def run(plan=plan, fails_at=None, width=IDS, **options):
        def count(batch, logs):
            steps.append(batch)
            if len(steps) == fails_at:
                raise KeyboardInterrupt

        keras.utils.set_random_seed(1)
        optimizer = keras.optimizers.Adam(0.1, use_ema=True, gradient_accumulation_steps=2)
        layers = keras.layers.Dropout(0.5), keras.layers.Dense(width)
        model, steps = new_model(*layers, optimizer=optimizer), []
        # No epoch counts as better than the first, so the rate falls after the third.
        slowing = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=count), slowing]
        options = {"epochs": 4, "backup_steps": 3, "callbacks": callbacks} | options
        history = fit(model, plan, 18, verbose=0, **options).history
        return [each.tolist() for each in model.get_weights()], history, steps

    weights, history, steps = run()
    assert steps == [*range(5), *range(4)] * 2
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.1, 0.01])
    with pytest.raises(KeyboardInterrupt):
        run(fails_at=14, backup_dir=(folder := tmp_path / "backup"))
    resumed, later, steps = run(backup_dir=folder)
    assert (resumed, len(steps)) == (weights, 18 - 12)
    assert later == {name: values[2:] for name, values in history.items()}
    assert run(backup_dir=folder) == (weights, {}, [])
    with pytest.raises(OptionError, match="backup of another model"):
        run(backup_dir=folder, width=IDS + 1)
    for other in Plan(data, global_batch_size=4, seq_len=8, seed=1), plan.skip(17, 1):
        with pytest.raises(OptionError, match="plan"):
            run(other, backup_dir=folder)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rows = [{"x": [float(n)], "odd": bool(n % 2), "share": 1.0 + n % 3} for n in range(15)]
    return tfshards.write(rows, tmp_path_factory.mktemp("rows") / "data", workers=1)


def test_the_epochs_have_every_row_even_if_a_callback_stops_them(rows, tmp_path):
    class Recorder(keras.Model):
        def __init__(self):
            super().__init__()
            self.compile("sgd", "mse", run_eagerly=True)

        def train_step(self, data):
            x, _, weights = map(np.asarray, data)
            seen.append(x[weights > 0, 0].tolist())
            self.optimizer.iterations.assign_add(1)
            self.stop_training = len(seen) == 7
            return {}

        def test_step(self, data):
            return {}

    seen, plan = [], Plan(rows, global_batch_size=4, seed=0)
    options = {"collate": lambda batch, seed: (batch["x"], batch["x"]), "verbose": 0}
    model = Recorder()
    model.optimizer.build([])
    assert fit(model, plan, epochs=2, backup_dir=tmp_path, **options).epoch == [0, 1]
    assert seen[:6] == [[each.start for each in plan.examples(step)] for step in range(6)]
    model = Recorder()
    assert fit(model, plan, epochs=2, backup_dir=tmp_path, **options).epoch == [1]
    assert sorted(np.concatenate(seen)) == sorted([*range(15)] * 2)
    saved = Plan.load(tmp_path / "plan.json")
    assert seen == [[each.start for each in saved.examples(step)] for step in range(8)]
    assert fit(model, plan, epochs=3, **options).epoch == [2]
    assert sorted(np.concatenate(seen)) == sorted([*range(15)] * 3)
    with pytest.raises(OptionError, match=f"start_step={len(seen)}"):
        fit(model, Plan(rows, global_batch_size=4, seed=1), **options)
    with pytest.raises(OptionError, match=r"returns \(inputs, targets\).* have x"):
        fit(model, plan, 20)


def zero_model(output_shapes, loss, **options):
    """Its outputs are all 0, and it learns nothing."""
    inputs = keras.Input([1])
    zero = keras.layers.Dense(1, kernel_initializer="zeros")(inputs)
    outputs = [keras.layers.Reshape(shape, name=name)(zero) for name, shape in output_shapes]
    model = keras.Model(inputs, outputs if outputs[1:] else outputs[0])
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    return model


def test_own_weights_and_those_of_classes_leave_out_padding(rows):
    def collate(batch, seed):
        return batch["x"], batch["odd"], batch["share"]

    model, plan = zero_model([("a", [1])], "mse"), Plan(rows, global_batch_size=8, seed=0)
    options = {"validation": rows, "collate": collate, "class_weight": {1: 5}, "verbose": 0}
    found, loss = (
        fit(model, plan, **options).history,
        np.mean([n % 2 * (1 + n % 3) for n in range(15)]),
    )
    assert found == {"loss": pytest.approx([5 * loss]), "val_loss": pytest.approx([loss])}


def test_each_output_has_its_true_loss_and_an_early_stop_lasts(rows, tmp_path):
    def collate(batch, seed):
        return batch["x"], (batch["x"], 2 * batch["x"][:, None])

    def run():
        model = zero_model([("a", [1]), ("b", [1, 1])], ["mae", "mae"], metrics=["mse", "mse"])
        options = {"collate": collate, "callbacks": keras.callbacks.EarlyStopping("loss", 100)}
        return fit(model, plan, epochs=5, backup_dir=tmp_path, verbose=0, **options).history

    plan = Plan(rows, global_batch_size=8, seed=0, shuffle="full").exclude(0, rows, [14])
    seen = [each.start for step in range(2) for each in plan.examples(step) if each.start != 14]
    found, mean, square = run(), np.mean(seen), np.mean(np.square(seen))
    expected = {"a_loss": mean, "b_loss": 2 * mean, "a_mse": square, "b_mse": 4 * square}
    assert {name: found[name][0] for name in expected} == pytest.approx(expected)
    assert len(found["loss"]) == 2
    assert run() == {}


def test_a_field_of_weights_is_not_taken_for_those_of_the_loss(out):
    plan = Plan(tfshards.write([{"weights": 70.0}], out, workers=1), global_batch_size=1, seed=0)
    with pytest.raises(OptionError, match="another name"):
        fit(new_model(), plan, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2}, "leave out batch_size"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("unused")]}, "Pass backup_dir"),
        ({"epochs": 3, "steps_per_epoch": 3}, "4 steps are not 3 epochs of 3"),
        ({"collate": lambda batch: batch}, r"function of \(batch, seed\)"),
        ({"collate": lambda b, _: (b["inputs"], b["targets"], b["positions"])}, "never looks at"),
        ({}, "lets the documents of a pack see each other"),
    ],
)
def test_wrong_wiring_is_refused(options, message, packs):
    model = new_model(keras.layers.Conv1D(IDS, 2, padding="causal"))
    with pytest.raises(OptionError, match=message):
        fit(model, Plan(packs, global_batch_size=2, seed=0), 4, **options)
