"""Where a conversation's answers lie in the text that a template makes of it.

An answer begins where the generation prompt would have ended, and stops where the text would have
stopped had it been the last message. So two shorter conversations are rendered too: one that ends
before the answer, and one that ends with it. Usually each of their texts is a prefix of the whole
text, and its length gives the position.

Some templates write a turn in another way once later ones follow, as when they drop its reasoning.
Then an **anchor**, a unique string, is added to the end of one message, and only the text after the
anchor is compared.

A template gives the right generation prompt only after a question or a tool's result. So an answer
that follows neither is looked for in a conversation with a question put before it.
"""

import contextlib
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
CALL_ID = "123456789"  # Mistral's templates take only ids of nine characters.
_TAG_ENDS = {OPENING: "\ufdd0tfshards(", CLOSING: "\ufdd0tfshards)"}
_TAG_END = re.compile("\ufdd0tfshards([()])")
CONTROL = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"  # What a control token looks like.
_UNIT = re.compile(rf"{CONTROL}|\w+|.", re.DOTALL)
_LAST_CONTROL = re.compile(rf"({CONTROL})\s*\Z")
_NEXT_CONTROL = re.compile(rf"\n?(?:{CONTROL})")
_END_TOKEN = re.compile(rf"({CONTROL})\n*")
_TURN_END = re.compile(rf"\s*(?:{CONTROL})\n*")
_SPACES = re.compile(r"\s*")
_OPENS_REASONING = re.compile(
    r"(?im)[<\[][^<>\s]{0,20}?(think|thought|reason|channel)|^[\w ]{1,40} reasoning[\w ]{0,20}:$"
)
_CLOSES_REASONING = "</think>"
_ASKING_ROLES = ("user", "tool", "ipython")
_REMEDY = "Give --chat_template a copy with the {% generation %} tag, or pass --train_on=all."


class Habits(NamedTuple):
    """What a template does at the ends of turns.

    Attributes:
        trailer: The text that the template writes after the last message, unless a generation
            prompt follows.
        always_prompts: Whether the trailer is the generation prompt, written even if not asked for.
        ending: What it writes after the last answer, without the trailer. If that is blank, the
            token that opens the next turn is what tells a model to stop.
        stop_token: That token, if the ending is blank and a user's turn opens with one.
    """

    trailer: str = ""
    always_prompts: bool = False
    ending: str | None = None
    stop_token: str = ""

    @classmethod
    def of(cls, render: Renderer) -> "Habits":
        question, answer = ({"role": role, "content": ANCHOR} for role in ("user", "assistant"))
        try:
            closed, prompted = render([question]), render([question], prompt=True)
            answered = render([question, answer])
            continued = render([question, answer, {"role": "user", "content": "?"}])
        except BadRowError:
            return cls()
        trailer = closed[_shared_length(closed, prompted) :]
        closed, answered, continued = (
            text.rpartition(ANCHOR)[2] for text in (closed, answered, continued)
        )
        prompt = "" if trailer else _standing_prompt(closed, answered, continued)
        trailer = prompt or (trailer if answered.endswith(trailer) else "")
        ending = answered.removesuffix(trailer)
        token = None if ending.strip() else _NEXT_CONTROL.match(continued, len(ending))
        return cls(trailer, bool(prompt), ending, token[0] if token else "")

    @property
    def ends_turns(self) -> bool:
        return self.ending is None or bool(self.ending.strip())


def _standing_prompt(closed: str, answered: str, continued: str) -> str:
    """Returns the generation prompt if a template always ends with it, and otherwise nothing.

    The arguments are what follows a last question, a last answer, and an answer that a question
    follows.

    >>> _standing_prompt("<end><turn>bot:", "<end><turn>bot:", "<end><turn>user:?")
    '<turn>bot:'
    >>> _standing_prompt("<end>", "<end>", "<end><turn>user:?")
    ''
    """
    backwards = (_UNIT.findall(text)[::-1] for text in (closed, answered))
    shared = "".join(os.path.commonprefix(list(backwards))[::-1])  # noqa: RUF071
    if continued.startswith(answered.rstrip()):
        return ""
    # If questions and answers end in the same token, that token is no part of the prompt.
    end = _TURN_END.match(shared) if shared == closed else None
    before = answered.removesuffix(shared)
    if end and continued.startswith(before + end[0].rstrip()):
        shared = shared[end.end() :]
    return shared if shared.strip() else ""


def stop_token_after(render: Renderer, habits: Habits, messages: Sequence[Message]) -> str | None:
    """Returns the token that must follow the last answer, under a template that ends no turns.

    It is empty if the answer needs none, and None if the template has none.
    """
    if habits.trailer:
        return None
    if not (calls := messages[-1].get("tool_calls")):
        return habits.stop_token or None
    text = render(messages)
    if habits.stop_token and text.endswith(habits.stop_token):
        return ""
    with contextlib.suppress(BadRowError):
        longer = render([*messages, result_of(calls[-1])])
        if longer.startswith(text) and (token := _NEXT_CONTROL.match(longer, len(text))):
            return token[0]
    return "" if _LAST_CONTROL.search(text[-100:]) else None


def result_of(call: dict[str, Any]) -> Message:
    """Returns a tool's message that could follow a call."""
    name = call.get("function", call).get("name")
    return {"role": "tool", "name": name, "tool_call_id": call.get("id", CALL_ID), "content": "?"}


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
        is_asked = number and self._messages[number - 1]["role"] in _ASKING_ROLES
        return (None if is_asked else self._span_if_asked(number)) or self._span(number)

    def _span_if_asked(self, number: int) -> Span | None:
        """Finds an answer that follows no question, such as a greeting, by putting one before it.

        The text from that answer on must be the same with the question as without it.
        """
        messages = list(self._messages)
        messages.insert(number, {"role": "user", "content": "?"})
        try:
            text = self._render(messages)
            start, stop = Turns(self._render, self._habits, messages, text)._span(number + 1)
        except BadRowError:
            return None
        added = len(text) - len(self._text)
        return (start - added, stop - added) if self._text.endswith(text[start:]) else None

    def _span(self, number: int) -> Span:
        start = self._start(number)
        stop = self._stop(number, start)
        if start > stop:
            raise self._unsure(number, "its generation prompt is longer than the turn")
        own = self._habits.stop_token
        if self._habits.ends_turns or (own and self._text.endswith(own, start, stop)):
            return start, stop
        token = _NEXT_CONTROL.match(self._text, stop)
        return start, token.end() if token else stop

    def _start(self, number: int) -> int:
        prompt = self._render(self._messages[:number], prompt=True)
        if prompt and self._text.startswith(prompt):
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
        if (end := self._end_of(rest, place)) is not None:
            return end
        # An answer may go on after a tool's result in the same turn, with no prompt before it.
        if messages[number - 1]["role"] in ("tool", "ipython"):
            closed = self._after_anchor(self._render(messages[:number]), number)
            if closed == rest[:shared]:
                return place + shared
        raise self._unsure(number, f"its generation prompt ends in {rest[shared:][:60]!r}")

    def _stop(self, number: int, start: int) -> int:
        trailer = self._habits.trailer
        if number == len(self._messages) - 1:
            # A trailer may be a token that ends the text, such as Phi-3's EOS.
            is_end_token = _LAST_CONTROL.match(trailer) and not self._habits.always_prompts
            return len(self._text if is_end_token else self._text.removesuffix(trailer))
        through = self._render(self._messages[: number + 1]).removesuffix(trailer)
        if self._text.startswith(through) and len(through) > start:
            return len(through)
        messages, place = self._anchored(number, number)
        anchored = self._render(messages[: number + 1]).removesuffix(trailer)
        if ANCHOR not in anchored and (ending := (self._habits.ending or "").strip()):
            # The template writes this message only once another follows it.
            longer = self._render([*messages[: number + 1], {"role": "user", "content": "?"}])
            anchored = "".join(longer.rpartition("?")[0].rpartition(ending)[:2])
        rest = self._after_anchor(anchored, number)
        if (end := self._end_of(rest, place)) is not None:
            return end
        # The last turn may end in a token of its own, such as gpt-oss's <|return|> for <|end|>.
        last = _LAST_CONTROL.search(rest)
        is_alike = last and self._text.startswith(rest[: last.start()], place)
        if last and is_alike and (token := _END_TOKEN.match(self._text, place + last.start())):
            return token.end()
        if (end := self._usual_end(number, place)) is not None:
            return end
        raise self._unsure(number, "it ends that turn in another way once later ones follow")

    def _usual_end(self, number: int, place: int) -> int | None:
        """Returns the end of the first usual ending after `place`, if the next message follows."""
        ending = self._habits.stop_token or self._habits.ending or ""
        token = re.search(CONTROL, ending)
        if not token or token[0] in str(self._messages[number : number + 2]):
            return None
        found = self._text.find(ending, place, self._anchored(number + 1, number)[1])
        return found + len(ending) if found >= 0 else None

    def _end_of(self, expected: str, place: int) -> int | None:
        """Returns where `expected` ends, if the text has it at `place` but for whitespace."""
        for unit in _UNIT.findall(expected):
            if unit.isspace():
                continue
            place = _SPACES.match(self._text, place).end()  # type: ignore[union-attr]
            if not self._text.startswith(unit, place):
                return None
            place += len(unit)
        spaces = expected[len(expected.rstrip()) :]
        return place + _shared_length(spaces, self._text[place : place + len(spaces)])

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


def with_ending(text: str, ending: str) -> str:
    """Adds to a text before its trailing whitespace, which a template may trim."""
    trimmed = text.rstrip()
    return trimmed + ending + text[len(trimmed) :]


def _ending_in_anchor(value: Any) -> Any:
    if isinstance(value, str):
        return with_ending(value, ANCHOR)
    if isinstance(value, list) and value:
        return [*value[:-1], _ending_in_anchor(value[-1])]
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        return {**value, "text": with_ending(value["text"], ANCHOR)}
    if isinstance(value, dict):
        for key in reversed(value):
            if key != "type" and (changed := _ending_in_anchor(value[key])) != value[key]:
                return {**value, key: changed}
    return value
