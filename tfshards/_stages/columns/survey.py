"""Going through whole columns, to count what kinds of values they hold."""

import collections
from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np

from tfshards._format.nesting import member_name
from tfshards._format.schema import NUMBERS
from tfshards._stages.columns import cells, nodes
from tfshards._stages.columns.nodes import FORMS, LIST, NULL, STRUCT, Node
from tfshards._stages.columns.options import TableOptions

Tags = collections.Counter[str]
_TAGS = {bool: "bool", float: "float", str: "string", bytes: "bytes"}


class Survey(TypedDict):
    """What the nodes at one place hold. `items` has one survey, or none if there are no lists.

    Besides the forms and the kinds of values, there are these tags:

    - `null`: a slot is null, or a struct lacks this member.
    - `open`: there are structs, for which a member that is found elsewhere is null.
    - `size N` or `free`: the lists' type fixes their length, or does not.
    - `length N` or `lengths`: those that are free all had that length in a batch, or did not.
    - `uneven`: they differ in length within a row.
    - `arrow TYPE`, `required` and `nullable`: what the file's types say.
    """

    tags: Tags
    items: list["Survey"]
    members: dict[str, "Survey"]


def blank() -> Survey:
    return Survey(tags=Tags(), items=[], members={})


def survey_of(rows: Node, options: TableOptions) -> Survey:
    has_rows = bool(len(rows.forms)) or "rows" in rows.declared

    def of(node: Node, name: str | None, numbers: np.ndarray) -> Survey:
        """`numbers` has the row of each slot."""
        tags, counts = Tags(node.declared), np.bincount(node.forms, minlength=NULL + 1).tolist()
        tags.update({form: counts[code] for form, code in (FORMS | {"null": NULL}).items()})
        tags["open"] = has_rows and tags["struct"] > 0 and node.lacking == NULL
        if node.delimiter:
            tags += _cell_tags(node, options.dtypes.get(str(name)) in NUMBERS)
        elif not node.declared:
            tags += _python_tags(node.values)
        if not node.declared and (node.delimiter or counts[NULL] < len(node.forms)):
            tags.update(["arrow ", "nullable"])
        found = Survey(tags=tags, items=[], members={})
        if node.items:
            owners = numbers[node.forms == LIST]
            tags += _list_tags(node, owners)
            found["items"] = [of(node.items, name, np.repeat(owners, node.lengths))]
        owners = numbers[node.forms == STRUCT] if node.members else numbers
        for key, member in node.members.items():
            found["members"][key] = of(member, member_name(name, key), owners)
        return found | {"tags": +tags}

    whole = of(rows, None, np.arange(len(rows.forms)))
    whole["tags"]["rows"] = int(has_rows)
    return whole


def _cell_tags(node: Node, are_numbers: bool) -> Tags:
    tags = cells.tags_of(node.values, node.delimiter)
    tags.update(["value", "cell", "semicolons" if node.delimiter == ";" else "no semicolons"])
    if are_numbers:
        tags["null"] = int(cells.nulls_among(node.values, are_numbers=True).sum())
    return tags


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


def _list_tags(node: Node, rows: np.ndarray) -> Tags:
    if (node.declared and "free" not in node.declared) or not len(lengths := node.lengths):
        return Tags()
    differs = np.diff(lengths) != 0
    tags = Tags(["free", "lengths" if differs.any() else f"length {lengths[0]}"])
    tags["uneven"] = int((differs & (np.diff(rows) == 0)).any())
    return tags


def merged(surveys: Iterable[Survey]) -> Survey:
    whole = blank()
    for survey in surveys:
        _add(whole, survey, None)
    return whole


def _add(whole: Survey, other: Survey, name: str | None) -> None:
    own, new = whole["members"], other["members"]
    lacking = set(own).difference(new) if other["tags"].get("open") else set()
    lacking |= set(new).difference(own) if whole["tags"]["open"] else set()
    for key, member in new.items():
        _add(own.setdefault(key, blank()), member, member_name(name, key))
        if len(own) > nodes.MAX_FIELDS:
            raise nodes.too_many_fields(member_name(name, key))
    for key in lacking:
        own[key]["tags"]["null"] += 1
    for items in other["items"]:
        whole["items"] = whole["items"] or [blank()]
        _add(whole["items"][0], items, name)
    whole["tags"].update(other["tags"])
