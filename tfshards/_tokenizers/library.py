"""A common interface to `tokenizers` 1.x and 0.2x, which define the correct ids of a text."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import tokenizers

from tfshards._base.errors import InputError, OptionError

VERSION: str = tokenizers.__version__
IS_V1 = hasattr(tokenizers, "CompiledTokenizer")
_PARALLELISM = "TOKENIZERS_PARALLELISM"


class UnencodableError(InputError):
    """The tokenizer has no ids for some text."""


class LibraryTokenizer:
    """Encodes text with nothing added, padded or cut off.

    `description` is the parsed `tokenizer.json`. Its `added_tokens` are matched in the text before
    anything else.
    """

    def __init__(self, content: bytes, name: str, *, match_special: bool = True) -> None:
        self.name, self.match_special = name, match_special
        self._content, self.software = content, {"tokenizers": VERSION}
        try:
            text = content.decode("utf-8-sig")
            self.description: dict[str, Any] = orjson.loads(text)
            self._tokenizer = _load(text, match_special)
        except Exception as error:  # The library raises nothing more specific.
            raise OptionError(
                f"{name} is not a tokenizer.json that tokenizers {VERSION} can load: {error}."
            ) from None
        model = self.description["model"]
        if model.get("dropout"):
            raise OptionError(
                f'{name} has BPE dropout, so its ids are random. Set "dropout" to null in a copy.'
            )
        self.added_tokens: list[dict[str, Any]] = self.description.get("added_tokens") or []
        vocabulary = model["vocab"]
        ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        added = (self.token_to_id(token["content"]) or 0 for token in self.added_tokens)
        self.max_id: int = max(max(ids, default=0), max(added, default=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self._content, self.name, self.match_special)

    def encode(self, text: str) -> np.ndarray:
        try:
            if IS_V1:
                encoding = self._tokenizer.encode(
                    text, add_special_tokens=False, encode_special_tokens=not self.match_special
                )
                return np.from_dlpack(encoding.ids_dlpack)
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
            return np.array(encoding.ids, np.uint32)
        except MemoryError:
            raise
        except Exception as error:
            raise UnencodableError(
                f"{self.name} cannot encode the text that begins {text[:40]!r}: {error}."
            ) from None

    def encode_framed(self, text: str) -> list[int]:
        """Encodes with the tokens that the post-processor adds."""
        return self._tokenizer.encode(text, add_special_tokens=True).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def token_to_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id)

    def special_tokens(self) -> list[str]:
        return [token["content"] for token in self.added_tokens if token.get("special")]

    def normalizer(self) -> "LibraryTokenizer | None":
        """Returns a tokenizer that gives one id for each character that the normalizer leaves."""
        parts = {key: self.description.get(key) for key in ("normalizer", "piece_normalizer")}
        if not any(parts.values()):
            return None
        model = {"type": "BPE", "vocab": {"?": 0}, "merges": [], "unk_token": "?"}
        nothing = dict.fromkeys(["pre_tokenizer", "post_processor", "decoder"])
        description = {**self.description, **nothing, "added_tokens": [], "model": model}
        return LibraryTokenizer(orjson.dumps(description), self.name)


def _load(text: str, match_special: bool) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(text)
    if IS_V1:
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not match_special
    return tokenizer


def _in_worker(content: bytes, name: str, match_special: bool) -> LibraryTokenizer:
    _set_threads(1, "false")
    return LibraryTokenizer(content, name, match_special=match_special)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Switches off the library's thread pool inside the block. It would not survive a fork."""
    before = tokenizers.get_max_threads() if IS_V1 else None, os.environ.get(_PARALLELISM)
    _set_threads(1, "false")
    try:
        yield
    finally:
        _set_threads(*before)


def _set_threads(count: int | None, parallelism: str | None) -> None:
    if IS_V1:
        tokenizers.set_max_threads(count)
    elif parallelism is None:
        del os.environ[_PARALLELISM]
    else:
        os.environ[_PARALLELISM] = parallelism
