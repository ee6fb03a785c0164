"""Works out from a `tokenizer.json` which tokenizers and texts gigatoken may be given.

gigatoken passes over the settings that it does not know. So only what it is known to follow is
allowed, and whatever else a file says is a reason to leave the work to `tokenizers`.
"""

import re
from typing import Any

from tfshards._tokenizers.library import LibraryTokenizer

_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = sorted({*range(256)} - {*_VISIBLE_BYTES})
# How a byte-level vocabulary writes each byte.
LETTER_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(point) for point, byte in enumerate(_HIDDEN_BYTES, 256)
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_MARK_START = {"type": "Prepend", "prepend": "▁"}
_SPLIT_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
# No allowed normalizer makes these characters out of others. NFC does make K, ; and `.
_NEVER_MADE = re.compile(r"[!-:<-JL-_a-~]+")


class UnsupportedError(Exception):
    """gigatoken cannot run a tokenizer, or would give it other ids."""


def is_byte_level(description: dict[str, Any]) -> bool:
    return not description["model"].get("byte_fallback")


def steps_of(description: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Returns the steps of the `normalizer` or the `pre_tokenizer`."""
    if not (part := description.get(key)):
        return []
    return part.get("normalizers", part.get("pretokenizers", [part]))


def description_for_gigatoken(reference: LibraryTokenizer) -> dict[str, Any]:
    """Returns the parts of the tokenizer that decide its ids, or raises `UnsupportedError`."""
    description = reference.description
    model = _checked_model(description["model"])
    if not _has_known_steps(description) or description.get("piece_normalizer"):
        raise UnsupportedError("it has an unusual normalizer or pre-tokenizer")
    letters = set(LETTER_OF_BYTE.values())
    if is_byte_level(description) and not letters.issuperset("".join(model["vocab"])):
        # No text reaches the other entries, but gigatoken would take them for their UTF-8.
        vocabulary = {k: v for k, v in model["vocab"].items() if letters.issuperset(k)}
        model = model | {"vocab": vocabulary}
    # `tokenizers` numbers the added tokens itself, whatever ids the file gives them.
    added = [
        token | {"id": reference.token_to_id(token["content"])}
        for token in reference.added_tokens
        if reference.match_special or not token["special"]
    ]
    # Otherwise, a word that a prefix or NFC makes equal to an added token would get its id. No
    # UTF-8 has the byte that is written ÿ, so no word equals these entries.
    taken = set(model["vocab"].values())
    unreachable = {f"ÿÿ{each['id']}": each["id"] for each in added if each["id"] not in taken}
    if is_byte_level(description):
        model = model | {"vocab": model["vocab"] | unreachable}
    steps = {key: description.get(key) for key in ("normalizer", "pre_tokenizer")}
    return {"model": model, "added_tokens": added, **steps}


def _checked_model(model: dict[str, Any]) -> dict[str, Any]:
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise UnsupportedError("its model is not BPE")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError("its model marks the parts of words")
    if model.get("byte_fallback") and model.get("ignore_merges"):
        raise UnsupportedError("its model has both byte_fallback and ignore_merges")
    merges = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
    if len(set(merges)) < len(merges) or len(set(model["vocab"].values())) < len(model["vocab"]):
        raise UnsupportedError("it lists a merge or an id twice")
    if model.get("byte_fallback"):
        _check_byte_tokens(model["vocab"], merges)
    return model


def _check_byte_tokens(vocabulary: dict[str, int], merges: list[str]) -> None:
    """gigatoken drops a byte that has no token, and takes `<0x41>` in a merge for the letter A."""
    for byte in range(256):
        if f"<0x{byte:02X}>" not in vocabulary and not (byte < 128 and chr(byte) in vocabulary):
            raise UnsupportedError(f"it has no token for the byte {byte:#04x}")
    if re.search("<0x..>", "\n".join(merges).replace(" ", "")):
        raise UnsupportedError("it merges the tokens of bytes")


def _has_known_steps(description: dict[str, Any]) -> bool:
    normalizers = steps_of(description, "normalizer")
    splitters = steps_of(description, "pre_tokenizer")
    types = [step.get("type") for step in splitters]
    if is_byte_level(description):
        return (
            normalizers in ([], [{"type": "NFC"}])
            and types[-1:] == ["ByteLevel"]
            and all("Regex" in step.get("pattern", {}) for step in splitters[:-1])
        )
    if types == ["Metaspace"]:
        return not normalizers and splitters[0].get("replacement") == "▁"
    marks_spaces = normalizers in ([_MARK_SPACES], [_MARK_START, _MARK_SPACES])
    return marks_spaces and splitters in ([], [_SPLIT_SPACES])


def delicate_tokens(reference: LibraryTokenizer) -> list[str]:
    """Returns the added tokens that gigatoken may match in other places than `tokenizers` does.

    `tokenizers` finds the plain tokens first, then normalizes the rest, and then finds the tokens
    that are marked `normalized`. gigatoken may find them all in one pass.
    """
    tokens, normalizers = reference.added_tokens, steps_of(reference.description, "normalizer")
    plain = tuple(token["content"] for token in tokens if not token.get("normalized"))
    starts, all_plain = {text[:1] for text in plain}, "\0".join(plain)
    insides = set("".join(text[1:] for text in plain))
    # A special token that is kept as text still hides any other token that overlaps it.
    specials_hide = not reference.match_special and not all(token["special"] for token in tokens)
    found = []
    for token in tokens:
        text = token["content"]
        is_delicate = any(map(token.get, ("single_word", "lstrip", "rstrip")))
        is_delicate |= specials_hide and token["special"]
        if token.get("normalized"):
            is_delicate |= text in all_plain or text.startswith(plain)
            is_delicate |= text[:1] in insides or not starts.isdisjoint(text[1:])
            # NFC neither makes nor changes a space.
            if normalizers and not (normalizers == [{"type": "NFC"}] and not text.strip(" ")):
                if not _NEVER_MADE.fullmatch(text):
                    raise UnsupportedError(f"its normalizer may make the added token {text!r}")
                is_delicate = True
        if is_delicate:
            found.append(text)
    return found
