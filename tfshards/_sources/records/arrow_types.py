"""Arrow's many ways to store the same values, reduced to the plain ones."""

import json
import math
import pickletools
import re
from typing import Any, cast

import numpy as np

from tfshards._format.interchange import nested_array

TENSOR = b"tfshards.tensor"  # In a field's metadata, this says that its lists were a tensor.
_NAME, _ABOUT = b"ARROW:extension:name", b"ARROW:extension:metadata"
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_PYTHON_KNOWS = ("extension<arrow.uuid>", "extension<arrow.bool8>")  # These stay as they are.
_OFFSET = re.compile(r"([-+])(\d\d):(\d\d)")
_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


def no_rows(schema: Any, pyarrow: Any) -> Any:
    """Returns an empty batch. pyarrow's own functions make invalid runs, or lack some types."""

    def empty(kind: Any) -> Any:
        if not kind.num_fields or isinstance(kind, pyarrow.BaseExtensionType):
            return pyarrow.nulls(0, kind)
        buffers = [None, *[pyarrow.py_buffer(bytes(8))] * (kind.num_buffers - 1)]
        children = [empty(kind.field(n).type) for n in range(kind.num_fields)]
        return pyarrow.Array.from_buffers(kind, 0, buffers, children=children)

    return pyarrow.RecordBatch.from_arrays(list(map(empty, schema.types)), schema=schema)


def plain_table(table: Any, pyarrow: Any) -> Any:
    """Returns a batch with no dictionaries, runs, views or extension types, at any depth.

    Few of pyarrow's functions know those, and a slice of one holds on to all that it was cut from.
    """
    if not any(_is_special(field, pyarrow) for field in table.schema):
        return table
    pairs = [_plain(field, table[n], pyarrow) for n, field in enumerate(table.schema)]
    schema = pyarrow.schema([field for field, _ in pairs], table.schema.metadata)
    return pyarrow.RecordBatch.from_arrays([array for _, array in pairs], schema=schema)


def _is_special(field: Any, pyarrow: Any) -> bool:
    if str(kind := field.type) in _PYTHON_KNOWS:
        return False
    packed = (pyarrow.BaseExtensionType, pyarrow.DictionaryType, pyarrow.RunEndEncodedType)
    if isinstance(kind, (*packed, pyarrow.ListViewType, pyarrow.LargeListViewType)):
        return True
    if str(kind) in _VIEWS or _NAME in (field.metadata or {}):
        return True
    return any(_is_special(kind.field(n), pyarrow) for n in range(kind.num_fields))


def _plain(field: Any, array: Any, pyarrow: Any) -> tuple[Any, Any]:
    """Returns a field and its values, both of a plain type."""
    kind, types = array.type, pyarrow.types
    if not _is_special(field := field.with_type(kind), pyarrow) or types.is_union(kind):
        return field, array
    if isinstance(kind, pyarrow.BaseExtensionType) or _NAME in (field.metadata or {}):
        return _unwrapped(field, array, pyarrow)
    if types.is_dictionary(kind):
        field, values = _plain(field, array.dictionary, pyarrow)
        return field, values.take(array.indices)
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends, array.offset + np.arange(len(array)), "right")
        first, last = (runs[0], runs[-1]) if len(runs) else (0, -1)
        field, values = _plain(field, array.values[first : last + 1], pyarrow)
        return field, values.take(runs - first)
    if str(kind) in _VIEWS:
        try:
            array = array.cast(_VIEWS[str(kind)])
        except pyarrow.ArrowNotImplementedError:  # Before pyarrow 18.
            array = pyarrow.array(array.to_pylist(), _VIEWS[str(kind)])
    else:
        array = _with_plain_children(array, pyarrow)
    return field.with_type(array.type), array


def _with_plain_children(array: Any, pyarrow: Any) -> Any:
    kind, types, is_valid = array.type, pyarrow.types, _is_valid(array)
    if types.is_struct(kind):
        pairs = [_plain(field, array.field(n), pyarrow) for n, field in enumerate(kind)]
        kind = pyarrow.struct([field for field, _ in pairs])
        return nested_array(kind, is_valid, [member for _, member in pairs])
    lengths, items = list_parts(array)
    field, items = _plain(kind.field(0), items, pyarrow)
    if types.is_fixed_size_list(kind):
        return nested_array(pyarrow.list_(field, kind.list_size), is_valid, [items])
    if types.is_map(kind):
        return nested_array(pyarrow.map_(*field.type), is_valid, [items], lengths)
    list_of = pyarrow.large_list if str(kind).startswith("large") else pyarrow.list_
    return nested_array(list_of(field), is_valid, [items], lengths)


def _is_valid(array: Any) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False)


def list_parts(array: Any) -> tuple[np.ndarray, Any]:
    """Returns the lengths of some lists or maps, and their items. A null may have items too."""
    if hasattr(array, "sizes"):
        return array.sizes.to_numpy().astype(np.int64) * _is_valid(array), array.flatten()
    if not len(array):
        return np.zeros(0, np.int64), array.values[:0]
    if hasattr(array, "offsets"):
        offsets = array.offsets.to_numpy().astype(np.int64)
    else:
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    return np.diff(offsets), array.values[offsets[0] : offsets[-1]]


def _unwrapped(field: Any, array: Any, pyarrow: Any) -> tuple[Any, Any]:
    """Returns what an extension type stores. A tensor becomes lists within lists."""
    kind, about = array.type, dict(field.metadata or {})
    name, content = about.pop(_NAME, b""), about.pop(_ABOUT, b"")
    if isinstance(kind, pyarrow.ExtensionType):  # Its library is imported, and has registered it.
        name, content = kind.extension_name.encode(), kind.__arrow_ext_serialize__()
    field, array = _plain(field.with_metadata(about), getattr(array, "storage", array), pyarrow)
    if isinstance(kind, pyarrow.FixedShapeTensorType):
        shape, order = kind.shape, kind.permutation
    else:
        shape, order = _ray_shape(content) if name in _RAY_TENSORS else [], None
    if not shape or 0 in shape:
        return field, array
    is_valid, (lengths, items) = _is_valid(array), list_parts(array.drop_null())
    if (lengths != math.prod(shape)).any():
        raise pyarrow.ArrowInvalid(f'a tensor in "{field.name}" lacks its shape of {shape}')
    if order or not is_valid.all():
        within = np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape)))
        places = np.add.outer((is_valid.cumsum() - 1) * within.size, within).ravel()
        items = items.take(pyarrow.array(places, mask=~is_valid.repeat(within.size)))
        shape = within.shape
    for size in reversed(shape[1:]):
        items = pyarrow.FixedSizeListArray.from_arrays(items, size)
    array = nested_array(pyarrow.list_(items.type, shape[0]), is_valid, [items])
    return field.with_type(array.type).with_metadata(about | {TENSOR: b""}), array


def _ray_shape(content: bytes) -> list[int]:
    """Reads the shape of Ray's tensors. Some versions pickle it, and a pickle is never loaded."""
    try:
        if not content.startswith(b"\x80"):
            return list(map(int, json.loads(content)))
        steps = pickletools.genops(content)
        return [cast(int, size) for step, size, _ in steps if step.name.startswith("BININT")]
    except (ValueError, TypeError):
        return []


def python_values(array: Any) -> list[Any]:
    """Returns an array's values. A time that Python cannot hold becomes its text."""
    try:
        return array.to_pylist()
    except UnicodeError:
        raise
    except (ValueError, OverflowError):
        return list(map(_python_value, array))


def _python_value(value: Any) -> Any:
    import pyarrow

    if not value.is_valid:
        return None
    if isinstance(value, pyarrow.StructScalar):
        return {key: _python_value(member) for key, member in value.items()}
    if isinstance(value, pyarrow.MapScalar):
        return [tuple(entry.values()) for entry in python_values(value.values)]
    if isinstance(value, pyarrow.ListScalar):
        return python_values(value.values)
    try:
        return value.as_py()
    except (ValueError, OverflowError):
        return as_text(pyarrow.repeat(value, 1), pyarrow)[0].as_py()


def as_text(array: Any, pyarrow: Any) -> Any:
    """Returns strings, times or decimals as text, which loses nothing of them."""
    if pyarrow.types.is_duration(array.type):
        counts = array.cast(pyarrow.int64()).cast(pyarrow.string())
        array = pyarrow.compute.binary_join_element_wise(counts, array.type.unit, "")
    elif offset := _OFFSET.fullmatch(getattr(array.type, "tz", None) or ""):
        # Older versions of pyarrow know only the zones that have names.
        sign, hours, minutes = offset.groups()
        shift = pyarrow.scalar(int(sign + hours) * 3600 + int(sign + minutes) * 60, "duration[s]")
        local = pyarrow.compute.add(array.cast(pyarrow.timestamp(array.type.unit)), shift)
        texts = local.cast(pyarrow.string())
        array = pyarrow.compute.binary_join_element_wise(texts, sign + hours + minutes, "")
    return array.cast(pyarrow.large_string())
