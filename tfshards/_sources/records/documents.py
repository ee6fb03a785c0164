"""What the sources of documents share: the holdout, and the fields to keep with each origin."""

import dataclasses
import json
from typing import Any

from tfshards._base.errors import OptionError
from tfshards._sources.holdout import Holdout
from tfshards._sources.records.batches import Absent, Batch
from tfshards._sources.records.options import BadRowError, Reading, RecordOptions

_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", list: "a list"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DocumentOptions(RecordOptions):
    holdout: Holdout = dataclasses.field(default_factory=Holdout)
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in {"file", "row"}.intersection(self.keep):
            raise OptionError(f'keep cannot name "{name}", which every origin has of its own.')
        super().__post_init__()

    def recipe(self) -> dict[str, object]:
        return super().recipe() | self.own_recipe() | self.holdout.recipe()

    def own_recipe(self) -> dict[str, object]:
        return {"keep": ",".join(self.keep)} if self.keep else {}


def kept_fields(batch: Batch, reading: Reading) -> list[bytes]:
    """Returns each record's `Sides.kept`. A field that a record lacks is left out, and counted."""
    assert isinstance(reading.options, DocumentOptions)
    if not (names := reading.options.keep):
        return []
    columns = [batch.column(name) for name in names]
    for name, column in zip(names, columns, strict=True):
        advice = f'The first: {reading.name} has a row with no "{name}". Check --keep.'
        reading.skipped.note("missing_fields_to_keep", sum(v is Absent for v in column), advice)
    rows = (zip(names, values, strict=True) for values in zip(*columns, strict=True))
    return [_JSON({k: v for k, v in row if v is not Absent}).encode() for row in rows]


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


_JSON = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode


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
