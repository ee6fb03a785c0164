"""The types that a manifest's values must have, checked once so that no reader needs to."""

import functools
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


class _Input(Struct):
    url: str
    stamp: str
    size: int | None = None


class _Inputs(Struct):
    repeatable: bool
    count: int | UnsetType = UNSET
    size: int | UnsetType = UNSET
    files: list[_Input] | UnsetType = UNSET
    taken: list[list[Any]] | UnsetType = UNSET

    def __post_init__(self) -> None:
        missing = [key for key in ("count", "size", "files") if getattr(self, key) is UNSET]
        if missing and (self.repeatable or len(missing) < 3):  # An iterable has none of the three.
            raise ValueError(f"Object missing required field `{missing[0]}`")


class _Recipe(Struct):
    command: str
    options: dict[str, Any]
    inputs: _Inputs


class _Append(Struct):
    first_shard: int
    options: dict[str, Any]
    count: int
    size: int
    before: dict[str, Any] | None = None


class _File(Struct):
    size: int
    crc32c: str
    root: str | None = None


class _Tokenizer(Struct):
    name: str
    sha256: str
    file: str
    fields: list[str] | None = None


# These take the place of the annotations of `Manifest`, which allow more than the format does.
_NARROWER = {
    "kind": Literal["tokens", "rows"],
    "tokenizer": _Tokenizer | None,
    "vocab_size": _Size | None,
    "record_tokens": _Size | None,
    "samples_per_record": _Size,
    "files": dict[str, _File],
    "recipe": _Recipe,
    "appends": list[_Append],
}


@functools.cache
def _shape(manifest: Any) -> Any:
    types = manifest.__annotations__ | _NARROWER
    required = [(name, types.pop(name)) for name in ("kind", "schema", "shards")]
    return msgspec.defstruct("Manifest", [*required, *((n, t, None) for n, t in types.items())])


def checked(values: dict[str, Any], manifest: type) -> Any:
    """Converts some attributes of a `Manifest`, or raises a ValueError that names a wrong one."""
    if values.get("recipe") == {}:  # Another program wrote the dataset.
        values = {key: value for key, value in values.items() if key != "recipe"}
    try:
        return msgspec.convert(values, _shape(manifest))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
