"""Rows that hold no document, and what `--bad_rows` does with them."""

from collections.abc import Callable
from typing import Any

from tfshards._base.errors import InputError
from tfshards._sources.text.documents import Batcher

_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", list: "a list"}
_USUAL_KEYS = ("text", "content", "body", "document", "raw_content", "code")


class BadRowError(Exception):
    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}".rstrip())


def reject(error: BadRowError, batcher: Batcher, place: Callable[[], str]) -> None:
    """Stops the run, or counts the row."""
    if batcher.options.bad_rows == "fail":
        raise InputError(
            f"{batcher.name}, {place()}: {error} "
            "To count such rows and go on, pass --bad_rows=skip."
        ) from None
    batcher.skipped.add("bad_rows", example=f"{batcher.name}, {place()}: {error}")


def missing_key(key: str, kind: str, holds_text: dict[str, bool]) -> BadRowError:
    """`holds_text` has the names that were found, and whether each could be the one meant."""
    found = ", ".join(ascii(name[:40])[1:-1] for name in sorted(holds_text)[:12]) or "none"
    likely = sorted(
        filter(holds_text.get, holds_text),
        key=lambda name: (name.lower() != key.lower(), name.lower() not in _USUAL_KEYS),
    )
    remedy = f"Pass --text_key={ascii(likely[0][:40])[1:-1]}." if likely else ""
    return BadRowError(f'no "{key}" {kind} (found: {found})', remedy)


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f"{what} is {_KINDS.get(type(value), type(value).__name__)}, not text")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise BadRowError(f"{what} holds {half}, which is half of a character") from None
    return value
