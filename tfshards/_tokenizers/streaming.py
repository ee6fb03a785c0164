"""Decoding a long document in parts, which add up to the text of decoding it at once."""

from tfshards._tokenizers.files import Tokenizer

_CONTEXT = 12  # How many ids on each side of a cut may bear on the text there.
_TRIED_CUTS = 256


class StreamDecoder:
    """Decodes each part after some earlier ids, whose text is then dropped."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode, self._held = tokenizer.decode, list[int]()
        self._given = 0  # How many characters of the held ids' text have been returned.

    @property
    def is_open(self) -> bool:
        return bool(self._held)

    def add(self, ids: list[int]) -> str:
        """Returns as much more of the text as later ids cannot change."""
        held = self._held = self._held + ids
        for cut in range(len(held) - _CONTEXT, _CONTEXT, -1)[:_TRIED_CUTS]:
            before = self._decode(held[cut - _CONTEXT : cut])
            around = self._decode(held[cut - _CONTEXT : cut + _CONTEXT])
            # A cut inside a character leaves a replacement character.
            if before and not before.endswith("\ufffd") and around.startswith(before):
                text = self._decode(held[:cut])[self._given :]
                self._held, self._given = held[cut - _CONTEXT :], len(before)
                return text
        return ""

    def finish(self) -> str:
        """Returns the rest of the text. Another document can then begin."""
        text = self._decode(self._held)[self._given :]
        self._held, self._given = [], 0
        return text
