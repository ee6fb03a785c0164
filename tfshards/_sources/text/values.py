"""The documents that records hold."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfshards._sources.records.batches import Absent, Batch, End, Objects
from tfshards._sources.records.options import BadRowError
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.options import missing_key

_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", list: "a list"}


def documents_of(batches: Iterable[Batch], batcher: Batcher) -> Iterator[TextBatch]:
    for batch in batches:
        if isinstance(batch, End):
            yield batcher.end(batch.lines + 1)
            continue
        texts, is_good = _texts_of(batch, batcher)
        sides = batcher.sides(batch.numbers, kept_fields(batch, batcher))
        yield from batcher.documents(texts, sides if is_good is None else sides.only(is_good))


def _texts_of(batch: Batch, batcher: Batcher) -> tuple[Sequence[str], list[bool] | None]:
    """Returns the text of each record that has one and, if others are rejected, which those are."""
    key = batcher.options.text_key
    values, texts, is_good = batch.column(key), [], [True] * len(batch)
    if set(map(type, values)) <= {str} and not batch.may_hold_halves:
        return values, None
    for index, value in enumerate(values):
        try:
            if value is Absent:
                assert isinstance(batch, Objects)
                raise _missing(key, batch.objects[index])
            texts.append(checked_text(_decoded(value, key), f'"{key}"'))
        except BadRowError as error:
            batcher.reject(error, batch.place(index))
            is_good[index] = False
    return texts, is_good


def kept_fields(batch: Batch, batcher: Batcher) -> list[bytes]:
    """Returns each record's `Sides.kept`. A field that a record lacks is left out, and counted."""
    if not (names := batcher.options.keep):
        return []
    columns = [batch.column(name) for name in names]
    for name, column in zip(names, columns, strict=True):
        advice = f'The first: {batcher.name} has a row with no "{name}". Check --keep.'
        batcher.skipped.note("missing_fields_to_keep", sum(v is Absent for v in column), advice)
    rows = (zip(names, values, strict=True) for values in zip(*columns, strict=True))
    return [_JSON({k: v for k, v in row if v is not Absent}).encode() for row in rows]


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


_JSON = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode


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
