"""Converts messages to the form that a template takes, and detects what the template drops."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import json_values
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.templates import Renderer, Template
from tfshards._stages.chat.turns import ANCHOR, with_function

_ARGUMENTS = '{"probe": "value"}'
# A run of characters that neither trimming nor quoting changes.
_WORD = re.compile(r"""[^\s"'\\]+""")


class Fitting:
    def __init__(self, template: Template) -> None:
        self._template = template

    def fitted(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(self._call, calls))}
        if isinstance(parts := message.get("content"), list) and not self._takes_parts:
            texts = [each.get("text") if isinstance(each, dict) else each for each in parts]
            if all(isinstance(text, str) for text in texts):
                return {**message, "content": "".join(texts)}  # type: ignore[arg-type]
            if message["role"] not in ("tool", "ipython"):
                raise BadRowError(
                    f"the chat template takes only text, and a message has {parts!r:.60}"
                )
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := call.get("function", call), dict) or not name_of(call):
            raise BadRowError(f"a tool call names no function: {call!r:.60}")
        arguments = function.get("arguments")
        if isinstance(arguments, str) and str not in self._argument_types:
            try:
                return with_function(call, arguments=json_values.loads(arguments or "{}"))
            except (ValueError, RecursionError):
                raise BadRowError(f"a tool's arguments are no JSON: {arguments!r:.60}") from None
        if isinstance(arguments, dict) and self._argument_types == {str}:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    @functools.cached_property
    def _argument_types(self) -> set[type]:
        """The types, `str` or `dict`, in which the template renders tool arguments correctly.

        Given arguments that are JSON text already, many templates would encode them a second time.
        """
        found, tool = set[type](), {"name": "f", "description": "", "parameters": {}}
        render = self._template.given({"tools": [{"type": "function", "function": tool}]})
        for arguments, sign in [(_ARGUMENTS, _ARGUMENTS), (json.loads(_ARGUMENTS), "probe")]:
            function = {"name": "f", "arguments": arguments}
            call = {"id": "123456789", "type": "function", "function": function}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            with contextlib.suppress(BadRowError):
                if sign in render([{"role": "user", "content": ANCHOR}, answer]):
                    found.add(type(arguments))
        return found

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template can render content that is a list of text parts.

        A template that cannot would drop the list, or write its Python `repr`.
        """
        parts, render = [{"type": "text", "text": ANCHOR}], self._template.given({})
        try:
            text = render([{"role": role, "content": parts} for role in ("user", "assistant")])
        except BadRowError:
            return False
        return text.count(ANCHOR) == 2 and repr(ANCHOR) not in text


def name_of(tool: dict[str, Any]) -> str:
    function = tool.get("function", tool)
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def _ends_in(content: Any, text: str) -> bool:
    """Whether the end of a message's content is somewhere in a text."""
    if isinstance(content, list) and content and isinstance(content[-1], dict):
        content = content[-1].get("text")
    if not isinstance(content, str):
        return True
    word = "".join(_WORD.findall(content[-40:].rpartition("</think>")[2])[-1:])[-12:]
    return word in text or json.dumps(word)[1:-1] in text


def check_kept(
    render: Renderer, messages: Sequence[Message], answers: Sequence[int], text: str, targets: str
) -> list[str]:
    """Refuses a conversation if the template drops the text of an answer or a tool call.

    Returns a reason to report for each lesser loss, such as dropped reasoning.
    """
    oddities = []
    _check_calls(render, messages)
    for number, message in enumerate(messages):
        is_answer, content = number in answers, message.get("content")
        if is_answer and not message.get("tool_calls") and not _ends_in(content, targets):
            raise BadRowError(f"the chat template drops the text of message {number + 1}")
        if not _ends_in(content, text):
            oddities.append("tool_calls_with_dropped_text")
        if is_answer and not _ends_in(message.get("reasoning_content"), text):
            oddities.append("answers_with_dropped_reasoning")
    return oddities


def _check_calls(render: Renderer, messages: Sequence[Message]) -> None:
    """Renders the conversation with a unique name for each tool call, to find dropped calls."""
    marked, names = list(messages), dict[str, int]()
    for number, message in enumerate(messages):
        calls = []
        for call in message.get("tool_calls") or ():
            names[name := f"{ANCHOR}{len(names)}x"] = number
            calls.append(with_function(call, name=name))
        marked[number] = {**message, "tool_calls": calls} if calls else message
    text = render(marked) if names else ""
    if dropped := [number for name, number in names.items() if name not in text]:
        raise BadRowError(f"the chat template drops a tool call of message {dropped[0] + 1}")
