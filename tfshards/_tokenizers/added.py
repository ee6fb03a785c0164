"""The tokens that `tokenizer_config.json` adds to a `tokenizer.json`, as `transformers` does."""

from collections.abc import Iterator
from typing import Any

import orjson

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip")


def with_added_tokens(content: bytes, config: dict[str, Any]) -> tuple[bytes, list[str]]:
    """Returns the `tokenizer.json` with the config's missing tokens added, and a list of them.

    If no token is missing, `content` is returned unchanged.
    """
    wanted = list(_tokens_of(config))
    if not wanted:
        return content, []
    description = orjson.loads(content.decode("utf-8-sig"))
    added, vocabulary = description.get("added_tokens") or [], description["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    known, new = {token["content"] for token in added}, []
    next_id = max([len(vocabulary), *(token["id"] + 1 for token in added)])
    for token in wanted:
        if (text := token["content"]) not in known:
            known.add(text)
            new.append({"id": vocabulary.get(text, next_id), **token})
            next_id += text not in vocabulary
    if not new:
        return content, []
    description["added_tokens"] = added + new
    return orjson.dumps(description), [token["content"] for token in new]


def _tokens_of(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    numbered = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda e: int(e[0]))
    special: list[Any] = [config.get(f"{role}_token") for role in _ROLES]
    for listed in filter(None, map(config.get, _LISTS)):
        special += listed.values() if isinstance(listed, dict) else listed
    special = [{"content": each} if isinstance(each, str) else each for each in special if each]
    named = {token["content"] for token in special}
    for token in [*(token for _, token in numbered), *special]:
        is_special = bool(token.get("special")) or token["content"] in named
        if token["content"]:
            yield {
                "content": token["content"],
                **{flag: bool(token.get(flag)) for flag in _FLAGS},
                "normalized": bool(token.get("normalized", not is_special)),
                "special": is_special,
            }
