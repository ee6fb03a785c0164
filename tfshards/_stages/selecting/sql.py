"""Has DuckDB check and evaluate a condition, with no access to files, extensions or settings."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._stages.selecting.field_types import NULL, TEXT, Present, Type, Types, in_sql, quoted

Flags = np.ndarray

MAX_CHARACTERS = 1 << 20
_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "1GB",
    "threads": 1,
    "lock_configuration": True,
}
_NUMPY_DTYPES = {"BOOLEAN": bool, "BIGINT": np.int64, "FLOAT": np.float32, "DOUBLE": np.float64}
# With these, a document's result would depend on its neighbours in a batch.
_NOT_OF_ONE = {"SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE", "PARAMETER"}


class SqlError(Exception):
    """Says what is wrong with a condition."""


@functools.cache
def _database(process: int) -> Any:
    import duckdb  # Imported late, since it would slow down every command's start.

    return duckdb.connect(config=_CONFIG)


@contextlib.contextmanager
def _cursor() -> Iterator[Any]:
    import duckdb

    try:
        with _database(os.getpid()).cursor() as cursor:
            yield cursor
    except duckdb.Error as error:
        raise SqlError(_first_line(str(error))) from None


def _first_line(message: str) -> str:
    line = re.sub(r"^[\w ]+ Error: ", "", message.partition("\n")[0]).rstrip(".!")
    if unknown := re.match(r'Referenced (?:column|table) "?(.*?)"? (?:was )?not found', line):
        return f"there is no field {unknown[1]!r}, and text goes in single quotes"
    return line[:500]


def _statement(where: str, table: str = "") -> str:
    return f'SELECT "#" {table} WHERE (\n{where}\n)'


def names_in(where: str) -> set[str]:
    """Returns the names that a condition mentions. It must be one expression about one record."""
    if len(where) > MAX_CHARACTERS or re.search("[\0\ud800-\udfff]", where):
        raise SqlError(f"it must be valid text of at most {MAX_CHARACTERS:,} characters")
    if not where.strip():
        raise SqlError("it is empty")
    with _cursor() as cursor:
        nodes: list[dict[str, Any]] = []
        plain, own = (_parsed(cursor, each, nodes) for each in ("TRUE", where))
        if own != plain or any(node.get("class") in _NOT_OF_ONE for node in nodes):
            raise SqlError("it must be one expression, about one document or row at a time")
        if called := {node["function_name"] for node in nodes if "function_name" in node}:
            query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
            if found := called.intersection(name for (name,) in cursor.execute(query).fetchall()):
                raise SqlError(f"{min(found)}() differs from run to run. For a share, use sample")
    return {node["column_names"][0] for node in nodes if "column_names" in node}


def _parsed(cursor: Any, where: str, nodes: list[dict[str, Any]]) -> Any:
    """Adds the nodes of a condition's statement to a list, and returns what surrounds it."""
    (text,) = cursor.execute("SELECT json_serialize_sql(?)", [_statement(where)]).fetchone()
    try:
        tree = json.loads(text, object_hook=lambda node: nodes.append(node) or node)  # type: ignore[func-returns-value]
    except RecursionError:
        raise SqlError("it is nested too deeply") from None
    if tree["error"]:
        raise SqlError(_first_line(tree["error_message"]))
    return [each["node"] | {"where_clause": None} for each in tree["statements"]]


def evaluate(where: str, columns: dict[str, Present], types: Types, count: int) -> Flags:
    """Tells which of `count` records meet a condition that has passed `names_in`."""
    arrays, fields = {"#": np.arange(count)}, ['"#"']
    for number, (name, present) in enumerate(columns.items()):
        arrays |= {f"has{number}": present.has, f"v{number}": _array(present, types[name])}
        value = _typed(f"CASE WHEN has{number} THEN v{number} END", types[name])
        fields.append(f"{value} AS {quoted(name)}")
    flags = np.zeros(count, bool)
    with _cursor() as cursor:
        cursor.register("#arrays", arrays)
        statement = _statement(where, f'FROM (SELECT {", ".join(fields)} FROM "#arrays") AS "#all"')
        flags[cursor.execute(statement).fetchnumpy()["#"]] = True
    return flags


def _array(present: Present, kind: Type) -> np.ndarray:
    """Returns values in a form that DuckDB reads quickly: numbers, bytes, or else text."""
    (values, has), dtype = present, _NUMPY_DTYPES.get(str(kind), object)
    blank = 0 if dtype is not object else b"" if kind == "BLOB" else ""
    array = np.fromiter(_as_text(values, kind) if blank == "" else values, dtype, len(values))
    return array if has.all() else np.insert(array, np.cumsum(has)[~has], blank)


def _as_text(values: list[Any], kind: Type) -> list[str]:
    if kind != "JSON":
        with contextlib.suppress(TypeError, UnicodeError):
            "".join(values).encode()
            return values
    is_text = str if kind != "JSON" else ()
    texts = (e if isinstance(e, is_text) else json.dumps(e, default=_spelled) for e in values)
    return [each.encode(errors="replace").decode() for each in texts]


def _spelled(value: object) -> str:
    """Returns what JSON cannot hold as text. DuckDB casts that of bytes back to them."""
    return "".join(f"\\x{byte:02X}" for byte in value) if isinstance(value, bytes) else str(value)


def _typed(value: str, kind: Type) -> str:
    """Returns the SQL that gives what `_array` made its type."""
    if kind in (NULL, "BLANK"):  # An untyped NULL can be compared with anything.
        return NULL
    if isinstance(kind, str):
        return f"CAST({value} AS {kind})"
    structure = json.dumps(in_sql(kind)).replace("'", "''")
    return f"from_json(CAST({value} AS {TEXT}), '{structure}')"
