"""The `features.json` of TensorFlow Datasets, as the fields that its records hold."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfshards._format.schema import MAX_RANK, Field, list_kind


class Leaf(NamedTuple):
    """A field. If it is a class label, `labels` is the name of the file of its classes."""

    name: str
    field: Field
    labels: str = ""


class _Place(NamedTuple):
    """The keys of the dicts around a feature, and the lengths of the sequences around it."""

    keys: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()

    def under(self, key: str) -> "_Place":
        return self._replace(keys=(*self.keys, key))

    def within(self, length: Any) -> "_Place":
        return self._replace(lengths=(*self.lengths, -1 if length is None else int(length)))


def labels_file(keys: tuple[str, ...]) -> str:
    return "-".join(key.replace("/", ".") for key in keys) + ".labels.txt"


def leaves_of(feature: dict[str, Any], place: _Place = _Place()) -> Iterator[Leaf]:  # noqa: B008
    """Yields the fields of a feature. A user-defined class of feature yields none."""
    name = (feature.get("pythonClassName") or feature["type"]).rpartition(".")[2]
    # Older versions wrote the content as plain JSON or as text, and newer ones under a key.
    content = feature.get("content", next((v for v in feature.values() if type(v) is dict), {}))
    content = json.loads(content) if isinstance(content, str) else content
    if len(place.keys) + len(place.lengths) > 4 * MAX_RANK:
        raise ValueError("it is nested too deep")
    if name == "FeaturesDict" or "featuresDict" in feature:
        is_plain = "type" in feature and "proto_cls" not in feature
        for key, each in (content if is_plain else content.get("features", {})).items():
            yield from leaves_of(each, place.under(key))
    elif name in ("Sequence", "Dataset") or "sequence" in feature:
        yield from leaves_of(content["feature"], place.within(content.get("length", 0)))
    elif name == "Translation":
        for language in content["languages"]:
            yield from _tensor(place.under(language), "string")
    elif name == "TranslationVariableLanguages":
        for key in ("language", "translation"):
            yield from _tensor(place.within(-1).under(key), "string")
    elif name == "Video":
        yield from _tensor(place.within((_shape(content) or (-1,))[0]), "bytes")
    elif name in ("Image", "LabeledImage") or content.get("lazyDecode"):
        yield from _tensor(place, "bytes")  # The value stays an encoded file, such as a PNG.
    elif name == "Text" and not content:
        yield from _tensor(place, "string")
    elif name == "ClassLabel":
        first, *others = _tensor(place, "int64")
        yield from (first._replace(labels=labels_file(place.keys)), *others)
    elif name == "BBoxFeature":
        yield from _tensor(place, "float32", (4,))
    elif name in ("Tensor", "Scalar", "Audio") or "tensor" in feature:
        dtype = "bytes" if content["dtype"] in ("string", "object") else content["dtype"]
        place = place.within(-1) if content.get("optional") and not place.lengths else place
        yield from _tensor(place, dtype, _shape(content), content.get("encoding", "none").lower())


def _shape(content: dict[str, Any]) -> tuple[int, ...]:
    shape = content.get("shape") or []
    sizes = shape.get("dimensions", []) if isinstance(shape, dict) else shape
    return tuple(-1 if size is None else int(size) for size in sizes)


def _tensor(
    place: _Place, dtype: str, shape: tuple[int, ...] = (), encoding: str = "none"
) -> Iterator[Leaf]:
    """Yields the fields that store a tensor.

    TFDS stores a tensor with several free axes flat, beside features that give its shape.
    """
    if shape.count(-1) > 1:
        yield from _tensor(place.under("value"), dtype, (-1,), encoding)
        yield from _tensor(place.under("shape"), "int32", (len(shape),))
        return
    name, lengths, others = "/".join(place.keys), place.lengths, []
    if len(lengths) > 1:
        names = (f"{name}/ragged_row_lengths_{number}" for number in range(len(lengths) - 1))
        others = [Leaf(each, Field("int64", (-1,))) for each in names]
        name, lengths = f"{name}/ragged_flat_values", (-1,)
    stored_as = list_kind(dtype)
    if encoding != "none":
        stored_as = f"{'zlib' if encoding == 'zlib' else 'chunks' if lengths else 'raw'}:{dtype}"
    if lengths and -1 in shape:
        # Each encoded element is one string of any length, and decoding would lose their
        # boundaries, so they stay bytes.
        field = Field("bytes", lengths) if encoding != "none" else Field(dtype, (-1,), stored_as)
    else:
        field = Field(dtype, (*lengths, *shape), stored_as)
    yield from (Leaf(name, field), *others)
