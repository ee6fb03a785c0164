"""`tfshards.torch.PlanMixin`."""

import contextlib
import copy
import functools
import inspect
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tfshards._base.errors import OptionError
from tfshards._base.replacing import replaced
from tfshards._format.selection import opened
from tfshards._format.stored import Stored
from tfshards._order.host import Host
from tfshards._plan import reading, saved
from tfshards._plan.epochs import Epochs, Position
from tfshards._plan.plan import Plan
from tfshards._storage import storage
from tfshards._torch import arguments, checkpoints, models, packs, tasks
from tfshards._torch.passes import Passes

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class PlanMixin(_Trainer):
    """Makes `transformers.Trainer`, or TRL's SFT, DPO or KTO trainer, train on a plan.

    Name it first among the bases, as in `class Trainer(PlanMixin, trl.SFTTrainer): ...`. Then pass
    a `Plan`, or the path of a saved one, as `train_dataset`, and a dataset, a selection or a dict
    of them as `eval_dataset`. Each step of the plan is one update of the weights.

    A run of whole epochs ends with the examples that they left over, of which the plan that you
    passed knows nothing. So to trace a run, use `tfshards-plan.json` in its last checkpoint, or the
    trainer's `train_dataset` once `train` has returned.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for each in cls.__mro__[: cls.__mro__.index(PlanMixin)]:
            if hasattr(each, "get_train_dataloader") and not issubclass(each, PlanMixin):
                raise OptionError(
                    f"PlanMixin has no effect after {each.__name__}. Name it first: class "
                    f"{cls.__name__}(tfshards.torch.PlanMixin, {each.__name__})."
                )
        tasks.task_of(cls)

    def __init__(self, *positional: Any, **options: Any) -> None:
        from tfshards._torch.epoch_ends import EpochEnds

        if hasattr(self, "compute_loss") and not hasattr(self, "_run_epoch"):
            raise OptionError("PlanMixin needs transformers 5.3 or later. Upgrade transformers.")
        given = _by_name(type(self), positional) | options
        for name in ("data_collator", "formatting_func"):
            if given.get(name) is not None:
                raise arguments.refuse(name, given[name], "PlanMixin makes the model's inputs")
        self._task, self._plan = tasks.task_of(type(self)), _as_plan(given.get("train_dataset"))
        self._position = Position()
        self._form: packs.Form | None = None
        for data in self._plan._datasets.values():
            tasks.check_fields(data, self._task)
        if args := copy.copy(given.get("args")):
            arguments.fit(args, self._plan)

        # TRL takes only a `datasets.Dataset`, and looks at its first row.
        stand_in, evaluated = [{"input_ids": [0]}], given.get("eval_dataset")
        if tasks.trl_class(type(self)):
            import datasets

            stand_in = datasets.Dataset.from_list(stand_in)
        given |= {"args": args, "train_dataset": stand_in}
        super().__init__(**given | {"eval_dataset": None if evaluated is None else stand_in})
        self.train_dataset, self.eval_dataset = self._plan, evaluated
        self.callback_handler.callbacks.insert(0, EpochEnds(lambda step: self._epochs.before(step)))

        if self.get_cp_size() * self.get_sp_size() > 1:
            raise OptionError("PlanMixin takes no context or sequence parallelism. Turn it off.")
        size = self.get_tp_size()
        self._host = Host(self.args.world_size // size, self.args.process_index // size)
        if self.args is not args:  # The trainer has made its own.
            arguments.fit(self.args, self._plan)
        if self._task is not tasks.SFT:
            self.data_collator.max_length = self.args.max_length
        arguments.set_accumulation(self.args, self._plan, self._host)
        self._train_batch_size = self.args.train_batch_size  # Checkpoints record this copy.
        models.check_causal(self.model)
        self._checked = set[Any]()
        self._check(list(self._plan._datasets.values()))
        if evaluated is not None:
            for each in evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]:
                self._evaluation(each)

    def _check(self, datasets: list[Stored]) -> None:
        for data in datasets:
            tasks.check_fields(data, self._task)
        models.check_tokenizer(self.model, self.processing_class, datasets)
        seq_len = max(stage.seq_len for stage in self._plan._timeline.stages)
        arguments.check_length(self.args, datasets, seq_len, self._task)

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        return dataset  # This is TRL's tokenizing, truncating, shuffling and packing.

    def _probed_form(self) -> packs.Form:
        self._form = self._form or packs.form_for(self.model, self.model_wrapped, self.args.device)
        return self._form

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """Trains as the trainer does. A checkpoint must have come from this plan's steps."""
        from transformers.trainer_utils import get_last_checkpoint

        if self.train_dataset is not self._plan:
            raise OptionError("train_dataset has been replaced. Make a new trainer for a new plan.")
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and getattr(self.args, "sync_ref_model", False):
            raise OptionError(
                "A run with sync_ref_model=True cannot resume, since TRL's checkpoints lack the "
                "reference model. Begin a new run from the checkpoint's weights."
            )
        self._position, self._earlier, self._form = Position(), self._plan, None
        if folder:
            self._position, self._earlier = checkpoints.load(Path(folder), self._plan)
        output = super().train(resume_from_checkpoint, *args, **options)
        self.train_dataset = self._plan = self._traced()
        return output

    def _traced(self) -> Plan:
        steps = range(self._position.step, self.state.global_step)
        return self._epochs.traced(steps, self._earlier)

    def get_train_dataloader(self) -> Any:
        """Returns the forward passes from the trainer's step on."""
        args, position = self.args, self._position
        steps = args.max_steps if args.max_steps > 0 else None
        self._epochs = Epochs(self._plan, steps, args.num_train_epochs, position.endings)
        segments = any(map(_has_conversations, self._plan._datasets.values()))
        return Passes(
            self,
            self._task,
            self._epochs.runs(position.step, self._host, segments),
            self._probed_form,
            args.gradient_accumulation_steps,
            lambda: self.state.global_step,
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """Makes each of the trainer's epochs as long as the run, for `EpochEnds` to cut short."""
        steps, timeline = self._epochs.stop_step, self._plan._timeline
        loops = math.ceil(self._epochs.before(steps)) if self._position.step < steps else 0
        rows = sum(stage.batch_size * len(own) for stage, own in timeline.between(0, steps))
        size, passes = timeline.stages[0].batch_size, steps * args.gradient_accumulation_steps
        return loops, steps, rows, rows, size, passes, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Takes a step's passes, and finds out how much each one counts."""
        passes, targets = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._sizes = self._of_all_processes([each.size for each in passes])
        self._passes_done = 0
        return passes, targets

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Runs a pass, so that the step's loss is the mean over the whole global batch."""
        sizes, self._passes_done = self._sizes[:, self._passes_done], self._passes_done + 1
        own = int(sizes[self.args.process_index])
        # With the pass's own count, a loss is the pass's mean, whether or not it heeds the count.
        if num_items_in_batch is not None:
            num_items_in_batch = torch.tensor(max(own, 1), device=self.args.device)
        self.current_gradient_accumulation_steps, mean_loss = 1, self.compute_loss
        share = own * len(sizes) / max(int(self._sizes.sum()), 1)  # The processes are averaged.

        def weighted(*args: Any, **options: Any) -> Any:
            return mean_loss(*args, **options) * share

        with self._gathering_uneven(sizes), replaced(self, "compute_loss", weighted):
            loss = super().training_step(model, inputs, num_items_in_batch)
        return loss if own else torch.zeros_like(loss)  # A mean over no targets is NaN.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            checkpoints.save(folder, self._traced(), Position(step, self._epochs.endings(step)))
        super()._save_checkpoint(model, trial)

    # Evaluation.

    def _evaluation(self, source: Any) -> reading.Evaluation:
        data = opened(source)
        if (key := (data.path, data.manifest.checksum, data.choice)) not in self._checked:
            self._check([data])
            self._checked.add(key)
        is_cut = data.manifest.kind == "tokens" and not data.manifest.is_packed
        if is_cut and not self._plan._has_tokens:
            raise OptionError(
                f"{data.path} holds documents, and a plan of rows has no seq_len to read them at. "
                "Make it with `tokenize-chat --as_rows`, or pack it."
            )
        seq_len = self._plan._timeline.stages[-1].seq_len
        masked = [e.manifest for e in self._plan._datasets.values() if e.manifest.has_mask]
        if is_cut and data.manifest.has_mask and masked and all(e.is_packed for e in masked):
            raise OptionError(
                f"{data.path} is not packed, so the evaluation would cut answers off from their "
                f"prompts, as the training does not. Run `tfshards pack --seq_len={seq_len}` on it."
            )
        return reading.evaluation(
            source,
            global_batch_size=self.args.per_device_eval_batch_size * self._host.stride,
            seq_len=seq_len if is_cut else None,
            host=self._host,
            segments=_has_conversations(data),
            padding="repeat",
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns the forward passes that have each example of a dataset once."""
        source = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(source, str) and isinstance(self.eval_dataset, Mapping):
            source = self.eval_dataset.get(source, source)
        if source is None:
            raise OptionError("There is nothing to evaluate. Pass an eval_dataset.")
        run = self._evaluation(source)
        passes = Passes(self, self._task, [run], self._probed_form)
        passes.dataset = range(run.examples)
        return passes

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Returns the forward passes for `predict`, which are those of an evaluation."""
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Reports the mean loss over all targets or rows, instead of the mean over the batches."""
        self._losses = list[tuple[float, int]]()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **options)
        losses, sizes = _gathered(torch.tensor(self._losses, dtype=torch.float64).view(-1, 2)).T
        output.metrics[f"{metric_key_prefix}_loss"] = float(losses @ sizes / sizes.sum())
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """Notes a pass's loss, and keeps one that only fills a batch out of the predictions."""
        size = inputs.size
        self.gather_function = functools.partial(_gathered, counts=inputs.has_rows)
        with self._gathering_uneven(self._of_all_processes([size])[:, 0]):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        if size:
            self._losses.append((float(loss), size))
        return None, logits, labels

    # Between processes.

    def _of_all_processes(self, sizes: list[int]) -> torch.Tensor:
        own = torch.tensor([sizes], device=self.args.device)
        return self.accelerator.gather(own).cpu()

    def _gathering_uneven(self, sizes: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        """Lets TRL gather a value for each row, although the processes have unequally many."""
        if self._task is tasks.SFT or len(sizes.unique()) == 1:
            return contextlib.nullcontext()
        counts = bool(sizes[self.args.process_index])
        return replaced(self.accelerator, "gather", lambda e: _gathered(e, counts).to(e.device))


def _gathered(values: Any, counts: bool = True) -> Any:
    """Joins the tensors of those processes whose pass counts. Their shapes may differ."""
    from accelerate.utils import gather_object, recursively_apply
    from transformers.trainer_pt_utils import nested_concat

    own = recursively_apply(lambda each: torch.atleast_1d(each.detach().cpu()), values)
    parts = gather_object([own] if counts else [])
    return (
        functools.reduce(nested_concat, parts) if parts else recursively_apply(lambda e: e[:0], own)
    )


def _by_name(trainer: type, positional: tuple[Any, ...]) -> dict[str, Any]:
    """Names the positional arguments of the constructor that comes after the mixin's."""
    for base in trainer.__mro__[trainer.__mro__.index(PlanMixin) + 1 :]:
        signature = inspect.signature(vars(base).get("__init__", lambda: None))
        if "train_dataset" in signature.parameters:
            return dict(list(signature.bind_partial(None, *positional).arguments.items())[1:])
    raise OptionError(
        "PlanMixin needs a trainer after it: class T(PlanMixin, transformers.Trainer)."
    )


def _as_plan(source: Any) -> Plan:
    if isinstance(source, str | os.PathLike) and saved.is_plan(storage.to_url(source)):
        source = Plan.load(source)
    if not isinstance(source, Plan):
        raise OptionError(
            f"train_dataset must be a plan; got {type(source).__name__}. Pass "
            "tfshards.Plan(dataset, global_batch_size=..., seed=0)."
        )
    plan = copy.copy(source)
    plan._unpinned = ()  # The plan in a checkpoint shows whether a dataset has grown.
    return plan


def _has_conversations(data: Stored) -> bool:
    """Whether a row has documents to keep apart. Windows of plain text are read as they are."""
    return data.manifest.kind == "tokens" and (data.manifest.is_packed or data.manifest.has_mask)
