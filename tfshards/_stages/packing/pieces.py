"""What goes into packs: documents, and the pieces of those that are too long for one."""

from typing import NamedTuple

import numpy as np

from tfshards._flow.batch import Batch
from tfshards._flow.tokens import Tokens
from tfshards._format.columns import ranges, splits_of
from tfshards._format.marks import CONTEXT, PADDING, TARGET
from tfshards._inputs.skipped import Skipped
from tfshards._order.ops import NUMPY


class Pieces(NamedTuple):
    """Stretches of the documents in a batch. Each has a document index, a start and a length."""

    documents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, tokens: Tokens, seq_len: int, too_long: str, skipped: Skipped) -> "Pieces":
        """Returns a batch's documents, with the long ones handled as `too_long` says.

        With `fail`, a long document stays whole, for the caller to report. If the input was packed
        before, its padding is left out.
        """
        assert tokens.marks is not None
        padding = np.flatnonzero(tokens.marks == PADDING)
        bounds = tokens.bounds
        lengths = np.diff(bounds - np.searchsorted(padding, bounds))
        skipped.add("empty_documents", int((lengths == 0).sum()))
        whole = cls(np.arange(len(lengths)), tokens.starts, lengths)._only(lengths > 0)
        if too_long == "fail" or not (is_long := whole.lengths > seq_len).any():
            return whole
        if too_long == "split":
            skipped.note("split_documents", int(is_long.sum()), "")
            return whole._split(seq_len)
        before = splits_of(tokens.marks == TARGET)  # The number of targets before each token.
        kept = whole._replace(lengths=np.minimum(whole.lengths, seq_len))
        if too_long == "skip":
            skipped.add("long_documents", int(is_long.sum()))
            kept = kept._only(~is_long)
        else:
            is_useless = is_long & (kept._targets(before) == 0)
            skipped.add("documents_left_with_no_target", int(is_useless.sum()))
            skipped.note("truncated_documents", int((is_long & ~is_useless).sum()), "")
            kept = kept._only(~is_useless)
        skipped.add("tokens", int(whole.lengths.sum() - kept.lengths.sum()))
        skipped.add("targets", int(whole._targets(before).sum() - kept._targets(before).sum()))
        return kept

    def _only(self, is_kept: np.ndarray) -> "Pieces":
        return Pieces(*(column[is_kept] for column in self))

    def _targets(self, before: np.ndarray) -> np.ndarray:
        return before[self.starts + self.lengths] - before[self.starts + 1]

    def _split(self, seq_len: int) -> "Pieces":
        """Splits long documents into pieces that overlap by one token, so no target is lost."""
        owners, numbers = NUMPY.spread(np.maximum(-(-(self.lengths - 1) // (seq_len - 1)), 1))
        offsets = numbers * (seq_len - 1)
        lengths = np.minimum(self.lengths[owners] - offsets, seq_len)
        return Pieces(self.documents[owners], self.starts[owners] + offsets, lengths)

    def padded(self, documents: Batch[Tokens], padding: np.ndarray) -> Batch[Tokens]:
        """Returns each piece as a document, followed by its number of `padding` tokens."""
        tokens = documents.columns
        assert tokens.marks is not None
        splits = splits_of(self.lengths + padding)
        ids, marks = np.zeros(splits[-1], tokens.ids.dtype), np.full(splits[-1], PADDING, np.uint8)
        source, place = ranges(self.starts, self.lengths), ranges(splits[:-1], self.lengths)
        ids[place], marks[place] = tokens.ids[source], tokens.marks[source]
        # A piece's first token is never a target, since another document precedes it in the pack.
        marks[splits[:-1]] = CONTEXT
        return Batch(Tokens(ids, splits[:-1], marks), documents.origins.at(self.documents))
