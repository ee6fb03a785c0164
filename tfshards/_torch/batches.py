"""`tfshards.torch.train_batches` and `tfshards.torch.eval_batches`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tfshards._base.choices import Padding
from tfshards._base.errors import OptionError, check_int
from tfshards._format.schema import STRINGS, Field, numpy_dtype
from tfshards._format.selection import Selection
from tfshards._numpy import batches
from tfshards._numpy.pipeline import Batch
from tfshards._order.host import Host
from tfshards._plan import reading
from tfshards._plan.collate import Collate
from tfshards._plan.datasets import Sources
from tfshards._plan.plan import Plan
from tfshards._plan.spans import Run
from tfshards._storage import storage
from tfshards._torch import lightning
from tfshards._torch.callers import caller
from tfshards._torch.transformers import for_transformers

_MAX_WORKERS = 1024


def train_batches(
    source: Plan | Sources,
    *,
    global_batch_size: int | None = None,
    seed: int | None = None,
    seq_len: int | None = None,
    stride: int | None = None,
    offset: int | None = None,
    start_step: int = 0,
    stop_step: int | None = None,
    epochs: int | None = None,
    segments: bool | None = None,
    with_ids: bool = False,
    collate: Collate | None = None,
    collate_size: int | None = None,
) -> "Batches":
    """Reads this process's rows of each shuffled global batch, as dicts of tensors.

    The batches and the arguments are those of `tfshards.numpy.train_batches`, with the two defaults
    below, and TensorFlow is not imported. A `collate` gets tensors, and a numpy array as its seed.
    In a distributed run, call this after `init_process_group`.

    Args:
        stride: The number of processes that share each batch. By default it is the world size of
            `torch.distributed`, or 1 if that is not initialized.
        offset: This process's number, from 0. By default it is the rank, or 0 if `stride` is 1.

    Returns:
        An `IterableDataset` of whole batches, with `state_dict` and `load_state_dict`. Iterate over
        it, or give it to a `DataLoader` with `batch_size=None`.
    """
    run = reading.training(
        source,
        global_batch_size=global_batch_size,
        seed=seed,
        seq_len=seq_len,
        host=_host(stride, offset),
        start_step=start_step,
        stop_step=stop_step,
        epochs=epochs,
        segments=segments,
        with_ids=with_ids,
    )
    return Batches(run, collate, collate_size, stride)


def eval_batches(
    source: storage.PathLike | Selection,
    *,
    global_batch_size: int,
    seq_len: int | None = None,
    stride: int | None = None,
    offset: int | None = None,
    segments: bool | None = None,
    padding: Padding = "zeros",
    collate: Collate | None = None,
    collate_size: int | None = None,
) -> "Batches":
    """Reads a dataset once, in stored order, as batches that are dicts of tensors.

    The batches and the arguments are those of `tfshards.numpy.eval_batches`, except that `stride`,
    `offset` and `collate` work as in `tfshards.torch.train_batches`.

    Returns:
        An `IterableDataset` of this process's rows of each global batch. Iterate over it, or give
        it to a `DataLoader` with `batch_size=None`.
    """
    run = reading.evaluation(
        source,
        global_batch_size=global_batch_size,
        seq_len=seq_len,
        host=_host(stride, offset),
        segments=segments,
        padding=padding,
    )
    return Batches(run, collate, collate_size, stride)


def _world() -> Host:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Host(torch.distributed.get_world_size(), torch.distributed.get_rank())
    return Host(1, 0)


def _host(stride: int | None, offset: int | None) -> Host:
    world = _world()
    if offset is None and stride not in (None, 1, world.stride):
        raise OptionError(
            f"stride is {stride}, but the world size of torch.distributed is {world.stride}, so "
            "the rank cannot be the offset. Pass offset too."
        )
    stride = world.stride if stride is None else stride
    return Host(stride, (0 if stride == 1 else world.offset) if offset is None else offset)


def _worker() -> tuple[int, int]:
    """Returns the number of this `DataLoader` worker, and how many workers there are."""
    info = torch.utils.data.get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Batches(batches.Batches, torch.utils.data.IterableDataset):
    """A process's batches. Iterate over it, or give it to a `DataLoader` with `batch_size=None`."""

    def __init__(
        self, run: Run, collate: Collate | None, collate_size: int | None, stride: int | None
    ) -> None:
        super().__init__(run, collate, collate_size)
        self._is_alone = stride is None and _world().stride == 1
        # The next step. If workers share the steps, worker `n` reads `_step + n` next.
        self._step = run.steps.start
        self._resumed: torch.Tensor | None = None  # See `_resumes`.
        self._is_read_ahead = False

    def __len__(self) -> int:
        run = self._run
        if not isinstance(run, reading.Training) or not (fit := caller(lightning.FIT_LOOPS)):
            return super().__len__()
        if (step := lightning.step_to_seek(fit, self, run.steps, run.is_endless)) is not None:
            self.load_state_dict({"step": step})
        # Without a length, Lightning would read a batch ahead, and save the state after that one.
        return len(run.steps)

    def set_epoch(self, epoch: int) -> None:
        """Changes no batch. accelerate's loaders call it in every process, as a loop begins."""
        if not caller("accelerate.data_loader"):
            return
        self._is_read_ahead = True
        if _world().stride > 1:
            raise OptionError(
                "accelerate would divide these batches among the processes, which each have their "
                "own rows already. Leave the loader out of accelerator.prepare, and move each "
                "batch to accelerator.device. For a Trainer, use tfshards.torch.PlanMixin."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._check_world()  # A worker that is spawned does not see the process group.
        return dict(vars(self))

    def _check_world(self) -> None:
        if self._is_alone and (_world().stride > 1 or os.environ.get("WORLD_SIZE", "1") != "1"):
            raise OptionError(
                "These batches were made before torch.distributed was initialized, so every "
                "process would get all the rows. Make them later, or pass stride and offset."
            )

    def __iter__(self) -> Iterator[Any]:
        self._check_world()
        steps, (number, count) = self._run.steps, _worker()
        if not self._resumes(number, count):
            self._step = steps.start
        if not self._shares_work:
            return iter(()) if number else self._counted(range(self._step, steps.stop), 0)
        return self._counted(range(self._step + number, steps.stop, count), number)

    def _resumes(self, number: int, count: int) -> bool:
        """Returns whether worker `number` of `count` should go on from the loaded state.

        A loaded state applies to the next pass only. Each worker has its own copy of this object,
        so the workers record in `_resumed`, which is shared memory, that they have used the state.
        """
        resumed = self._resumed
        if resumed is None or resumed[number] or ((resumed != 0) & (resumed != count)).any():
            return False
        resumed[number] = count
        return True

    @property
    def _shares_work(self) -> bool:
        """Whether the workers divide the steps among them. If not, the first worker does all.

        Token windows with no `collate` of the user's leave no work to divide, and every worker
        would still have to read all the blocks.
        """
        return bool(self._row_schema) or self._collate not in (None, for_transformers)

    def _counted(self, steps: range, worker: int) -> Iterator[Any]:
        for batch, step, rows in self._read(steps):
            result = self._collated(batch, step, rows)
            self._step = step + steps.step - worker
            yield result

    def state_dict(self) -> dict[str, int]:
        """Returns the step that comes next. `StatefulDataLoader` calls this in each worker."""
        if self._is_read_ahead and not caller("torchdata."):
            raise OptionError(
                "accelerate reads a batch ahead, so this state would skip one. Leave the loader "
                "out of accelerator.prepare, or resume with start_step."
            )
        return {"step": self._step} | ({"shared": self._shares_work} if _worker()[1] > 1 else {})

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration go on from where `state_dict` was called.

        Args:
            state: What `state_dict` returned.
        """
        step = state.get("step") if isinstance(state, Mapping) else None
        is_idle = _worker()[0] and not self._shares_work
        self._step = check_int("The state's step", step, 0 if is_idle else self._run.steps.start)
        if isinstance(self._run, reading.Training):
            reading.check_resumable(self._run.unpinned, self._step)
        if state.get("shared", self._shares_work) != self._shares_work:
            raise OptionError(
                "The state was saved with another collate, under which the workers divided the "
                "steps in another way. Resume with start_step instead."
            )
        self._resumed = torch.zeros(_MAX_WORKERS, dtype=torch.int32).share_memory_()

    def _converted(self, batch: Batch) -> Any:
        return {name: _tensors(each, self._row_schema.get(name)) for name, each in batch.items()}

    def _stack(self, arrays: list[Any]) -> Any:
        if isinstance(arrays[0], list | str | bytes):
            return arrays
        return torch.stack([torch.as_tensor(each) for each in arrays])


def _tensors(values: np.ndarray, field: Field | None) -> Any:
    """Converts a field to tensors.

    Strings become lists of `bytes`, and a field with a free axis becomes a list of tensors.
    """
    if field and field.dtype in STRINGS:
        return [row.tolist() for row in values] if field.is_ragged else values.tolist()
    if field and field.is_ragged:
        # The rows share one storage, since a worker needs a file descriptor for each storage that
        # it sends.
        flat = np.concatenate([np.empty(0, numpy_dtype(field.dtype)), *map(np.ravel, values)])
        rows = _tensors(flat, None).split([row.size for row in values]) if len(values) else ()
        return [tensor.view(row.shape) for tensor, row in zip(rows, values, strict=True)]
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
