"""The SQL types of the fields that a condition sees.

A type is the name of one, `[type]` for a list, or `{key: type}` for an object. Kept fields are
JSON, so their types come from their values.
"""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from tfshards._flow.batch import Absent, Batch
from tfshards._flow.facts import OF_DOCUMENTS, OF_ROWS, Facts
from tfshards._format.nesting import ColumnType

Type = Any
Types = dict[str, Type]

NULL, TEXT = "NULL", "VARCHAR"
NUMBERS = ("BLANK", "BIGINT", "HUGEINT", "DOUBLE")  # Each can hold those before it.
_MAX_KEYS, _MAX_DEPTH = 100, 8  # An object with more is seen as JSON.
_WHOLE = r"-?(?:0|[1-9][0-9]{0,17})"
# The cells of a CSV file are kept as text, and must still compare as numbers. Codes such as `007`
# are no numbers.
_NUMERALS = {
    "BLANK": re.compile(""),
    "BIGINT": re.compile(f"(?:{_WHOLE})?"),
    "DOUBLE": re.compile(rf"(?:{_WHOLE}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{{1,3}})?)?"),
}
_OF_DTYPE = {
    **{"bool": "BOOLEAN", "uint64": "HUGEINT", "float64": "DOUBLE", "bytes": "BLOB"},
    **dict.fromkeys(["float16", "bfloat16", "float32"], "FLOAT"),
    **dict.fromkeys(["string", "complex64", "complex128"], TEXT),
}


class Present(NamedTuple):
    """The values of a field that are no nulls, and for each record whether it `has` one."""

    values: list[Any]
    has: np.ndarray

    @classmethod
    def among(cls, values: list[Any], kind: Type) -> "Present":
        """A NaN is a null too, and so is an empty cell among numbers."""
        nulls = [None, Absent, ""] if kind in NUMBERS else [None, Absent]
        kinds = set(map(type, values))
        has_nan = float in kinds and any(map(operator.ne, values, values))
        if not has_nan and kinds.isdisjoint(map(type, nulls)):
            return cls(values, np.ones(len(values), bool))
        has = [each not in nulls and each == each for each in values]
        return cls(list(itertools.compress(values, has)), np.array(has))


def plain_columns(facts: Facts, types: Types) -> dict[str, Present]:
    """Returns those kept fields that have a plain JSON type, or none if a value has another.

    Having the parser check the types, and make no dicts, halves the time of a usual condition.
    """
    import msgspec  # Imported late, since it would slow down `--help`.

    whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    plain: dict[str, Any] = {TEXT: str, "BIGINT": whole, "DOUBLE": float, "BOOLEAN": bool}
    own = (n for n, kind in types.items() if str(kind) in plain and n not in OF_DOCUMENTS)
    names = {f"field{number}": name for number, name in enumerate(own)}
    # A document that lacks a name with a slash may have it as a member.
    fields: Any = [
        (key, plain[types[name]] | None, msgspec.NODEFAULT if "/" in name else None)
        for key, name in names.items()
    ]
    try:
        record: Any = msgspec.defstruct("Kept", fields, rename=names, kw_only=True, gc=False)
        records = msgspec.json.decode(facts.kept_json, type=list[record]) if names else []
    except (msgspec.DecodeError, ValueError):
        return {}
    return {
        name: Present.among(list(map(operator.attrgetter(key), records)), TEXT)
        for key, name in names.items()
    }


def type_of(values: list[Any], depth: int = 0) -> Type:
    """Returns the narrowest type that holds some values.

    >>> type_of([1, None, "2.5", ""]), type_of([1, "one"]), type_of([{"a": [True]}, Absent])
    ('DOUBLE', 'VARCHAR', {'a': ['BOOLEAN']})
    """
    kinds, found = set(map(type, values)), NULL
    for kind in kinds - {type(None), type(Absent)}:
        own = values if len(kinds) == 1 else [each for each in values if type(each) is kind]
        found = joined(found, _type_of_alike(own, depth))
    return found


def _type_of_alike(values: list[Any], depth: int) -> Type:
    kind = type(values[0])
    if kind is int:
        bits = max(max(values), ~min(values)).bit_length()
        return "BIGINT" if bits < 64 else "HUGEINT" if bits < 128 else "DOUBLE"
    if kind is str:
        fitting = (name for name, form in _NUMERALS.items() if all(map(form.fullmatch, values)))
        return TEXT if depth else next(fitting, TEXT)
    if kind is bool:
        return "BOOLEAN"
    if kind not in (list, dict):  # pandas writes NaN for a missing value of any type.
        return "DOUBLE" if any(map(operator.eq, values, values)) else NULL
    members = list(itertools.chain.from_iterable(values))
    if depth >= _MAX_DEPTH or (kind is dict and len(set(members)) > _MAX_KEYS):
        return "JSON"
    if kind is list:
        return [type_of(members, depth + 1)]
    return {key: type_of([e.get(key) for e in values], depth + 1) for key in sorted(set(members))}


def joined(one: Type, other: Type) -> Type:
    """Returns the narrowest type that holds two others."""
    if one == other or NULL in (one, other):
        return other if one == NULL else one
    if one in NUMBERS and other in NUMBERS:
        return max(one, other, key=NUMBERS.index)
    if isinstance(one, list) and isinstance(other, list):
        return [joined(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        return both if len(both := merged([one, other])) <= _MAX_KEYS else "JSON"
    return "JSON" if "JSON" in (one, other) else TEXT


def merged(found: Iterable[Types]) -> Types:
    whole: Types = {}
    for name, kind in (item for each in found for item in each.items()):
        whole[name] = joined(whole.get(name, NULL), kind)
    return whole


def types_in(batch: Batch[Facts]) -> Types:
    """Returns the types of a batch's fields. Those of rows are the same in every batch."""
    if row := (facts := batch.columns).row_type:
        own = {name: _of_column(kind) for name, kind in row.members.items()}
        return own | {name: kind for name, kind in OF_ROWS.items() if name not in own}
    names = dict.fromkeys(itertools.chain.from_iterable(facts.kept))
    return merged([{name: type_of(facts.column(name)) for name in names}, OF_DOCUMENTS])


def _of_column(kind: ColumnType) -> Type:
    if kind.form == "struct":
        return {key: _of_column(member) for key, member in kind.members.items()}
    if kind.items:
        return [_of_column(kind.items)]
    return "DOUBLE" if kind.arrow.startswith("decimal") else _OF_DTYPE.get(kind.dtype, "BIGINT")


def with_members(types: Types) -> Types:
    """Adds the members of objects, under names such as `metadata/domain`."""

    def members(name: str, kind: Type) -> Iterator[tuple[str, Type]]:
        yield name, kind
        for key in kind if isinstance(kind, dict) else ():
            yield from members(f"{name}/{key}", kind[key])

    return dict(itertools.chain.from_iterable(itertools.starmap(members, types.items()))) | types


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def in_sql(kind: Type) -> str:
    """Spells a type out.

    >>> in_sql({"tags": ["VARCHAR"], "n": "BIGINT"})
    'STRUCT("tags" VARCHAR[], "n" BIGINT)'
    """
    if isinstance(kind, list):
        return f"{in_sql(kind[0])}[]"
    if isinstance(kind, dict):
        members = ", ".join(f"{quoted(key)} {in_sql(each)}" for key, each in kind.items())
        return f"STRUCT({members})" if members else "JSON"
    return TEXT if kind in (NULL, "BLANK") else kind


def listed(types: Types) -> str:
    """Lists the fields for a message, each as a condition must spell it."""
    shown = (f"{n if n.isidentifier() else quoted(n)} {in_sql(k):.200}" for n, k in types.items())
    return f"The fields are: {', '.join(shown):.4000}."
