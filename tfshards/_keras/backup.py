"""A run's whole state, in one file that is replaced at once."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfshards._base.errors import OptionError
from tfshards._base.words import without_secrets
from tfshards._plan.continuing import first_difference
from tfshards._plan.plan import Plan
from tfshards._storage import storage

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember from epoch to epoch.
_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")
_NUMBER = int | float | np.number


class Backup:
    """A folder with a run's plan, and with the state of its model, optimizer and callbacks.

    Attributes:
        step: The number of steps that the saved run had done, or None if nothing is saved.
    """

    def __init__(self, folder: str, model: keras.Model, callbacks: Sequence[Any]) -> None:
        self._model, self._callbacks = model, callbacks
        self._url, self._plan_url = (storage.join(folder, n) for n in ("state.npz", "plan.json"))
        self._arrays: dict[str, np.ndarray] = {}
        if storage.info(self._url):
            with storage.open_file(self._url) as file:
                if "tfshards_step" not in (saved := np.load(file)):
                    raise OptionError("backup_dir has a state.npz that is no backup.")
                self._arrays = dict(saved)
        self.step = int(self._arrays["tfshards_step"]) if self._arrays else None

    def take_plan(self, plan: Plan) -> None:
        """Saves the plan, unless the saved run's steps had other batches than it gives."""
        if self.step and (step := first_difference(Plan.load(self._plan_url), plan)) < self.step:
            raise OptionError(
                f"The saved run is at step {self.step:,}, and had other batches than this plan "
                f"gives from step {step:,} on. To go on with it, use tfshards.Plan.load("
                f"{without_secrets(self._plan_url)!r}), and change only later steps. For a new "
                "run, choose another backup_dir."
            )
        plan.save(self._plan_url)

    def save(self, step: int) -> None:
        model = self._model
        if hasattr(model, "jax_state_sync"):
            model.jax_state_sync()
        if not all(np.isfinite(_array(each)).all() for each in model.trainable_variables):
            return  # The run has diverged, and the earlier backup is what can save it.
        arrays = _named("variable", _variables(model)) | _named("metric", model.metrics_variables)
        memories = []
        for number, each in enumerate(self._callbacks):
            values = {name: getattr(each, name, None) for name in _MEMORY}
            memories.append({k: v for k, v in values.items() if isinstance(v, _NUMBER)})
            arrays |= _named(f"best{number}", getattr(each, "best_weights", None) or [])
        kinds = [type(each).__name__ for each in self._callbacks]
        text = json.dumps(list(zip(kinds, memories, strict=True)), default=float)
        with storage.create(self._url) as file:
            np.savez(file, allow_pickle=False, tfshards_step=step, callbacks=text, **arrays)

    def restore_model(self) -> None:
        """Restores a built model. Its variables include the state of layers like Dropout."""
        self._assign("variable", _variables(self._model))

    def restore_callbacks(self) -> None:
        """Restores each callback from the saved one of its kind. Call it once they have begun."""
        saved = list(enumerate(json.loads(str(self._arrays["callbacks"]))))
        for each in self._callbacks:
            if found := [one for one in saved if one[1][0] == type(each).__name__]:
                number, (_, memory) = saved.pop(saved.index(found[0]))
                vars(each).update(memory)
                if weights := self._list(f"best{number}"):
                    each.best_weights = weights

    def restore_metrics(self) -> None:
        """Restores the running means of an epoch that the run stopped in, if they are the same."""
        if _fit(self._list("metric"), self._model.metrics_variables):
            self._assign("metric", self._model.metrics_variables)

    def release(self) -> None:
        self._arrays = {}

    def _list(self, kind: str) -> list[np.ndarray]:
        return [array for name, array in self._arrays.items() if name.startswith(f"{kind}_")]

    def _assign(self, kind: str, variables: Sequence[keras.Variable]) -> None:
        if not _fit(arrays := self._list(kind), variables):
            raise OptionError(
                "backup_dir has the backup of another model or optimizer. Build and compile the "
                "model as the run did, or choose another backup_dir for a new run."
            )
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)


def _variables(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def _fit(arrays: Sequence[np.ndarray], variables: Sequence[keras.Variable]) -> bool:
    return [each.shape for each in arrays] == [tuple(each.shape) for each in variables]


def _named(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}": _array(value) for number, value in enumerate(values)}


def _array(value: Any) -> np.ndarray:
    array = keras.ops.convert_to_numpy(value)
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # numpy has no bfloat16.
