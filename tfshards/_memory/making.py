"""Makes passages from text, and checks datasets of passages."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError, check_int
from tfshards._base.words import counted
from tfshards._format.schema import Schema
from tfshards._format.selection import Selection, opened
from tfshards._storage import storage
from tfshards._tokenizers.files import TokenizerFile
from tfshards._tokenizers.frames import frame_of
from tfshards._tokenizers.library import LibraryTokenizer
from tfshards._tokenizers.overlap import Overlap

FEATURES = (
    "text_ids",
    "text_mask",
    "dense_span_starts",
    "dense_span_ends",
    "dense_mention_mask",
    "dense_mention_ids",
)
Ids = list[int]
Mention = tuple[int, int, int | None]  # Where it starts and stops, and its entity if it is linked.


def make_passages(
    documents: Iterable[tuple[str, Iterable[Mention]]], *, tokenizer: storage.PathLike, length: int
) -> Iterator[dict[str, np.ndarray]]:
    """Turns texts and the places of their mentions into passages, which `tfshards.write` takes.

    A text that is too long for one passage gives several, and no mention is cut in two.

    Args:
        documents: Pairs of a text and its mentions. A mention is `(start, stop, entity)`, where
            `text[start:stop]` is the mention. `entity` is a number, or None if it is not linked.
        tokenizer: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        length: The number of tokens in a passage, including those that the tokenizer adds, such as
            `[CLS]`.
    """
    if not isinstance(engine := TokenizerFile.find(tokenizer).load(), LibraryTokenizer):
        raise OptionError(f"tokenizer must be a tokenizer.json, and {tokenizer} is none.")
    before, after = frame_of(engine)
    length = check_int("length", length, len(before + after) + 1)
    return _passages(documents, engine, length, before, after)


def _passages(
    documents: Iterable[Any], tokenizer: LibraryTokenizer, length: int, before: Ids, after: Ids
) -> Iterator[dict[str, np.ndarray]]:
    overlap, room = Overlap(tokenizer), length - len(before + after)
    padding = tokenizer.token_to_id("[PAD]") or tokenizer.token_to_id("<pad>") or 0
    for number, document in enumerate(documents):
        try:
            text, mentions = _checked(document)
            ids = tokenizer.encode(text)
            places = overlap.tokens(text, ids, [mention[:2] for mention in mentions])
            dense = _dense(text, ids, mentions, places, room)
        except InputError as error:
            raise InputError(f"Document {number:,}: {error}") from None
        # A passage may be cut anywhere but inside a mention.
        cuts = np.flatnonzero(np.append(0, np.cumsum(dense[2] - dense[3])) == 0)
        start = 0
        while start < len(ids):
            stop = int(cuts[np.searchsorted(cuts, start + room, "right") - 1])
            passage, end = np.zeros((len(FEATURES), length), np.int64), len(before) + stop - start
            passage[:, len(before) : end] = dense[:, start:stop]
            passage[0, : len(before)], passage[0, end:] = before, padding
            passage[0, end : end + len(after)], passage[1, : end + len(after)] = after, 1
            yield dict(zip(FEATURES, passage, strict=True))
            start = stop


def _checked(document: Any) -> tuple[str, list[Mention]]:
    if not (isinstance(document, Sequence) and len(document) == 2 and isinstance(document[0], str)):
        raise InputError(f"it must be a text and its mentions; got {document!r:.80}.")
    text, given = document
    if not isinstance(given, Iterable):
        raise InputError(f"its mentions must be a list, which may be empty; got {given!r:.80}.")
    mentions = list(given)
    for each in mentions:
        is_triple = isinstance(each, Sequence | np.ndarray) and len(each) == 3
        numbers = [*each[:2], 0 if each[2] is None else each[2]] if is_triple else [None]
        are_whole = all(isinstance(n, Integral) and abs(int(n)) < 2**63 for n in numbers)
        if not (are_whole and 0 <= each[0] < each[1] <= len(text)):
            raise InputError(
                f"a mention must be (start, stop, entity), within the text's {len(text):,} "
                f"characters; got {each!r:.80}."
            )
    return text, sorted(map(tuple, mentions), key=lambda mention: mention[:2])


def _dense(
    text: str, ids: np.ndarray, mentions: list[Mention], places: list[slice], room: int
) -> np.ndarray:
    """Returns the features of a whole text, as `[features, tokens]`."""
    dense, end = np.zeros((len(FEATURES), len(ids)), np.int64), 0
    dense[0], dense[1] = ids, 1
    for (start, stop, entity), tokens in zip(mentions, places, strict=True):
        mention = f"the mention {text[start:stop]!r:.80} at {start:,}"
        if not 0 < (size := tokens.stop - tokens.start) <= room:
            raise InputError(f"{mention} has {size:,} tokens, and {room:,} would fit.")
        if tokens.start < end:
            raise InputError(f"{mention} shares a token with the one before.")
        dense[2, tokens.start] = dense[3, tokens.stop - 1] = 1
        dense[4, tokens], dense[5, tokens], end = entity is not None, entity or 0, tokens.stop
    return dense


def check_passages(dataset: storage.PathLike | Selection) -> str:
    """Checks that the features of every passage agree with each other.

    Args:
        dataset: A dataset of passages, or a selection of one.

    Returns:
        A line that counts the passages, their mentions and the linked ones.

    Raises:
        InputError: If any passage has a fault. The message names each kind of fault, how many
            passages have it, and the first such passage.
    """
    data, counts, firsts = opened(dataset), collections.Counter[str](), dict[str, int]()
    passages = mentions = linked = 0
    for batch in data.rows(0, data.num_rows, passage_fields(data.path, data.manifest.schema)):
        for fault, places in _faults(batch).items():
            if len(rows := np.flatnonzero(places.any(1))):
                counts[fault] += len(rows)
                firsts.setdefault(fault, int(data.numbers_at(passages + rows)[0]))
        starts = np.not_equal(batch["dense_span_starts"], 0)
        passages += len(starts)
        mentions += int(starts.sum())
        linked += int((starts & (batch["dense_mention_mask"] != 0)).sum())
    if counts:
        problems = " ".join(
            f"In {counted(count, 'passage')}, {fault}; the first is number {firsts[fault]:,}."
            for fault, count in counts.items()
        )
        raise InputError(f"{data.path}: {problems} Mend those passages, or leave them out.")
    return f"{counted(passages, 'passage')} with {counted(mentions, 'mention')}, {linked:,} linked."


def passage_fields(name: str, schema: Schema) -> Schema:
    if missing := [feature for feature in FEATURES if feature not in schema]:
        raise OptionError(
            f'{name} holds no passages: it has no "{missing[0]}" (found: {", ".join(schema)}).'
        )
    for feature in FEATURES:
        shape = schema[feature].shape
        if len(shape) != 1 or shape != schema[FEATURES[0]].shape or -1 in shape:
            raise OptionError(
                f'{name}: "{feature}" is {schema[feature]}, and all the features of a passage need '
                "one fixed length."
            )
    return {feature: schema[feature] for feature in FEATURES}


def _faults(batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns which tokens of a batch of passages have each kind of fault."""
    is_real, starts, ends, is_linked = (batch[name] != 0 for name in FEATURES[1:5])
    entities = batch["dense_mention_ids"]
    still_open = np.cumsum(starts.astype(int) - ends, 1)
    inside = still_open + ends > 0
    # The collaters look only at a mention's first token, so its other tokens may have 0.
    firsts = np.maximum.accumulate(starts * np.arange(starts.shape[1]), 1)
    own_link, own_entity = (np.take_along_axis(a, firsts, 1) for a in (is_linked, entities))
    is_unpaired = (still_open < 0) | (still_open[:, -1:] != 0)
    is_linked_late = is_linked & inside & ~own_link
    has_other_entity = (entities != 0) & inside & (entities != own_entity)
    return {
        "dense_span_starts and dense_span_ends do not pair up": is_unpaired,
        "mentions overlap": still_open + ends > 1,
        "a mention lies in the padding": inside & ~is_real,
        "dense_mention_mask is set outside every mention": is_linked & ~inside,
        "dense_mention_mask is set in a mention but not on its first token": is_linked_late,
        "dense_mention_ids is set outside every mention": (entities > 0) & ~inside,
        "dense_mention_ids differs from that of the mention's first token": has_other_entity,
        "a mention has an entity but no dense_mention_mask": starts & (entities > 0) & ~is_linked,
    }
