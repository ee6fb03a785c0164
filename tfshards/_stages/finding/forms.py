"""The ways in which an item's text may be tokenized where it stands inside another text."""

import functools

import numpy as np

from tfshards._tokenizers.files import Tokenizer

_LEADS = (" ", "\n", "(")
# What tokenizers join to a final punctuation mark.
_ENDINGS = ("\n", "\n\n", ".", ",", '"', '",', '"\n', "'", "”", ")", ").", "]", "<", "*", "**")
_ID_BYTES = 4


class Forms:
    """Lists the forms of texts. Each is some int32 ids, as bytes.

    A text of under `short` ids also gets forms with another last id, since that would cost it much
    of its overlap.
    """

    def __init__(self, tokenizer: Tokenizer, short: int) -> None:
        self._tokenizer, self._short = tokenizer, short
        self._leads = {lead: self._encoded(lead.strip(" ")) for lead in _LEADS}
        self._of_word = functools.lru_cache(1 << 16)(self._beginnings)

    def of(self, text: str, ids: np.ndarray | None) -> list[bytes]:
        """`ids` are the text's own, if they are known. White space around it does not count."""
        if not (bare := text.strip()):
            return []
        given = [] if ids is None else [ids.astype("<i4").tobytes()]
        plain = given[0] if given and bare == text else self._encoded(bare)
        forms = [plain]
        if len(plain) < self._short * _ID_BYTES and not bare[-1].isalnum():
            ended = (self._encoded(bare + ending) for ending in _ENDINGS)
            forms += [each for each in ended if self._is_variant(each, plain)]
        first, *others = self._of_word(bare.split(maxsplit=1)[0])
        if plain.startswith(first):
            rests = [form[len(first) :] for form in forms if form.startswith(first)]
            forms += [other + rest for other in others for rest in rests]
        else:
            forms += self._beginnings(bare)
        return [form for form in dict.fromkeys(given + forms) if form]

    def _beginnings(self, text: str) -> list[bytes]:
        """Returns a text's ids alone, and then any other ids that it has after something else."""
        alone = self._encoded(text)
        led = (self._encoded(lead + text).removeprefix(ids) for lead, ids in self._leads.items())
        return [alone, *dict.fromkeys(each for each in led if self._is_variant(each, alone))]

    def _is_variant(self, form: bytes, plain: bytes) -> bool:
        """Whether a form has the text of the `plain` one, and not simply its ids and some more."""
        if form.startswith(plain) or form.endswith(plain):
            return False
        own, wanted = (np.frombuffer(each, "<i4").tolist() for each in (form, plain))
        return self._tokenizer.decode(wanted).strip() in self._tokenizer.decode(own)

    def _encoded(self, text: str) -> bytes:
        return self._tokenizer.encode(text).astype("<i4").tobytes()
