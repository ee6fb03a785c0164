"""Fits a trainer's arguments to a plan, and refuses those that contradict it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._format.stored import Stored
from tfshards._numpy.batches import Batches
from tfshards._order.host import Host
from tfshards._plan import reading
from tfshards._plan.plan import Plan
from tfshards._torch import tasks

_ORDER = "the plan decides the order. It has a seed, and group_by_length"
_TOKENIZED = "the dataset is tokenized already. Pass the options of tokenize-chat instead"
_PACKING = "tfshards does the packing. Run `tfshards pack` on a dataset of documents"
# Why each of these must keep its default.
_REFUSED = {
    "train_sampling_strategy": _ORDER,
    "dataloader_in_order": _ORDER,
    "dataloader_drop_last": "every example is used. Set max_steps to stop sooner",
    "auto_find_batch_size": "the plan decides the batch size. Lower per_device_train_batch_size",
    "batch_eval_metrics": "compute_metrics gets all examples. Use preprocess_logits_for_metrics",
    "precompute_ref_log_probs": "the rows have no place for them. The reference runs in each step",
    "chat_template_path": _TOKENIZED,
    "dataset_text_field": _TOKENIZED,
    "truncation_mode": "no example is cut here. Pass --max_length to tokenize-chat",
    "packing": _PACKING,
    "eval_packing": _PACKING,
    "padding_free": _PACKING,
}
_SCANNED_ROWS = 1024


def _default(args: Any, name: str) -> Any:
    return next(field.default for field in dataclasses.fields(args) if field.name == name)


def _is_set(args: Any, name: str) -> bool:
    return hasattr(args, name) and getattr(args, name) != _default(args, name)


def refuse(name: str, value: Any, reason: str) -> OptionError:
    return OptionError(f"With a plan, leave out {name}={value!r:.80}: {reason}.")


def fit(args: Any, plan: Plan) -> None:
    """Turns off the arguments that the plan's data has satisfied, and refuses the contrary ones."""
    datasets = plan._datasets.values()
    if all(data.manifest.is_packed for data in datasets):
        for name in ("packing", "padding_free"):
            if vars(args).get(name):
                setattr(args, name, False)
    if getattr(args, "eval_packing", None) is False:
        args.eval_packing = None
    for name, reason in _REFUSED.items():
        if _is_set(args, name):
            raise refuse(name, getattr(args, name), reason)
    if args.data_seed not in (None, plan._timeline.settings.seed):
        raise refuse("data_seed", args.data_seed, _ORDER)
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise refuse(name, True, "each process reads its own rows")
    if "loss" in args.include_for_metrics:
        raise refuse("include_for_metrics", ["loss"], "only the mean loss is known")
    if args.n_gpu > 1:
        raise OptionError(
            f"This process sees {args.n_gpu} GPUs, and a plan needs one process for each. Start "
            "them with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    has_masks = any(data.manifest.has_mask or tasks.target_fields(data) for data in datasets)
    for name in ("assistant_only_loss", "completion_only_loss"):
        if _is_set(args, name):
            if getattr(args, name) != has_masks:
                reason = "the dataset says which tokens are targets. See tokenize-chat --train_on"
                raise refuse(name, getattr(args, name), reason)
            setattr(args, name, _default(args, name))
    if hasattr(args, "dataset_kwargs"):
        args.dataset_kwargs = None  # Its one key turns off a preparation that never runs.
    args.average_tokens_across_devices = False  # Each pass gives its mean, for the mixin to weight.
    args.ignore_data_skip = True  # The reader seeks to the step, so nothing is to be skipped.
    if hasattr(args, "max_length") and not _is_set(args, "max_length"):
        log.info(f"Examples are used whole: TRL's default max_length of {args.max_length} is off.")
        args.max_length = None


def set_accumulation(args: Any, plan: Plan, host: Host) -> None:
    """Divides each of the plan's batches, which is one update, into forward passes."""
    stages = plan._timeline.stages
    sizes = {len(host.rows(stage.batch_size, stage.step)) for stage in stages}
    most = max(sizes)
    rows, passes = args.per_device_train_batch_size, args.gradient_accumulation_steps
    if _is_set(args, "per_device_train_batch_size"):
        fits = rows <= most if passes == 1 else rows * passes in sizes
    else:  # The default is only a bound.
        fits = passes == 1 or passes <= most <= rows * passes
    if not fits:
        raise OptionError(
            f"per_device_train_batch_size={rows} and gradient_accumulation_steps={passes} give "
            f"each process {rows * passes:,} rows for an update, and the plan gives it {most:,}, "
            f"of a global_batch_size of {most * host.stride:,}. Change the plan, or set only "
            f"per_device_train_batch_size, to at most {most:,}."
        )
    if passes == 1:
        args.gradient_accumulation_steps = passes = math.ceil(most / rows)
    args.per_device_train_batch_size = math.ceil(most / passes)


def check_length(args: Any, datasets: Sequence[Stored], seq_len: int, task: tasks.Task) -> None:
    """Refuses a `max_length` by which TRL would have cut an example."""
    if not (limit := getattr(args, "max_length", None)):
        return
    for data in datasets:
        length = data.manifest.pack_length or seq_len
        if data.manifest.kind == "rows":
            run = reading.Evaluation(data, Host(1, 0), _SCANNED_ROWS, 1, False, "none")
            length = max((tasks.longest(b, task) for b in Batches(run, None, None)), default=0)
        if length > limit:
            raise refuse(
                "max_length",
                limit,
                f"{data.path} has an example of {length:,} tokens, and none is cut here. Make the "
                "dataset with tokenize-chat --max_length, or pack it with a smaller --seq_len",
            )
