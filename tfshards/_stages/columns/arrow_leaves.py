"""Flattens Parquet and Arrow columns into leaves (see `leaves.py`), using their declared types."""

import json
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format.interchange import ARROW_DTYPE_KEY, read_class_names
from tfshards._format.schema import numpy_dtype
from tfshards._sources.formats.arrow import NO_ROWS, require_pyarrow
from tfshards._stages.columns.leaves import Leaf, Leaves, Place
from tfshards._stages.columns.options import JSON

_PARTS = {"complex64": "float32", "complex128": "float64"}


def add_table(leaves: Leaves, table: Any, file: str) -> None:
    pyarrow, rows = require_pyarrow(), np.arange(len(table))
    for field, array in zip(table.schema, table.columns, strict=True):
        name = field.name
        try:
            _add(leaves, Place(name, rows), array, pyarrow)
            dtype = (field.metadata or {}).get(ARROW_DTYPE_KEY.encode(), b"").decode()
            if name in leaves.found and name not in leaves.options.dtypes:
                leaves.found[name] = _as_exported(leaves.found[name], dtype)
        except MemoryError:
            raise
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f'{file}: the column "{name}" holds {array.type}, and cannot be read '
                f"({str(error)[:200]}). Leave it out with --columns."
            ) from None
    if NO_ROWS in (metadata := table.schema.metadata or {}):
        leaves.found = {name: leaf._replace(has_rows=False) for name, leaf in leaves.found.items()}
    for name, names in read_class_names(metadata).items():
        if name in leaves.found:
            leaves.found[name] = leaves.found[name]._replace(classes=json.dumps(names))


def _as_exported(leaf: Leaf, dtype: str) -> Leaf:
    """Restores a bfloat16 or complex column that `export` wrote. Parquet has neither dtype."""
    if (dtype, leaf.declared) == ("bfloat16", "float32"):
        return Leaf(leaf.place, leaf.values.astype(numpy_dtype(dtype)), dtype)
    if _PARTS.get(dtype) == leaf.declared and leaf.place.axes and leaf.place.axes[-1].fixed == 2:
        *axes, pairs = leaf.place.axes
        place = leaf.place._replace(rows=pairs.rows, axes=tuple(axes))
        if len(leaf.values) == 2 * len(pairs.rows):
            return Leaf(place, leaf.values.view(dtype), dtype)
    return leaf


def _add(leaves: Leaves, place: Place, array: Any, pyarrow: Any) -> None:
    if not leaves.options.wants(place.name):
        return
    if leaves.options.dtypes.get(place.name) == JSON:
        return leaves.add_json(place, array.to_pylist())
    array, types = _plain(array, pyarrow), pyarrow.types
    if array.null_count:
        place = leaves.add_nulls(place, array.is_null().to_numpy(zero_copy_only=False))
        array = array.drop_null()
    if types.is_struct(kind := array.type):
        members = {field.name: each for field, each in zip(kind, array.flatten(), strict=True)}
        if _is_media(members, place, leaves):
            return _add_media(leaves, place, members["bytes"], pyarrow)
        for key, member in members.items():
            _add(leaves, place.member(key), member, pyarrow)
    elif types.is_nested(kind) and hasattr(kind, "value_type"):
        fixed = getattr(kind, "list_size", None)
        lengths = array.value_lengths().to_numpy().astype(np.int64)
        _add(leaves, place.items(lengths, fixed), array.flatten(), pyarrow)
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        values = array.to_numpy(zero_copy_only=False)
        leaves.add(Leaf(place, values, values.dtype.name))
    elif types.is_null(kind):
        leaves.add(Leaf(place, []))
    else:
        # Times and decimals have no dtype here, and their text loses nothing.
        dtype = "bytes" if "binary" in str(kind) else "string"
        array = array.cast(pyarrow.large_binary() if dtype == "bytes" else pyarrow.large_string())
        leaves.add(Leaf(place, array.to_numpy(zero_copy_only=False).tolist(), dtype))


def _plain(array: Any, pyarrow: Any) -> Any:
    """Converts dictionaries, maps and other special Arrow types to plain ones."""
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _plain(array.storage, pyarrow)
    if pyarrow.types.is_dictionary(kind):
        return _plain(_plain(array.dictionary, pyarrow).take(array.indices), pyarrow)
    if pyarrow.types.is_map(kind):
        return array.cast(pyarrow.list_(pyarrow.struct([kind.key_field, kind.item_field])))
    if pyarrow.types.is_duration(kind):
        counts = array.cast(pyarrow.int64()).to_pylist()
        return pyarrow.array([n if n is None else f"{n}{kind.unit}" for n in counts], "string")
    if str(kind) in ("string_view", "binary_view"):
        return array.cast(f"large_{str(kind).removesuffix('_view')}")
    return array


def _is_media(members: dict[str, Any], place: Place, leaves: Leaves) -> bool:
    """Whether a struct is a Hugging Face image or sound, of which only the `bytes` are kept.

    Such a struct has a file's `bytes` and its `path`. It is treated like any other struct if
    `columns` names one of its members.
    """
    is_part_named = any(each.startswith(f"{place.name}/") for each in leaves.options.columns)
    return members.keys() == {"bytes", "path"} and not is_part_named


def _add_media(leaves: Leaves, place: Place, content: Any, pyarrow: Any) -> None:
    content = _plain(content, pyarrow)
    is_null = content.is_null().to_numpy(zero_copy_only=False)
    place = leaves.add_nulls(place, is_null, "has a file's path, and not its bytes")
    _add(leaves, place, content.drop_null(), pyarrow)
