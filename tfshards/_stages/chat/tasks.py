"""The kinds of example that rows can give, and how to tell the kind from the rows."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tfshards._base import log
from tfshards._base.choices import TaskName
from tfshards._base.errors import InputError, OptionError, check_choice
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.needs import Needs
from tfshards._format.schema import Field, Schema
from tfshards._sources.records import conversations, examples, training_keys
from tfshards._sources.records.conversations import Conversation, Record, conversation_of

_IDS = Field("int32", (-1,))
SCHEMAS: dict[str, Schema] = {
    "sft": {"input_ids": _IDS, "loss_mask": Field("bool", (-1,))},
    "preference": {"prompt_ids": _IDS, "chosen_ids": _IDS, "rejected_ids": _IDS},
    "rated": {"prompt_ids": _IDS, "completion_ids": _IDS, "label": Field("bool")},
    "prompts": {"prompt_ids": _IDS},
}
_IN_WORDS = {
    "sft": "conversations to imitate",
    "preference": "preference pairs",
    "rated": "rated answers",
    "prompts": "prompts with no answer",
}
_QUESTION_KEYS = ("prompt", "question", "problem", "query")
_ANSWER_KEYS = (
    *("answer", "answers", "output", "solution", "target", "reply", "assistant", "text"),
    *("response", "responses", "completion", "completions"),
)
_VERDICTS = ("yes", "no", "true", "false")


class Example(NamedTuple):
    """One conversation, or the two of a pair. A rated answer has a label."""

    sides: list[Conversation]
    label: bool | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """What is made of each row.

    Attributes:
        name: The kind of example.
        each_turn: Whether each of a conversation's answers gives an example.
        is_guess: Whether the first rows decided the kind. The others must then agree.
        has_classes: Whether those rows showed that `label` is no rating.
    """

    name: str
    each_turn: bool = False
    is_guess: bool = False
    has_classes: bool = False

    def __post_init__(self) -> None:
        check_choice("task", self.name, TaskName)
        if self.each_turn and self.name in ("preference", "rated"):
            raise OptionError(f"each_turn is for conversations, and not {_IN_WORDS[self.name]}.")

    def guessed(
        self, file: str, first_rows: Sequence[Record], keep: Collection[str], train_on: str
    ) -> "Task":
        """Tells the task from an input's first rows, and refuses rows that suit two."""
        records = list(map(conversations.lowered, first_rows))
        labels = [label for label in map(examples.label_of, records) if label is not None]
        ratings = set(map(examples.as_rating, labels))
        name = _likely_task(file, records, ratings, keep, train_on)
        return Task(name, self.each_turn, is_guess=True, has_classes=None in ratings)

    def check_train_on(self, train_on: str) -> None:
        if train_on != "assistant" and self.name != "sft":
            raise OptionError(f"train_on is for --task=sft, and not for {self.name}. Drop it.")
        if train_on != "assistant" and self.each_turn:
            raise OptionError("each_turn trains on each answer once. Drop it, or --train_on.")

    @property
    def needs(self) -> Needs:
        return Needs((self._reads,), (self._check_columns,), exact_numbers=True)

    def _reads(self, column: str) -> bool:
        key = column.lower()
        if self.name == "auto" and key in _ANSWER_KEYS:
            return True
        if key in examples.KEYS and (self.name != "sft" or self.is_guess):
            return True
        return key in conversations.KEYS or training_keys.bears_on_training(key)

    def _check_columns(self, name: str, types: dict[str, str]) -> None:
        record = conversations.lowered(types)
        if conversations.has_layout(record) or (self.name != "sft" and examples.has_prompt(record)):
            return
        try:
            dataclasses.replace(self, is_guess=False).examples_of(record)
        except BadRowError as error:
            raise InputError(f"{name}: {error}") from None

    def examples_of(self, given: Record) -> list[Example]:
        record = conversations.lowered(given)
        if self.is_guess:
            self._check_guess(record)
        if self.name == "preference":
            return [Example(examples.pair_of(record))]
        if self.name == "rated":
            return [Example([side], label) for side, label in examples.rated_of(record)]
        if self.name == "prompts":
            prompt = examples.prompt_of(record)
            stops = _answers(prompt) if self.each_turn else []
            earlier = [prompt._replace(messages=prompt.messages[:n]) for n in stops if n]
            return [Example([each]) for each in (*earlier, prompt)]
        whole = conversation_of(record)
        turns = [
            whole._replace(messages=whole.messages[: n + 1], first_answer=n)
            for n in (_answers(whole) if self.each_turn else ())
        ]
        return [Example([each]) for each in turns or [whole]]

    def _check_guess(self, record: Record) -> None:
        other = None
        if self.name != "preference" and examples.has_pair(record):
            other = "preference"
        elif self.name == "prompts" and any(map(examples.ends_in_answer, _conversations([record]))):
            other = "sft"
        elif self.name == "sft" and not self.has_classes:
            other = "rated" if examples.as_rating(examples.label_of(record)) is False else None
        if other:
            raise InputError(
                f"this row looks like one of {_IN_WORDS[other]}, and the input was taken for "
                f"{_IN_WORDS[self.name]}. Pass --task={other} or --task={self.name}."
            )


def _answers(conversation: Conversation) -> list[int]:
    """Returns the numbers of the messages that may be trained on."""
    numbered = list(enumerate(conversation.messages))[conversation.first_answer :]
    return [n for n, each in numbered if each["role"] == "assistant" and each.get("weight", 1)]


def _likely_task(
    file: str,
    records: Sequence[Record],
    ratings: set[bool | None],
    keep: Collection[str],
    train_on: str,
) -> str:
    talks = _conversations(records)
    name, doubt = "sft", ""
    if any(map(examples.has_pair, records)):
        name = "preference"
        if any(map(examples.ends_in_answer, talks)):
            doubt = "both a pair of answers and a whole conversation"
    elif talks and ratings and None not in ratings:
        name = "rated"
        if False not in ratings or not all(map(_is_surely_rated, records)):
            doubt = "a label that may or may not rate their answers"
    elif train_on == "assistant" and _are_prompts(records, talks):
        name, keys = "prompts", set().union(*records) - {each.lower() for each in keep}
        if any(map(_answers, talks)):
            doubt = "earlier answers, and no last one"
        elif found := [key for key in _ANSWER_KEYS if key in keys]:
            raise InputError(
                f'{file}: the rows have a prompt and "{found[0]}". To train on that answer, '
                'name the two "prompt" and "completion". For prompts alone, pass --task=prompts, '
                f"or --keep={','.join([*keep, *found])}."
            )
    if doubt:
        raise InputError(
            f"{file}: the rows have {doubt}. Pass --task={name} to take them as {_IN_WORDS[name]}, "
            "or --task=sft to train on the conversations as they are."
        )
    if name != "sft":
        log.info(f"The rows are taken as {_IN_WORDS[name]}, as with --task={name}.")
    return name


def _conversations(records: Sequence[Record]) -> list[Conversation]:
    found = []
    for record in records:
        with contextlib.suppress(BadRowError):
            found.append(conversation_of(record))
    return found


def _is_surely_rated(record: Record) -> bool:
    """Whether a row is in the layout of LLaMA-Factory or of TRL, and its label is no answer."""
    if "kto_tag" in record or "label" not in record:
        return True
    is_boolean = str(record["label"]).lower() in ("true", "false")
    answer = str(record.get("completion", "yes")).strip(" .\n").lower()
    return is_boolean and answer not in _VERDICTS


def _are_prompts(records: Sequence[Record], talks: Sequence[Conversation]) -> bool:
    if talks:
        has_flags = any("weight" in message for each in talks for message in each.messages)
        return not has_flags and all(each.messages[-1]["role"] == "user" for each in talks)
    # A row that has a layout, and is no conversation, is a bad one.
    has_layout = any(map(conversations.has_layout, records))
    return not has_layout and any(key in record for record in records for key in _QUESTION_KEYS)
