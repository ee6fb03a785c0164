"""Works out from a `tokenizer.json` where a document may be cut, and with how much context.

A cut is confirmed by encoding a window of text around it. That proves nothing about a rule of the
tokenizer that looks further than the window, so the places where such a rule could apply are never
tried.
"""

import enum
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

MIN_WINDOW = 256
_SHORT_REPEAT = 32
_SPACE_SPLITTERS = {"Whitespace", "WhitespaceSplit", "BertPreTokenizer", "Metaspace", "ByteLevel"}

_REGEX_ITEM = re.compile(
    r"""(?P<repeat>[*+]|\{\d*,?\d*\}) | (?P<open>\((?:\?[^:=!>)]*[:=!>])?) | (?P<close>\))
    | (?P<other>[|?^$]) | \\[pPx]\{[^}]*\} | \\. | \[\^?\]?(?:\\.|[^\]\\])*\] | .""",
    re.VERBOSE | re.DOTALL,
)
_ONLY_SPACES = re.compile(r"\[?(?:\\[srnt ]|[\s▁Ġ])+\]?")
_NAMES_A_SPACE = re.compile(r"\\s|[ ▁Ġ]")
_MAY_INCLUDE_A_SPACE = re.compile(
    r"^\.$|\\[WDPXOHNxu0]|\\p\{(?:\^|Z|Any|Space|White)|\[:|[\0-\x1f]-"
)


class Places(enum.IntEnum):
    """Where cuts may be tried. Each level includes the places of the lower levels."""

    NOWHERE = 0
    SPACES = 1  # Before a space between two words.
    WORD_ENDS = 2
    ANYWHERE = 3


def window_chars(description: dict[str, Any]) -> int:
    """Returns the length of the window on each side of a cut, in characters.

    It is at least twice the longest added token, literal pattern or word that the tokenizer treats
    as a unit.
    """
    whole = [token["content"] for token in description.get("added_tokens") or []]
    whole += [part.get("pattern", {}).get("String", "") for part in _components(description)]
    longest_word = description["model"].get("max_input_chars_per_word", 0)
    return max(MIN_WINDOW, 2 * longest_word, *(2 * len(text) for text in whole))


def cut_places(description: dict[str, Any]) -> Places:
    places = Places.ANYWHERE
    for component in _components(description):
        if component.get("type") == "FixedLength":
            return Places.NOWHERE
        if regex := component.get("pattern", {}).get("Regex"):
            places = min(places, regex_places(regex))
    if _has_rounding(description["model"]):
        places = min(places, Places.SPACES if _has_space_splitter(description) else Places.NOWHERE)
    return places


def words_stand_alone(description: dict[str, Any]) -> bool:
    """Whether it is certain that the model never sees two words at once."""
    has_patterns = any("pattern" in part for part in _components(description))
    added = description.get("added_tokens") or []
    has_phrases = any(
        token.get("normalized") and " " in token["content"].strip() for token in added
    )
    return _has_space_splitter(description) and not (has_patterns or has_phrases)


def _has_space_splitter(description: dict[str, Any]) -> bool:
    return any(
        part.get("type") in _SPACE_SPLITTERS and part.get("split", part.get("use_regex", True))
        for part in _components({"pre_tokenizer": description.get("pre_tokenizer")})
    )


def _components(description: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the normalizers and pre-tokenizers, with sequences of them unpacked."""
    pending = [description.get(key) for key in ("normalizer", "pre_tokenizer", "piece_normalizer")]
    while pending:
        if component := pending.pop():
            yield component
            for key in ("normalizers", "pretokenizers"):
                pending += component.get(key, [])


def _has_rounding(model: dict[str, Any]) -> bool:
    """Whether the model is a Unigram whose sums of scores can have rounding errors.

    Rounding can break a tie between two segmentations differently, depending on where the sum
    began. SentencePiece's scores are float32 values, whose sums are exact in float64.
    """
    if not isinstance(model["vocab"], list):
        return False
    scaled = np.array([score for _, score in model["vocab"]]) * 2**22
    return bool((np.abs(scaled - np.round(scaled)) > 1e-6).any())


def regex_places(regex: str) -> Places:
    r"""Returns where cuts may be tried so that no repeat of a regex runs out of a cut's window.

    >>> [regex_places(r).name for r in (r" ?\p{L}+|\s+", r"\d{1,500}", r'"[^"]*"', r"(\w+ )+")]
    ['WORD_ENDS', 'SPACES', 'NOWHERE', 'NOWHERE']
    """
    places = Places.WORD_ENDS
    groups: list[list[str]] = [[]]
    last: list[str] = []  # The atoms that a repeat here would apply to.
    for item in _REGEX_ITEM.finditer(regex):
        if item["open"]:
            groups.append([])
        elif item["close"] and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif item["repeat"]:
            if any(map(_may_match_space, last)) and not all(map(_ONLY_SPACES.fullmatch, last)):
                return Places.NOWHERE
            counts = map(int, re.findall(r"\d+", item["repeat"]))
            if len(last) > 1 or max(counts, default=0) > _SHORT_REPEAT:
                places = Places.SPACES
        elif not item["other"]:
            last = [item[0]]
            groups[-1] += last
    return places


def _may_match_space(atom: str) -> bool:
    if atom.startswith("[^"):
        return not _NAMES_A_SPACE.search(atom)
    return bool(_NAMES_A_SPACE.search(atom) or _MAY_INCLUDE_A_SPACE.search(atom))
