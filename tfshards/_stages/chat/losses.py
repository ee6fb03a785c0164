"""Finds what a template leaves out of a conversation.

Each piece of each message gets a mark of its own, and the conversation is rendered once more. A
piece whose mark is missing from that text was left out.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.messages import name_of
from tfshards._stages.chat.templates import Renderer
from tfshards._stages.chat.turns import CONTROL, with_ending, with_function

_Kind = Literal["text", "reasoning", "call"]

_DIGITS = "9081726354"  # A mark has only digits, which no filter of a template changes.
_MARK = re.compile(rf"{_DIGITS}\d{{8}}")
_AT_CONTROLS = re.compile(f"({CONTROL})")
_THROUGH_REASONING = re.compile(r"(?is).*(?:[<\[]/[\w:]{0,20}think[\w:]{0,20}[>\]]|<channel\|>)")
_OPENED_TWICE = re.compile(r"</?think>\s*<think>")
_REASONING = ("reasoning_content", "thinking", "reasoning")
# The keys in which some models' own formats have a part of a message.
_NATIVE_KEYS = ("function_calls", "functions", "tools", "tool_plan", "tool_responses")


class _Marks:
    """`places` has, for each mark, the number of its message and the kind of its piece."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[int, _Kind]] = {}

    def message(self, number: int, message: Message) -> Message:
        marked, content = dict(message), message.get("content")
        if isinstance(content, list):
            marked["content"] = [self._part(number, message["role"], each) for each in content]
        elif content:
            marked["content"] = self._part(number, message["role"], content)
        if reasoning := message.get("reasoning_content"):
            reasoning = self._value(reasoning, number, "reasoning")
            marked |= {key: reasoning for key in _REASONING if key in message}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [
                with_function(call, name=self._value(name_of(call), number, "call"))
                for call in calls
            ]
        return marked

    def _part(self, number: int, role: str, part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return part | {"text": self._part(number, role, part["text"])}
        if not isinstance(part, str):
            return self._value(part, number, "reasoning" if kind in _REASONING else "text")
        inline = _THROUGH_REASONING.match(part) if role == "assistant" else None
        cut = inline.end() if inline else 0
        return self._text(part[:cut], number, "reasoning") + self._text(part[cut:], number, "text")

    def _text(self, text: str, number: int, kind: _Kind) -> str:
        """Marks each stretch between control tokens, since templates cut texts at those."""
        pieces = _AT_CONTROLS.split(text)
        pieces[::2] = [self._value(each, number, kind) for each in pieces[::2]]
        return "".join(pieces)

    def _value(self, value: Any, number: int, kind: _Kind) -> Any:
        mark = f"{_DIGITS}{len(self.places):08}"
        if (marked := _with_mark(value, mark)) != value:
            self.places[mark] = number, kind
        return marked


def _with_mark(value: Any, mark: str) -> Any:
    """Adds a mark to every text in a value that is not blank."""
    if isinstance(value, list):
        return [_with_mark(each, mark) for each in value]
    if isinstance(value, dict):
        return {k: each if k == "type" else _with_mark(each, mark) for k, each in value.items()}
    return with_ending(value, mark) if isinstance(value, str) and value.strip() else value


def check_kept(render: Renderer, messages: Sequence[Message], answers: Sequence[int]) -> list[str]:
    """Refuses a conversation that loses a message, a tool call or its last answer's reasoning.

    Returns a reason to report for each lesser loss, such as the reasoning of an earlier answer.
    """
    marks = _Marks()
    kept = set(_MARK.findall(render([marks.message(*each) for each in enumerate(messages)])))
    oddities = []
    for number, kind in dict.fromkeys(at for mark, at in marks.places.items() if mark not in kept):
        if kind == "call":
            raise BadRowError(f"the chat template drops a tool call of message {number + 1}")
        if kind == "text" and not messages[number].get("tool_calls"):
            raise BadRowError(
                f"the chat template drops the text of message {number + 1} "
                f"({messages[number]['role']})",
                "Move it into another message, or give --chat_template one that writes it.",
            )
        if kind == "text":
            oddities.append("tool_calls_with_dropped_text")
        elif number in answers[-1:]:
            raise BadRowError(
                f"the chat template drops the reasoning of the last answer, message {number + 1}",
                "Some templates take it only inline, between <think> and </think>, and some only "
                'as "reasoning_content". Otherwise give --chat_template one that writes it.',
            )
        elif number in answers:
            oddities.append("answers_with_dropped_reasoning")
    return oddities


def check_read(render: Renderer, variables: dict[str, Any], messages: Sequence[Message]) -> None:
    """Refuses tools, documents and parts of messages that the template never looks at."""
    words = render.sandbox.words
    if variables.get("tools") and "tools" not in words:
        said = str([each.get("content") for each in messages if each["role"] != "assistant"])
        if not all(name_of(tool) in said for tool in variables["tools"]):
            raise BadRowError(
                'the chat template does not write "tools"',
                "Describe them in the system message, or give --chat_template one that does.",
            )
    given = [key for each in messages for key in _NATIVE_KEYS if each.get(key)]
    if variables.get("documents"):
        given.append("documents")
    if unread := [key for key in given if key not in words]:
        raise BadRowError(
            f'the chat template does not write "{unread[0]}"',
            "Remove that key, or give --chat_template one that does.",
        )


def check_opened_once(text: str, messages: Sequence[Message]) -> None:
    """Refuses inline reasoning under a template that writes its own `<think>` before it."""
    if "<think>" not in text or not _OPENED_TWICE.search(text):
        return
    if not any(_OPENED_TWICE.search(str(each.get("content"))) for each in messages):
        raise BadRowError(
            "an answer begins with <think>, and the chat template writes its own before that",
            'Move the reasoning to "reasoning_content" if the template reads that key, and '
            "otherwise remove the opening <think>.",
        )
