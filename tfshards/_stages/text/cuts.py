"""Safe cuts: places where a long document can be encoded in two pieces with the same ids.

A piece is always encoded together with a **window** of the neighbouring text on each side, and the
windows' ids are then removed. So if a tokenizer adds a prefix to its input, the prefix lands on the
window and not on the piece. The windows' ids must also equal those that were seen when the cut was
chosen, which checks each cut a second time, in its real context.
"""

import re
from typing import NamedTuple, Protocol

import numpy as np

from tfshards._base.errors import InputError
from tfshards._stages.text import rules
from tfshards._stages.text.rules import Places
from tfshards._tokenizers.files import Tokenizer
from tfshards._tokenizers.library import UnencodableError
from tfshards._tokenizers.pieces import PieceTokenizer

# The places to try. None follows white space, because a special token may swallow a run of white
# space of any length.
_CANDIDATES = {
    Places.SPACES: re.compile(r"(?<=\w)(?= \w)"),
    Places.WORD_ENDS: re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=[ \n])"),
    Places.ANYWHERE: re.compile(r"(?<=\S)"),
}
_TRIES = 4  # The most places to try for each kind of candidate.


class Engine(Protocol):
    def encode(self, text: str) -> np.ndarray:
        """Returns a text's ids, without BOS, EOS or any other added token."""


class Cut(NamedTuple):
    """The windows of text around a cut. `left + right` encodes as `left_ids + right_ids`."""

    left: str
    right: str
    left_ids: list[int]
    right_ids: list[int]


class Piece(NamedTuple):
    """The text between two cuts, as a list of strings to join.

    `before` is None at the start of a document, and `after` is None at its end.
    """

    parts: list[str]
    before: Cut | None
    after: Cut | None


class Cutter(NamedTuple):
    """Finds safe cuts for one tokenizer.

    Attributes:
        normalizer: Encodes a text as one id for each character that survives the tokenizer's
            normalizer, and so measures the normalized length.
    """

    engine: Engine
    places: Places
    window: int
    words_stand_alone: bool
    normalizer: Engine | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer, engine: Engine, *, whole_documents: bool) -> "Cutter":
        if isinstance(tokenizer, PieceTokenizer):
            may_cut = not whole_documents and tokenizer.words_stand_alone()
            return cls(engine, Places.SPACES if may_cut else Places.NOWHERE, rules.MIN_WINDOW, True)
        description = tokenizer.description
        return cls(
            engine,
            Places.NOWHERE if whole_documents else rules.cut_places(description),
            rules.window_chars(description),
            rules.words_stand_alone(description),
            tokenizer.normalizer(),
        )

    def find(self, text: str, start: int = 0) -> tuple[int, Cut] | None:
        """Returns the position of a safe cut soon after `start`, and the cut, or else None.

        `text` must lie inside one document.
        """
        stop = len(text) - self.window
        for places, candidates in _CANDIDATES.items():
            if places > self.places:
                break
            position = max(start, self.window)
            for _ in range(_TRIES):
                if position > stop or not (match := candidates.search(text, position, stop)):
                    break
                position = match.start()
                left = text[position - self.window : position]
                cut = self._try(left, text[position : position + self.window])
                is_certain = places == Places.SPACES and self.words_stand_alone
                if cut and (is_certain or (self._is_full(cut) and self._survives_trimming(cut))):
                    return position, cut
                position += self.window // 8 + 1
        return None

    def _try(self, left: str, right: str) -> Cut | None:
        left_ids, both = self._ids(left), self._ids(left + right)
        right_ids = both[len(left_ids) :]
        if left_ids and right_ids and both[: len(left_ids)] == left_ids:
            return Cut(left, right, left_ids, right_ids)
        return None

    def _is_full(self, cut: Cut) -> bool:
        """Whether both windows keep at least half of their length after normalizing.

        A normalizer may remove most of a window, as BERT's does with combining marks. Too little
        context is then left to confirm the cut.
        """
        return self.normalizer is None or all(
            2 * len(self.normalizer.encode(side)) >= self.window for side in (cut.left, cut.right)
        )

    def _survives_trimming(self, cut: Cut) -> bool:
        """Whether the cut is still safe when its windows are shortened by various amounts.

        In a run of digits or of one repeated word, the ids depend on where the run begins or ends,
        so a single pair of windows could agree by luck.
        """
        left, right, left_ids, right_ids = cut
        return all(
            self._ids(left[skip:] + right) == self._ids(left[skip:]) + right_ids
            for skip in (1, 2, 3, 5, 7, self.window // 7, self.window // 3, self.window // 2)
        ) and all(
            self._ids(left + right[:-skip])[: len(left_ids)] == left_ids
            for skip in (1, 2, self.window // 3)
        )

    def _ids(self, text: str) -> list[int]:
        try:
            return self.engine.encode(text).tolist()
        # The window ends in half a word, and the vocabulary has no token for unknown words.
        except UnencodableError:
            return []


def encode_piece(piece: Piece, engine: Engine) -> np.ndarray:
    """Returns the ids that the piece has within its whole document."""
    before, after = piece.before, piece.after
    text = "".join([before.left if before else "", *piece.parts, after.right if after else ""])
    ids = engine.encode(text)
    start = len(before.left_ids) if before else 0
    stop = len(ids) - (len(after.right_ids) if after else 0)
    if before and (start > stop or ids[:start].tolist() != before.left_ids):
        raise _refuted(before)
    if after and (start > stop or ids[stop:].tolist() != after.right_ids):
        raise _refuted(after)
    return ids[start:stop]


def _refuted(cut: Cut) -> InputError:
    return InputError(
        f"This tokenizer's ids near {cut.left[-20:] + cut.right[:20]!r} depend on text more than "
        f"{len(cut.left)} characters away, so the document cannot be encoded in pieces. "
        "Pass --whole_documents."
    )
