"""A run's whole state, in one file that is replaced at once."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfshards._base.errors import OptionError
from tfshards._base.words import without_secrets
from tfshards._order.timeline import MAX_STEPS
from tfshards._plan.continuing import first_difference
from tfshards._plan.epochs import Epochs, Position
from tfshards._plan.plan import Plan
from tfshards._storage import storage

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember from epoch to epoch.
_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")
_NUMBER = int | float | np.number


class Backup:
    """A folder with a run's plan, and with the state of its model, optimizer and callbacks.

    Attributes:
        position: How far the saved run had come, or None if nothing is saved.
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
        self.position: Position | None = None
        if self._arrays:
            step, endings = self._arrays["tfshards_step"], self._arrays["endings"]
            self.position = Position(int(step), endings.tolist())

    def take_plan(self, plan: Plan, run: Epochs) -> None:
        """Saves the plan, unless the saved run's steps had other batches than it gives."""
        done = self.position.step if self.position else 0
        earlier = Plan.load(self._plan_url) if done or storage.info(self._plan_url) else plan
        if (step := first_difference(earlier, plan)) < done:
            raise OptionError(
                f"The saved run is at step {done:,}, and had other batches than this plan "
                f"gives from step {step:,} on. To go on with it, use tfshards.Plan.load("
                f"{without_secrets(self._plan_url)!r}), and change only later steps. For a new "
                "run, choose another backup_dir."
            )
        self._run, self._plan = run, run.traced(range(MAX_STEPS, MAX_STEPS), earlier)
        self._plan.save(self._plan_url)
        self._step = done

    def save(self, position: Position) -> None:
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
        arrays |= {"tfshards_step": position.step, "endings": position.endings, "callbacks": text}
        plan = self._run.traced(range(self._step, position.step), self._plan)
        if plan._leftovers != self._plan._leftovers:
            plan.save(self._plan_url, overwrite=True)
        self._plan, self._step = plan, position.step
        with storage.create(self._url) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def restore_model(self) -> None:
        """Restores a built model. Its variables include the state of layers like Dropout."""
        self._assign("variable", _variables(self._model))

    def restore_callbacks(self) -> None:
        """Restores the callbacks. Call it once they have begun."""
        for each, number, memory in self._saved_callbacks():
            vars(each).update(memory)
            if weights := self._list(f"best{number}"):
                each.best_weights = weights

    def has_stopped_early(self) -> bool:
        """Whether an `EarlyStopping` ended the saved run, and has no more patience now."""
        return any(
            isinstance(each, keras.callbacks.EarlyStopping)
            and memory["stopped_epoch"] > 0
            and memory["wait"] >= each.patience
            for each, _, memory in self._saved_callbacks()
        )

    def restore_metrics(self) -> None:
        """Restores the running means of an epoch that the run stopped in, if they are the same."""
        if _fit(self._list("metric"), self._model.metrics_variables):
            self._assign("metric", self._model.metrics_variables)

    def release(self) -> None:
        self._arrays = {}

    def _saved_callbacks(self) -> Iterator[tuple[Any, int, dict[str, Any]]]:
        """Yields each callback, with the number and the memory of the saved one of its kind."""
        saved = list(enumerate(json.loads(str(self._arrays["callbacks"]))))
        for each in self._callbacks:
            if found := [one for one in saved if one[1][0] == type(each).__name__]:
                number, (_, memory) = saved.pop(saved.index(found[0]))
                yield each, number, memory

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
