"""Tells equal documents or rows by a hash of 192 bits."""

import dataclasses
import hashlib
import itertools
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
        for index, content in self._pieces(facts):
            hashers[index].update(content)
        digests = np.frombuffer(b"".join([each.digest() for each in hashers]), "<u8")
        digests = digests.reshape(len(hashers), -1)
        yield Fingerprints(np.arange(len(hashers)), digests[:, 0], digests[:, 1:])

    def agree(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        return (these == those).all(1)

    def _pieces(self, facts: Facts) -> Iterator[tuple[int, bytes | memoryview]]:
        """Yields the bytes to hash, each with the index of its document or row."""
        if not (fields := self.compared.fields[facts.data.path]):
            yield from enumerate(facts.contents())
        for number, field in enumerate(fields):
            if number:
                yield from enumerate([_NEXT_FIELD] * len(facts.numbers))
            begun = 0
            for tokens in self.compared.stretches(facts, field):
                view, bounds = self._with_marks(tokens).data, tokens.bounds.tolist()
                if bounds[0]:
                    yield begun - 1, view[: bounds[0]]
                yield from enumerate([view[a:b] for a, b in itertools.pairwise(bounds)], begun)
                begun += len(tokens.starts)

    def _with_marks(self, tokens: Tokens) -> np.ndarray:
        ids = tokens.ids.astype("<u4")
        if tokens.marks is not None:
            is_context = tokens.marks == CONTEXT
            if self.compared.has_packs:
                is_context[tokens.starts[tokens.starts < len(ids)]] = False
            ids[is_context] |= _CONTEXT_BIT
        return ids
