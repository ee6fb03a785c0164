"""Takes Parquet and Arrow columns apart into nodes (see `nodes.py`), by their declared types."""

import json
import re
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format.interchange import ARROW_DERIVED_KEY, ARROW_DTYPE_KEY, read_class_names
from tfshards._format.schema import numpy_dtype
from tfshards._sources.formats.arrow import (
    NANOSECONDS,
    NO_ROWS,
    NULLS,
    OWN_COLUMNS,
    require_pyarrow,
)
from tfshards._sources.records.arrow_types import TENSOR, as_text, list_parts, python_values
from tfshards._stages.columns import nodes
from tfshards._stages.columns.nodes import LIST, MISSING, NULL, PATH, STRUCT, VALUE, Node, Place
from tfshards._stages.columns.options import JSON, TableOptions

_PARTS = {"complex64": "float32", "complex128": "float64"}
_MICROSECONDS = re.compile(r"\.\d{6}")


def rows_node(table: Any, file: str, options: TableOptions) -> Node:
    """Returns the node whose slots are the rows. A batch with none stands for its whole file."""
    metadata, pyarrow = table.schema.metadata or {}, require_pyarrow()
    walk = _Walk(options, {} if len(table) else read_class_names(metadata), pyarrow)
    arrays, members = dict(zip(table.schema.names, table.columns, strict=True)), {}
    for field in table.schema:
        if (name := field.name).startswith(NANOSECONDS) or not options.wants(name):
            continue
        if ARROW_DERIVED_KEY.encode() in (field.metadata or {}) and not options.columns:
            continue
        try:
            members[name] = walk.node(
                field, arrays[name], Place(name), arrays.get(NANOSECONDS + name)
            )
        except MemoryError:
            raise
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f'{file}: the column "{name}" holds {field.type}, and cannot be read '
                f"({str(error)[:200]}). Leave it out with --columns."
            ) from None
    if not len(table):
        for name, is_certain in json.loads(metadata.get(NULLS, b"{}")).items():
            if is_certain and name in members and not table.schema.field(name).type.num_fields:
                members[name].declared.append("null")
    declared = [] if NO_ROWS in metadata else ["rows"]
    return Node.of(STRUCT, len(table), members=members, lacking=MISSING, declared=declared)


def batches_to_survey(table: Any, rows: Node) -> int | None:
    """Returns how many batches after a file's empty one the survey must see, or None for all.

    No row is needed if Parquet's statistics show where the nulls are, and no list lies within
    another. One shows the columns that come from folders' names, which are the same in all rows.
    """
    if (nulls := (table.schema.metadata or {}).get(NULLS)) is None:
        return None
    known = {name for name, node in rows.members.items() if "null" in node.declared}
    known |= {f"{name}/path" for name, node in rows.members.items() if "media" in node.declared}
    if not known.issuperset(json.loads(nulls)) or _has_inner_lists(rows, is_in_list=False):
        return None
    return int(table.num_columns > int(table.schema.metadata[OWN_COLUMNS]))


def _has_inner_lists(node: Node, is_in_list: bool) -> bool:
    if node.items is None:
        return any(_has_inner_lists(each, is_in_list) for each in node.members.values())
    return (is_in_list and "free" in node.declared) or _has_inner_lists(node.items, True)


class _Walk:
    def __init__(self, options: TableOptions, classes: dict[str, list[str]], pyarrow: Any) -> None:
        self._options, self._classes, self._pyarrow = options, classes, pyarrow

    def node(self, field: Any, array: Any, place: Place, fine: Any = None) -> Node:
        """Returns an array's node. `fine` is the same array with INT96 times in nanoseconds."""
        if self._options.dtypes.get(place.name) == JSON:
            return nodes.python_node(python_values(array), place, self._options)
        kind, types = array.type, self._pyarrow.types
        if types.is_null(kind):
            return Node.of(NULL, len(array), declared=["arrow null"])
        fine = None if fine is None or fine.type == kind else fine.drop_null()
        present = array.drop_null() if array.null_count else array
        if types.is_struct(kind):
            node = self._structs(present, place, fine)
        elif types.is_nested(kind) and not types.is_union(kind):
            node = self._lists(field, present, place, fine)
        else:
            node = self._values(present, place, fine)
        if place.name not in self._options.dtypes:
            node = _as_exported(node, (field.metadata or {}).get(ARROW_DTYPE_KEY.encode(), b""))
        node.declared.append("nullable" if field.nullable else "required")
        if array.null_count:
            return node.among_nulls(array.is_valid().to_numpy(zero_copy_only=False))
        return node

    def _structs(self, array: Any, place: Place, fine: Any) -> Node:
        if self._is_media(array.type, place):
            node = self.node(array.type.field("bytes"), array.field("bytes"), place)
            has_path = array.field("path").is_valid().to_numpy(zero_copy_only=False)
            node.forms[(node.forms == NULL) & has_path] = PATH
            node.declared.append("media")
            return node
        members = {}
        for number, field in enumerate(array.type):
            if field.name in members:
                raise InputError(f'"{place.name}" has two members "{field.name}". Rename one.')
            if self._options.wants((inner := place.member(field.name)).name):
                twin = None if fine is None else fine.field(number)
                members[field.name] = self.node(field, array.field(number), inner, twin)
        return Node.of(STRUCT, len(array), members=members, declared=["struct"])

    def _is_media(self, kind: Any, place: Place) -> bool:
        """Whether a struct is a Hugging Face image or sound, of which only the `bytes` are kept.

        Such a struct has a file's `bytes` and its `path`. It is treated like any other struct if
        `columns` names one of its members.
        """
        if sorted(field.name for field in kind) != ["bytes", "path"]:
            return False
        is_part_named = any(each.startswith(f"{place.name}/") for each in self._options.columns)
        return str(kind.field("bytes").type) in ("binary", "large_binary") and not is_part_named

    def _lists(self, field: Any, array: Any, place: Place, fine: Any) -> Node:
        kind, (lengths, items) = array.type, list_parts(array)
        twin = None if fine is None else list_parts(fine)[1]
        inner = self.node(kind.field(0), items, place.items(), twin)
        name = "tensor" if TENSOR in (field.metadata or {}) else str(kind).partition("<")[0]
        size = f"size {kind.list_size}" if hasattr(kind, "list_size") else "free"
        declared = ["list", size, f"arrow {name}"]
        return Node.of(LIST, len(array), lengths=lengths, items=inner, declared=declared)

    def _values(self, array: Any, place: Place, fine: Any) -> Node:
        name, array = str(array.type), getattr(array, "storage", array)
        kind, pyarrow, types = array.type, self._pyarrow, self._pyarrow.types
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            values = array.to_numpy(zero_copy_only=False)
            declared = [values.dtype.name, "arrow "]
        elif "binary" in str(kind) and not types.is_nested(kind):
            values, declared = array.cast(pyarrow.large_binary()), ["bytes", f"arrow {name}"]
        else:  # Times and decimals have no dtype here.
            values = as_text(array, pyarrow) if fine is None else self._exact_times(array, fine)
            values.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
            declared = ["string", f"arrow {kind if fine is None else fine.type}"]
        if names := self._classes.get(place.name):
            declared.append(f"classes {json.dumps(names)}")
        return Node.of(VALUE, len(array), values=values, declared=["value", *declared])

    def _exact_times(self, coarse: Any, fine: Any) -> Any:
        """Returns the text of times, from their microseconds and their wrapped nanoseconds."""
        pyarrow = self._pyarrow
        micros, nanos = (each.cast(pyarrow.int64()).to_numpy() for each in (coarse, fine))
        if (nanos // 1000 == micros).all():
            return as_text(fine, pyarrow)
        pairs = zip(as_text(coarse, pyarrow).to_pylist(), nanos - micros * 1000, strict=True)
        texts = [_MICROSECONDS.sub(rf"\g<0>{rest % 1000:03}", text) for text, rest in pairs]
        return pyarrow.array(texts, pyarrow.large_string())


def _as_exported(node: Node, marked: bytes) -> Node:
    """Restores a bfloat16 or complex column that `export` wrote. Parquet has neither dtype."""
    dtype, items = marked.decode(errors="replace"), node.items
    declared = ["value", dtype, "arrow "]
    if dtype == "bfloat16" and "float32" in node.declared:
        return Node(node.forms, node.values.astype(numpy_dtype(dtype)), declared=declared)
    if items is None or not marked:
        return node
    is_pair = "size 2" in node.declared and _PARTS.get(dtype) in items.declared
    if is_pair and len(items.values) == len(items.forms):
        forms = np.where(node.forms == LIST, VALUE, node.forms)
        return Node(forms, items.values.view(dtype), declared=declared)
    node.items = _as_exported(items, marked)
    return node
