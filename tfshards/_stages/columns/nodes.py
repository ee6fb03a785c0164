"""Takes a batch of nested records apart into **nodes**: one for each depth of each column."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._flow.batch import Absent
from tfshards._format.nesting import member_name
from tfshards._format.schema import MAX_RANK
from tfshards._sources.records.tables import Cells, Objects
from tfshards._stages.columns.options import JSON, TableOptions, dtype_flag

MAX_DEPTH = 32  # The greatest depth of structs and lists within each other.
MAX_FIELDS = 10_000

# What a slot holds. `MISSING` is a column that must be there and is not, and `PATH` is an image or
# a sound that has only its file's path.
VALUE, LIST, STRUCT, NULL, MISSING, PATH = range(6)
FORMS = {"value": VALUE, "list": LIST, "struct": STRUCT}


@dataclasses.dataclass
class Node:
    """Some slots: a column's rows, the items of its lists, or one member of its structs.

    Attributes:
        forms: What each slot holds.
        values: The single values, as a list, a numpy array or an Arrow array of strings or bytes.
        lengths: The length of each list.
        items: The items of all the lists.
        members: The members of the structs. Each has a slot for each struct.
        lacking: What the structs hold for a key that is not among the `members`.
        delimiter: The file's delimiter, if the values are CSV cells.
        declared: What the file's types say of it, as the survey's tags.
    """

    forms: np.ndarray
    values: Any = ()
    lengths: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    items: "Node | None" = None
    members: "dict[str, Node]" = dataclasses.field(default_factory=dict)
    lacking: int = NULL
    delimiter: str = ""
    declared: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, form: int, count: int, **content: Any) -> "Node":
        return cls(np.full(count, form, np.uint8), **content)

    def among_nulls(self, is_own: np.ndarray) -> "Node":
        """Returns the node with more slots, which are null."""
        forms = np.full(len(is_own), NULL, np.uint8)
        forms[is_own] = self.forms
        return dataclasses.replace(self, forms=forms)


class Place(NamedTuple):
    """A node's name, and how many structs and lists lie around it."""

    name: str
    depth: int = 0
    lists: int = 0

    def member(self, key: str) -> "Place":
        return self._deeper()._replace(name=member_name(self.name, key))

    def items(self) -> "Place":
        return self._deeper()._replace(lists=self.lists + 1)

    def _deeper(self) -> "Place":
        if self.depth == MAX_DEPTH or self.lists == MAX_RANK:
            top = self.name.partition("/")[0]
            raise InputError(
                f'"{top}" is nested more than {MAX_DEPTH} deep, or in {MAX_RANK} lists. Leave it '
                f"out with --columns, or keep it as text with {dtype_flag(top, JSON)}."
            )
        return self._replace(depth=self.depth + 1)


def rows_node(table: Cells | Objects, count: int, options: TableOptions) -> Node:
    """Returns the node whose slots are the rows, and whose members are the columns."""
    if isinstance(table, Objects):
        lacking = NULL if options.may_lack_keys else MISSING
        members = _members(table.objects, None, options, lacking)
        return Node.of(STRUCT, count, members=members, lacking=lacking)
    members = {
        name: python_node(list(table.column(name)), Place(name), options)
        if name in table.typed
        else Node.of(VALUE, count, values=table.column(name), delimiter=table.delimiter)
        for name in filter(options.wants, table.names)
    }
    return Node.of(STRUCT, count, members=members, lacking=MISSING)


def _members(
    objects: Sequence[dict[str, Any]], place: Place | None, options: TableOptions, lacking: int
) -> dict[str, Node]:
    keys: Iterable[str] = objects[0] if objects else ()
    if len(set().union(*objects)) > len(list(keys)):
        keys = dict.fromkeys(itertools.chain.from_iterable(objects))
    places = {key: place.member(key) if place else Place(key) for key in keys}
    places = {key: each for key, each in places.items() if options.wants(each.name)}
    if len(places) > MAX_FIELDS:
        raise too_many_fields(places.popitem()[1].name)
    members = {}
    for key, each in places.items():
        values = list(map(dict.get, objects, itertools.repeat(key), itertools.repeat(Absent)))
        members[key] = python_node(values, each, options, lacking)
    return members


def python_node(
    values: list[Any], place: Place, options: TableOptions, lacking: int = NULL
) -> Node:
    special: dict[type, int] = {type(None): NULL, type(Absent): lacking}
    is_json = options.dtypes.get(place.name) == JSON
    special |= {} if is_json else {list: LIST, dict: STRUCT}
    form_of = {kind: special.get(kind, VALUE) for kind in set(map(type, values))}
    if len(found := set(form_of.values())) == 1:
        node, parts = Node.of(min(found), len(values)), {min(found): values}
    else:
        node = Node(np.frombuffer(bytes(map(form_of.__getitem__, map(type, values))), np.uint8))
        parts = {
            form: list(itertools.compress(values, (node.forms == form).tolist()))
            for form in found.intersection(FORMS.values())
        }
    node.values = _as_json(parts.get(VALUE, []), place) if is_json else parts.get(VALUE, [])
    if lists := parts.get(LIST):
        node.lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        node.items = python_node(list(itertools.chain.from_iterable(lists)), place.items(), options)
    if structs := parts.get(STRUCT):
        node.members = _members(structs, place, options, NULL)
    return node


def _as_json(values: list[Any], place: Place) -> list[str]:
    def plain(value: Any) -> str:
        if isinstance(value, bytes):
            raise InputError(f'"{place.name}" holds bytes, which JSON cannot. Drop its --dtype.')
        return str(value)

    return list(map(json.JSONEncoder(ensure_ascii=False, default=plain).encode, values))


def too_many_fields(name: str) -> InputError:
    return InputError(
        f'The table has over {MAX_FIELDS:,} fields, such as "{name[:100]}". Choose some with '
        f"--columns, or keep an object whole with {dtype_flag('NAME', JSON)}."
    )
