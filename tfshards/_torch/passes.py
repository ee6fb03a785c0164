"""A trainer's data loaders, which divide each batch into forward passes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tfshards._order.host import Host
from tfshards._plan.reading import Training
from tfshards._plan.spans import Run
from tfshards._torch import tasks
from tfshards._torch.batches import Batches
from tfshards._torch.packs import Form


class Inputs(dict[str, Any]):
    """A model's inputs.

    Attributes:
        size: How many targets or rows their mean loss is over.
        has_rows: False if they only fill a pass for which the process has no example.
    """

    size = 0
    has_rows = False


class Passes:
    """The forward passes of some runs. Every process gets equally many, even if it has no rows.

    Args:
        trainer: The trainer, for its arguments and its collator.
        task: What the trainer takes.
        runs: The runs to read.
        form: Returns the form in which the model keeps documents apart.
        per_step: Into how many passes each batch is divided.
        first_step: Returns the step at which a loop begins.
    """

    dataset: range | None = None  # The trainer counts an evaluation's examples by this.

    def __init__(
        self,
        trainer: Any,
        task: tasks.Task,
        runs: Sequence[Run],
        form: Callable[[], Form],
        per_step: int = 1,
        first_step: Callable[[], int] = lambda: 0,
    ) -> None:
        self._trainer, self._task, self._runs, self._form = trainer, task, runs, form
        self._per_step, self._first_step = per_step, first_step

    def __len__(self) -> int:
        return sum(len(run.steps) for run in self._runs) * self._per_step

    def __iter__(self) -> Iterator[Inputs]:
        first = self._first_step()
        for run in self._runs:
            if isinstance(run, Training):
                steps = range(max(run.steps.start, first), run.steps.stop)
                run = dataclasses.replace(run, steps=steps)
            form = self._form() if run.segments else dict
            before: list[torch.Tensor] = []
            for batch in self._batches(run):
                rows = _rows_that_count(batch)
                own = list(batch.get("completion_ids", ())) if self._task is tasks.RATED else []
                spares, before = [*(own[row] for row in rows if own), *own, *before], own
                for number in range(self._per_step):
                    share = Host(self._per_step, number).share(len(rows))
                    made = self._pass(run, batch, rows[share.start : share.stop], spares)
                    inputs = Inputs(form(made.inputs))
                    inputs.size, inputs.has_rows = made.size, bool(share)
                    yield inputs

    def _batches(self, run: Run) -> Any:
        batches, args = Batches(run, None, None, run.host.stride), self._trainer.args
        if not args.dataloader_num_workers:
            return batches
        return torch.utils.data.DataLoader(
            batches,
            batch_size=None,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # Or it would draw from the one that dropout uses.
        )

    def _pass(
        self, run: Run, batch: tasks.Batch, rows: list[int], spares: list[torch.Tensor]
    ) -> tasks.Pass:
        data = next(iter(run.datasets.values()))
        if data.manifest.kind == "tokens":
            return tasks.window_pass(batch, rows)
        if self._task is tasks.SFT:
            multiple = getattr(self._trainer.args, "pad_to_multiple_of", None) or 1
            return tasks.row_pass(batch, rows, tasks.target_fields(data), multiple)
        examples = tasks.trl_examples(batch, rows, self._task, spares)
        return tasks.Pass(self._trainer.data_collator(examples), len(rows))


def _rows_that_count(batch: tasks.Batch) -> list[int]:
    """Leaves out the rows that only fill the batch, are excluded, or have no target."""
    weights, count = batch.get("weights"), len(next(iter(batch.values())))
    return [row for row in range(count) if weights is None or weights[row].any()]
