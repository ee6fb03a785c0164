"""Tells a trainer where a plan's epochs end. Import this late, since it needs `transformers`."""

import math
from collections.abc import Callable
from typing import Any

import transformers


class EpochEnds(transformers.TrainerCallback):
    """Sets a trainer's epoch, which it would take to be a whole number of steps."""

    def __init__(self, epochs_before: Callable[[int], float]) -> None:
        self._epochs_before = epochs_before

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = self._epochs_before(state.global_step)
        if math.floor(state.epoch) > self._epochs_before(state.global_step - 1):
            control.should_epoch_stop = True
