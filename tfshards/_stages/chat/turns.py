"""Where a conversation's answers lie in the text that a template makes of it.

An answer begins where the generation prompt would have ended, and stops where the text would have
stopped had it been the last message. So two shorter conversations are rendered too: one that ends
before the answer, and one that ends with it. Usually each of their texts is a prefix of the whole
text, and its length gives the position.

Some templates write a turn in another way once later ones follow, as when they drop its reasoning.
Then an **anchor**, a unique string, is added to the end of one message, and only the text after the
anchor is compared.
"""

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records.conversations import Message
from tfshards._stages.chat.sandbox import CLOSING, OPENING
from tfshards._stages.chat.templates import Renderer

Span = tuple[int, int]

ANCHOR = "Zq7xTfshardsAnchor"  # Letters and digits, which no filter of a template escapes.
_TAG_ENDS = {OPENING: "\ufdd0tfshards(", CLOSING: "\ufdd0tfshards)"}
_TAG_END = re.compile("\ufdd0tfshards([()])")
_CONTROL = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"  # What a control token looks like.
_UNIT = re.compile(rf"{_CONTROL}|\w+|.", re.DOTALL)
_LAST_CONTROL = re.compile(rf"({_CONTROL})\s*\Z")
_NEXT_CONTROL = re.compile(_CONTROL)
_END_TOKEN = re.compile(rf"({_CONTROL})\n*")
_OPENS_REASONING = re.compile(r"(?i)[<\[][^<>\s]{0,20}?(think|thought|reason|channel)")
_CLOSES_REASONING = "</think>"
_REMEDY = "Give --chat_template a copy with the {% generation %} tag, or pass --train_on=all."


class Habits(NamedTuple):
    """What a template does at the ends of turns.

    Attributes:
        trailer: The text that the template writes after the last message, unless a generation
            prompt follows.
        ends_turns: False if it writes nothing after an answer, so that the next role's token is
            what tells a model to stop.
    """

    trailer: str = ""
    ends_turns: bool = True

    @classmethod
    def of(cls, render: Renderer) -> "Habits":
        question, answer = ({"role": role, "content": ANCHOR} for role in ("user", "assistant"))
        try:
            closed, prompted = render([question]), render([question], prompt=True)
            answered = render([question, answer])
        except BadRowError:
            return cls()
        trailer = closed[_shared_length(closed, prompted) :]
        # A template may always end in the generation prompt, after the token that ends the turn.
        # That prompt is then the trailer.
        if not trailer and (token := _NEXT_CONTROL.match(tail := closed.rpartition(ANCHOR)[2])):
            trailer = tail[token.end() :] if "assistant" in tail[token.end() :] else ""
        trailer = trailer if answered.endswith(trailer) else ""
        return cls(trailer, bool(answered.removesuffix(trailer).rpartition(ANCHOR)[2].strip()))


def tagged(render: Renderer, messages: Sequence[Message]) -> tuple[str, list[Span]]:
    """Returns the text of a template that has the `generation` tag, and what the tags enclose."""
    first, *rest = _TAG_END.split(render(messages, prompt=False, **_TAG_ENDS))
    parts = [first, *rest[1::2]]
    text, edges = "".join(parts), list(itertools.accumulate(map(len, parts)))
    is_paired = "".join(rest[::2]) == "()" * (len(rest) // 4)
    if not is_paired or (render.sandbox.captures_tag and text != render(messages)):
        raise BadRowError("the chat template nests or edits what its generation tags enclose")
    return text, list(zip(edges[:-1:2], edges[1::2], strict=True))


class Turns:
    """Finds answers in `text`, which `render` made of `messages`."""

    def __init__(
        self, render: Renderer, habits: Habits, messages: Sequence[Message], text: str
    ) -> None:
        self._render, self._habits, self._messages, self._text = render, habits, messages, text

    def span(self, number: int) -> Span:
        start, stop = self._start(number), self._stop(number)
        if start > stop:
            raise self._unsure(number, "its generation prompt is longer than the turn")
        if not self._habits.ends_turns and (token := _NEXT_CONTROL.match(self._text, stop)):
            stop = token.end()
        return start, stop

    def _start(self, number: int) -> int:
        prompt = self._render(self._messages[:number], prompt=True)
        if self._text.startswith(prompt):
            return len(prompt)
        if not number:
            raise self._unsure(number, "no message precedes it")
        messages, place = self._anchored(number - 1, number)
        rest = self._after_anchor(self._render(messages[:number], prompt=True), number)
        shared = _shared_length(rest, self._text[place : place + len(rest) + 1])
        if shared == len(rest):
            return place + shared
        # A prompt may open the model's reasoning, and this turn was written without that opening.
        opening = _OPENS_REASONING.search(rest)
        if opening and not rest[shared : opening.start()].strip():
            place += min(shared, opening.start())
            # A closing token that stands alone is the prompt for an answer with no reasoning.
            is_closed = self._text.startswith(_CLOSES_REASONING, place)
            return place + len(_CLOSES_REASONING) if is_closed else place
        if rest[shared:].strip():
            raise self._unsure(number, f"its generation prompt ends in {rest[shared:][:60]!r}")
        return place + shared

    def _stop(self, number: int) -> int:
        trailer = self._habits.trailer
        if number == len(self._messages) - 1:
            is_end_token = _LAST_CONTROL.match(trailer)  # Such as Phi-3's EOS.
            return len(self._text if is_end_token else self._text.removesuffix(trailer))
        through = self._render(self._messages[: number + 1]).removesuffix(trailer)
        if self._text.startswith(through):
            return len(through)
        messages, place = self._anchored(number, number)
        anchored = self._render(messages[: number + 1]).removesuffix(trailer)
        rest = self._after_anchor(anchored, number)
        if self._text.startswith(rest, place):
            return place + len(rest)
        # The last turn may end in a token of its own, such as gpt-oss's <|return|> for <|end|>.
        last = _LAST_CONTROL.search(rest)
        is_alike = last and self._text.startswith(rest[: last.start()], place)
        if last and is_alike and (token := _END_TOKEN.match(self._text, place + last.start())):
            return token.end()
        raise self._unsure(number, "it ends that turn in another way once later ones follow")

    def _anchored(self, holder: int, number: int) -> tuple[list[Message], int]:
        """Returns the messages with an anchor in one, and the anchor's place in the text."""
        messages = list(self._messages)
        messages[holder] = _with_anchor(messages[holder])
        text = self._render(messages)
        if ANCHOR not in text or text.replace(ANCHOR, "") != self._text:
            raise self._unsure(number, f"it rewrites or drops message {holder + 1}")
        return messages, text.index(ANCHOR)

    def _after_anchor(self, text: str, number: int) -> str:
        if ANCHOR not in text:
            raise self._unsure(number, "it writes a message only once later ones follow")
        return text.partition(ANCHOR)[2].replace(ANCHOR, "")

    def _unsure(self, number: int, reason: str) -> BadRowError:
        return BadRowError(
            f"the targets of message {number + 1} cannot be found with certainty under this chat "
            f"template: {reason}",
            "Train on every answer instead." if self._render.sandbox.has_tag else _REMEDY,
        )


def _shared_length(one: str, other: str) -> int:
    """The length of the prefix that two texts share, in whole words and control tokens."""
    units = os.path.commonprefix([_UNIT.findall(one), _UNIT.findall(other)])  # noqa: RUF071
    return sum(map(len, units))


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Changes keys of a tool call's function, which lies under `function` or is the call itself."""
    function = {**call.get("function", call), **changes}
    return {**call, "function": function} if "function" in call else function


def _with_anchor(message: Message) -> Message:
    """Returns the message with the anchor at its end.

    If the message calls tools, the anchor goes into the last tool's name, since a template may drop
    the message's text.
    """
    if calls := message.get("tool_calls"):
        name = calls[-1].get("function", calls[-1]).get("name")
        last = with_function(calls[-1], name=f"{name}{ANCHOR}")
        return {**message, "tool_calls": [*calls[:-1], last]}
    return {**message, "content": _ending_in_anchor(message.get("content", ""))}


def _ending_in_anchor(value: Any) -> Any:
    # The anchor goes before any trailing whitespace, which a template may trim.
    if isinstance(value, str):
        return f"{value.rstrip()}{ANCHOR}{value[len(value.rstrip()) :]}"
    if isinstance(value, list) and value:
        return [*value[:-1], _ending_in_anchor(value[-1])]
    if isinstance(value, dict):
        for key in reversed(value):
            if key != "type" and (changed := _ending_in_anchor(value[key])) != value[key]:
                return {**value, key: changed}
    return value
