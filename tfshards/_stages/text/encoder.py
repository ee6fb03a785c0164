"""Encodes documents and pieces of documents, and adds BOS and EOS."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from tfshards._flow.batch import Batch
from tfshards._flow.tokens import Tokens
from tfshards._format.columns import Ragged, splits_of
from tfshards._inputs.skipped import Skipped
from tfshards._stages.text.cuts import Engine, Piece, encode_piece
from tfshards._stages.text.documents import TEXT
from tfshards._tokenizers.files import Tokenizer
from tfshards._tokenizers.library import LibraryTokenizer, UnencodableError

_PROBES = ["a", " b ", "c d", "\n", "'s", "  1", "é.\n\n", " ", "中", "e"]
_TYPED = "special_tokens_in_the_text"
_TYPED_ADVICE = "Each became its id. Only `tokenize --special_tokens=text` keeps them as text."


class Joiner(NamedTuple):
    """A special token that keeps the texts on its two sides from affecting each other.

    With it, many short documents are encoded in one call, which is several times faster.
    """

    text: str
    token_id: int

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "Joiner | None":
        if not (isinstance(tokenizer, LibraryTokenizer) and tokenizer.match_special):
            return None
        for token in tokenizer.added_tokens[:16]:
            token_id = tokenizer.token_to_id(token["content"])
            if token_id is not None and _always_matches(token, tokenizer):
                joiner = cls(token["content"], token_id)
                return joiner if joiner._separates(tokenizer) else None
        return None

    def _separates(self, tokenizer: LibraryTokenizer) -> bool:
        """Whether texts that are joined by this token get the same ids as each does alone.

        They do not if, for example, only the very first word of a text gets a prefix.
        """
        try:
            alone = [[*tokenizer.encode(text).tolist(), self.token_id] for text in _PROBES]
            joined = tokenizer.encode(self.text.join([*_PROBES, ""])).tolist()
        except UnencodableError:
            return False
        return joined == [token_id for ids in alone for token_id in ids]


def _always_matches(token: dict[str, Any], tokenizer: LibraryTokenizer) -> bool:
    """Whether an added token matches itself and no more, whatever text surrounds it."""
    text = token["content"]
    others = [other["content"] for other in tokenizer.added_tokens]
    return not (
        text[:1] + text[-1:] not in ("<>", "[]")
        or any(map(token.get, ("lstrip", "rstrip", "single_word")))
        or (token.get("normalized") and tokenizer.description.get("normalizer"))
        or any(text[0] in other[1:] or other[:-1].startswith(text) for other in others)
    )


class TypedSpecials:
    """Counts the special tokens that were typed in a text, and so became their ids.

    The token for unknown text is left out, since ordinary text gets it too.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        ids = {}
        if isinstance(tokenizer, LibraryTokenizer) and tokenizer.match_special:
            model = tokenizer.description["model"]
            for token in tokenizer.special_tokens():
                token_id = tokenizer.token_to_id(token) or 0
                if token != model.get("unk_token") and token_id != model.get("unk_id"):
                    ids[token] = token_id
        self._pattern = re.compile("|".join(map(re.escape, ids)) or "(?!)")
        self._ids = sorted(ids.values())
        # Two comparisons with the widest run of ordinary ids rule out nearly every token.
        edges = [-1, *self._ids, tokenizer.max_id + 1]
        low, high = max(itertools.pairwise(edges), key=lambda pair: pair[1] - pair[0])
        self._ordinary = range(low + 1, high)

    def note_ids(self, ids: np.ndarray, skipped: Skipped, gaps: Any = slice(0)) -> None:
        """Counts them among the ids of some text. The slots at `gaps` hold none of its ids."""
        is_suspect = (ids < self._ordinary.start) | (ids >= self._ordinary.stop)
        is_suspect[gaps] = False
        if is_suspect.any():
            skipped.note(_TYPED, int(np.isin(ids[is_suspect], self._ids).sum()), _TYPED_ADVICE)

    def note_text(self, text: str, skipped: Skipped) -> None:
        """Counts them in a text, for ids among which a chat template has put its own."""
        skipped.note(_TYPED, len(self._pattern.findall(text)), _TYPED_ADVICE)


class Encoder(NamedTuple):
    """Encodes texts, and puts the ids `before` and `after`, such as BOS and EOS, around each."""

    engine: Engine
    joiner: Joiner | None
    before: list[int]
    after: list[int]
    typed: TypedSpecials

    def texts(self, texts: list[str], skipped: Skipped) -> Ragged:
        ids, ends = _with_gaps(texts, self.engine, self.joiner)
        self.typed.note_ids(ids, skipped, ends)
        lengths = np.diff(ends, prepend=-1) - 1
        if self.after:
            ids[ends] = self.after[-1]
            ids = _inserted(ids, ends, self.after[:-1])
        else:
            ids = np.delete(ids, ends)
        ids = _inserted(ids, splits_of(lengths + len(self.after))[:-1], self.before)
        return Ragged(ids, splits_of(lengths + len(self.before + self.after)))

    def documents(self, batch: Batch, skipped: Skipped) -> Batch[Tokens]:
        """Encodes whole documents, none of them empty, or one piece of a long document."""
        if isinstance((texts := batch.columns[TEXT])[0], Piece):
            return Batch(self._piece(texts[0], skipped), batch.origins)
        ids, splits = self.texts(texts, skipped)
        # With neither BOS nor EOS, a document of nothing but dropped characters has no ids.
        has_ids = np.diff(splits) > 0
        skipped.add("empty_documents", len(texts) - int(has_ids.sum()))
        return Batch(Tokens(ids, splits[:-1][has_ids]), batch.origins.only(has_ids))

    def _piece(self, piece: Piece, skipped: Skipped) -> Tokens:
        ids = encode_piece(piece, self.engine)
        self.typed.note_ids(ids, skipped)
        ids = _inserted(ids, [0], [] if piece.before else self.before)
        ids = _inserted(ids, [len(ids)], [] if piece.after else self.after)
        return Tokens(ids, np.zeros(0 if piece.before else 1, np.int64))


def _inserted(ids: np.ndarray, places: Any, added: list[int]) -> np.ndarray:
    """Inserts all of `added` at each place."""
    if not added:
        return ids
    return np.insert(ids, np.repeat(places, len(added)), np.tile(added, len(places)))


def _with_gaps(
    texts: list[str], engine: Engine, joiner: Joiner | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the texts' ids with a spare slot after each text, and the slots' indexes."""
    if joiner and len(texts) > 1:
        ids = engine.encode(joiner.text.join([*texts, ""]))
        ends = np.flatnonzero(ids == joiner.token_id)
        if len(ends) == len(texts):  # Otherwise a text holds the joiner itself.
            return np.require(ids, requirements="W"), ends
    each = list(map(engine.encode, texts))
    parts = [np.zeros(1, each[0].dtype)] * (2 * len(each))
    parts[::2] = each
    return np.concatenate(parts), splits_of([len(ids) + 1 for ids in each])[1:] - 1
