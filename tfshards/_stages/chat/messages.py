"""Converts messages to the form that a template takes."""

import contextlib
import functools
import itertools
import json
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import json_values
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.templates import Template
from tfshards._stages.chat.turns import ANCHOR, CALL_ID, result_of, with_function

_ARGUMENTS = '{"probe": "value"}'
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "Zq7xTool", "description": "", "parameters": _PARAMETERS | {"required": []}}
_QUESTION = {"role": "user", "content": "?"}


class Fitting:
    """Each cached property is what a small conversation has shown of the template."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def fitted(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": list(map(self._call, calls))}
            if "content" not in message and self._needs_content:
                message["content"] = ""
        if isinstance(parts := message.get("content"), list) and not self._takes_parts:
            texts = list(map(_text_of, parts))
            if all(isinstance(text, str) for text in texts):
                return {**message, "content": "".join(texts)}
            if message["role"] not in ("tool", "ipython"):
                raise BadRowError(
                    f"the chat template takes only text, and a message has {parts!r:.60}"
                )
        return message

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """Wraps tools that are bare functions, as ShareGPT's are, if the template needs that."""
        tools = given.get("tools", ())
        if all("type" in each and "function" in each for each in tools) or self._takes_bare_tools:
            return given
        return given | {"tools": list(map(_wrapped, tools))}

    def without_late_texts(self, messages: list[Message]) -> list[Message]:
        """Drops the text beside each call, if the template would write it after the results."""
        followers = [each["role"] for each in messages[1:]]
        return [
            each | {"content": ""}
            if role == "tool" and each.get("tool_calls") and self._delays_text
            else each
            for each, role in itertools.zip_longest(messages, followers)
        ]

    def changes_calls(self) -> bool:
        """Whether the template would take some calls as they are given, and write them wrongly."""
        bare = self._with_call(self._arguments)
        if self._needs_content and "probe" in bare and ANCHOR in bare:
            return True
        unfit = json.loads(_ARGUMENTS) if str in self._argument_types else _ARGUMENTS
        return str(unfit) in self._with_call(unfit, content="")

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
        of_text, of_dict = (self._with_call(each, content="") for each in (_ARGUMENTS, parsed))
        if "probe" in of_dict and repr(parsed) not in of_dict:
            return {dict, str} if of_text == of_dict else {dict}
        return {str} if _ARGUMENTS in of_text else set()

    @functools.cached_property
    def _arguments(self) -> Any:
        return json.loads(_ARGUMENTS) if dict in self._argument_types else _ARGUMENTS

    @functools.cached_property
    def _needs_content(self) -> bool:
        """Whether a call with no content, as OpenAI writes it, would lose the end of its turn."""
        texts = self._with_call(self._arguments), self._with_call(self._arguments, content="")
        without, with_blank = (len(text.rpartition("probe")[2]) for text in texts)
        return without < with_blank

    @functools.cached_property
    def _delays_text(self) -> bool:
        text = self._with_call(self._arguments, content="Zq7xText")
        return 0 <= text.find(ANCHOR) < text.find("Zq7xText")

    def _with_call(self, arguments: Any, **more: str) -> str:
        """Renders a tool call with these arguments. The text is empty if the template refuses."""
        render = self._template.given({"tools": [_wrapped(_FUNCTION)]})
        call = {"id": CALL_ID} | _wrapped({"name": _FUNCTION["name"], "arguments": arguments})
        messages: list[Message] = [_QUESTION, {"role": "assistant", "tool_calls": [call], **more}]
        # Some templates write a call only once its result follows, and some take no results.
        for conversation in ([*messages, result_of(call) | {"content": ANCHOR}], messages):
            with contextlib.suppress(BadRowError):
                return render(conversation)
        return ""

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        try:
            return name_of(_FUNCTION) in self._template.given({"tools": [_FUNCTION]})([_QUESTION])
        except BadRowError:
            return False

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


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if not name_of(tool):  # A tool that is built into the model.
        return tool
    bare = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": tool.get("function", bare)}


def name_of(tool: dict[str, Any]) -> str:
    function = tool.get("function", tool)
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def _text_of(part: Any) -> Any:
    is_text = isinstance(part, dict) and part.get("type", "text") == "text"
    return part.get("text") if is_text else part
