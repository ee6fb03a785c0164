"""What an export writes beside the values in HDF5 and Parquet, and an import reads back."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfshards._format.columns import splits_of
from tfshards._format.nesting import ColumnType, leaves_of, member_name

# Attributes of an HDF5 dataset: a dtype that HDF5 lacks, and the shape of rows with a free axis.
DTYPE_ATTRIBUTE, SHAPE_ATTRIBUTE = "tfshards_dtype", "tfshards_shape"
ARROW_DTYPE_KEY = "tfshards.dtype"  # In the metadata of a column whose dtype Arrow lacks.
ARROW_DERIVED_KEY = "tfshards.derived"  # In that of a column that only repeats what others hold.
_HUGGING_FACE = "huggingface"  # In the metadata of a table. `datasets` keeps its types here.


def nested_array(
    kind: Any, is_valid: np.ndarray, children: list[Any], lengths: np.ndarray | None = None
) -> Any:
    """Returns an Arrow array of structs, lists or maps. Lists of a fixed size have no `lengths`."""
    import pyarrow

    buffers = [None if is_valid.all() else pyarrow.array(is_valid).buffers()[1]]
    if lengths is not None:
        width = pyarrow.int64() if pyarrow.types.is_large_list(kind) else pyarrow.int32()
        buffers.append(pyarrow.array(splits_of(lengths), width).buffers()[1])
    return pyarrow.Array.from_buffers(kind, len(is_valid), buffers, children=children)


def class_metadata(class_names: Mapping[str, list[str]], row: ColumnType) -> dict[str, str] | None:
    """Returns the metadata of an Arrow table in which `datasets` finds the names of classes."""
    named = {leaf.name: class_names.get(leaf.field_name) for leaf in leaves_of(row)}

    def feature(kind: ColumnType, name: str | None) -> dict[str, Any]:
        if kind.items:
            inner = feature(kind.items, name)
            return inner and {"feature": inner, "length": kind.size, "_type": "Sequence"}
        if kind.dtype == "int64" and (classes := named[str(name)]):
            return {"names": classes, "_type": "ClassLabel"}
        members = {key: feature(each, member_name(name, key)) for key, each in kind.members.items()}
        return {key: each for key, each in members.items() if each}

    features = feature(row, None)
    return {_HUGGING_FACE: json.dumps({"info": {"features": features}})} if features else None


def read_class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """Returns the names of each field's classes.

    Malformed metadata gives none rather than an error, since the values are usable without names.
    """
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(_labels(json.loads(metadata[_HUGGING_FACE.encode()])["info"]["features"], ()))
    return {}


def _labels(feature: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):  # `datasets` before 4.0 wrote a list's type as a list of one.
        yield from _labels(feature[0], keys)
    elif not isinstance(feature, dict):
        return
    elif not isinstance(kind := feature.get("_type"), str):
        for key, member in feature.items():
            yield from _labels(member, (*keys, key))
    elif kind == "ClassLabel" and feature.get("names"):
        yield "/".join(keys), list(map(str, feature["names"]))
    elif "feature" in feature:
        yield from _labels(feature["feature"], keys)
