"""A SentencePiece model, run by the `sentencepiece` library."""

import importlib.metadata
import re
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, import_extra
from tfshards._format.decode import message_fields

# Field numbers and an enum value from sentencepiece_model.proto. The model is parsed by hand,
# because the library's own parser needs a newer protobuf than TensorFlow does.
_TRAINER_SPEC, _MODEL_TYPE, _BPE = 2, 3, b"\2"
_ACROSS_A_SPACE = re.compile("[^▁]▁")


def is_model(content: bytes) -> bool:
    """Whether the content is a SentencePiece model, and not JSON.

    A model is a protobuf whose first field is a piece, and that field's tag is a line feed.
    """
    return content.startswith(b"\n") and not content.lstrip().startswith(b"{")


class PieceTokenizer:
    """A SentencePiece model with the main methods of `LibraryTokenizer`.

    Text such as `</s>` never matches a control token.
    """

    match_special = False

    def __init__(self, content: bytes, name: str) -> None:
        library = import_extra("sentencepiece", "sentencepiece", "A SentencePiece model")
        self.name, self._content = name, content
        self.software = {"sentencepiece": importlib.metadata.version("sentencepiece")}
        try:
            self._model = library.SentencePieceProcessor(model_proto=content)
        except (RuntimeError, OSError, ValueError):
            raise OptionError(
                f"{name} is neither a tokenizer.json nor a whole SentencePiece model."
            ) from None
        self.max_id: int = self._model.get_piece_size() - 1
        self.bos_id: int | None = None if self._model.bos_id() < 0 else self._model.bos_id()

    def __reduce__(self) -> tuple[Any, ...]:
        return PieceTokenizer, (self._content, self.name)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._model.encode(text), np.uint32)

    def encode_framed(self, text: str) -> list[int]:
        return self._model.encode(text, add_eos=self._model.eos_id() >= 0)

    def decode(self, ids: list[int]) -> str:
        """Decodes ids with their control tokens, which the library itself would leave out."""
        parts, start = [], 0
        for place, token_id in enumerate(ids):
            if self._model.is_control(token_id):
                parts += [self._model.decode(ids[start:place]), self.id_to_token(token_id)]
                start = place + 1
        return "".join(filter(None, [*parts, self._model.decode(ids[start:])]))

    def token_to_id(self, token: str) -> int | None:
        token_id = self._model.piece_to_id(token)
        return token_id if self.id_to_token(token_id) == token else None

    def id_to_token(self, token_id: int) -> str | None:
        return self._model.id_to_piece(token_id) if token_id <= self.max_id else None

    def special_tokens(self) -> list[str]:
        ids = filter(self._model.is_control, range(self.max_id + 1))
        return list(map(self._model.id_to_piece, ids))

    def words_stand_alone(self) -> bool:
        """Whether a word's ids never depend on the other words, so that spaces are safe cuts.

        That holds for a BPE model in which no piece crosses a space. A Unigram model sums its
        scores in float32, so how it breaks a tie depends on all the text before.
        """
        fields = dict(message_fields(memoryview(self._content)))
        trainer = fields.get(_TRAINER_SPEC, memoryview(b""))
        pieces = map(self._model.id_to_piece, range(self.max_id + 1))
        is_bpe = dict(message_fields(trainer)).get(_MODEL_TYPE) == _BPE
        return is_bpe and not any(map(_ACROSS_A_SPACE.search, pieces))
