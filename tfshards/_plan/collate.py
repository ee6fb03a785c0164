"""The checks of a user's `collate`, which all the readers share."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any
from weakref import ref

from tfshards._base.errors import OptionError, check_int
from tfshards._plan.reading import Evaluation, Training

Collate = Callable[[Any, Any], Any]


def check_collate(
    function: Collate | None, size: int | None, run: Training | Evaluation
) -> int | None:
    """Checks `collate`, and returns `collate_size` if it divides all of a host's batches."""
    try:
        if function is not None:
            inspect.signature(function).bind("batch", "seed")
    except TypeError:
        raise OptionError(
            f"collate must be a function of (batch, seed); got {function!r}."
        ) from None
    if size is None:
        return None
    if isinstance(run, Evaluation) and run.padding == "none":
        raise OptionError(
            'collate_size needs equal groups, which padding="none" does not give. Use "repeat".'
        )
    for rows in run.host_rows:
        if rows % check_int("collate_size", size, 1):
            raise OptionError(
                f"collate_size is {size:,}, which does not divide this host's batch of {rows:,} "
                "rows."
            )
    return int(size)


class WatchedCollate:
    """Calls a `collate`, and refuses it if it ignores the weights of its first batch.

    `unweighted` says what has weight 0 in the run. If it is None, nothing is checked.
    `copied` copies a batch, so that a trial call cannot change the real one.
    """

    def __init__(
        self, function: Collate, unweighted: str | None, copied: Callable[..., Any] = copy.deepcopy
    ) -> None:
        self._function, self._unweighted, self._copied = function, unweighted, copied

    def __call__(self, batch: Mapping[str, Any], seed: Any) -> Any:
        if self._unweighted is None:
            return self._function(batch, seed)
        key = _WatchedKey("weights")
        result = self._function({key if n == "weights" else n: batch[n] for n in batch}, seed)
        leaves = _leaves(result)
        if not key.was_looked_up:
            kept = ref(key)
            del key
            # The result may be an object of the user's own that has kept the batch.
            is_kept = kept() and not all(hasattr(leaf, "shape") for leaf in leaves)
            if not is_kept and self._count_without_weights(batch, seed) == len(leaves):
                raise OptionError(
                    f'collate never looks at batch["weights"], so {self._unweighted} would count '
                    "in the loss. Return the weights too, and weight the loss by them. To ignore "
                    'them on purpose, begin collate with: batch.pop("weights", None)'
                )
        self._unweighted = None
        return result

    def _count_without_weights(self, batch: Mapping[str, Any], seed: Any) -> int | None:
        """Counts the results of a trial call. They are fewer if the function takes all fields."""
        others = self._copied({name: batch[name] for name in batch if name != "weights"})
        try:
            return len(_leaves(self._function(others, seed)))
        except Exception:  # It needs the weights.
            return None


class _WatchedKey(str):
    """A key that notices when it is looked up, since a dict then compares it with the name.

    The batch itself must stay a plain dict: `jax.tree.map` takes a subclass for a single value.
    """

    was_looked_up = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str(self) == other
        self.was_looked_up |= is_equal
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other


def _leaves(result: Any) -> list[Any]:
    """Lists the values in a nested result. Looks up any watched key, and replaces it."""
    if isinstance(result, MutableMapping) and "weights" in result:
        for name in list(result):
            result["weights" if name == "weights" else name] = result.pop(name)
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [leaf for each in result for leaf in _leaves(each)]
    return [result]
