"""Tells equal documents or rows by a hash of 192 bits."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tfshards._flow.facts import Facts
from tfshards._flow.tokens import Tokens
from tfshards._format.marks import CONTEXT
from tfshards._stages.duplicates.compared import Compared
from tfshards._stages.duplicates.stage import Fingerprints

_DIGEST_BYTES = 24
_NEXT_FIELD = b"\xff" * 4  # No id has these bytes.
_CONTEXT_BIT = np.uint32(1 << 31)  # No id has this bit.


@dataclasses.dataclass(frozen=True)
class Equal:
    label: ClassVar[str] = "equal"
    compared: Compared

    def fingerprints(self, facts: Facts) -> Iterator[Fingerprints]:
        empty = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        hashers = [empty.copy() for _ in range(len(facts.numbers))]
        if not (fields := self.compared.fields[facts.data.path]):
            for hasher, content in zip(hashers, facts.contents(), strict=True):
                hasher.update(content)
        for number, field in enumerate(fields):
            if number:
                for hasher in hashers:
                    hasher.update(_NEXT_FIELD)
            self._take_in(hashers, facts, field)
        digests = np.frombuffer(b"".join([each.digest() for each in hashers]), "<u8")
        digests = digests.reshape(len(hashers), -1)
        yield Fingerprints(np.arange(len(hashers)), digests[:, 0], digests[:, 1:])

    def agree(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        return (these == those).all(1)

    def _take_in(self, hashers: list[hashlib.blake2b], facts: Facts, field: str | None) -> None:
        begun = 0
        for tokens in self.compared.stretches(facts, field):
            view, bounds = self._with_marks(tokens).data, tokens.bounds.tolist()
            if bounds[0]:
                hashers[begun - 1].update(view[: bounds[0]])
            for hasher, start, stop in zip(hashers[begun:], bounds, bounds[1:], strict=False):
                hasher.update(view[start:stop])
            begun += len(tokens.starts)

    def _with_marks(self, tokens: Tokens) -> np.ndarray:
        ids = tokens.ids.astype("<u4")
        if tokens.marks is not None:
            is_context = tokens.marks == CONTEXT
            if self.compared.has_packs:
                is_context[tokens.starts[tokens.starts < len(ids)]] = False
            ids[is_context] |= _CONTEXT_BIT
        return ids
