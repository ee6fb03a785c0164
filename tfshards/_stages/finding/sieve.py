"""A quick test on ids, which rules out most documents whose text lacks a string.

Apart from white space, the usual decoders give each id's own text, end to end. The exception is a
character that is split over several ids, each of which decodes to U+FFFD on its own.
"""

import itertools
import string
from typing import Any

import numpy as np

from tfshards._tokenizers.files import Tokenizer
from tfshards._tokenizers.library import LibraryTokenizer

_CHARACTERS = 32  # Only this much of the string is looked for.
_MAX_IDS = 128  # Whatever still may match after this many ids is passed.
_UNKNOWN, _SPLIT, _MATCH = 255, 254, 253
_BROKEN = "\ufffd"


class Sieve:
    """Follows the string from each id at which it may begin.

    A **state** is how many of its characters the text ends with. The table of each state and id's
    next state is filled in as they occur.
    """

    def __init__(self, needle: str, ignore_case: bool, tokenizer: Tokenizer) -> None:
        self._fold, self._tokenizer = str.casefold if ignore_case else str, tokenizer
        self._needle = _bare(self._fold(needle))[:_CHARACTERS]
        self._characters = {*self._fold(needle), _BROKEN} - {*string.whitespace}
        self._table = np.full((len(self._needle), tokenizer.max_id + 1), _UNKNOWN, np.uint8)
        # A first id may be decoded otherwise than a later one, so each is decoded after a word.
        self._word = tokenizer.token_to_id("a") or 0
        description = tokenizer.description if isinstance(tokenizer, LibraryTokenizer) else {}
        self._is_usable = (
            tokenizer.decode([self._word]) == "a"
            and self._needle != ""
            and _BROKEN not in needle
            and _is_plain(description.get("decoder"), needle)
        )

    def candidates(self, ids: np.ndarray, bounds: np.ndarray) -> list[int]:
        """Returns the indexes of the documents between some bounds that may hold the string."""
        if not self._is_usable:
            return list(range(len(bounds) - 1))
        ids, bounds = ids[bounds[0] : bounds[-1]], bounds - bounds[0]
        states = self._table[0].take(ids)
        places = np.flatnonzero(states > 0)
        states = self._next(np.zeros(len(places), np.int64), ids[places])
        split = places[states == _SPLIT]
        passed = [split[self._may_matter(ids[split], np.searchsorted(split, bounds))]]
        for ahead in range(1, _MAX_IDS):
            passed.append(places[states == _MATCH])
            going = np.flatnonzero((states > 0) & (states < _MATCH) & (places + ahead < len(ids)))
            if not len(places := places[going]):
                break
            states = self._next(states[going].astype(np.int64), ids[places + ahead])
        found = np.searchsorted(bounds, np.concatenate([*passed, places]), "right") - 1
        return np.flatnonzero(np.bincount(found)).tolist()

    def _may_matter(self, ids: np.ndarray, bounds: np.ndarray) -> list[int]:
        """Returns the start of each document's split ids, if they share a character with it."""
        listed = ids.tolist()
        return [
            start
            for start, stop in itertools.pairwise(np.unique(bounds).tolist())
            if not self._characters.isdisjoint(self._text(listed[start:stop]))
        ]

    def _next(self, states: np.ndarray, ids: np.ndarray) -> np.ndarray:
        table, width = self._table.reshape(-1), self._table.shape[1]
        cells = states * width + ids
        unknown = np.unique(cells[table[cells] == _UNKNOWN])
        table[unknown] = [self._after(*divmod(cell, width)) for cell in unknown.tolist()]
        return table[cells]

    def _after(self, state: int, token: int) -> int:
        needle, own = self._needle, _bare(self._text([token]))
        if _BROKEN in own:
            return _SPLIT
        if needle in (text := needle[:state] + own):
            return _MATCH
        # A match that begins within this id is followed from there.
        start, stop = text.find(needle[0]), state or len(text)
        while 0 <= start < stop and not needle.startswith(text[start:]):
            start = text.find(needle[0], start + 1)
        return len(text) - start if 0 <= start < stop else 0

    def _text(self, ids: list[int]) -> str:
        return self._fold(self._tokenizer.decode([self._word, *ids])[1:])


def _bare(text: str) -> str:
    return "".join(text.split())


def _is_plain(decoder: dict[str, Any] | None, needle: str) -> bool:
    """Whether, for this string, a decoder is one of the usual ones."""
    match decoder:
        case None | {"type": "ByteLevel" | "Metaspace" | "ByteFallback" | "Fuse"}:
            return True
        case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}:
            return True
        case {"type": "Strip", "content": " "}:
            return True
        case {"type": "WordPiece", "prefix": "##"}:
            return "#" not in needle  # A first id keeps its prefix.
        case {"type": "Sequence", "decoders": decoders}:
            return all(_is_plain(each, needle) for each in decoders)
    return False
