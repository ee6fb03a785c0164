"""What an export writes beside the values in HDF5 and Parquet, and an import reads back."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tfshards._format.schema import Schema

# Attributes of an HDF5 dataset: a dtype that HDF5 lacks, and the shape of rows with a free axis.
DTYPE_ATTRIBUTE, SHAPE_ATTRIBUTE = "tfshards_dtype", "tfshards_shape"
ARROW_DTYPE_KEY = "tfshards.dtype"  # In the metadata of a column whose dtype Arrow lacks.
_HUGGING_FACE = "huggingface"  # In the metadata of a table. `datasets` keeps its types here.


def class_metadata(class_names: Mapping[str, list[str]], schema: Schema) -> dict[str, str] | None:
    """Returns the metadata of an Arrow table in which `datasets` finds the names of classes."""
    features = {}
    for name, classes in class_names.items():
        if schema[name].dtype != "int64":
            continue
        feature: dict[str, Any] = {"names": classes, "_type": "ClassLabel"}
        for length in reversed(schema[name].shape):
            feature = {"feature": feature, "length": length, "_type": "Sequence"}
        features[name] = feature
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
