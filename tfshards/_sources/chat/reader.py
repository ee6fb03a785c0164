"""Reads files of conversations as tokens with a loss mask."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfshards._base.errors import InputError, check_choice
from tfshards._format.columns import splits_of
from tfshards._format.marks import TARGETS_KEY
from tfshards._format.origins import root_of
from tfshards._format.sides import Sides
from tfshards._inputs import kinds
from tfshards._inputs.skipped import Skipped
from tfshards._sources.chat import layouts
from tfshards._sources.chat.layouts import Conversation
from tfshards._sources.chat.rendering import Rendered, Rendering
from tfshards._sources.holdout import ALL, Holdout, field_keys, key_of
from tfshards._sources.records import readers
from tfshards._sources.records.batches import Batch, End
from tfshards._sources.records.documents import DocumentOptions, checked_text, kept_fields
from tfshards._sources.records.options import BadRowError, Reading
from tfshards._sources.records.streams import KnownFile, Span, Stream, content_of
from tfshards._sources.records.tasks import Splitter, total_size
from tfshards._sources.source import Source, Tokens
from tfshards._sources.text.encoder import TypedSpecials
from tfshards._tokenizers.library import LibraryTokenizer, UnencodableError
from tfshards._tokenizers.overlap import Overlap

FORMATS = (*kinds.TABLES, "tfrecord")
_ADVICE = {
    "conversations_with_dropped_tools": "The chat template does not write the list of tools.",
    "dropped_messages": "The chat template leaves out their text.",
    "answers_with_dropped_reasoning": "Many templates keep only that of the last answer.",
    "answers_with_no_end_token": "The chat template ends the last answer with no token to stop at.",
    "empty_answers": "Only their end tokens are targets.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions(DocumentOptions):
    """The options for reading chats. `tfshards.tokenize_chat` describes the attributes."""

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, ("auto", *kinds.TABLES))
        super().__post_init__()

    def wants(self, column: str) -> bool:
        return column.lower() in layouts.KEYS or column in self.keep or self.holdout.reads(column)

    def check_columns(self, name: str, types: dict[str, str]) -> None:
        if not layouts.has_layout(types):
            try:
                layouts.conversation_of(types)
            except BadRowError as error:
                raise InputError(f"{name}: {error}") from None


class Frame(NamedTuple):
    """For a model with no chat template: the ids around a prompt and its completion."""

    bos: int | None
    eos: int | None
    is_everything: bool  # Whether the prompt is trained on too.


class _Records(NamedTuple):
    """A batch from the file `name`. `is_midway` says that its lines count from mid-file."""

    name: str
    batch: Batch
    is_midway: bool


class ChatReader:
    """Turns files of conversations into a source of tokens.

    `is_guarded` says that `transformers` would escape a special token inside a message. Such a
    message is then refused, since its ids here would differ.
    """

    def __init__(
        self,
        options: ChatOptions,
        tokenizer: LibraryTokenizer,
        form: Rendering | Frame,
        *,
        is_guarded: bool,
    ) -> None:
        self._options, self._tokenizer, self._form = options, tokenizer, form
        self._overlap, self._typed = Overlap(tokenizer), TypedSpecials(tokenizer)
        self._refused = tokenizer.special_tokens() if is_guarded else []

    @property
    def splitter(self) -> Splitter[_Records]:
        return Splitter(self._options, self._read_span, _size_of)

    def source(
        self, files: Sequence[KnownFile], skipped: Skipped, *, driver_reads: bool
    ) -> Source[Tokens]:
        return Source(
            self.splitter.tasks(files, driver_reads=driver_reads),
            self._tokens,
            total_size(files),
            skipped=skipped,
            origins_root=root_of(known.file.name for known in files),
            span_keys=(TARGETS_KEY,),
        )

    def _read_span(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[_Records]:
        reading, options = Reading(span.known.file.name, self._options, skipped), self._options
        if span.known.kind:
            batches = readers.read_span(raw, span, reading)
        else:
            pipe = Stream(raw)
            kind = kinds.identify(
                reading.name, pipe.start, options.text_encoding, given=options.input_format
            )
            if kind.format not in FORMATS:
                raise InputError(f"{reading.name} holds no records. Pass --input_format=jsonl.")
            batches = readers.read_stream(
                content_of(pipe, reading.name, kind), kind.format, reading
            )
        is_midway = bool(span.start) and span.known.format != "parquet"
        return (_Records(reading.name, batch, is_midway) for batch in batches)

    def _tokens(self, work: Any, skipped: Skipped) -> Iterator[Tokens]:
        for name, batch, is_midway in self.splitter.items(work, skipped):
            reading, sign = Reading(name, self._options, skipped), -1 if is_midway else 1
            ids, masks, is_kept = [np.zeros(0, np.uint32)], [np.zeros(0, bool)], []
            holdout = self._options.holdout
            keys = field_keys(batch, holdout.fields, reading)
            for index, record in enumerate(() if isinstance(batch, End) else batch.records()):
                try:
                    conversation, found = layouts.conversation_of(record), None
                    if not holdout or all(
                        holdout.wanted(
                            [keys[index] if keys else _key(conversation, holdout)],
                            skipped,
                            "document",
                        )
                    ):
                        found = self._encoded(conversation, skipped)
                except BadRowError as error:
                    reading.reject(error, batch.place(index))
                    found = None
                is_kept.append(found is not None)
                if found:
                    ids.append(found[0])
                    masks.append(found[1])
            rows = sign * np.asarray(batch.numbers, np.int64)
            yield Tokens(
                np.concatenate(ids),
                splits_of(list(map(len, ids)))[1:-1],
                Sides.of(name, rows, kept_fields(batch, reading)).only(is_kept),
                sign * (batch.lines + 1) if isinstance(batch, End) else 0,
                np.concatenate(masks).view(np.uint8),
            )

    def _encoded(
        self, conversation: Conversation, skipped: Skipped
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the mask."""
        messages, form = conversation.messages, self._form
        for token in filter(str(messages).__contains__, self._refused) if self._refused else ():
            raise BadRowError(f"a message holds {token}, which this tokenizer allows in none")
        rendered = _plain(conversation, form) if isinstance(form, Frame) else form(conversation)
        try:
            ids = self._tokenizer.encode(checked_text(rendered.text, "it"))
        except UnencodableError as error:
            raise BadRowError(str(error).rstrip(".")) from None
        mask = np.zeros(len(ids), bool)
        for targets in self._overlap.tokens(rendered.text, ids, rendered.spans):
            mask[targets] = True
        if isinstance(form, Frame):
            ids, mask = _framed(ids, mask, form)
        if not mask[1:].any():  # Nothing predicts a document's first token.
            raise BadRowError("no target, since nothing that the assistant says has a token")
        answers = (each for each in messages if each["role"] == "assistant")
        empty = sum(not (each.get("content") or each.get("tool_calls")) for each in answers)
        for reason in (*rendered.oddities, *["empty_answers"] * empty):
            skipped.note(reason, 1, _ADVICE[reason])
        self._typed.note_text(str(messages), skipped)
        skipped.layouts[conversation.layout] += 1
        skipped.lengths[str(len(ids))] += 1
        return ids, mask


def _key(conversation: Conversation, holdout: Holdout) -> bytes:
    """Returns the key of a conversation: by default, what the user says before the first answer."""
    messages = conversation.messages
    opening = itertools.dropwhile(lambda each: each["role"] != "user", messages)
    question = itertools.takewhile(lambda each: each["role"] != "assistant", opening)
    asked = [each for each in question if each["role"] == "user"]
    said = (_said(each) for each in (messages if holdout.key == ALL or not asked else asked))
    return key_of(list(said))


def _said(message: layouts.Message) -> Any:
    content = message.get("content")
    if isinstance(content, list):
        content = [each.get("text", each) if isinstance(each, dict) else each for each in content]
    return content, message.get("tool_calls")


def _size_of(records: _Records) -> int:
    return records.batch.size


def _plain(conversation: Conversation, frame: Frame) -> Rendered:
    if conversation.plain is None:
        raise InputError(
            "A conversation with roles needs a chat template, and there is none. Choose a "
            "tokenizer that has one, or pass --chat_template=FILE."
        )
    prompt, completion = conversation.plain
    text = prompt + completion
    return Rendered(text, [(0 if frame.is_everything else len(prompt), len(text))])


def _framed(ids: np.ndarray, mask: np.ndarray, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Adds BOS and EOS to the ids and the mask, unless the text has its own."""
    if frame.bos is not None and ids[:1].tolist() != [frame.bos]:
        ids, mask = np.insert(ids, 0, frame.bos), np.insert(mask, 0, frame.is_everything)
    if frame.eos is not None and not (mask[-1:].any() and ids[-1] == frame.eos):
        ids, mask = np.insert(ids, len(ids), frame.eos), np.append(mask, True)
    return ids, mask
