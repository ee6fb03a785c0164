"""A row dataset's fields as Arrow columns, nested and typed as in the table that they came from."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError
from tfshards._build.runner import Runner
from tfshards._build.survey import surveyed
from tfshards._flow.batch import Batch
from tfshards._flow.encoded import columns_of
from tfshards._flow.flow import Flow
from tfshards._format.columns import Columns, flatten
from tfshards._format.interchange import ARROW_DTYPE_KEY, class_metadata, nested_array
from tfshards._format.nesting import ColumnType, Leaf, leaves_of, member_name, read_type
from tfshards._format.schema import STRINGS
from tfshards._format.stored import Stored

# Earlier versions of pyarrow write a null list of a fixed size, and then cannot read it. No version
# reads one that is required, within a null.
_READS_NULL_FIXED_LISTS = 26


@dataclasses.dataclass(frozen=True)
class Rows:
    """Turns batches into Arrow's. `types` has the Arrow types that texts and bytes stand for."""

    data: Stored
    row: ColumnType
    leaves: dict[str, Leaf]
    types: dict[str, str]

    @classmethod
    def of(cls, data: Stored, flow: Flow, runner: Runner) -> "Rows":
        """Checks the times and decimals first, since a fill or an append may add any text."""
        for name, field in data.manifest.schema.items():
            if 0 in field.shape:
                raise DatasetError(f'{data.path}: "{name}" is {field}, which Parquet cannot hold.')
        row = read_type(data.path, data.manifest)
        leaves = {leaf.name: leaf for leaf in leaves_of(row)}
        types = {name: leaf.type.arrow for name, leaf in leaves.items() if leaf.type.arrow}
        rows = cls(data, row, leaves, types)
        if all(kind.startswith("large_") for kind in types.values()):
            return rows
        checking = dataclasses.replace(flow.mapped(rows._misfits), label="types")
        misfits = surveyed(runner, checking, _union)
        for name, kind in list(types.items()):
            fitting = (each for each in _choices(kind) if [name, each] not in misfits)
            types[name] = next(fitting, "")
            if not types[name] and kind != "null":
                log.warning(f'"{name}" has values that are no {kind}, so it is written as stored.')
        return rows

    def _misfits(self, batch: Batch) -> list[list[str]]:
        columns, found = columns_of(batch, self.data.manifest.schema), []
        for name, kind in self.types.items():
            values = self._values(columns, self.leaves[name])
            for each in _choices(kind):
                try:
                    _parsed(values, each)
                except (ValueError, NotImplementedError):
                    found.append([name, each])
        return found

    def table(self, batch: Batch) -> Any:
        import pyarrow

        columns, is_real = columns_of(batch, self.data.manifest.schema), np.ones(batch.count, bool)
        fields, arrays = self._members(columns, self.row, None, 0, is_real, False)
        about = class_metadata(self.data.manifest.class_names, self.row)
        return pyarrow.RecordBatch.from_arrays(arrays, schema=pyarrow.schema(fields, about))

    def _members(
        self, columns: Columns, kind: ColumnType, name: str | None, *place: Any
    ) -> tuple[list[Any], list[Any]]:
        import pyarrow

        fields, arrays = [], []
        for key, member in kind.members.items():
            arrays.append(self._array(columns, member, own := member_name(name, key), *place))
            dtype = self.leaves[own].type.dtype if own in self.leaves else ""
            about = {ARROW_DTYPE_KEY: dtype} if dtype == "bfloat16" or "complex" in dtype else None
            fields.append(pyarrow.field(key, arrays[-1].type, not member.required, about))
        return fields, arrays

    def _array(
        self,
        columns: Columns,
        kind: ColumnType,
        name: str,
        axis: int,
        is_real: np.ndarray,
        may_be_null: bool,
    ) -> Any:
        """Returns the slots of a column, or of a part of one whose first axis is `axis`.

        Arrow has slots for the members of null structs too, and those are not `is_real`.
        """
        import pyarrow

        leaf, is_present = self.leaves[next(leaves_of(kind, name)).name], is_real.copy()
        if kind.optional:
            is_present[is_real] = leaf.lengths(columns, axis)
            axis, may_be_null = axis + 1, True
        is_valid = np.ones_like(is_real) if kind.required else is_present
        if kind.form == "struct":
            fields, arrays = self._members(columns, kind, name, axis, is_present, may_be_null)
            return nested_array(pyarrow.struct(fields), is_valid, arrays)
        if kind.items is None:
            values = _parsed(self._values(columns, leaf), self.types.get(name, ""))
            return _spread(values, is_present, kind.required)
        major = int(pyarrow.__version__.partition(".")[0])
        is_fixed = kind.size > 0 and kind.arrow in ("", "tensor")
        is_fixed &= not may_be_null or (major >= _READS_NULL_FIXED_LISTS and not kind.required)
        if is_fixed:
            inner, lengths = np.repeat(is_present, kind.size), None
        else:
            lengths = np.zeros(len(is_present), np.int64)
            lengths[is_present] = kind.size if kind.size > 0 else leaf.lengths(columns, axis)
            inner = np.ones(lengths.sum(), bool)
        items = self._array(columns, kind.items, name, axis + 1, inner, is_fixed and may_be_null)
        field = pyarrow.field("item", items.type, not kind.items.required)
        if is_fixed:
            array = nested_array(pyarrow.list_(field, kind.size), is_valid, [items])
            return _as_tensor(array, is_valid) if kind.arrow == "tensor" else array
        if kind.arrow == "map" and len(kind.items.members) == 2 and not items.type[0].nullable:
            return nested_array(pyarrow.map_(*items.type), is_valid, [items], lengths)
        list_of = pyarrow.large_list if kind.arrow == "large_list" else pyarrow.list_
        return nested_array(list_of(field), is_valid, [items], lengths)

    def _values(self, columns: Columns, leaf: Leaf) -> Any:
        """Returns a leaf's values. A bfloat16 becomes a float32, and a complex number a pair."""
        import pyarrow

        values, dtype = flatten(columns[leaf.field_name]).values, leaf.type.dtype
        if "complex" in dtype:
            parts = np.ascontiguousarray(values).view(values.real.dtype)
            return pyarrow.FixedSizeListArray.from_arrays(pyarrow.array(parts), 2)
        if dtype not in STRINGS:
            return pyarrow.array(values.astype(np.float32) if dtype == "bfloat16" else values)
        array = pyarrow.array(values, pyarrow.binary())
        try:
            return array.cast(pyarrow.string()) if dtype == "string" else array
        except pyarrow.ArrowInvalid:
            raise DatasetError(
                f'{self.data.path}: "{leaf.field_name}" holds text that is not UTF-8.'
            ) from None


def _union(lists: Iterable[list[list[str]]]) -> list[list[str]]:
    return list(map(list, {tuple(pair) for each in lists for pair in each}))


def _choices(kind: str) -> list[str]:
    """Returns the types to try. INT96 times may lie beyond the range of nanoseconds."""
    return [kind, kind.replace("[ns", "[us")] if kind.startswith("timestamp[ns") else [kind]


def _parsed(texts: Any, kind: str) -> Any:
    """Converts text to an Arrow type, which is given as pyarrow prints it, or raises ValueError."""
    import pyarrow
    import pyarrow.compute

    name, *arguments = re.split(r"[\[(]|, (?:tz=)?", kind.rstrip("])"))
    if not name or name == "null":
        if name and len(texts):
            raise ValueError("There are values.")
        return pyarrow.nulls(0) if name else texts
    if name == "timestamp":
        if arguments[0] == "us":
            texts = pyarrow.compute.replace_substring_regex(texts, r"(\.\d{6})000", r"\1")
        times = texts.cast(pyarrow.timestamp(*arguments))
        if arguments[0] == "ns" and not _keeps_its_years(times, texts):
            raise ValueError("It is out of range.")
        return times
    if name.startswith("decimal") and hasattr(pyarrow, name):
        return texts.cast(getattr(pyarrow, name)(*map(int, arguments)))
    if name == "extension<arrow.uuid>" and hasattr(pyarrow, "uuid"):
        return pyarrow.ExtensionArray.from_storage(pyarrow.uuid(), texts.cast(pyarrow.binary(16)))
    if name == "fixed_size_binary":
        return texts.cast(pyarrow.binary(int(arguments[0])))
    if name == "duration":
        counts = pyarrow.compute.replace_substring_regex(texts, rf"(\d){arguments[0]}$", r"\1")
        texts = counts.cast(pyarrow.int64())
    elif name.startswith("time"):
        dated = pyarrow.compute.binary_join_element_wise("1970-01-01", texts, " ")
        texts = dated.cast(pyarrow.timestamp(arguments[0]))
    return texts.cast(pyarrow.type_for_alias(kind))


def _keeps_its_years(times: Any, texts: Any) -> bool:
    """Whether no time has wrapped around, which some versions of pyarrow do not notice."""
    import pyarrow.compute

    given = pyarrow.compute.utf8_slice_codeunits(texts, 0, 4).cast(pyarrow.int64()).to_numpy()
    found = pyarrow.compute.year(times.cast(pyarrow.timestamp("ns"))).to_numpy()
    return bool((np.abs(given - found) <= 1).all())


def _spread(values: Any, is_present: np.ndarray, is_required: bool) -> Any:
    """Puts values in their slots. The others are null, or have any value if they must have one."""
    import pyarrow

    if is_present.all():
        return values
    array = values.take(pyarrow.array(is_present.cumsum() - 1, mask=~is_present))
    if not is_required or array.type.num_fields or hasattr(array, "storage"):
        return array
    return pyarrow.Array.from_buffers(array.type, len(array), [None, *array.buffers()[1:]])


def _as_tensor(array: Any, is_valid: np.ndarray) -> Any:
    import pyarrow

    items, shape = array, []
    while pyarrow.types.is_fixed_size_list(items.type):
        shape.append(items.type.list_size)
        items = items.values
    storage = nested_array(pyarrow.list_(items.type, math.prod(shape)), is_valid, [items])
    kind = pyarrow.fixed_shape_tensor(items.type, shape)
    return pyarrow.ExtensionArray.from_storage(kind, storage)
