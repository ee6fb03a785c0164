"""The types that a manifest's values must have, checked once so that no reader needs to."""

from typing import Any, NamedTuple


class Or(NamedTuple):
    """Matches a value that has `shape` or equals `plain`. An absent key counts as None."""

    shape: Any
    plain: Any = None


# A shape is a type, a list of one shape, or a dict of shapes, in which `str` stands for any key.
_FILE = {"url": str, "size": Or(int), "stamp": str}
_INPUTS = {"repeatable": bool, "count": int, "size": int, "files": [_FILE]}
_RECIPE = {"command": str, "options": dict, "inputs": Or(_INPUTS, {"repeatable": False})}
_APPEND = {"first_shard": int, "options": dict, "count": int, "size": int, "before": Or(dict)}
MANIFEST_SHAPE = {
    "checksum": Or(str),
    "original": Or(str),
    "appends": [_APPEND],
    "adopted": bool,
    "samples_per_record": int,
    "shared_fields": [str],
    "index_fields": [str],
    "class_names": {str: [str]},
    "files": {str: {"size": int, "crc32c": str, "root": Or(str)}},
    "tokenizer": Or({"name": str, "sha256": str, "file": str, "fields": Or([str])}),
    "recipe": Or(_RECIPE, {}),
    "skipped": {str: int},
    "noted": {str: int},
    "layouts": {str: int},
    "lengths": {str: int},
    "splits": {str: int},
    "warnings": [str],
    "software": {str: str},
}


def check_shape(value: Any, shape: Any, name: str) -> None:
    """Raises a ValueError that names the first value of a wrong type.

    >>> check_shape({"a": [1, "2"]}, {"a": [int]}, "it")
    Traceback (most recent call last):
    ValueError: an item of "a" should be of type int, and is '2'
    """
    if isinstance(shape, Or):
        return None if value == shape.plain else check_shape(value, shape.shape, name)
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if type(value) != kind:  # noqa: E721  A bool must not pass for an int.
        raise ValueError(f"{name} should be of type {kind.__name__}, and is {value!r:.80}")
    if isinstance(shape, list):
        for item in value:
            check_shape(item, shape[0], f"an item of {name}")
    elif isinstance(shape, dict):
        for key, inner in (dict.fromkeys(value, shape[str]) if str in shape else shape).items():
            check_shape(value.get(key), inner, f'"{key}"')
