"""The keys that decide conversations' splits."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from typing import Any

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._sources.records.conversations import Message
from tfshards._sources.records.examples import NO_ROLES
from tfshards._stages.chat.tasks import Example, Task
from tfshards._stages.keys import Keys, key_of


def _question(messages: list[Message]) -> list[Message]:
    """Returns what the user says before the first answer, or all messages if the user is silent."""
    opening = itertools.dropwhile(lambda each: each["role"] != "user", messages)
    question = itertools.takewhile(lambda each: each["role"] != "assistant", opening)
    return [each for each in question if each["role"] == "user"] or messages


def _said(message: Message) -> Any:
    content = message.get("content")
    if isinstance(content, list):
        content = [each.get("text", each) if isinstance(each, dict) else each for each in content]
    return content, message.get("tool_calls")


def _first_question(examples: list[Example]) -> list[Message]:
    if (side := examples[0].sides[0]).layout == NO_ROLES:
        raise InputError(
            "The pair is two whole texts, in which nothing shows where the prompt ends, so one "
            'prompt could land in both splits. Give it a "prompt", or pass --holdout_key.'
        )
    return _question(side.messages)


def question_hash(examples: list[Example]) -> str | None:
    """Returns what lets `split` keep the examples together that a holdout would."""
    if (side := examples[0].sides[0]).layout == NO_ROLES:
        return None
    return hashlib.sha256(key_of(list(map(_said, _question(side.messages))))).hexdigest()[:16]


def _all_messages(examples: list[Example]) -> list[Message]:
    return [message for each in examples for side in each.sides for message in side.messages]


def _keys(
    task: Task, counted: Callable[[list[Example]], list[Message]], batch: Batch
) -> list[bytes | None]:
    def key(index: int, record: dict[str, Any]) -> bytes | None:
        try:
            return key_of(list(map(_said, counted(task.examples_of(record)))))
        except BadRowError:
            return None
        except InputError as error:
            raise InputError(f"{batch.place(index)}: {error}") from None

    return list(itertools.starmap(key, enumerate(batch.columns.records())))


def keys_for(task: Task) -> tuple[Keys, Keys]:
    """Returns the default keys, and those for `all`. All of a row's examples share a split."""
    by_row = functools.partial(_keys, Task(task.name))
    question, whole = (functools.partial(by_row, each) for each in (_first_question, _all_messages))
    return Keys("first question", question), Keys("all", whole)
