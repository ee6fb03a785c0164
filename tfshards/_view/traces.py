"""The rows of a trace as text, as JSON and as a page."""

import base64
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._view.display import printable, short
from tfshards._view.page import Page

Row = dict[str, Any]
_VALUE_LENGTH = 500


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, indent=1, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_text(title: str, rows: Sequence[Row], limit: int | None) -> str:
    """Formats the rows for a terminal. Documents are indented, so none can pass for a heading."""
    lines = [title]
    for row in rows:
        lines.append(f"\n--- {_heading(row)} ---")
        for name, value in row.get("values", {}).items():
            lines.append(f"{name}: {short(row['texts'].get(name, value), limit or _VALUE_LENGTH)}")
        for label, text, _ in _passages(row, limit):
            lines += [label, textwrap.indent(text, "    ")]
    return printable("\n".join(lines))


def as_page(title: str, rows: Sequence[Row], limit: int | None) -> Page:
    return Page("trace.html", title, rows=rows, limit=limit, heading=_heading, passages=_passages)


def _heading(row: Row) -> str:
    place = f"tokens {row['start']:,} to {row['stop']:,}"
    if "values" in row:
        place = f"record {row['start']}{' (excluded)' * row['excluded']}"
    return f"Step {row['step']}, row {row['row']}: {row['dataset']}, {place}"


def _passages(row: Row, limit: int | None) -> Iterator[tuple[str, str, bool]]:
    """Yields a label, a text and whether that is excluded, for each document of a row."""

    def cut(text: str) -> str:
        return f"{text[:limit]}..." if limit and len(text) > limit else text

    documents = row.get("documents")
    if documents == [] or (documents and documents[0]["start"] > row["start"]):
        yield "No document is recorded at the start of this row.", cut(row["text"]), False
    for each in documents or ():
        label = f"Document {each['number']}{' (excluded)' * each['excluded']}"
        yield f"{label}: {_origin(each['origin'])}", cut(each["text"]), each["excluded"]


def _origin(origin: dict[str, Any] | None) -> str:
    if origin is None:
        return "no origin is recorded"
    kept = dict(origin)
    file, row = kept.pop("file"), kept.pop("row")
    fields = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in kept.items())
    return ", ".join([f"{file}:{row}" if file else f"item {row} of an iterable", *fields])
