"""Reads each common layout of conversations, such as ShareGPT or Alpaca, as a list of messages."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import json_values, training_keys

Message = dict[str, Any]
Record = dict[str, Any]

LISTS = ("messages", "conversations", "conversation")
_OUTPUTS, _INPUTS = ("output", "response"), ("input", "context")
_COMPLETIONS, _SYSTEMS = ("completion", "response"), ("system", "system_prompt")
KEYS = frozenset(
    [
        *(*LISTS, *_OUTPUTS, *_INPUTS, *_COMPLETIONS, "instruction", "prompt"),
        *(*_SYSTEMS, "history", "tools", "functions", "documents", "chat_template_kwargs"),
    ]
)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {
    **{role: role for role in _ROLES},
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
    "human": "user",
}
# A list of messages in a table's cell, and its first role. Python's form is matched to be refused.
_MESSAGES_AS_TEXT = re.compile(
    r"""\[\s*\{\s*(?=["'](?:role|content|from|value)["']\s*:).*?"""
    r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""",
    re.DOTALL,
)
_REASONING = ("reasoning_content", "thinking", "reasoning")
# The prompt of Stanford's Alpaca, which models that were tuned on this layout expect.
_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{}\n\n{}### Response:\n"
)
_ALPACA_INPUT = ", paired with an input that provides further context"


class Conversation(NamedTuple):
    """The conversation in one record.

    Attributes:
        layout: The name of its layout.
        messages: The messages, in the form that a chat template takes.
        variables: The other variables for the template, such as `tools`.
        first_answer: The index of the first message that may be trained on.
        plain: If the layout suits a model with no template, the prompt and the completion.
    """

    layout: str
    messages: list[Message]
    variables: dict[str, Any]
    first_answer: int = 0
    plain: tuple[str, str] | None = None


def has_layout(keys: Collection[str]) -> bool:
    """Whether a record with these keys is likely to be a conversation."""
    return _reader_of({key.lower() for key in keys}) is not None


def _reader_of(keys: Collection[str]) -> Callable[[Record], Conversation] | None:
    if any(key in keys for key in LISTS):
        return _listed
    if "instruction" in keys and any(key in keys for key in _OUTPUTS):
        return _alpaca
    return _completion if "prompt" in keys and any(key in keys for key in _COMPLETIONS) else None


def lowered(given: Record) -> Record:
    """Returns a record with its keys in lower case, and without those that have no value."""
    record = {key.lower(): value for key, value in given.items() if value is not None}
    if "" in map(record.get, LISTS):  # An empty cell.
        record = {key: value for key, value in record.items() if value or key not in LISTS}
    return record


def listed_keys(record: Record) -> str:
    return ", ".join(ascii(name[:40])[1:-1] for name in sorted(record)[:12]) or "none"


def conversation_of(given: Record) -> Conversation:
    if not (read := _reader_of(record := lowered(given))):
        hint = "For pairs or prompts, pass --task."
        if "text" in record:
            hint = "For plain text, use `tfshards tokenize`."
        raise BadRowError(
            f"no conversation (keys with a value: {listed_keys(record)})",
            "A row needs messages, conversations, instruction with output, or prompt with "
            f"completion. {hint}",
        )
    return completed(read(record), record)


def completed(conversation: Conversation, record: Record) -> Conversation:
    """Adds what a record may have in any layout: a system prompt, and variables such as `tools`."""
    own = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    own = training_keys.row_arguments(record) | own
    if functions := _parsed(record.get("functions") or [], "functions", list):  # OpenAI's old form.
        record = {"tools": [{"type": "function", "function": each} for each in functions]} | record
    for key in ("tools", "documents"):
        listed = _parsed(record.get(key) or own.get(key) or [], key, list)
        own = {name: value for name, value in own.items() if name != key}
        own |= {key: [_parsed(each, key, dict) for each in listed]} if listed else {}
    messages = conversation.messages
    if (system := _all_of(record, _SYSTEMS)) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        conversation = Conversation(
            conversation.layout, messages, {}, conversation.first_answer + 1
        )
    return conversation._replace(variables=own)


def _first(record: Record, keys: tuple[str, ...]) -> tuple[Any, str]:
    return next(((record[key], key) for key in keys if key in record), ("", keys[0]))


def _all_of(record: Record, keys: tuple[str, ...]) -> str:
    texts = (_text(record[key], key) for key in keys if key in record)
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f'"{key}" is {value!r:.60}, not text')
    return value


def _parsed(value: Any, key: str, kind: type) -> Any:
    """Returns a list or dict, and parses it first if the table stored it as JSON text."""
    try:
        found = json_values.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        is_printed = isinstance(value, str) and value.startswith(("[{'", "{'"))
        raise BadRowError(
            f'"{key}" is {value!r:.60}, not a JSON {"list" if kind is list else "object"}',
            "Python printed it so. Save the table as Parquet or JSON Lines." if is_printed else "",
        )
    return found


def first_role_in(cell: Any) -> str | None:
    """Returns the first role of a list of messages that is given as text, and otherwise None."""
    text = cell.strip() if isinstance(cell, str) else ""
    if not text.endswith("]") or not (found := _MESSAGES_AS_TEXT.match(text)):
        return None
    return _SHAREGPT_ROLES.get(found[1].lower(), found[1] if '"content":' in text else None)


def _listed(record: Record) -> Conversation:
    value, key = _first(record, LISTS)
    messages = messages_of(items := _parsed(value, key, list), key)
    return Conversation("ShareGPT" if _is_sharegpt(items) else "messages", messages, {})


def messages_of(value: Any, key: str) -> list[Message]:
    """Reads a list of messages, in the usual form or in ShareGPT's."""
    if not (items := _parsed(value, key, list)):
        raise BadRowError(f'"{key}" is empty')
    return list(map(_sharegpt_message if _is_sharegpt(items) else _message, items))


def _is_sharegpt(items: list[Any]) -> bool:
    return isinstance(items[0], dict) and items[0].get("from") is not None


def _role(item: Any, key: str, known: Collection[str]) -> str:
    if not isinstance(item, dict) or not isinstance(role := item.get(key), str):
        raise BadRowError(f'a message has no "{key}": {item!r:.60}')
    if role.lower() not in known:
        raise BadRowError(f"the unknown role {role!r:.40}", f"The roles are {', '.join(known)}.")
    return role.lower()


def _message(item: Any) -> Message:
    role = _role(item, "role", _ROLES).replace("function", "tool")
    if len(item) == 2 and type(item.get("content")) is str:
        return {"role": role, "content": item["content"]}
    message = {key: value for key, value in item.items() if value is not None} | {"role": role}
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if function := message.pop("function_call", None):
        function = _parsed(function, "function_call", dict)
        message["tool_calls"] = [{"type": "function", "function": function}]
    if calls := message.get("tool_calls"):
        listed = _parsed(calls, "tool_calls", list)
        message["tool_calls"] = [_parsed(call, "tool_calls", dict) for call in listed]
    elif "content" not in message and not reasoning:
        raise BadRowError(f'a message has no "content": {item!r:.60}')
    content = message.get("content", "")
    if isinstance(content, list):
        message["content"] = [training_keys.checked_part(part, role) for part in content]
    elif role not in ("tool", "ipython"):
        _text(content, "content")
    return training_keys.with_weight(message)


def _sharegpt_message(item: Any) -> Message:
    speaker = _role(item, "from", _SHAREGPT_ROLES)
    message = {key: value for key, value in item.items() if key not in ("from", "value")}
    message |= {"role": _SHAREGPT_ROLES[speaker], "content": _text(item.get("value"), "value")}
    if speaker == "function_call":
        is_several = item["value"].lstrip().startswith("[")
        calls = _parsed(item["value"] if is_several else [item["value"]], "value", list)
        functions = (_parsed(call, "value", dict) for call in calls)
        calls = [{"type": "function", "function": each} for each in functions]
        message |= {"content": "", "tool_calls": calls}
    return _message(message)


def exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _history(record: Record) -> list[Message]:
    messages = list[Message]()
    for pair in _parsed(record.get("history") or [], "history", list):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRowError(f'"history" holds {pair!r:.60}, not a question and its answer')
        messages += exchange(*(_text(each, "history") for each in pair))
    return messages


def _alpaca(record: Record) -> Conversation:
    task, given = _text(record["instruction"], "instruction"), _all_of(record, _INPUTS)
    answer, earlier = _text(*_first(record, _OUTPUTS)), _history(record)
    prompt = _ALPACA.format(given and _ALPACA_INPUT, task, given and f"### Input:\n{given}\n\n")
    messages = earlier + exchange(f"{task}\n\n{given}" if given else task, answer)
    return Conversation("Alpaca", messages, {}, plain=None if earlier else (prompt, answer))


def _completion(record: Record) -> Conversation:
    prompt, (answer, key) = record["prompt"], _first(record, _COMPLETIONS)
    if first_role_in(prompt):
        prompt = messages_of(prompt, "prompt")
    if first_role_in(answer) == "assistant":  # Any other list is what the assistant says.
        answer = messages_of(answer, key)
    if not isinstance(prompt, list) and not isinstance(answer, list):
        texts = _all_of(record, ("prompt", *_INPUTS)), _text(answer, key)
        earlier = _history(record)
        messages, plain = earlier + exchange(*texts), None if earlier else texts
        return Conversation("prompt and completion", messages, {}, len(earlier), plain)
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    answered = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    before, after = list(map(_message, asked)), list(map(_message, answered))
    if not before + after:
        raise BadRowError('"prompt" is empty')
    return Conversation("prompt and completion", before + after, {}, len(before))
