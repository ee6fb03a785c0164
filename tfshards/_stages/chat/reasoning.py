"""Fits inline reasoning to a template that writes its own `<think>` before an answer."""

import re
from collections.abc import Sequence

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records.conversations import Message

_OPENED_TWICE = re.compile(r"<(/?)think>\s*(?=<think>)")
_INLINE = re.compile(r"<think>\n*(.*?)</think>\n*(.*)", re.DOTALL)


def is_opened_twice(text: str, messages: Sequence[Message]) -> bool:
    """Whether `<think>` follows another such tag in the text, although in no message."""
    if "<think>" not in text or not _OPENED_TWICE.search(text):
        return False
    return not any(_OPENED_TWICE.search(str(each.get("content"))) for each in messages)


def with_one_opening(text: str, messages: Sequence[Message]) -> list[Message]:
    """Takes the tags off each answer that the template has given its own in `text`."""
    tags = list(_OPENED_TWICE.finditer(text))
    return [_fitted(each, tags, text) for each in messages]


def _fitted(message: Message, tags: list[re.Match[str]], text: str) -> Message:
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str):
        return message
    inline = _INLINE.match(content := content.strip())
    tag = inline and next((each for each in tags if text.startswith(content, each.end())), None)
    if not inline or not tag or message.get("reasoning_content"):
        return message
    if not tag[1]:  # The template opens the reasoning, and leaves it to the answer to close it.
        return message | {"content": content[inline.start(1) :]}
    reasoning = inline[1].strip()
    keys = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return message | {"content": inline[2]} | keys


def check_opened_once(text: str, messages: Sequence[Message]) -> None:
    if is_opened_twice(text, messages):
        raise BadRowError(
            "an answer begins with <think>, and the chat template writes its own before that",
            'Give its reasoning once, as "reasoning_content" or between <think> and </think>.',
        )
