"""Renders a conversation as text, and finds the spans of the text that are training targets."""

import contextlib
import json
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records.conversations import Conversation, Message, exchange
from tfshards._sources.records.training_keys import flag_of
from tfshards._stages.chat.losses import check_kept, check_read
from tfshards._stages.chat.messages import Fitting
from tfshards._stages.chat.reasoning import check_opened_once, is_opened_twice, with_one_opening
from tfshards._stages.chat.templates import Renderer, Template
from tfshards._stages.chat.turns import Habits, Span, Turns, stop_token_after, tagged

_SLOT = re.compile(r"Zq7xSlot(\d+)x")
_MAX_SHAPES = 4096


class Rendered(NamedTuple):
    """A conversation's text, and the spans of characters that are targets.

    `oddities` are the reasons, such as "answers_with_dropped_reasoning", under which the job counts
    and reports it.
    """

    text: str
    spans: list[Span]
    oddities: tuple[str, ...] = ()

    def noting(self, reason: str) -> "Rendered":
        return self._replace(oddities=(*self.oddities, reason))


class _Outline(NamedTuple):
    """A template's output for one sequence of roles, with slots for the messages' contents.

    Conversations with the same roles reuse it to find their spans without further renderings.

    Attributes:
        parts: The template's own text before, between and after the contents.
        slots: For each part but the last, the index of the message whose content follows it.
        edges: The start and the stop of each span, as a part's number and a place in that part.
    """

    parts: list[str]
    slots: list[int]
    edges: list[tuple[int, int]]
    oddities: tuple[str, ...]

    @classmethod
    def of(cls, rendered: Rendered) -> "_Outline":
        pieces, edges = _SLOT.split(rendered.text), []
        for edge in (edge for span in rendered.spans for edge in span):
            before = _SLOT.split(rendered.text[:edge])
            edges.append((len(before) // 2, len(before[-1])))
        return cls(pieces[::2], list(map(int, pieces[1::2])), edges, rendered.oddities)

    def fitted(self, text: str, messages: Sequence[Message]) -> Rendered | None:
        """Returns the text with its spans, or None if it does not match the outline.

        It matches if it is the outline with each slot filled by its content, trimmed or not.
        """
        starts = [0]
        for part, slot, following in zip(self.parts, self.slots, self.parts[1:], strict=False):
            place, content = starts[-1] + len(part), messages[slot]["content"]
            # If both the trimmed and the untrimmed content fit, the boundary is ambiguous.
            found = [c for c in {content, content.strip()} if text.startswith(c + following, place)]
            if len(found) != 1 or not found[0]:
                return None
            starts.append(place + len(found[0]))
        if not text.startswith(self.parts[0]) or starts[-1] + len(self.parts[-1]) != len(text):
            return None
        edges = [starts[part] + place for part, place in self.edges]
        return Rendered(text, list(zip(edges[::2], edges[1::2], strict=True)), self.oddities)


class Rendering:
    """Renders conversations with a template. `train_on` is `assistant`, `last` or `all`."""

    def __init__(self, template: Template, train_on: str) -> None:
        self._template, self._train_on = template, train_on
        self._fitting = Fitting(template)
        self._habits: dict[str, Habits] = {}
        self._outlines: dict[Any, _Outline | None] = {}

    def prompt(self, conversation: Conversation) -> Rendered:
        """Renders messages that have yet to be answered, with the generation prompt."""
        render = self._template.given(self._fitting.variables(conversation.variables))
        check_read(render, conversation.messages)
        messages = [{"content": ""} | self._fitting.fitted(each) for each in conversation.messages]
        if is_opened_twice(text := render(messages, prompt=True), messages):
            text = render(messages := with_one_opening(text, messages), prompt=True)
        return Rendered(text, [], tuple(check_kept(render, messages, ())))

    def __call__(self, conversation: Conversation) -> Rendered:
        variables, messages = self._fitting.variables(conversation.variables), conversation.messages
        render = self._template.given(variables)
        habits, answers = self._habits_of(render, variables), self._answers(conversation)
        if variables or not all(map(_is_plain, messages)):
            check_read(render, messages)
            messages, rendered = self._with_extras(render, habits, messages, answers)
        elif render.sandbox.has_tag:
            rendered = self._rendered(render, habits, messages, answers)
        else:
            # Finding the spans takes two more renderings for each answer, and an outline none.
            outline = self._outline(render, habits, messages, answers)
            fitted = outline and outline.fitted(render(messages), messages)
            rendered = fitted or self._rendered(render, habits, messages, answers)
        if is_opened_twice(rendered.text, messages):
            messages = with_one_opening(rendered.text, messages)
            rendered = self._rendered(render, habits, messages, answers)
            check_opened_once(rendered.text, messages)
        if habits.ends_turns or answers[-1:] != (len(messages) - 1,):
            return rendered
        return _stopped(rendered, stop_token_after(render, habits, messages))

    def corrections(self) -> list[str]:
        """Names the parts of a conversation whose text or targets this template would get wrong."""
        found, messages = [], exchange("?", "<think>a</think>b")
        # A template that fails here does so for a row too, which then names its place.
        with contextlib.suppress(BadRowError, InputError):
            habits = self._habits_of(render := self._template.given({}), {})
            if habits.stop_token and not habits.trailer:
                found.append("the end of the last answer")
            if habits.always_prompts and not render.sandbox.has_tag and self._train_on != "all":
                found.append("the last generation prompt")
            if self._fitting.changes_calls():
                found.append("tool calls")
            if is_opened_twice(render(messages), messages):
                found.append("inline reasoning")
        return found

    def _habits_of(self, render: Renderer, variables: dict[str, Any]) -> Habits:
        # The tools do not change how a template ends its turns, unless they choose the template.
        deciding = variables | {"tools": bool(variables.get("tools")), "documents": None}
        setting = json.dumps(deciding, default=str) if variables else ""
        if setting not in self._habits:
            self._habits = {} if len(self._habits) > _MAX_SHAPES else self._habits
            self._habits[setting] = Habits.of(render)
        return self._habits[setting]

    def _answers(self, conversation: Conversation) -> tuple[int, ...]:
        """Returns the numbers of the assistant's messages that are trained on."""
        for number, message in enumerate(conversation.messages):
            if "weight" in message:
                self._check_flag(number, message)
        numbered = list(enumerate(conversation.messages))[conversation.first_answer :]
        answers = [
            n for n, each in numbered if each["role"] == "assistant" and each.get("weight", 1)
        ]
        if not answers and self._train_on != "all":
            raise BadRowError("no target, since no message of the assistant is to be trained on")
        return tuple(answers[-1:] if self._train_on == "last" else answers)

    def _check_flag(self, number: int, message: Message) -> None:
        flag = f'message {number + 1} has "{flag_of(message)}"'
        if self._train_on == "all" and not message["weight"]:
            raise BadRowError(
                f"{flag}, which leaves it out of training", "Remove that, or drop --train_on=all."
            )
        if self._train_on != "all" and message["weight"] and message["role"] != "assistant":
            raise BadRowError(
                f"{flag}, which asks to train on a message of the {message['role']}",
                "Remove that, or pass --train_on=all.",
            )

    def _outline(
        self,
        render: Renderer,
        habits: Habits,
        messages: Sequence[Message],
        answers: tuple[int, ...],
    ) -> _Outline | None:
        roles = tuple(each["role"] for each in messages)
        if (roles, answers) not in self._outlines and len(self._outlines) < _MAX_SHAPES:
            blank = [{"role": role, "content": f"Zq7xSlot{n}x"} for n, role in enumerate(roles)]
            self._outlines[roles, answers] = None
            with contextlib.suppress(BadRowError):
                rendered = self._rendered(render, habits, blank, answers)
                self._outlines[roles, answers] = _Outline.of(rendered)
        return self._outlines.get((roles, answers))

    def _with_extras(
        self, render: Renderer, habits: Habits, given: list[Message], answers: tuple[int, ...]
    ) -> tuple[list[Message], Rendered]:
        """Returns the messages in the form that the template takes, and their rendering."""
        messages = list(map(self._fitting.fitted, given))
        if self._train_on != "all" and any(messages[n].get("tool_responses") for n in answers):
            raise BadRowError(
                'an answer holds "tool_responses", which would be trained on',
                'Give each result as a message with the role "tool".',
            )
        try:
            return messages, self._rendered(render, habits, messages, answers)
        except BadRowError:
            # OpenAI's format gives a tool call no content, and many templates need one.
            filled = [{"content": ""} | each for each in messages]
            if (simpler := self._fitting.without_late_texts(filled)) == messages:
                raise
        rendered = self._rendered(render, habits, simpler, answers)
        dropped = ["tool_calls_with_dropped_text"] * sum(map(operator.ne, simpler, filled))
        return simpler, rendered._replace(oddities=(*rendered.oddities, *dropped))

    def _rendered(
        self,
        render: Renderer,
        habits: Habits,
        messages: Sequence[Message],
        answers: tuple[int, ...],
    ) -> Rendered:
        oddities, is_everything = check_kept(render, messages, answers), self._train_on == "all"
        if render.sandbox.has_tag and not is_everything:
            text, spans = tagged(render, messages)
            if len(answers) < sum(each["role"] == "assistant" for each in messages):
                own = list(map(Turns(render, habits, messages, text).span, answers))
                spans = [(a, b) for a, b in spans if any(a < d and c < b for c, d in own)]
        else:
            turns = Turns(render, habits, messages, text := render(messages))
            spans = [(0, len(text))] if is_everything else list(map(turns.span, answers))
        return Rendered(text, spans, tuple(oddities))


def _stopped(rendered: Rendered, token: str | None) -> Rendered:
    """Adds the token at which a model stops to the text, and to its last span."""
    if token is None or not rendered.spans:
        return rendered.noting("answers_with_no_end_token")
    text, (*earlier, (start, _)) = rendered.text + token, rendered.spans
    return rendered._replace(text=text, spans=[*earlier, (start, len(text))]) if token else rendered


def _is_plain(message: Message) -> bool:
    return len(message) == 2 and type(message.get("content")) is str
