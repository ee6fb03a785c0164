"""`tfshards.keras.fit`."""

import bisect
import contextlib
import os
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._base.errors import OptionError, check_int
from tfshards._data.collate import Collate
from tfshards._format.selection import Selection, opened
from tfshards._keras.backup import Backup
from tfshards._keras.batches import check_keeps_documents_apart, keras_batches
from tfshards._keras.progress import Progress
from tfshards._keras.weighting import weighted
from tfshards._order.host import Host
from tfshards._order.timeline import MAX_STEPS
from tfshards._plan import reading
from tfshards._plan.continuing import first_difference
from tfshards._plan.epochs import Epochs, Position
from tfshards._plan.plan import Plan
from tfshards._storage import storage

_DECIDED = ("x", "y", "batch_size", "sample_weight", "initial_epoch", "validation_split")
_MAX_EPOCHS = 1 << 20
# The plan that each optimizer was last trained on in this process, and how far it came.
_REACHED = weakref.WeakKeyDictionary[Any, tuple[Plan, Position]]()


def fit(
    model: keras.Model,
    plan: Plan | storage.PathLike,
    steps: int | None = None,
    *,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    validation: storage.PathLike | Selection | None = None,
    backup_dir: storage.PathLike | None = None,
    backup_steps: int = 1000,
    start_step: int | None = None,
    collate: Collate | None = None,
    **fit_options: Any,
) -> keras.callbacks.History:
    """Trains a compiled model on a plan, with `model.fit`.

    The loss and the metrics leave out whatever has weight 0, such as prompts and padding.
    A `train_step` of your own must therefore take `(inputs, targets, weights)` too.

    Args:
        model: The model.
        plan: A `Plan`, or the path of a saved one.
        steps: The step at which the whole run ends. By default the run has `epochs` epochs.
        epochs: The number of epochs, by default 1. Unless `steps` or `steps_per_epoch` gives them
            another length, the run has each example that many times. Its last steps then take what
            the plan's epochs have left over, as those of `tfshards.torch.PlanMixin` do.
        steps_per_epoch: The length of an epoch, after which Keras validates and reports.
        validation: A dataset or a selection, which is evaluated after each epoch.
        backup_dir: A folder or URL in which to save the plan and the run's state. If it has them
            already, the run goes on from there, exactly as an unbroken one would. To trace
            the run, use the `plan.json` there, which knows the steps that had leftovers.
        backup_steps: The most steps between two backups. One is also made after each epoch.
        start_step: The first step, for a trained model that you have loaded yourself.
        collate: A function of graph ops, called as `collate(batch, seed)`, that returns
            `(inputs, targets)`. The batch's weights are added. It may return weights of its own as
            a third value. For rows they are multiplied by the batch's, and for tokens it must do
            that itself. Batches of tokens need no `collate`.
        fit_options: Other arguments of `model.fit`, such as `callbacks` and `class_weight`.

    Returns:
        The history of the epochs that this call has run.
    """
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    callbacks = keras.tree.flatten(fit_options.pop("callbacks", None) or [])
    _check(model, plan, callbacks, fit_options)
    backup = None if backup_dir is None else Backup(storage.to_url(backup_dir), model, callbacks)
    saved = backup.position if backup else None
    start, endings = saved or _first_position(model, plan, start_step)
    run, ends = _run(plan, steps, epochs, steps_per_epoch, endings)
    if start > ends[-1]:
        raise OptionError(
            f"The run is at step {start:,} already, and would end at step {ends[-1]:,}. steps and "
            "epochs count from the start of the run, so raise them to go on."
        )
    if backup:
        backup.take_plan(plan, run)
    if collate is None:
        check_keeps_documents_apart(model, run.traced(range(0), plan), start)
    # A run that has ended reads one batch, to build the model that it restores.
    runs = run.runs(min(start, ends[-1] - 1), Host(1, 0), None)
    batches = keras_batches(runs, collate, fit_options.pop("class_weight", None))
    if validation is not None:
        if "validation_data" in fit_options:
            raise OptionError("Pass either validation or validation_data.")
        fit_options["validation_data"] = _validation(validation, plan, ends[-1] - 1, collate)

    progress = Progress(run, ends, start, backup, check_int("backup_steps", backup_steps, 1))
    with weighted(model):
        if backup and saved:
            _build(model, batches)
            backup.restore_model()
            if backup.has_stopped_early():
                log.info(
                    f"EarlyStopping ended the run at step {start:,}. Raise its patience to go on."
                )
                progress.epoch = len(ends)
            else:
                log.info(f"The backup is at step {start:,} of {ends[-1]:,}.")
        try:
            return model.fit(
                batches,
                epochs=len(ends),
                initial_epoch=progress.epoch,
                steps_per_epoch=int(np.diff(ends, prepend=0).max()),
                callbacks=progress.around(callbacks),
                **fit_options | {"shuffle": False},
            )
        finally:
            _REACHED[model.optimizer] = plan, progress.position


def _check(model: keras.Model, plan: Plan, callbacks: list[Any], options: dict[str, Any]) -> None:
    if not isinstance(plan, Plan):
        raise OptionError(f"plan must be a tfshards.Plan; got a {type(plan).__name__}.")
    if getattr(model, "optimizer", None) is None:
        raise OptionError("Compile the model first, with an optimizer and a loss.")
    strategy: Any = getattr(model, "distribute_strategy", None)
    replicas = strategy.num_replicas_in_sync if strategy else 1
    if replicas > 1 and replicas > len(strategy.extended.worker_devices):
        raise OptionError(
            "keras.fit reads the whole batch in one process, and this strategy has several. Give "
            "train_batches with stride and offset to a training loop of your own."
        )
    if given := [name for name in _DECIDED if name in options]:
        raise OptionError(f"The plan decides the batches, so leave out {given[0]}.")
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks):
        raise OptionError("BackupAndRestore does not restore the data's order. Pass backup_dir.")


def _run(
    plan: Plan, steps: int | None, epochs: int | None, length: int | None, endings: Any
) -> tuple[Epochs, list[int]]:
    """Returns the run, and the step at which each of its epochs ends."""
    count = 1 if epochs is None else check_int("epochs", epochs, 1, _MAX_EPOCHS)
    if length is not None or steps is not None:
        ends = _given_ends(steps, epochs, count, length)
        return Epochs(plan, ends[-1], count, endings), ends
    run = Epochs(plan, None, count, endings)
    if run.leftover_step == run.stop_step:
        ends = [plan._timeline.steps_within(n) for n in range(1, count)]
    else:
        every = range(run.stop_step)
        ends = [bisect.bisect_left(every, float(n), key=run.before) for n in range(1, count)]
    return run, sorted({*ends, run.stop_step} - {0})


def _given_ends(steps: int | None, epochs: int | None, count: int, length: int | None) -> list[int]:
    if length is None:
        steps = check_int("steps", steps, count, MAX_STEPS)
        return [-(-steps * (n + 1) // count) for n in range(count)]
    length = check_int("steps_per_epoch", length, 1)
    steps = check_int("steps", length * count if steps is None else steps, 1, length * _MAX_EPOCHS)
    ends = [*range(length, steps, length), steps]
    if epochs not in (None, len(ends)):
        raise OptionError(
            f"{steps:,} steps are not {epochs:,} epochs of {length:,}. Leave out one of steps, "
            "epochs and steps_per_epoch."
        )
    return ends


def _first_position(model: keras.Model, plan: Plan, given: int | None) -> Position:
    if given is not None:
        return Position(check_int("start_step", given, 0, MAX_STEPS))
    earlier, position = _REACHED.get(model.optimizer, (None, Position()))
    if earlier and first_difference(earlier, plan) >= position.step:
        return position
    if not (done := int(keras.ops.convert_to_numpy(model.optimizer.iterations))):
        return Position()
    done *= model.optimizer.gradient_accumulation_steps or 1
    raise OptionError(
        f"This model has been trained for {done:,} steps. To go on with that run, pass "
        f"start_step={done}. To train it on this plan from the beginning, pass start_step=0."
    )


def _validation(
    source: storage.PathLike | Selection, plan: Plan, step: int, collate: Collate | None
) -> tf.data.Dataset:
    stage = plan._timeline.stage_at(step)
    has_windows = plan._has_tokens and not opened(source).manifest.is_packed
    run = reading.evaluation(
        source,
        global_batch_size=stage.batch_size,
        seq_len=stage.seq_len if has_windows else None,
        host=Host(1, 0),
        segments=None,
        padding="repeat",
    )
    return keras_batches([run], collate)


def _build(model: keras.Model, batches: tf.data.Dataset) -> None:
    """Creates the variables of the model, its metrics and its optimizer, and trains nothing."""
    model.evaluate(batches, steps=1, verbose=0)
    strategy = getattr(model, "distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
