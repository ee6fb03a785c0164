"""Turns one conversation into ids, with a chat template or as plain text."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfshards._base import log
from tfshards._base.choices import EngineName, TrainOn
from tfshards._base.errors import InputError, OptionError, check_choice
from tfshards._build.settings import Settings
from tfshards._flow.bad_rows import BadRowError
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.conversations import Conversation
from tfshards._sources.records.examples import NO_ROLES
from tfshards._stages.chat import templates
from tfshards._stages.chat.rendering import Rendered, Rendering
from tfshards._stages.text.documents import checked_text
from tfshards._stages.text.encoder import TypedSpecials
from tfshards._storage import storage
from tfshards._tokenizers.fast import choose_engine
from tfshards._tokenizers.files import TokenizerFile
from tfshards._tokenizers.frames import choose_bos, choose_eos, named_eos
from tfshards._tokenizers.library import LibraryTokenizer, UnencodableError
from tfshards._tokenizers.overlap import Overlap

_ADVICE = {
    "tool_calls_with_dropped_text": "The chat template has no place for text before a tool call.",
    "answers_with_dropped_reasoning": "Many templates keep only that of the last answer.",
    "answers_with_no_end_token": "The chat template ends the last answer with no token to stop at.",
    "empty_answers": "Only their end tokens are targets.",
}


class _Frame(NamedTuple):
    """For a model with no chat template: the ids around a prompt and its completion."""

    bos: int | None
    eos: int | None
    is_everything: bool  # Whether the prompt is trained on too.


class ChatEncoder:
    """Encodes conversations. `tfshards.tokenize_chat` describes the arguments.

    Attributes:
        about: What the manifest says of the tokenizer.
        engine: What turns the text into ids.
        max_id: The highest id.
        eos_id: The tokenizer's EOS, even if a template writes it, or None if it names none.
        settings: What decides the ids.
    """

    def __init__(
        self,
        tokenizer: storage.PathLike,
        *,
        chat_template: storage.PathLike | None,
        train_on: str,
        template_vars: str | Mapping[str, Any] | None,
        date: str,
        bos: str | None,
        eos: str | None,
        engine: EngineName,
    ) -> None:
        check_choice("train_on", train_on, TrainOn)
        variables, day = templates.parsed_variables(template_vars), templates.parsed_date(date)
        reference = (file := TokenizerFile.find(tokenizer)).as_transformers_runs_it().load()
        if not isinstance(reference, LibraryTokenizer):
            raise OptionError(
                f"{file.name} is a SentencePiece model, which cannot read a chat template's "
                "special tokens. Give the model's tokenizer.json."
            )
        lasting: dict[str, Any] = {"tokenizer_sha256": file.sha256, "train_on": train_on}
        ends: dict[str, Any] = {"bos_id": None, "eos_id": None}
        corrections = ["the tokenizer's spaces"] if file.keeps_own_spaces() else []
        self._form: Rendering | _Frame
        if sources := templates.find_sources(chat_template, file):
            if (bos, eos) != ("auto", "auto"):
                raise OptionError(
                    "A chat template writes its own BOS and EOS. Drop --bos and --eos."
                )
            name = os.fspath(chat_template or f"The chat template of {file.name}")
            variables = templates.special_tokens(file, reference, sources) | variables
            template = templates.Template(sources, name, day, variables)
            self._form = Rendering(template, train_on)
            corrections += self._form.corrections()
            lasting |= {"chat_template_sha256": template.sha256, "date": day.isoformat()}
            lasting |= {"template_vars": variables or None}
        else:
            if chat_template is None:
                log.info(f"{file.name} has no chat template, so prompts are taken as plain text.")
            ends["bos_id"] = choose_bos(bos, file, reference)
            ends["eos_id"] = choose_eos(eos, file, reference)
            self._form = _Frame(ends["bos_id"], ends["eos_id"], train_on == "all")
            lasting |= {"chat_template_sha256": None}
        # The digests do not show these, which depend on `config.json` and on the release.
        lasting |= {"corrections": ", ".join(corrections) or None}
        self.about, self.max_id = file.describe() | ends, reference.max_id
        self.eos_id = named_eos(file, reference) if sources else ends["eos_id"]
        self.engine = choose_engine(engine, reference)
        self._overlap, self._typed = Overlap(reference), TypedSpecials(reference)
        # `transformers` would escape these inside a message, so its ids would differ from ours.
        sanitizes = file.settings.get("sanitize_control_tokens")
        self._refused = reference.special_tokens() if sanitizes else []
        self.settings = Settings(
            lasting=lasting | ends, software=reference.software, files=file.kept
        )

    def prompt(self, conversation: Conversation, skipped: Skipped) -> np.ndarray:
        """Returns the ids from which a model would go on to answer."""
        form = self._form
        if isinstance(form, Rendering):
            return self._ids(conversation, form.prompt(conversation), skipped)
        ids = self._ids(conversation, _plain(conversation, form), skipped)
        return _framed(ids, np.zeros(len(ids), bool), form._replace(eos=None))[0]

    def masked(self, conversation: Conversation, skipped: Skipped) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the loss mask."""
        form = self._form
        if isinstance(form, Rendering) and conversation.layout == NO_ROLES:
            raise InputError(
                "The pair is plain text with no separate prompt, so a chat template has no roles "
                'to go by. Pass --chat_template=none, or give the rows a "prompt".'
            )
        rendered = _plain(conversation, form) if isinstance(form, _Frame) else form(conversation)
        ids = self._ids(conversation, rendered, skipped)
        mask = np.zeros(len(ids), bool)
        for targets in self._overlap.tokens(rendered.text, ids, rendered.spans):
            mask[targets] = True
        if isinstance(form, _Frame):
            ids, mask = _framed(ids, mask, form)
        if not mask[1:].any():  # Nothing predicts a document's first token.
            raise BadRowError("no target, since nothing that the assistant says has a token")
        messages = conversation.messages[conversation.first_answer :]
        answers = (each for each in messages if each["role"] == "assistant")
        empty = sum(not (each.get("content") or each.get("tool_calls")) for each in answers)
        skipped.note("empty_answers", empty, _ADVICE["empty_answers"])
        return ids, mask

    def _ids(self, conversation: Conversation, rendered: Rendered, skipped: Skipped) -> np.ndarray:
        said = str(conversation.messages)
        if token := next(filter(said.__contains__, self._refused), None):
            raise BadRowError(f"a message holds {token}, which this tokenizer allows in none")
        try:
            ids = self.engine.encode(checked_text(rendered.text, "it"))
        except UnencodableError as error:
            raise BadRowError(str(error).rstrip(".")) from None
        for reason in rendered.oddities:
            skipped.note(reason, 1, _ADVICE[reason])
        self._typed.note_text(said, skipped)
        return ids


def _plain(conversation: Conversation, frame: _Frame) -> Rendered:
    if conversation.plain is None or "tools" in conversation.variables:
        raise InputError(
            "A conversation with roles or tools needs a chat template, and there is none. Choose a "
            "tokenizer that has one, or pass --chat_template=FILE."
        )
    prompt, completion = conversation.plain
    text = prompt + completion
    return Rendered(text, [(0 if frame.is_everything else len(prompt), len(text))])


def _framed(ids: np.ndarray, mask: np.ndarray, frame: _Frame) -> tuple[np.ndarray, np.ndarray]:
    """Adds BOS and EOS to the ids and the mask, unless the text has its own."""
    if frame.bos is not None and ids[:1].tolist() != [frame.bos]:
        ids, mask = np.insert(ids, 0, frame.bos), np.insert(mask, 0, frame.is_everything)
    if frame.eos is not None and not (mask[-1:].any() and ids[-1] == frame.eos):
        ids, mask = np.insert(ids, len(ids), frame.eos), np.append(mask, True)
    return ids, mask
