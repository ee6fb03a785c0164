"""The keys that decide conversations' splits."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._sources.records.conversations import Message, conversation_of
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


def _keys(counted: Callable[[list[Message]], list[Message]], batch: Batch) -> list[bytes | None]:
    def key(record: dict[str, Any]) -> bytes | None:
        try:
            return key_of(list(map(_said, counted(conversation_of(record).messages))))
        except BadRowError:
            return None

    return list(map(key, batch.columns.records()))


QUESTIONS = Keys("first question", functools.partial(_keys, _question))
CONVERSATIONS = Keys("all", functools.partial(_keys, list))
