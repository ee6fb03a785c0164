"""The gigatoken engine, whose output is checked against `tokenizers`."""

import importlib.metadata
import unicodedata
from typing import Any

import numpy as np
import orjson

from tfshards._base.errors import InputError, OptionError, import_extra
from tfshards._tokenizers.library import LibraryTokenizer

_FIRST_CHECKED_CHARS = 1 << 16
_CHECKED_SHARE = 1 / 512
_MIN_SAMPLE_CHARS = 256
_RELOAD_BYTES = 320_000_000  # gigatoken remembers every word that it has seen, without a limit.
_UNSEEN, _AGREED, _DISPUTED = range(3)
_REMEDY = "Use --engine=tokenizers."


class FastTokenizer:
    """Encodes as `reference` does, and stops the run if a sample shows otherwise.

    The two libraries know different versions of Unicode, so one may take a recent character for a
    letter while the other does not. Samples would miss so rare a case. So each character that is
    newer than Unicode 3.2 is tried in both libraries when it first occurs. If they disagree, any
    text with that character is encoded by `reference`.
    """

    def __init__(self, reference: LibraryTokenizer) -> None:
        self._reference = reference
        self._load()
        self.software = reference.software | {"gigatoken": importlib.metadata.version("gigatoken")}
        self._characters = np.full(0x110000, _UNSEEN, np.uint8)
        self._credit = float(_FIRST_CHECKED_CHARS)
        probe = "".join(map(_in_context, "bé中"))
        self._compare(probe, self._tokenizer.encode(probe))

    def _load(self) -> None:
        gigatoken = import_extra("gigatoken", "fast", "--engine=gigatoken")
        reference = self._reference
        matched = [t for t in reference.added_tokens if reference.match_special or not t["special"]]
        changes = {"added_tokens": matched, "truncation": None, "padding": None}
        self._tokenizer: Any = None  # Free the old tokenizer before loading the new one.
        self._encoded = 0
        try:
            content = orjson.dumps({**reference.description, **changes, "post_processor": None})
            self._tokenizer = gigatoken.Tokenizer.from_json(content)
        except Exception as error:  # The library raises nothing more specific.
            raise OptionError(
                f"gigatoken does not support {reference.name}: {error}. {_REMEDY}"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return FastTokenizer, (self._reference,)

    def encode(self, text: str) -> np.ndarray:
        data = text if text.isascii() else text.encode()  # ASCII is passed on without a copy.
        if isinstance(data, bytes) and self._has_disputed_character(data):
            return self._reference.encode(text)
        if self._encoded > _RELOAD_BYTES:
            self._load()
        self._encoded += len(data)
        ids = self._tokenizer.encode(data)
        self._credit += len(text) * _CHECKED_SHARE
        if self._credit >= _MIN_SAMPLE_CHARS:
            sample = text[: int(self._credit)]
            self._credit -= len(sample)
            self._check(text, sample, ids)
        return ids

    def _check(self, text: str, sample: str, ids: np.ndarray) -> None:
        if len(sample) < len(text):
            # A sample's last ids depend on the text after it, so they are left out. If the rest
            # differs too, the whole text is compared.
            expected = self._reference.encode(sample)[:-16]
            if np.array_equal(ids[: len(expected)], expected):
                return
        self._compare(text, ids)

    def _compare(self, text: str, ids: np.ndarray) -> None:
        expected = self._reference.encode(text)
        if np.array_equal(ids, expected):
            return
        shared = min(len(ids), len(expected))
        place = int(np.append(ids[:shared] != expected[:shared], True).argmax())
        near = self._reference.decode(expected[max(place - 4, 0) : place + 8].tolist())
        raise InputError(
            f"gigatoken and tokenizers disagree about {self._reference.name} near {near!r}: "
            f"{ids[place : place + 4].tolist()} against {expected[place : place + 4].tolist()}. "
            f"{_REMEDY}"
        )

    def _has_disputed_character(self, data: bytes) -> bool:
        raw = np.frombuffer(data, np.uint8)
        points = np.frombuffer(raw[raw > 127].tobytes().decode().encode("utf-32-le"), "<u4")
        for point in set(points[self._characters[points] == _UNSEEN].tolist()):
            self._characters[point] = _AGREED if self._agree_on(chr(point)) else _DISPUTED
        return bool((self._characters[points] == _DISPUTED).any())

    def _agree_on(self, character: str) -> bool:
        if unicodedata.ucd_3_2_0.category(character) != "Cn":
            return True
        probe = _in_context(character)
        return np.array_equal(self._tokenizer.encode(probe), self._reference.encode(probe))


def _in_context(character: str) -> str:
    """Puts a character where being a letter, a digit, a mark or a space changes the ids."""
    return character.join(["a", "'s 1", "1 .", ". ", "\u0301 \n", " x"])
