"""Converts messages to the form that a template takes."""

import contextlib
import functools
import json
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import json_values
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.templates import Template
from tfshards._stages.chat.turns import ANCHOR, CALL_ID, result_of, with_function

_ARGUMENTS = '{"probe": "value"}'


class Fitting:
    def __init__(self, template: Template) -> None:
        self._template = template

    def fitted(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(self._call, calls))}
        if isinstance(parts := message.get("content"), list) and not self._takes_parts:
            texts = list(map(_text_of, parts))
            if all(isinstance(text, str) for text in texts):
                return {**message, "content": "".join(texts)}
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

        Given JSON text, many templates would encode it a second time, or put it where their own
        syntax belongs. Given a dict, some would write its Python `repr`.
        """
        parsed = json.loads(_ARGUMENTS)
        of_text, of_dict = self._with_call(_ARGUMENTS), self._with_call(parsed)
        if "probe" in of_dict and repr(parsed) not in of_dict:
            return {dict, str} if of_text == of_dict else {dict}
        return {str} if _ARGUMENTS in of_text else set()

    def _with_call(self, arguments: Any) -> str:
        """Renders a tool call with these arguments. The text is empty if the template refuses."""
        tool = {"name": "f", "description": "", "parameters": {}}
        render = self._template.given({"tools": [{"type": "function", "function": tool}]})
        function = {"name": "f", "arguments": arguments}
        call = {"id": CALL_ID, "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages: list[Message] = [{"role": "user", "content": ANCHOR}, answer]
        # Some templates write a call only once its result follows, and some take no results.
        for conversation in ([*messages, result_of(call)], messages):
            with contextlib.suppress(BadRowError):
                return render(conversation)
        return ""

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template can render content that is a list of text parts.

        A template that cannot would drop the list or some of it, or write its Python `repr`.
        """
        parts, render = [{"type": "text", "text": ANCHOR}] * 2, self._template.given({})
        try:
            text = render([{"role": role, "content": parts} for role in ("user", "assistant")])
        except BadRowError:
            return False
        return text.count(ANCHOR) == 4 and repr(ANCHOR) not in text


def name_of(tool: dict[str, Any]) -> str:
    function = tool.get("function", tool)
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def _text_of(part: Any) -> Any:
    is_text = isinstance(part, dict) and part.get("type", "text") == "text"
    return part.get("text") if is_text else part
