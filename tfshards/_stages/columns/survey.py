"""Going through whole columns, to choose each one's dtype and shape."""

import collections
import difflib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._format.schema import NUMBERS, Field, Schema, numpy_dtype, parse_schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.formats.delimited import UNNAMED
from tfshards._stages.columns import cells
from tfshards._stages.columns.leaves import MAX_FIELDS, Leaf, too_many_fields
from tfshards._stages.columns.options import JSON, TableOptions, dtype_flag

Tags = collections.Counter[str]
# For each field, how many of its values are of each kind, and how many lists of each length.
Survey = dict[str, Tags]

_TAGS = {bool: "bool", float: "float", str: "string", bytes: "bytes"}
_SHOWN_LENGTHS = 16
_CLASSES = "classes "


def tags_of(leaf: Leaf) -> Tags:
    if leaf.delimiter:
        tags = cells.tags_of(leaf.values, leaf.delimiter)
        tags["cell"] = 1
    elif leaf.declared:
        tags = Tags({leaf.declared: len(leaf.values) + 1})
    else:
        tags = _python_tags(leaf.values)
    if tags.total():
        tags[f"rank {len(leaf.place.axes)}"] = len(leaf.values) + 1
    tags["rows"] = leaf.has_rows
    if leaf.classes:
        tags[_CLASSES + leaf.classes] = 1
    free = next((n for n, axis in enumerate(leaf.place.axes) if axis.fixed is None), None)
    for number, (lengths, _, fixed) in enumerate(leaf.place.axes):
        tags[f"least rank {number + 1}"] = 1
        if fixed is not None:
            tags[f"axis {number} {fixed}"] = len(lengths) + 1
        elif number == free:
            tags[f"axis {number} -1"] = len(lengths) + 1
        else:
            common = collections.Counter(lengths.tolist()).most_common(_SHOWN_LENGTHS)
            tags.update({f"axis {number} {length}": count for length, count in common})
    return +tags


def _python_tags(values: list[Any]) -> Tags:
    types = set(map(type, values))
    counts = collections.Counter(
        map(type, values) if len(types) > 1 else dict.fromkeys(types, len(values))
    )
    tags = Tags({_TAGS[kind]: count for kind, count in counts.items() if kind is not int})
    if int in counts:
        whole = [value for value in values if type(value) is int] if len(types) > 1 else values
        tags["negative"] = min(whole) < 0
        is_small = max(whole) <= 2**53 and min(whole) >= -(2**53)
        tags.update({"int": len(whole)} if is_small else map(cells.integer_tag, whole))
    return tags


def merged(surveys: Iterable[Survey]) -> Survey:
    whole: Survey = {}
    for survey in surveys:
        for name, tags in survey.items():
            whole.setdefault(name, Tags()).update(tags)
            if len(whole) > MAX_FIELDS:
                raise too_many_fields(name)
    return whole


def schema_of(survey: Survey, options: TableOptions, skipped: Skipped, earlier: Schema) -> Schema:
    """Chooses each field's dtype and shape from the survey.

    Where a column's values disagree, the majority decides, and the other rows become bad rows.

    `earlier` is the schema of the dataset to append to. Its fields keep their dtypes if they can.
    """
    if earlier and not any(tags["rows"] for tags in survey.values()):
        return earlier | dict.fromkeys(options.tokenize, Field("string", ()))
    fields = {}
    for name, tags in survey.items():
        has_values = any(tag.startswith("rank") for tag in tags)
        if not has_values and any(other.startswith(f"{name}/") for other in survey):
            continue  # Its lists were empty here, and hold structs elsewhere.
        is_blank = tags.keys() <= {"empty", "cell", "rank 0", "rows"}
        if name.startswith(UNNAMED) and is_blank and not options.columns:
            skipped.add("empty_columns")
            continue
        given = "string" if name in options.tokenize else options.dtypes.get(name)
        before = earlier[name].dtype if name in earlier and not given else None
        if before == "string" and tags["cell"]:
            given = before
        dtype = "string" if given == JSON else given or _dtype(name, tags, skipped)
        if before and ({before, dtype} <= {*NUMBERS} or not has_values):
            dtype = before
        fields[name] = Field(dtype, _shape(name, tags))
    for name in (*options.columns, *options.dtypes, *options.tokenize):
        is_struct = name in options.columns and any(f.startswith(f"{name}/") for f in fields)
        if name not in fields and not is_struct:
            raise no_such_column(name, list(fields))
    if not fields:
        raise InputError("The inputs hold no columns. Check the path.")
    for name in options.tokenize:
        if fields[name].shape:
            raise OptionError(f'"{name}" holds lists, and --tokenize needs one text in each row.')
    return parse_schema(fields)


def class_names(survey: Survey, schema: Schema) -> dict[str, list[str]]:
    """Returns the names of the classes that the files give for fields of whole numbers."""
    found = {}
    for name in (name for name in schema if "int" in schema[name].dtype):
        lists = [tag for tag in survey.get(name, ()) if tag.startswith(_CLASSES)]
        if len(lists) > 1:
            raise InputError(
                f'The inputs have different classes in "{name}", so one number would stand for '
                "two of them. Import the inputs apart."
            )
        if lists:
            found[name] = json.loads(lists[0].removeprefix(_CLASSES))
    return found


def no_such_column(name: str, found: list[str]) -> OptionError:
    by_lower = {each.lower(): each for each in found}
    close = difflib.get_close_matches(name.lower(), by_lower, 1)
    hint = f'Did you mean "{by_lower[close[0]]}"?' if close else "Check the name, and --columns."
    return OptionError(f'There is no column "{name}" (found: {", ".join(found[:30])}). {hint}')


def _shape(name: str, tags: Tags) -> tuple[int, ...]:
    def commonest(prefix: str, default: int) -> int:
        counts = {
            int(tag.removeprefix(prefix)): n for tag, n in tags.items() if tag.startswith(prefix)
        }
        return max(sorted(counts), key=counts.__getitem__, default=default)

    least = sum(tag.startswith("least rank") for tag in tags)
    shape = tuple(commonest(f"axis {number} ", 1) for number in range(commonest("rank ", least)))
    if -1 in shape and 0 in shape:
        raise InputError(
            f'"{name}" holds lists of empty lists, which have no shape. Leave it out with '
            f"--columns, or keep it as text with {dtype_flag(name.partition('/')[0], JSON)}."
        )
    return shape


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
        has_words = tags["missing"] or tags["word"]
        finder = f"{dtype_flag(name, dtype)} finds them. " if has_words else ""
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
    too_wide = {"float64": cells.INTEGERS[1:], "int64": cells.INTEGERS[3:], "uint64": ["giant"]}
    is_too_wide = any(tags[tag] for tag in too_wide.get(dtype, ()))
    return "no dtype holds all its digits" if is_too_wide else ""
