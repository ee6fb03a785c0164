"""Chooses each column's type from the survey."""

import dataclasses
import difflib
import functools
import json
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._format.nesting import ColumnType, Leaf, leaves_of, member_name
from tfshards._format.schema import NUMBERS, Schema, numpy_dtype, parse_schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.formats.delimited import UNNAMED
from tfshards._stages.columns import cells
from tfshards._stages.columns.nodes import FORMS, MAX_FIELDS, too_many_fields
from tfshards._stages.columns.options import JSON, NO_ITEMS, TableOptions, dtype_flag
from tfshards._stages.columns.survey import Survey, Tags, blank

# An object with more keys than this, of which it mostly has under a tenth, uses its keys as data.
_MANY_KEYS = 1000
_MAY_BE_LIST = "its commas could mark decimals or lists"
_USUAL_ARROW = ("string", "binary", "fixed_size_list")


class Choice:
    """The types of a table's columns.

    Where a column's values disagree, the majority decides, and the other rows become bad rows.
    `earlier` is the row of the dataset to append to. Its nesting stays, and its dtypes if they can.

    Attributes:
        row: The type of a row.
        classes: The names of the classes that the files give for columns of whole numbers.
        decimal_commas: The columns in which a comma marks decimals, whatever the delimiter.
    """

    def __init__(
        self, survey: Survey, options: TableOptions, skipped: Skipped, earlier: ColumnType | None
    ) -> None:
        self._options, self._skipped = options, skipped
        known = leaves_of(earlier) if earlier else ()
        self._dtypes = {leaf.name: leaf.type.dtype for leaf in known}
        self.classes, self.decimal_commas = dict[str, list[str]](), set[str]()
        if earlier and not survey["tags"]["rows"]:
            self.row = earlier
            return
        before = earlier.members if earlier else {}
        found = {n: s for n, s in survey["members"].items() if not self._is_empty_column(n, s)}
        # JSON may well lack a column that can be null in all of its new rows.
        for name, kind in before.items():
            if options.wants(name) and (kind.optional or options.fills(name, kind.form)):
                found.setdefault(name, blank())
        # A split such as `test` may have no labels. A dtype shows that the name is no slip.
        for name in filter(options.wants, options.optional):
            if name in options.dtypes and "/" not in name:
                found.setdefault(name, blank())
        self.row = ColumnType("struct", members=self._members(found, None, before, (), False))
        self._check_names()

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return list(leaves_of(self.row))

    def _is_empty_column(self, name: str, survey: Survey) -> bool:
        tags = survey["tags"]
        if name.startswith(UNNAMED) and tags["cell"] and _is_blank(tags):
            self._skipped.add("empty_columns", not self._options.columns)
            return not self._options.columns
        return False

    def _members(
        self,
        found: dict[str, Survey],
        name: str | None,
        earlier: dict[str, ColumnType],
        sizes: tuple[int, ...],
        gets_nulls: bool,
    ) -> dict[str, ColumnType]:
        members = {
            key: self._type(each, member_name(name, key), earlier.get(key), sizes, gets_nulls)
            for key, each in found.items()
        }
        return {key: kind for key, kind in members.items() if kind}

    def _type(
        self,
        survey: Survey,
        name: str,
        earlier: ColumnType | None,
        sizes: tuple[int, ...],
        gets_nulls: bool,
        is_item: bool = False,
    ) -> ColumnType | None:
        """Returns a node's type, or None if it has only structs with no members.

        `sizes` are those of the lists around it. It `gets_nulls` where a null around it is filled.
        """
        tags, options = survey["tags"], self._options
        form: Any = earlier.form if earlier else max(FORMS, key=tags.__getitem__)
        if form == "value" and not is_item and options.fill.get(name) == NO_ITEMS:
            if earlier or tags["value"]:
                raise OptionError(f'"{name}" holds no lists, so --fill needs a value, and not [].')
            form = "list"
        has_nulls, is_filled = bool(tags["null"]) or gets_nulls, options.fills(name, form)
        if form == "value":
            kind = self._value(tags, name)
            has_nulls |= bool(tags["empty"]) and kind.dtype in NUMBERS
        elif form == "list":
            kind = _list(tags, earlier, sizes, has_nulls and is_filled)
            items = self._type(
                next(iter(survey["items"]), blank()),
                name,
                earlier and earlier.items,
                (*sizes, kind.size),
                has_nulls and is_filled and kind.size > 0,
                is_item=True,
            )
            if items is None:
                return None
            is_shapeless = kind.size == 0 and (has_nulls or -1 in next(leaves_of(items)).axes)
            kind = dataclasses.replace(kind, items=items, size=-1 if is_shapeless else kind.size)
        else:
            _check_keys(survey, name)
            before = earlier.members if earlier else {}
            found = {key: blank() for key in before if options.wants(member_name(name, key))}
            found |= survey["members"]
            members = self._members(found, name, before, sizes, has_nulls and is_filled)
            if not members:
                return None
            kind = ColumnType("struct", members=members)
        is_named = name in options.optional and not is_item
        optional = earlier.optional if earlier else is_named or (has_nulls and not is_filled)
        required = bool(tags["required"]) and not (tags["nullable"] or optional)
        return dataclasses.replace(kind, optional=optional, required=required)

    def _value(self, tags: Tags, name: str) -> ColumnType:
        options, fill = self._options, self._options.fill.get(name, NO_ITEMS)
        given = "string" if name in options.tokenize else options.dtypes.get(name)
        before = None if given else self._dtypes.get(name)
        if given:
            dtype = "string" if given == JSON else given
        elif before and (_is_blank(tags) or (before == "string" and tags["cell"])):
            dtype = before
        elif _is_blank(tags) and fill != NO_ITEMS:
            dtype = _dtype(name, cells.tags_of([fill], ","), Skipped())
        else:
            dtype = _dtype(name, tags, self._skipped)
        if before and {before, dtype} <= {*NUMBERS}:
            dtype = before
        if given and "float" in dtype and tags["comma"] and not tags["float"]:
            self.decimal_commas.add(name)
        if "int" in dtype and (lists := _after("classes ", tags)):
            if len(lists) > 1:
                raise InputError(
                    f'The inputs have different classes in "{name}", so one number would stand for '
                    "two of them. Import the inputs apart."
                )
            self.classes[name] = json.loads(lists[0])
        is_as_declared = not given and (tags[dtype] or _is_blank(tags))
        return ColumnType(dtype=dtype, arrow=_arrow(tags) if is_as_declared else "")

    def _check_names(self) -> None:
        options, leaves = self._options, {leaf.name: leaf for leaf in self.leaves}
        lists = [name for name, text in options.fill.items() if text == NO_ITEMS]
        values = (*options.dtypes, *options.tokenize, *options.fill.keys() - lists)
        for name in (*options.columns, *options.optional, *lists, *values):
            inner = [leaf for each, leaf in leaves.items() if f"{each}/".startswith(f"{name}/")]
            if not inner or (name in values and name not in leaves):
                raise no_such_column(name, list(leaves))
        for name, text in options.fill.items():
            if other := next((each for each in leaves if f",{each}:" in text), None):
                raise OptionError(f'Give "{name}" and "{other}" each a --fill of its own.')
        if not leaves:
            raise InputError("The inputs hold no columns. Check the path.")
        if name := min(_in_lists(self.row, None).intersection(options.tokenize), default=""):
            raise OptionError(f'"{name}" holds lists, and --tokenize needs one text in each row.')


def _in_lists(kind: ColumnType, name: str | None) -> set[str]:
    if kind.items:
        return {leaf.name for leaf in leaves_of(kind, name)}
    inner = (_in_lists(each, member_name(name, key)) for key, each in kind.members.items())
    return set().union(*inner)


def schema_of(row: ColumnType) -> Schema:
    schema: Schema = {}
    for leaf in leaves_of(row):
        for name, field in leaf.fields().items():
            if name in schema:
                raise InputError(f'Two columns would both be the field "{name}". Rename one.')
            if len(schema) == MAX_FIELDS:
                raise too_many_fields(name)
            schema[name] = field
    return parse_schema(schema)


def _after(prefix: str, tags: Tags) -> list[str]:
    return [tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)]


def _is_blank(tags: Tags) -> bool:
    """Whether a column has no value that says anything of its dtype."""
    return tags["value"] <= tags["empty"] + tags["cell"]


def _arrow(tags: Tags) -> str:
    """Returns the Arrow type that all the inputs give, unless `export` would choose it anyway."""
    kinds = set(_after("arrow ", tags))
    kinds = kinds - {"null"} or kinds
    return kinds.pop() if len(kinds) == 1 and kinds.isdisjoint(_USUAL_ARROW) else ""


def _list(
    tags: Tags, earlier: ColumnType | None, outer: tuple[int, ...], gets_empty: bool
) -> ColumnType:
    """Returns the type of lists, without their items.

    The first lists whose length is not declared are free. Those within them are free only if they
    differ in length.
    """
    if earlier:
        return earlier
    sizes, is_inner = {*_after("size ", tags), *_after("length ", tags)}, -1 in outer
    is_free = tags["lengths"] or len(sizes) > 1 or (not is_inner and (tags["free"] or not sizes))
    size = -1 if is_free or (is_inner and sizes == {"0"}) else int(min(sizes, default=1))
    uneven = size < 0 and bool(outer) and not is_inner and bool(tags["uneven"] or gets_empty)
    arrow = "" if size < 0 and _arrow(tags) == "list" else _arrow(tags)
    return ColumnType("list", size=size, uneven=uneven, arrow=arrow)


def _check_keys(survey: Survey, name: str) -> None:
    members = [each["tags"] for each in survey["members"].values()]
    present = sum(tags[form] for tags in members for form in FORMS)
    is_sparse = 10 * present < len(members) * survey["tags"]["struct"]
    if len(members) > _MANY_KEYS and is_sparse and survey["tags"]["arrow "]:
        raise InputError(
            f'The objects in "{name}" have {len(members):,} different keys, and each has few of '
            f"them. Every key would be a field of every row. Keep them as text with "
            f"{dtype_flag(name, JSON)}, or choose some with --columns."
        )


def no_such_column(name: str, found: list[str]) -> OptionError:
    by_lower = {each.lower(): each for each in found}
    close = difflib.get_close_matches(name.lower(), by_lower, 1)
    hint = f'Did you mean "{by_lower[close[0]]}"?' if close else "Check the name, and --columns."
    return OptionError(f'There is no column "{name}" (found: {", ".join(found[:30])}). {hint}')


def _dtype(name: str, tags: Tags, skipped: Skipped) -> str:
    declared = [dtype for dtype in NUMBERS if tags[dtype] and dtype != "bool"]
    counts = {
        "string": tags["string"],
        "bytes": tags["bytes"],
        "number": sum(tags[tag] for tag in (*cells.NUMERIC, *declared)),
        "bool": tags["bool"],
    }
    is_text = tags["code"] or tags["word"] >= max(counts["number"], 1)
    kind = "string" if is_text else max(counts, key=counts.__getitem__)
    if kind != "number":
        return kind
    dtypes = [*declared, "int64"] if any(tags[tag] for tag in cells.INTEGERS[:3]) else declared
    if any(tags[tag] for tag in ("float", "comma", "thousands", "dotted", "not finite")):
        dtypes.append("float64")
    if tags["huge"] or tags["giant"]:
        is_signed = tags["negative"] or tags["negative wide"]
        dtypes = ["int64"] if is_signed else [d for d in dtypes if d != "int64"] + ["uint64"]
    dtype = np.result_type(*map(numpy_dtype, dtypes)).name
    if tags["cell"] and (reason := _why_text(tags, dtype)):
        finder = ""
        if tags["word"]:
            finder = f"{dtype_flag(name, dtype)} finds them. "
        elif tags["missing"]:
            finder = f"{dtype_flag(name, dtype)} reads those as nulls. "
        elif reason == _MAY_BE_LIST:
            finder = f"{dtype_flag(name, dtype)} reads them as decimals. "
        silencer = f"{dtype_flag(name, 'string')} silences this."
        advice = f'"{name}" stays text, since {reason}. {finder}{silencer}'
        skipped.note("columns_kept_as_text", 1, advice)
        return "string"
    return dtype


def _why_text(tags: Tags, dtype: str) -> str:
    """Says what would be lost if cells that are mostly numbers became `dtype`."""
    if tags["missing"] or tags["word"]:
        return "it has words among its numbers, as with NA, a second header or a row of totals"
    if tags["odd"]:
        return "some of its numbers have a plus sign, separators or too many digits"
    if tags["thousands"] and not tags["comma"]:
        return "a comma in it could mark decimals or thousands"
    if tags["dotted"] and not tags["float"]:
        return "a point in it could mark decimals or thousands"
    if tags["float"] and tags["comma"]:
        return "it has both decimal points and decimal commas"
    if tags["comma"] and tags["no semicolons"]:
        return _MAY_BE_LIST
    too_wide = {"float64": cells.INTEGERS[1:], "int64": cells.INTEGERS[3:], "uint64": ["giant"]}
    is_too_wide = any(tags[tag] for tag in too_wide.get(dtype, ()))
    return "no dtype holds all its digits" if is_too_wide else ""
