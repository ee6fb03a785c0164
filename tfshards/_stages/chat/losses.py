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

_Kind = Literal["text", "reasoning", "call", "tools", "documents"]

_DIGITS = "9081726354"  # A mark has only digits, which no filter of a template changes.
_MARK = re.compile(rf"{_DIGITS}\d{{8}}")
_AT_CONTROLS = re.compile(f"({CONTROL})")
_THROUGH_REASONING = re.compile(r"(?is).*(?:[<\[]/[\w:]{0,20}think[\w:]{0,20}[>\]]|<channel\|>)")
_REASONING = ("reasoning_content", "thinking", "reasoning")
# The keys in which some models' own formats have a part of a message.
_NATIVE_KEYS = ("function_calls", "functions", "tools", "tool_plan", "tool_responses")


class _Marks:
    """`places` has, for each mark, the number of its message, tool or document, and its kind."""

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

    def variables(self, variables: dict[str, Any], messages: Sequence[Message]) -> dict[str, Any]:
        """Marks the documents, and those of the tools that no message describes."""
        marked, tools, documents = dict(variables), variables["tools"], variables["documents"]
        if tools and isinstance(tools, list):
            said = str([each.get("content") for each in messages if each["role"] != "assistant"])
            marked["tools"] = [self._tool(n, tool, said) for n, tool in enumerate(tools)]
        if isinstance(documents, list):
            marked["documents"] = [self._value(d, n, "documents") for n, d in enumerate(documents)]
        return marked

    def _tool(self, number: int, tool: Any, said: str) -> Any:
        if not isinstance(tool, dict) or name_of(tool) in said:
            return tool
        return with_function(tool, name=self._value(name_of(tool), number, "tools"))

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
    """Refuses to lose a message, a call, a tool, a document or the last answer's reasoning.

    Returns a reason to report for each lesser loss, such as the reasoning of an earlier answer.
    """
    marks = _Marks()
    marked = render._replace(variables=marks.variables(render.variables, messages))
    kept = set(_MARK.findall(marked([marks.message(*each) for each in enumerate(messages)])))
    oddities = []
    for number, kind in dict.fromkeys(at for mark, at in marks.places.items() if mark not in kept):
        if kind in ("tools", "documents"):
            raise BadRowError(
                f'the chat template does not write "{kind}"',
                "Put them in the system message, or give --chat_template one that does.",
            )
        if kind == "call":
            raise BadRowError(
                f"the chat template drops a tool call of message {number + 1}",
                "Some templates write only one call in a message, and some write none.",
            )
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
                _remedy_for_reasoning(render, messages[number]),
            )
        elif number in answers:
            oddities.append("answers_with_dropped_reasoning")
    return oddities


def _remedy_for_reasoning(render: Renderer, answer: Message) -> str:
    other = "give --chat_template one that writes it."
    if "enable_thinking" in render.sandbox.words and not render.variables.get("enable_thinking"):
        return f"""Try --template_vars='{{"enable_thinking": true}}', or {other}"""
    if answer.get("reasoning_content"):
        return f"Put it in the answer's text, between <think> and </think>, or {other}"
    return f"Remove the reasoning, or {other}"


def check_read(render: Renderer, messages: Sequence[Message]) -> None:
    """Refuses parts of messages that the template never looks at."""
    given = (key for each in messages for key in _NATIVE_KEYS if each.get(key))
    if unread := next((key for key in given if key not in render.sandbox.words), None):
        raise BadRowError(
            f'the chat template does not write "{unread}"',
            "Remove that key, or give --chat_template one that does.",
        )
