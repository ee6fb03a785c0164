"""The choice of an engine, and the gigatoken engine, whose ids are checked against `tokenizers`."""

import contextlib
import importlib.metadata
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from tfshards._base.choices import EngineName
from tfshards._base.errors import DisputeError, OptionError, check_choice, import_extra
from tfshards._tokenizers import fast_rules, library
from tfshards._tokenizers.fast_probes import Probes
from tfshards._tokenizers.fast_rules import UnsupportedError
from tfshards._tokenizers.files import Tokenizer
from tfshards._tokenizers.library import LibraryTokenizer

# Loading gigatoken takes a time in proportion to the vocabulary. It has paid for itself after this
# many characters for each id, or the larger number where `tokenizers` is nearly as quick.
_PAYING_CHARS, _PAYING_CHARS_OF_QUICK = 10, 1000
_OLDEST_VERSION = [0, 10]
_FIRST_CHECKED_CHARS = 1 << 16
_CHECKED_SHARE = 1 / 512
_MIN_SAMPLE_CHARS = 256
_RELOAD_BYTES = 320_000_000  # gigatoken remembers every word that it has seen, without a limit.


def choose_engine(name: EngineName, reference: Tokenizer) -> "Tokenizer | Auto | FastTokenizer":
    """Returns what encodes as `reference` does, in the way that `--engine` asks for."""
    check_choice("engine", name, EngineName)
    if name == "tokenizers":
        return reference
    if not isinstance(reference, LibraryTokenizer):
        if name == "auto":
            return reference
        raise OptionError("gigatoken cannot run a SentencePiece model. Drop --engine.")
    if name == "auto":
        return Auto(reference)
    try:
        return FastTokenizer(reference)
    except UnsupportedError as error:
        raise OptionError(
            f"gigatoken does not support {reference.name}: {error}. Drop --engine."
        ) from None


def _paying_chars(reference: LibraryTokenizer) -> int:
    is_quick = library.IS_V1 and fast_rules.is_byte_level(reference.description)
    return reference.max_id * (_PAYING_CHARS_OF_QUICK if is_quick else _PAYING_CHARS)


def is_installed() -> bool:
    try:
        version = importlib.metadata.version("gigatoken")
    except importlib.metadata.PackageNotFoundError:
        return False
    return [int(part) for part in re.findall(r"\d+", version)] >= _OLDEST_VERSION


class Auto:
    """Starts with `reference`, and changes to gigatoken after `wait` characters, if it can.

    Each process decides for itself, so a worker needs no gigatoken just because the driver has it.
    """

    def __init__(self, reference: LibraryTokenizer, wait: float = math.inf) -> None:
        self._reference, self._wait = reference, wait
        self._engine: LibraryTokenizer | FastTokenizer = reference

    def __reduce__(self) -> tuple[Any, ...]:
        return Auto, (self._reference, 0 if self._engine is not self._reference else self._wait)

    def allow_change(self, expected_chars: int) -> None:
        """Waits until gigatoken pays, unless each process is going to get that much text anyway."""
        paying = _paying_chars(self._reference)
        self._wait = 0 if expected_chars > paying else paying

    def has_fitting_rules(self) -> bool:
        try:
            fast_rules.description_for_gigatoken(self._reference)
        except UnsupportedError:
            return False
        return True

    def encode(self, text: str) -> np.ndarray:
        self._wait -= len(text)
        if self._wait < 0:
            self._wait = math.inf
            with contextlib.suppress(ImportError, UnsupportedError):
                if is_installed():
                    self._engine = FastTokenizer(self._reference)
        return self._engine.encode(text)


class FastTokenizer:
    """Encodes as `reference` does, and raises `DisputeError` if a sample shows otherwise.

    Samples would miss a rare case. So a text that holds a delicate added token, or a character on
    which the libraries disagree, is encoded by `reference`.
    """

    def __init__(self, reference: LibraryTokenizer) -> None:
        import_extra("gigatoken", "fast", "--engine=gigatoken")
        description = fast_rules.description_for_gigatoken(reference)
        delicate = fast_rules.delicate_tokens(reference)
        self._delicate = re.compile("|".join(map(re.escape, delicate))) if delicate else None
        self._reference, self._content = reference, orjson.dumps(description)
        self._credit = float(_FIRST_CHECKED_CHARS)
        self._lock = threading.Lock()  # In a rerun, both threads of a worker may encode.
        with _failing_as(UnsupportedError, "{}"):
            is_byte_level = fast_rules.is_byte_level(description)
            self._probes = Probes(description, _load) if is_byte_level else None
            self._tokenizer, self._encoded = _load(self._content), 0
            for probe in (" a  b\n", "é's 12 中."):
                if not np.array_equal(self._tokenizer.encode(probe), reference.encode(probe)):
                    raise UnsupportedError(f"gigatoken has other ids for {probe!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return FastTokenizer, (self._reference,)

    def encode(self, text: str) -> np.ndarray:
        with self._lock, _failing_as(DisputeError, "gigatoken failed: {}."):
            ids = self._unchecked(text)
        if ids is None:
            return self._reference.encode(text)
        self._credit += len(text) * _CHECKED_SHARE
        if self._credit >= _MIN_SAMPLE_CHARS:
            sample = text[: int(self._credit)]
            self._credit -= len(sample)
            self._check(text, sample, ids)
        return ids

    def _unchecked(self, text: str) -> np.ndarray | None:
        """Returns gigatoken's ids, or None for a text that it may not be given."""
        data = text if text.isascii() else text.encode()  # ASCII is passed on without a copy.
        if self._delicate and self._delicate.search(text):
            return None
        if self._probes and isinstance(data, bytes) and self._probes.has_disputed_character(data):
            return None
        if self._encoded > _RELOAD_BYTES:
            del self._tokenizer  # Free the old tokenizer before loading the new one.
            self._tokenizer, self._encoded = _load(self._content), 0
        self._encoded += len(data)
        return self._tokenizer.encode(data)

    def _check(self, text: str, sample: str, ids: np.ndarray) -> None:
        if len(sample) < len(text):
            # A sample's last ids depend on the text after it, so they are left out. If the rest
            # differs too, the whole text is compared.
            expected = self._reference.encode(sample)[:-16]
            if np.array_equal(ids[: len(expected)], expected):
                return
        self._compare(text, ids)

    def _compare(self, text: str, ids: np.ndarray) -> None:
        expected = self._reference.encode(text)
        if np.array_equal(ids, expected):
            return
        shared = min(len(ids), len(expected))
        place = int(np.append(ids[:shared] != expected[:shared], True).argmax())
        near = self._reference.decode(expected[max(place - 4, 0) : place + 8].tolist())
        raise DisputeError(
            f"gigatoken and tokenizers disagree about {self._reference.name} near {near!r}: "
            f"{ids[place : place + 4].tolist()} against {expected[place : place + 4].tolist()}."
        )


def _load(content: bytes) -> Any:
    import gigatoken

    return gigatoken.Tokenizer.from_json(content)


@contextlib.contextmanager
def _failing_as(kind: type[Exception], message: str) -> Iterator[None]:
    """gigatoken raises nothing specific, and a panic in Rust is not even an `Exception`."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(message.format(str(error).partition("\n")[0])) from None
