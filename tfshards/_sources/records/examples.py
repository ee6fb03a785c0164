"""Reads preference pairs, rated answers and prompts, each as one or two conversations."""

import os
import re
from collections.abc import Collection
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import conversations
from tfshards._sources.records.conversations import LISTS, Conversation, Message, Record
from tfshards._sources.records.training_keys import BOOLEANS

# The usual names, then those of OpenAI and of ms-swift, whose chosen answer ends its `messages`.
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response")
RATINGS = ("kto_tag", "label")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
KEYS = frozenset([*CHOSEN, *REJECTED, *RATINGS, *_PROMPTS])
_PROMPT_INSIDE, NO_ROLES = "pair with the prompt inside", "pair of whole texts"  # Two layouts.

_SPEAKER = re.compile(r"(?:\n\n|\A)(Human|Assistant): ?")  # As in Anthropic's hh-rlhf.
_ANSWER_START = "\n\nAssistant:"


def has_prompt(keys: Collection[str]) -> bool:
    """Whether a record with these keys, in lower case, can have a prompt."""
    return any(key in keys for key in (*LISTS, *_PROMPTS, *CHOSEN))


def has_pair(record: Record) -> bool:
    return any(_is_answer(record.get(key)) for key in (*CHOSEN, *REJECTED))


def _is_answer(value: Any) -> bool:
    return bool(value) and isinstance(value, str | list | dict) and as_rating(value) is None


def label_of(record: Record) -> Any:
    """Returns what may be the record's rating, or None."""
    return next((record[key] for key in RATINGS if record.get(key, "") != ""), None)


def as_rating(value: Any) -> bool | None:
    return BOOLEANS.get(str(value).lower()) if isinstance(value, str | int | float) else None


def pair_of(record: Record) -> list[Conversation]:
    """Returns the chosen and the rejected conversation. Both have the same `first_answer`."""
    chosen, rejected = (_key_among(record, keys) for keys in (CHOSEN, REJECTED))
    if not chosen and rejected == "rejected_response":
        whole = conversations.conversation_of(record)
        record, chosen = record | {"chosen": whole.messages[-1:]}, "chosen"
    if not chosen or not rejected:
        raise _lacking('"chosen" and "rejected"', record)
    answers = [_content(record, chosen), _content(record, rejected)]
    if all(map(_has_own_prompt, answers)) or not _key_among(record, (*LISTS, *_PROMPTS)):
        return _with_prompt_inside(record, answers)
    prompt = _without_last_answer(_asked(record))
    return [_answered(prompt, each)._replace(layout="pair with a prompt") for each in answers]


def rated_of(record: Record) -> list[tuple[Conversation, bool]]:
    """Returns a conversation with its rating. A pair gives two."""
    if (label := label_of(record)) is None and has_pair(record):
        return list(zip(pair_of(record), (True, False), strict=True))
    if label is None:
        raise _lacking('"label" or "kto_tag"', record)
    if (rating := as_rating(label)) is None:
        raise BadRowError(f"the label is {label!r:.40}, not true, false, 1 or 0")
    if "completion" in record:
        prompt = _without_last_answer(_asked(record))
        whole = _answered(prompt, _content(record, "completion"))
        return [(whole._replace(layout="prompt and completion"), rating)]
    whole = conversations.conversation_of(record)
    if whole.messages[-1]["role"] != "assistant":
        raise BadRowError("the last message is not the assistant's, so no answer is rated")
    return [(whole._replace(first_answer=len(whole.messages) - 1), rating)]


def prompt_of(record: Record) -> Conversation:
    """Returns a record's messages, up to any last answer."""
    if not has_pair(record):
        return _without_last_answer(_asked(record))
    side = pair_of(record)[0]
    if side.layout == NO_ROLES:
        raise BadRowError("nothing shows where the prompt ends", 'Give the row a "prompt".')
    text = side.plain[0] if side.plain else None
    if text is not None and side.layout == _PROMPT_INSIDE:
        head, start, _ = text.rpartition(_ANSWER_START)  # The sides may share their first words.
        text = head + start
    plain = None if text is None else (text, "")
    return side._replace(messages=side.messages[: side.first_answer], plain=plain)


def ends_in_answer(conversation: Conversation) -> bool:
    return conversation.messages[-1]["role"] == "assistant"


def _key_among(record: Record, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in record), None)


def _lacking(what: str, record: Record) -> BadRowError:
    found = conversations.listed_keys(record)
    return BadRowError(f"no {what} (keys with a value: {found})", "Check --task.")


def _content(record: Record, key: str) -> str | list[Message]:
    """Returns a value that is a text, a message or a list of messages."""
    value = record[key]
    if isinstance(value, str) and not conversations.first_role_in(value):
        return value
    return conversations.messages_of([value] if isinstance(value, dict) else value, key)


def _asked(record: Record) -> Conversation:
    """Returns the messages that a record has apart from its separate answers."""
    if isinstance(inner := record.get("input"), dict):  # OpenAI's pairs.
        return conversations.conversation_of(record | inner)
    if not (key := _key_among(record, (*LISTS, *_PROMPTS))):
        raise _lacking("prompt", record)
    if key in LISTS:
        return conversations.conversation_of(record)
    if isinstance(prompt := _content(record, key), list):
        if prompt[-1]["role"] == "assistant":
            raise BadRowError(
                f'"{key}" ends with a message of the assistant',
                "Remove that one, or make it a part of the answer.",
            )
        return _listed(record, prompt)._replace(layout="prompt")
    if not prompt.strip() and not record.get("input"):
        raise BadRowError(f'"{key}" is empty')
    if prompt.rstrip().endswith(_ANSWER_START) and (turns := _transcript(prompt)):
        return _listed(record, turns[:-1], (prompt, ""))._replace(layout="prompt")
    # With an empty answer, it is a conversation in one of the usual layouts.
    blank = {"output": ""} if key == "instruction" else {"prompt": prompt, "completion": ""}
    others = {name: value for name, value in record.items() if name != "instruction" or name == key}
    whole = conversations.conversation_of(others | blank)
    return whole._replace(layout="prompt", messages=whole.messages[:-1])


def _listed(
    record: Record, messages: list[Message], plain: tuple[str, str] | None = None
) -> Conversation:
    """Adds a record's system prompt and its variables to some messages."""
    return conversations.completed(Conversation("messages", messages, {}, 0, plain), record)


def _without_last_answer(asked: Conversation) -> Conversation:
    messages = asked.messages[:-1] if ends_in_answer(asked) else asked.messages
    if not messages:
        raise BadRowError("no message comes before the answer")
    return asked._replace(messages=messages)


def _answered(prompt: Conversation, answer: str | list[Message]) -> Conversation:
    plain = None
    if isinstance(answer, str):
        plain = prompt.plain and (prompt.plain[0], answer)
        if plain and plain[0].endswith(_ANSWER_START):
            answer = answer.removeprefix(" ")
        answer = [{"role": "assistant", "content": answer}]
    if answer[0]["role"] != "assistant":
        raise BadRowError(f"an answer begins with a message of the {answer[0]['role']}")
    return prompt._replace(
        messages=prompt.messages + answer, first_answer=len(prompt.messages), plain=plain
    )


def _transcript(text: str) -> list[Message]:
    """Returns the messages of a text with `Human:` and `Assistant:` turns, or none for another."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": said} for role, said in zip(roles, parts[1::2], strict=True)]


def _has_own_prompt(side: str | list[Message]) -> bool:
    messages = _transcript(side) if isinstance(side, str) else side
    return bool(messages) and messages[0]["role"] != "assistant"


def _with_prompt_inside(record: Record, sides: list[Any]) -> list[Conversation]:
    """Takes for the prompt what both sides begin with."""
    plains: list[Any] = [None, None]
    if all(isinstance(side, str) for side in sides):
        # A tokenizer joins a space to the word that follows it.
        shared = os.path.commonprefix(sides).removesuffix(" ")  # noqa: RUF071
        plains = [(shared, side[len(shared) :]) for side in sides]
        if not all(map(_has_own_prompt, sides)):
            if not shared:
                raise _no_shared_prompt(record)
            pair = [_listed(record, conversations.exchange(*each), each) for each in plains]
            return [side._replace(layout=NO_ROLES, first_answer=1) for side in pair]
    lists = [_transcript(side) if isinstance(side, str) else side for side in sides]
    if not all(lists):
        raise _no_shared_prompt(record)
    if isinstance(record.get("prompt"), list):
        prompt = conversations.messages_of(record["prompt"], "prompt")
        lists = [_joined(prompt, each) for each in lists]
    pair = [_listed(record, *each) for each in zip(lists, plains, strict=True)]
    start = 0
    for number, (one, other) in enumerate(zip(*(each.messages for each in pair), strict=False)):
        if one["role"] == other["role"] == "assistant":
            start = number
        if one != other:
            break
    if not start:
        raise _no_shared_prompt(record)
    return [side._replace(layout=_PROMPT_INSIDE, first_answer=start) for side in pair]


def _joined(prompt: list[Message], side: list[Message]) -> list[Message]:
    """Puts a prompt before a side, which may repeat the prompt's last messages or all of them."""
    start = next(n for n in range(len(prompt) + 1) if prompt[n:] == side[: len(prompt) - n])
    return prompt[:start] + side


def _no_shared_prompt(record: Record) -> BadRowError:
    found = conversations.listed_keys(record)
    return BadRowError(
        f"the two sides do not begin with the same prompt (keys with a value: {found})",
        'Give the row a "prompt" and two answers.',
    )
