"""Finding the rows in a JSON value that holds a table: under a key, or as pandas writes it."""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.members import member
from tfshards._sources.records import json_values
from tfshards._sources.records.conversations import has_layout
from tfshards._sources.records.reading import Reading

Record = dict[str, Any]

_ROWS_KEYS = {"data", "rows", "records", "examples", "instances"}
# The keys that describe a file or an API's page, and that a row alone would hardly have.
_FILE_KEYS = {"version", "meta", "metadata", "info", "status", "success", "license"}
_FILE_KEYS |= {"count", "total", "page", "next", "previous", "limit", "offset"}
_RECORD_KEYS = ("id", "_id", "text")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_LABEL = re.compile(rf"{_INTEGER.pattern}|\d{{4}}-\d\d-\d\d.*")
_MAX_DEPTH = 3


def checked_row(value: Any) -> Record:
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        remedy = "To take its values as the columns 1, 2 and so on, pass --json_rows=values."
        raise BadRowError("a JSON array, not an object", remedy)
    return json_values.checked_record(value)


def rows_as_told(value: Any, layout: str, reading: Reading) -> list[Any]:
    """Returns the rows in a value, for a value of `--json_rows`."""
    rows = member(value, layout) if isinstance(value, dict) else None
    if isinstance(rows, list) and (not rows or isinstance(rows[0], dict | list)):
        _count_other_keys(value, layout, reading)
        return list(map(_by_position, rows))
    if layout in ("whole", "values"):
        return [_by_position(value) if layout == "values" else value]
    parts: list[Any] = list(value.values()) if isinstance(value, dict) else []
    if layout == "index" and _all_of(dict, parts):
        return _with_index(parts, _labels(value))
    if layout == "columns" and _all_of(dict, parts):
        labels = dict.fromkeys(label for part in parts for label in part)
        rows = [{k: part[label] for k, part in value.items() if label in part} for label in labels]
        return _with_index(rows, _labels(labels))
    if layout == "columns" and _all_of(list, parts) and len(set(map(len, parts))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    found = ", ".join(list(value)[:12]) if isinstance(value, dict) else "none"
    raise BadRowError(f'no rows by "{layout}" (keys: {found:.300})', "Check --json_rows.")


def rows_of_file(value: Record, reading: Reading) -> list[Any]:
    """Returns the rows of a file that is one object, which may be a single row."""
    if (rows := _from_pandas(value, reading)) is not None:
        return rows
    tables = [
        layout
        for layout in _possible_tables(value)
        if _is_usable(rows_as_told(value, layout, reading)[0], reading)
    ]
    lists, can_tell = dict(_lists(value)), bool(reading.needs.checks)
    if can_tell and len(tables) == 1:
        return rows_as_told(value, tables[0], reading)
    usual = [path for path in lists if path.split("/")[-1].lower() in _ROWS_KEYS]
    is_record = _is_record(value, lists, reading)
    if is_record and (can_tell or not usual):
        return [value]
    if len(lists) == 1 and not is_record:
        (path,) = lists
        signs = bool(usual), {key.lower() for key in _other_keys(value, path)} <= _FILE_KEYS
        # For a table, the objects may as well be the turns or the boxes of one row.
        if any(signs) if can_tell else all(signs):
            return rows_as_told(value, path, reading)
    choices = [path for path, rows in lists.items() if rows and _is_usable(rows[0], reading)]
    if not (choices or tables):
        return [value]
    meanings = {path: f'for the {len(lists[path]):,} under "{path}"' for path in choices[:4]}
    meanings |= {"columns": "if each key names a column"} if "columns" in tables else {}
    meanings |= {"index": "if each key names a row"} if "index" in tables else {}
    meanings |= {} if can_tell else {"whole": "if the file is one row"}
    flags = (f"--json_rows={shlex.quote(layout)} {text}" for layout, text in meanings.items())
    raise InputError(
        f"{reading.name} is one JSON object, and it is not clear what its rows are. Pass "
        f"{', or '.join(flags)}."
    )


def _all_of(kind: type, values: Collection[Any]) -> bool:
    return bool(values) and all(isinstance(each, kind) for each in values)


def _by_position(row: Any) -> Any:
    return {str(n): cell for n, cell in enumerate(row, 1)} if isinstance(row, list) else row


def _labels(keys: Collection[str]) -> list[Any]:
    """Returns an index whose labels were keys. JSON has made strings of any integers."""
    return list(map(int, keys)) if all(map(_INTEGER.fullmatch, keys)) else list(keys)


def _with_index(rows: list[Record], labels: list[Any]) -> list[Record]:
    """Adds the labels as a column, named as by `reset_index`, unless they only count the rows."""
    if labels == list(range(len(labels))):
        return rows
    name = "level_0" if any("index" in row for row in rows) else "index"
    return [{name: label} | row for label, row in zip(labels, rows, strict=True)]


def _from_pandas(value: Record, reading: Reading) -> list[Any] | None:
    """Returns the rows of an object that shows its `orient`, or else None."""
    data, schema = value.get("data"), value.get("schema")
    if isinstance(data, list) and value.keys() <= {"columns", "name", "index", "data"}:
        return _split(value, reading)
    has_rows = isinstance(data, list) and _all_of(dict, data)
    if has_rows and value.keys() == {"schema", "data"} and isinstance(schema, dict):
        if schema.get("primaryKey") != ["index"]:
            return data
        labels = [row.pop("index", None) for row in value["data"]]
        return _with_index(value["data"], labels)
    if not _all_of(dict, parts := list(value.values())):
        is_series = len(value) > 1 and list(value) == list(map(str, range(len(value))))
        return [{"value": part} for part in parts] if is_series else None
    are_rows = all(map(_LABEL.fullmatch, value))
    are_columns = any(parts) and all(map(_LABEL.fullmatch, set().union(*parts)))
    if are_rows == are_columns:
        return None
    return rows_as_told(value, "index" if are_rows else "columns", reading)


def _split(value: Record, reading: Reading) -> list[Any] | None:
    names, rows, labels = value.get("columns"), value["data"], value.get("index", [])
    if names is None and value.keys() >= {"name", "index"}:  # A series.
        names, rows = [value["name"] or "value"], [[each] for each in rows]
    if not (isinstance(names, list) and isinstance(labels, list) and _all_of(list, rows or [[]])):
        return None
    if any(isinstance(name, dict) for name in names):
        return None
    names = ["/".join(map(str, name)) if isinstance(name, list) else str(name) for name in names]
    is_even = {len(names), len(set(names)), *map(len, rows)} == {len(names)}
    if not is_even or len(labels) not in (0, len(rows)):
        raise InputError(
            f"{reading.name} has `columns` and `data` as pandas writes them, but their lengths do "
            "not agree, or a name comes twice. Mend it, or pass --json_rows=data."
        )
    return _with_index([dict(zip(names, row, strict=True)) for row in rows], labels)


def _possible_tables(value: Record) -> list[str]:
    parts = list(value.values())
    if _all_of(dict, parts) and len(parts) > 1 and set(parts[0]).intersection(*parts):
        return ["columns", "index"]
    if _all_of(list, parts) and len(set(map(len, parts))) == 1 and parts[0]:
        return [] if all(isinstance(part[0], dict) for part in parts) else ["columns"]
    return []


def _lists(value: Record, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yields the lists that may be rows, with their paths."""
    for key, part in value.items():
        if isinstance(part, dict) and prefix.count("/") < _MAX_DEPTH:
            yield from _lists(part, f"{prefix}{key}/")
        elif isinstance(part, list) and (isinstance(part[0], dict) if part else key in _ROWS_KEYS):
            yield f"{prefix}{key}", part


def _is_usable(row: Record, reading: Reading) -> bool:
    """Whether a row has what the command needs, such as its text."""
    types = {key: "text" if isinstance(value, str) else "JSON" for key, value in row.items()}
    try:
        reading.needs.check_columns(reading.name, types)
    except InputError:
        return False
    return True


def _is_record(value: Record, lists: dict[str, list[Any]], reading: Reading) -> bool:
    if has_layout(value) and any(rows and has_layout(rows[0]) for rows in lists.values()):
        return False  # Whole conversations lie under a key such as `conversations`.
    if reading.needs.checks:
        return _is_usable(value, reading)
    is_named = any(isinstance(value.get(key), str | int) for key in _RECORD_KEYS)
    return is_named or (bool(lists) and has_layout(value))


def _other_keys(value: Any, path: str) -> list[str]:
    """Returns the keys that lie beside a path, at any of its levels."""
    if not isinstance(value, dict):
        return []
    own, _, rest = (path, "", "") if path in value else path.partition("/")
    return [key for key in value if key != own] + _other_keys(value.get(own), rest)


def _count_other_keys(value: Record, path: str, reading: Reading) -> None:
    if others := _other_keys(value, path):
        example = f'"{others[0]}" in {reading.name}, whose rows are under "{path}".'
        reading.skipped.add("keys_beside_the_rows", len(others), example)
