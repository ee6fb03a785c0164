"""`tfshards.numpy.train_batches` and `tfshards.numpy.eval_batches`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfshards._base.choices import Padding
from tfshards._base.errors import OptionError, check_int
from tfshards._collaters import readers
from tfshards._format.batched import padding_row
from tfshards._format.selection import Selection
from tfshards._numpy.ahead import Threads
from tfshards._numpy.pipeline import Batch, Examples, Pipeline
from tfshards._numpy.row_examples import Rows
from tfshards._numpy.windows import Windows
from tfshards._order.hashing import collate_seed
from tfshards._order.host import Host, checked_offset
from tfshards._order.ops import NUMPY
from tfshards._plan import reading
from tfshards._plan.collate import Collate, WatchedCollate, check_collate
from tfshards._plan.datasets import Sources
from tfshards._plan.groups import Arrangement
from tfshards._plan.plan import Plan
from tfshards._plan.spans import Run, spans_and_finish
from tfshards._storage import storage


def train_batches(
    source: Plan | Sources,
    *,
    global_batch_size: int | None = None,
    seed: int | None = None,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int | None = None,
    start_step: int = 0,
    stop_step: int | None = None,
    epochs: int | None = None,
    segments: bool | None = None,
    with_ids: bool = False,
    collate: Collate | None = None,
    collate_size: int | None = None,
    collate_threads: int = 1,
) -> "Batches":
    """Reads this host's rows of each shuffled global batch, as dicts of numpy arrays.

    The batches are the same as those of `tfshards.train_batches`, but TensorFlow is not imported.

    Args:
        source: A `Plan`, or the path of a saved one. It may also be a dataset or
            `{dataset: weight, ...}`, which with the next three arguments is short for
            `Plan(..., shuffle="coarse")`.
        global_batch_size: The number of rows in a batch, over all hosts. Leave it out with a plan.
        seed: The seed that decides the order of the examples. Leave it out with a plan.
        seq_len: For a token dataset, the length of `inputs` and `targets`. For a packed dataset it
            defaults to the length of the packs. Leave it out with a plan.
        stride: The number of hosts.
        offset: This host's number, from 0. It is required if `stride` is above 1.
        start_step: The number of the first batch to give. Nothing else is needed to resume a run.
        stop_step: End before this step.
        epochs: End before any source would go past this many epochs, counted from step 0.
        segments: For a token dataset, add `segment_ids` and `positions`, which mark the documents.
            By default, packs get them.
        with_ids: Add each row's `source_id` and `example_start`, which say where it came from.
        collate: A Python function, called as `collate(batch, seed)`, whose result replaces the
            batch. The seed is an array of two int64 values, which `np.random.default_rng` accepts.
            Where a weight can be 0, it must use `weights`, pass them on, or delete them.
        collate_size: Run `collate` on each group of this many rows, and stack the results.
        collate_threads: Run `collate` on this many batches at once. It must then share no state
            between its calls, such as a global random generator.

    Returns:
        An iterable of batches, which starts again from `start_step` in each loop. With `stop_step`
        or `epochs`, it has a `len`.
    """
    run = reading.training(
        source,
        global_batch_size=global_batch_size,
        seed=seed,
        seq_len=seq_len,
        host=Host(stride, checked_offset(stride, offset)),
        start_step=start_step,
        stop_step=stop_step,
        epochs=epochs,
        segments=segments,
        with_ids=with_ids,
    )
    return Batches(run, collate, collate_size, collate_threads)


def eval_batches(
    source: storage.PathLike | Selection,
    *,
    global_batch_size: int,
    seq_len: int | None = None,
    stride: int = 1,
    offset: int | None = None,
    segments: bool | None = None,
    padding: Padding = "zeros",
    collate: Collate | None = None,
    collate_size: int | None = None,
    collate_threads: int = 1,
) -> "Batches":
    """Reads a dataset once, in stored order, as batches that are dicts of numpy arrays.

    The batches are the same as those of `tfshards.eval_batches`, but TensorFlow is not imported.
    Every host takes the same number of steps. The float32 `weights` are 1 exactly once for each row
    or target token, and 0 for padding.

    Args:
        source: The dataset, or a selection of it.
        global_batch_size: The number of rows in a batch, over all hosts.
        seq_len: For a token dataset, the length of `inputs` and `targets`. For a packed dataset it
            defaults to the length of the packs.
        stride: The number of hosts.
        offset: This host's number, from 0. It is required if `stride` is above 1.
        segments: For a token dataset, add `segment_ids` and `positions`, which mark the documents.
            By default, packs get them.
        padding: What fills up the last batch. `zeros` puts zeros in every field, `repeat` repeats
            the last real row, and `none` leaves the batch short.
        collate: A Python function, called as `collate(batch, seed)`, whose result replaces the
            batch. The seed is an array of two int64 values, which `np.random.default_rng` accepts.
            Where a weight can be 0, it must use `weights`, pass them on, or delete them.
        collate_size: Run `collate` on each group of this many rows, and stack the results.
        collate_threads: Run `collate` on this many batches at once. It must then share no state
            between its calls, such as a global random generator.

    Returns:
        An iterable of this host's rows of each global batch. It has a `len`.
    """
    run = reading.evaluation(
        source,
        global_batch_size=global_batch_size,
        seq_len=seq_len,
        host=Host(stride, checked_offset(stride, offset)),
        segments=segments,
        padding=padding,
    )
    return Batches(run, collate, collate_size, collate_threads)


class Batches:
    """A host's batches. Each loop starts from the first batch, and reads ahead on threads.

    The object itself holds no thread and no open file.
    """

    def __init__(
        self, run: Run, collate: Collate | None, collate_size: int | None, threads: int = 1
    ) -> None:
        self._threads = check_int("collate_threads", threads, 1)
        self._run, self._collate = run, collate
        self._collate_size = check_collate(collate, collate_size, run)
        self._watched = None if collate is None else WatchedCollate(collate, run.unweighted)
        manifest = next(iter(run.datasets.values())).manifest
        self._row_schema = manifest.schema if manifest.kind == "rows" else {}

    def __len__(self) -> int:
        if self._run.is_endless:
            raise TypeError("These batches never end. Pass stop_step or epochs.")
        return len(self._run.steps)

    def __bool__(self) -> bool:
        return bool(self._run.steps)

    def __iter__(self) -> Iterator[Any]:
        batches = self._read(self._run.steps)
        if self._threads == 1:
            return itertools.starmap(self._collated, batches)
        return self._collated_ahead(batches)

    def _collated_ahead(self, batches: Iterator[tuple[Batch, int, int]]) -> Iterator[Any]:
        with Threads(self._threads) as threads:
            yield from threads.ahead(lambda read: self._collated(*read), batches)

    def _read(self, steps: range) -> Iterator[tuple[Batch, int, int]]:
        """Yields the batch, the number and the rows of some steps, which need not be adjacent."""
        if not steps:
            return
        run, arrangement = self._run, Arrangement(self._run.datasets)
        decoders: list[Examples] = [
            Windows(group, run.host.stride, segments=run.segments, weights=run.has_masks)
            if group.has_tokens
            else Rows(group, run.host.stride)
            for group in arrangement.groups
        ]
        between = range(steps.start, steps.stop)
        spans, finish = spans_and_finish(NUMPY, run, arrangement, between, self._zeroed)
        for batch, step, starts, seq_len in Pipeline(arrangement, decoders).steps(spans, steps):
            yield finish(batch, step, starts, seq_len), step, len(starts)

    def _zeroed(self, batch: Batch, kept: np.ndarray) -> Batch:
        if not kept.all():
            for name, values in batch.items():
                values[~kept] = padding_row(self._row_schema[name]) if self._row_schema else 0
        return batch

    def _collated(self, whole: Batch, step: int, rows: int) -> Any:
        run, size = self._run, self._collate_size

        def group(batch: Batch, row: int) -> Any:
            if self._watched is None:
                return self._converted(batch)
            seed = collate_seed(NUMPY, run.seed, step, run.host.offset * rows + row)
            with readers.reading(self._row_schema):
                result = self._watched(self._converted(batch), seed)
            # Stacking treats a list as a tuple, as tf.data does.
            return tuple(result) if size and isinstance(result, list) else result

        if size is None:
            return group(whole, 0)
        parts = (
            {name: values[row : row + size] for name, values in whole.items()}
            for row in range(0, rows, size)
        )
        return self._stacked([group(part, number * size) for number, part in enumerate(parts)])

    def _converted(self, batch: Batch) -> Any:
        return batch

    def _stacked(self, results: list[Any]) -> Any:
        """Stacks the arrays of dicts and tuples of any nesting."""
        first = results[0]
        if isinstance(first, Mapping):
            return {name: self._stacked([each[name] for each in results]) for name in first}
        if isinstance(first, tuple):
            parts = [self._stacked(list(each)) for each in zip(*results, strict=True)]
            return getattr(type(first), "_make", tuple)(parts)
        try:
            return self._stack(results)
        except (ValueError, RuntimeError) as error:
            raise OptionError(
                f"With collate_size, collate must return one shape for every group: {error}."
            ) from None

    def _stack(self, arrays: list[Any]) -> Any:
        return np.stack(arrays)
