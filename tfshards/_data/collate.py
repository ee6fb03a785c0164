"""The last stage of both batch readers: static shapes, and the user's `collate`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfshards._base.errors import OptionError, check_int
from tfshards._data.graph import PARALLEL, Batch, traced
from tfshards._data.hashing import keyed

Collate = Callable[[Batch, tf.Tensor], Any]

_STREAM = -1  # No source of a mixture has this number.


@dataclasses.dataclass(frozen=True)
class Collation:
    """Runs `function` on each group of `size` rows of a host's `slots`, or on them all."""

    function: Collate | None
    size: int | None
    slots: range
    seed: int

    def __post_init__(self) -> None:
        try:
            if self.function is not None:
                inspect.signature(self.function).bind("batch", "seed")
        except TypeError:
            raise OptionError(
                f"collate must be a function of (batch, seed); got {self.function!r}."
            ) from None
        if self.size is not None and len(self.slots) % check_int("collate_size", self.size, 1):
            raise OptionError(
                f"collate_size is {self.size:,}, which does not divide this host's batch of "
                f"{len(self.slots):,} rows."
            )

    def apply(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Takes `(step, batch)` pairs, and gives what the user gets."""
        if self.size is None:
            return self._collated(
                batches.map(traced(lambda step, batch: self._group(step, batch, 0)))
            )
        size = int(self.size)

        @traced
        def groups(step: tf.Tensor, batch: Batch) -> tf.data.Dataset:
            def group(row: tf.Tensor) -> tuple[Batch, tf.Tensor]:
                return self._group(step, {k: v[row : row + size] for k, v in batch.items()}, row)

            return tf.data.Dataset.range(0, len(self.slots), size).map(traced(group))

        return self._collated(batches.flat_map(groups)).batch(
            len(self.slots) // size, drop_remainder=True
        )

    def _group(self, step: tf.Tensor, batch: Batch, row: Any) -> Any:
        rows = int(self.size or len(self.slots))
        batch = {name: _with_rows(values, rows) for name, values in batch.items()}
        if self.function is None:
            return batch
        return batch, keyed(self.seed, _STREAM, step, self.slots.start + row, [0, 1])

    def _collated(self, groups: tf.data.Dataset) -> tf.data.Dataset:
        return groups.map(self.function, **PARALLEL) if self.function else groups


def _with_rows(values: Any, rows: int) -> Any:
    """Declares the size of the first axis."""
    if not isinstance(values, tf.RaggedTensor):
        return tf.ensure_shape(values, [rows, *values.shape[1:]])
    if (length := values.shape[1]) is not None:
        inner = _with_rows(values.values, rows * length)
        return tf.RaggedTensor.from_uniform_row_length(inner, length, nrows=rows, validate=False)
    splits = tf.ensure_shape(values.row_splits, [rows + 1])
    return tf.RaggedTensor.from_row_splits(values.values, splits, validate=False)
