"""Finds the tokens that overlap given spans of a text. `tokenizers` 1.x gives no offsets."""

import functools
import json
import re
from collections.abc import Sequence

import numpy as np

from tfshards._tokenizers.library import LibraryTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes the other bytes, in order, as the characters from 256 on.
_BYTE_OF_CHARACTER = dict(enumerate(sorted({*range(256)} - {*_VISIBLE_BYTES}), 256))


class Overlap:
    def __init__(self, tokenizer: LibraryTokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """The text that each id stands for, as the tokenizer sees it after normalizing."""
        description = self._tokenizer.description
        model, pieces = description["model"], [b""] * (self._tokenizer.max_id + 1)
        vocabulary = model["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
        is_byte_level = "ByteLevel" in json.dumps(description.get("pre_tokenizer"))
        prefix, suffix = (
            model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix")
        )
        for token, number in vocabulary.items():
            token = token.removeprefix(prefix).removesuffix(suffix)
            if is_byte_level:
                pieces[number] = token.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
            elif byte := _BYTE_TOKEN.fullmatch(token):
                pieces[number] = bytes.fromhex(byte[1])
            else:
                pieces[number] = token.replace("▁", " ").encode()
        for token in self._tokenizer.added_tokens:
            pieces[self._tokenizer.token_to_id(token["content"]) or 0] = token["content"].encode()
        return pieces

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.fromiter(map(len, self._pieces), np.int64, len(self._pieces))

    def tokens(self, text: str, ids: np.ndarray, spans: Sequence[tuple[int, int]]) -> list[slice]:
        """Returns, for each span of characters in `text`, the slice of `ids` that overlaps it."""
        ends, data = self._sizes[ids].cumsum(), text.encode()
        is_lossless = b"".join(map(self._pieces.__getitem__, ids.tolist())) == data

        def place(position: int) -> int:
            """Returns how many bytes of the tokens' pieces lie before a character."""
            if is_lossless:
                return position if len(data) == len(text) else len(text[:position].encode())
            # Normalizing has changed the text, so encode the text before the character and measure
            # its tokens.
            earlier = text[:position]
            return int(self._sizes[self._tokenizer.encode(earlier)].sum()) if earlier else 0

        bounds = ((place(start), place(stop)) for start, stop in spans)
        return [
            slice(int(ends.searchsorted(low, "right")), int(ends.searchsorted(high)) + 1)
            if low < high
            else slice(0, 0)
            for low, high in bounds
        ]
