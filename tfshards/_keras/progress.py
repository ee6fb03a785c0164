"""The callbacks that divide a run into epochs, and save it."""

import bisect
from collections.abc import Sequence
from typing import Any

import keras

from tfshards._keras.backup import Backup
from tfshards._plan.epochs import Epochs, Position


class Progress(keras.callbacks.Callback):
    """Counts the steps, ends each epoch at its step, and makes the backups.

    Keras gives every epoch one length, which a resumed epoch does not have. So this ends an epoch
    with `stop_training`, and takes that back before any other callback can see it.

    Args:
        run: The run.
        ends: The step at which each epoch ends.
        step: The first step.
        backup: Where to save, and what to restore from.
        backup_steps: The most steps between two backups.
    """

    def __init__(
        self, run: Epochs, ends: Sequence[int], step: int, backup: Backup | None, backup_steps: int
    ) -> None:
        super().__init__()
        self.step, self.epoch = step, bisect.bisect_right(ends, step)
        self._ends, self._backup, self._backup_steps = ends, backup, backup_steps
        self._saved_step, self._has_ended_epoch = step, False
        self._run, self._restored = run, backup if backup and backup.position else None

    @property
    def position(self) -> Position:
        return Position(self.step, self._run.endings(self.step))

    def around(self, callbacks: Sequence[Any]) -> list[Any]:
        return [keras.callbacks.LambdaCallback(on_epoch_end=self._go_on), *callbacks, self]

    def on_train_begin(self, logs: Any = None) -> None:
        if self._restored:
            self._restored.restore_callbacks()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch
        if self._restored:
            if self.step not in self._ends:
                self._restored.restore_metrics()
            self._restored.release()
            self._restored = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        model = self._model  # On JAX, `self.model` would fetch the variables at every step.
        self.step = min(self.step + model.steps_per_execution, self._ends[-1])
        if self.step >= self._ends[self.epoch]:
            self._has_ended_epoch, model.stop_training = not model.stop_training, True
        elif model.stop_training or self.step - self._saved_step >= self._backup_steps:
            self._save()

    def _go_on(self, epoch: int, logs: Any) -> None:
        if self._has_ended_epoch and self.step < self._ends[-1]:
            self._model.stop_training = False
        self._has_ended_epoch = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras also validates and ends an epoch that a callback cuts short, as an unbroken run
        # would not.
        if self.step >= self._ends[epoch]:
            self._save()

    def _save(self) -> None:
        if self._backup:
            self._backup.save(self.position)
        self._saved_step = self.step
