"""Extracts the text of each record, as a document."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfshards._sources.holdout import field_keys
from tfshards._sources.records.batches import Absent, Batch, End, Objects
from tfshards._sources.records.documents import checked_text, kept_fields
from tfshards._sources.records.options import BadRowError
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.options import missing_key


def documents_of(batches: Iterable[Batch], batcher: Batcher) -> Iterator[TextBatch]:
    for batch in batches:
        if isinstance(batch, End):
            yield batcher.end(batch.lines + 1)
            continue
        texts, is_good = _texts_of(batch, batcher)
        sides = batcher.sides(batch.numbers, kept_fields(batch, batcher))
        keys = None
        if not batcher.options.is_split_by_text:
            good = batch.without({n for n, is_so in enumerate(is_good or ()) if not is_so})
            keys = field_keys(good, batcher.options.holdout.fields, batcher)
        yield from batcher.documents(texts, sides if is_good is None else sides.only(is_good), keys)


def _texts_of(batch: Batch, batcher: Batcher) -> tuple[Sequence[str], list[bool] | None]:
    """Returns the records' texts, and a flag for each record that says whether it had one.

    The flags may be None, which means that no record was rejected.
    """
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


def _missing(key: str, record: dict[str, Any]) -> BadRowError:
    error = missing_key(key, "key", {k: isinstance(v, str | bytes) for k, v in record.items()})
    for name, value in record.items() if error.advises_skipping else ():
        if isinstance(value, list) and value and isinstance(value[0], dict) and key in value[0]:
            problem = f'no "{key}" key, but the items under "{name[:40]}" have one'
            return BadRowError(problem, "Make them the records, as with `jq -c '.KEY[]'`.")
    return error


def _decoded(value: Any, key: str) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise BadRowError(f'"{key}" is not utf-8 text') from None
