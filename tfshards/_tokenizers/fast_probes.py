"""Tries whether gigatoken and `tokenizers` divide a text into the same words."""

import itertools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from tfshards._tokenizers.fast_rules import LETTER_OF_BYTE, UnsupportedError, steps_of
from tfshards._tokenizers.library import LibraryTokenizer

_ASCII = "aAs'1./ \t\r\n"
# Between these, it shows whether a character is a letter of some case, a digit, a mark or a space.
_NEIGHBOURS = ["a", "a 1", "1 .", ". ", "  x'", "'s ", "Aa\u0345", "\u0334\n", "\n"]
# Newer versions of NFC join more pairs of characters, all of them in these rare scripts.
_RARE_SCRIPTS = slice(0x10000, 0x1D000)
_AGREED, _UNSEEN, _DISPUTED = range(3)


class Probes:
    """Runs a byte-level tokenizer's normalizer and pre-tokenizer in both libraries.

    A real vocabulary hides most differences, until a rare text shows one. So the probes have their
    own, which merges any two neighbours unless a word ends between them.

    The libraries also know different versions of Unicode, so one may take a character for a letter
    while the other does not. Each character is therefore tried when it first occurs.
    """

    def __init__(self, description: dict[str, Any], load: Callable[[bytes], Any]) -> None:
        parts = {"version": "1.0", "added_tokens": [], "model": _revealing_model()}
        content = orjson.dumps(description | parts)
        self._fast, self._reference = load(content), LibraryTokenizer(content, "A probe")
        self._characters = np.full(0x110000, _UNSEEN, np.uint8)
        if steps_of(description, "normalizer"):
            self._characters[_RARE_SCRIPTS] = _DISPUTED
        alphabet = _ASCII + "é中"
        pairs = map("".join, itertools.product(alphabet, repeat=2))
        triples = "".join(map("".join, itertools.product(alphabet, repeat=3)))
        if not all(map(self._agree, [*pairs, triples, *(each * 8 for each in alphabet)])):
            raise UnsupportedError("gigatoken divides text into other words")

    def has_disputed_character(self, data: bytes) -> bool:
        raw = np.frombuffer(data, np.uint8)
        points = np.frombuffer(raw[raw > 127].tobytes().decode().encode("utf-32-le"), "<u4")
        states = self._characters.take(points)
        if not states.any():
            return False
        for point in np.unique(points[states == _UNSEEN]).tolist():
            self._characters[point] = _AGREED if self._agree_on(chr(point)) else _DISPUTED
        return bool(self._characters.take(points).any())

    def _agree_on(self, character: str) -> bool:
        # Most characters are old letters without case, as in Chinese, and every version agrees.
        if unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) == "Lo":
            return True
        return self._agree(character.join(_NEIGHBOURS))

    def _agree(self, text: str) -> bool:
        return np.array_equal(self._fast.encode(text), self._reference.encode(text))


def _revealing_model() -> dict[str, Any]:
    plain, firsts, lasts = _ASCII.encode(), range(0xC2, 0xF5), range(0x80, 0xC0)
    sides = [(plain, firsts), (lasts, plain), (plain, plain)]
    pairs = (pair for left, right in sides for pair in itertools.product(left, right))
    merges = [(LETTER_OF_BYTE[left], LETTER_OF_BYTE[right]) for left, right in pairs]
    tokens = [*LETTER_OF_BYTE.values(), *map("".join, merges)]
    return {"type": "BPE", "vocab": {each: n for n, each in enumerate(tokens)}, "merges": merges}
