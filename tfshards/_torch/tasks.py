"""The kinds of example that trainers take, and how a batch of each becomes a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tfshards._base.errors import OptionError
from tfshards._format.schema import STRINGS
from tfshards._format.stored import Stored
from tfshards._format.token_columns import IGNORED_LABEL
from tfshards._torch.transformers import for_transformers

Batch = Mapping[str, Any]
_MASKS = ("loss_mask", "attention_mask", "assistant_masks", "completion_mask")


class Task(NamedTuple):
    """What a trainer takes. A model's input is the `prompt` field and one of the `answers`."""

    name: str
    prompt: tuple[str, ...]
    answers: tuple[str, ...]
    others: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return self.prompt + self.answers + self.others


SFT = Task("sft", (), ("input_ids",))
PREFERENCE = Task("preference", ("prompt_ids",), ("chosen_ids", "rejected_ids"))
RATED = Task("rated", ("prompt_ids",), ("completion_ids",), ("label",))
_TRL_TASKS = {"SFTTrainer": SFT, "DPOTrainer": PREFERENCE, "KTOTrainer": RATED}


class Pass(NamedTuple):
    """A forward pass, and how many targets or rows its mean loss is over. That may be none."""

    inputs: dict[str, Any]
    size: int


def trl_class(trainer: type) -> type | None:
    return next((each for each in trainer.__mro__ if each.__module__.startswith("trl.")), None)


def task_of(trainer: type) -> Task:
    if not (base := trl_class(trainer)):
        return SFT
    if base.__name__ not in _TRL_TASKS:
        raise OptionError(
            f"PlanMixin works with transformers.Trainer and TRL's {', '.join(_TRL_TASKS)}; got "
            f"{base.__name__}. Give that one a Parquet file from `tfshards export`."
        )
    return _TRL_TASKS[base.__name__]


def check_fields(data: Stored, task: Task) -> None:
    schema, has_rows = data.manifest.schema, data.manifest.kind == "rows"
    if not (set(task.fields) <= set(schema) if has_rows else task is SFT):
        found = f"rows of {', '.join(schema)}" if has_rows else "documents"
        raise OptionError(
            f"{data.path} holds {found}, and this trainer needs rows of {', '.join(task.fields)}. "
            f"Make them with `tokenize-chat --task={task.name}`, or use another trainer."
        )
    if has_rows and "weights" in schema:
        raise OptionError(
            f'{data.path} has a field "weights", by which this trainer would not weight its loss. '
            "Write it under another name."
        )


def target_fields(data: Stored) -> list[str]:
    """Returns the fields that say which of a row's `input_ids` are targets."""
    schema = data.manifest.schema
    if "input_ids" not in schema or data.manifest.kind != "rows":
        return []
    numbers = (n for n in (*_MASKS, "labels") if n in schema and schema[n].dtype not in STRINGS)
    return [name for name in numbers if len(schema[name].shape) == 1]


def longest(batch: Batch, task: Task) -> int:
    """Returns the length of the longest input that a batch of rows makes."""
    sides = ([batch[name] for name in (*task.prompt, answer)] for answer in task.answers)
    return max(sum(map(len, row)) for side in sides for row in zip(*side, strict=True))


def window_pass(batch: Batch, rows: Sequence[int]) -> Pass:
    """Makes a pass of some packs or windows. With no rows, it is one that counts for nothing."""
    inputs = for_transformers({name: values[list(rows) or [0]] for name, values in batch.items()})
    return _counted(inputs, bool(rows))


def row_pass(batch: Batch, rows: Sequence[int], fields: Sequence[str], multiple: int) -> Pass:
    """Makes a pass of some rows of `input_ids`. `fields` are their `target_fields`."""
    chosen = list(rows) or [0]
    width = -(-max(len(batch["input_ids"][row]) for row in chosen) // multiple) * multiple

    def padded(name: str, value: int = 0) -> torch.Tensor:
        parts = (batch[name][row].long() for row in chosen)
        pad = torch.nn.functional.pad
        return torch.stack([pad(each, (0, width - len(each)), value=value) for each in parts])

    ids = padded("input_ids")
    is_token = padded("input_ids", IGNORED_LABEL) != IGNORED_LABEL
    labels = padded("labels" if "labels" in fields else "input_ids", IGNORED_LABEL)
    for name in set(fields) & set(_MASKS):
        labels[padded(name) == 0] = IGNORED_LABEL
    mask = padded("attention_mask") if "attention_mask" in fields else is_token.long()
    return _counted({"input_ids": ids, "attention_mask": mask, "labels": labels}, bool(rows))


def _counted(inputs: dict[str, Any], is_real: bool) -> Pass:
    # Nothing predicts a row's first token, but for some models the trainer would count its label.
    inputs["labels"][:, : 1 if is_real else None] = IGNORED_LABEL
    return Pass(inputs, int((inputs["labels"] != IGNORED_LABEL).sum()))


def trl_examples(
    batch: Batch, rows: Sequence[int], task: Task, spares: Sequence[torch.Tensor]
) -> list[dict[str, Any]]:
    """Returns some rows as TRL's collators take them, or with no rows one that fills a pass.

    KTO estimates its KL term from each prompt with another row's completion. As in TRL, that is the
    row before it in the pass. A row that is alone there gets one of the `spares`.
    """
    examples = [{name: batch[name][row].tolist() for name in task.fields} for row in rows or [0]]
    if task is RATED:
        others = [each["completion_ids"] for each in examples]
        if len(others) == 1:
            spare = (each.tolist() for each in spares)
            others = [next((each for each in spare if each != others[0]), others[0])]
        for number, each in enumerate(examples):
            each |= {"KL_completion_ids": others[number - 1], "label": bool(each["label"])}
    return examples
