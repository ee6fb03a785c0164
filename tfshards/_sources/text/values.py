"""The text that records hold."""

from collections.abc import Sequence
from typing import Any

from tfshards._sources.records.batches import Absent, Batch, Objects
from tfshards._sources.records.options import BadRowError
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.options import missing_key

_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", list: "a list"}


def texts_of(batch: Batch, batcher: Batcher) -> Sequence[str]:
    """Returns the text of each record that has one, and rejects the others."""
    key = batcher.options.text_key
    values, texts = batch.column(key), []
    if set(map(type, values)) <= {str} and not batch.may_hold_halves:
        return values
    for index, value in enumerate(values):
        try:
            if value is Absent:
                assert isinstance(batch, Objects)
                raise _missing(key, batch.objects[index])
            texts.append(checked_text(_decoded(value, key), f'"{key}"'))
        except BadRowError as error:
            batcher.reject(error, batch.place(index))
    return texts


def _missing(key: str, record: dict[str, Any]) -> BadRowError:
    error = missing_key(key, "key", {k: isinstance(v, str | bytes) for k, v in record.items()})
    for name, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and key in value[0]:
            problem = f'no "{key}" key, but the items under "{name[:40]}" have one'
            return BadRowError(problem, "Make them the records, as with `jq -c '.KEY[]'`.")
    return error


def _decoded(value: Any, key: str) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise BadRowError(f'"{key}" is not utf-8 text') from None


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
