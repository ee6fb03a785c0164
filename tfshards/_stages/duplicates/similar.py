"""Tells similar documents or rows by their MinHash signatures.

A record is compared in **parts**, and all must be similar. They are a row's token fields, or a
document's context and its targets. So a long prompt does not make two different answers similar.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tfshards._flow.facts import Facts
from tfshards._flow.tokens import Tokens
from tfshards._format.columns import splits_of
from tfshards._format.marks import TARGET, inside
from tfshards._stages.duplicates import minhash
from tfshards._stages.duplicates.compared import Compared
from tfshards._stages.duplicates.minhash import NGRAM
from tfshards._stages.duplicates.stage import Fingerprints

_FEWEST_NGRAMS = 9  # With fewer, one more token would take the similarity below 0.9.
_SKETCH_BYTES = minhash.PERMUTATIONS // 4
_FILLER = -1


@dataclasses.dataclass(frozen=True)
class Similar:
    label: ClassVar[str] = "similar"
    compared: Compared
    threshold: float

    def fingerprints(self, facts: Facts) -> Iterator[Fingerprints]:
        parts, ngrams = list[np.ndarray](), np.zeros(len(facts.numbers), np.int64)
        for field in self.compared.fields[facts.data.path]:
            parts += self._signatures(facts, field, ngrams)
        if len(indexes := np.flatnonzero(ngrams >= _FEWEST_NGRAMS)):
            parts = [each.take(indexes, 1) for each in parts]
            sketches = np.ascontiguousarray(np.hstack([minhash.sketches(each) for each in parts]))
            # The parts take turns in a band, so that no long, shared one decides its key alone.
            for number, part in enumerate(parts[1:], 1):
                parts[0][number :: len(parts)] = part[number :: len(parts)]
            for keys in minhash.band_keys(parts[0], minhash.band_size(self.threshold)):
                yield Fingerprints(indexes, keys, sketches.view("<u8"))

    def agree(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        shape = len(these), these.shape[1] * these.itemsize // _SKETCH_BYTES, _SKETCH_BYTES
        parts = (each.view(np.uint8).reshape(shape) for each in (these, those))
        return minhash.similarities(*parts).min(1) >= self.threshold

    def _signatures(self, facts: Facts, field: str | None, ngrams: np.ndarray) -> list[np.ndarray]:
        """Returns the signatures of a field's parts, and adds the number of 5-grams to `ngrams`."""
        count = len(facts.numbers)
        parts = [minhash.empty_signatures(count) for _ in range(1 + self.compared.has_masks)]
        for first, tokens in _overlapping(self.compared.stretches(facts, field)):
            tokens = tokens if field is None else _filled(tokens)
            counts = np.maximum(np.diff(tokens.bounds) - NGRAM + 1, 0)
            own, splits = slice(first, first + len(counts)), splits_of(counts)
            hashes = minhash.ngram_hashes(tokens.ids)
            # A 5-gram that reaches into the next document is left out.
            edges = np.stack([tokens.starts, tokens.starts + counts], 1)[counts > 0].ravel()
            hashes = hashes[is_whole := inside(edges, len(hashes))]
            ngrams[own] += counts
            if tokens.marks is None:
                minhash.take_in(parts[0][:, own], hashes, splits)
                continue
            is_target = tokens.marks[NGRAM - 1 :][is_whole] == TARGET
            for part, is_in in zip(parts, (~is_target, is_target), strict=True):
                minhash.take_in(part[:, own], hashes[is_in], splits_of(is_in)[splits])
        return parts


def _overlapping(stretches: Iterator[Tokens]) -> Iterator[tuple[int, Tokens]]:
    """Yields each stretch with its first document's index. No 5-gram is lost between two."""
    begun, tail = 0, np.zeros(0, np.int32)
    for tokens in stretches:
        first, begun = begun, begun + len(tokens.starts)
        if first:
            marks = None if tokens.marks is None else np.pad(tokens.marks, (len(tail), 0))
            starts = np.append(0, tokens.starts + len(tail))
            first, tokens = first - 1, Tokens(np.append(tail, tokens.ids), starts, marks)
        tail = tokens.ids[tokens.starts[-1] :][1 - NGRAM :]
        yield first, tokens


def _filled(tokens: Tokens) -> Tokens:
    """Fills each short field up to one 5-gram, so that "yes" and "no" differ."""
    lacking = np.maximum(NGRAM - np.diff(tokens.bounds), 0)
    ids = np.insert(tokens.ids, np.repeat(tokens.bounds[1:], lacking), _FILLER)
    return Tokens(ids, tokens.starts + splits_of(lacking)[:-1])
