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
    return json.dumps(rows, indent=1, default=_to_json)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_text(title: str, rows: Sequence[Row], limit: int | None) -> str:
    """Formats the rows for a terminal. Documents are indented, so none can pass for a heading."""
    lines = [title]
    for row in rows:
        lines.append(f"\n--- {_heading(row)} ---")
        if "documents" in row:
            for label, text, _ in _passages(row, limit):
                lines += [label, textwrap.indent(text, "    ")]
            continue
        if row["origin"]:
            lines.append(f"Record {row['start']}: {origin_text(row['origin'])}")
        for name, value in (row["values"] | row["texts"]).items():
            lines.append(f"{name}: {short(value, limit or _VALUE_LENGTH)}")
    return printable("\n".join(lines))


def as_page(title: str, rows: Sequence[Row], limit: int | None) -> Page:
    wording = {"heading": _heading, "passages": _passages, "origin": origin_text}
    return Page("trace.html", title, rows=rows, limit=limit, **wording)


def _heading(row: Row) -> str:
    if "values" in row:
        place = _label("record", row["start"], row["excluded"])
    else:
        place = f"tokens {row['start']:,} to {row['stop']:,}"
    return f"Step {row['step']}, row {row['row']}: {row['dataset']}, {place}"


def _label(noun: str, number: int, is_excluded: bool) -> str:
    return f"{noun} {number} (excluded)" if is_excluded else f"{noun} {number}"


def _passages(row: Row, limit: int | None) -> Iterator[tuple[str, str, bool]]:
    """Yields a label, a text and whether that is excluded, for each document of a row of tokens."""

    def cut(text: str) -> str:
        return f"{text[:limit]}..." if limit and len(text) > limit else text

    documents = row["documents"]
    if not documents or documents[0]["start"] > row["start"]:
        yield "No document is recorded at the start of this row.", cut(row["text"]), False
    for each in documents:
        label = _label("Document", each["number"], each["excluded"])
        yield f"{label}: {origin_text(each['origin'])}", cut(each["text"]), each["excluded"]


def origin_text(origin: dict[str, Any] | None) -> str:
    if origin is None:
        return "no origin is recorded"
    kept = dict(origin)
    file, row = kept.pop("file"), kept.pop("row")
    fields = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in kept.items())
    return ", ".join([f"{file}:{row}" if file else f"item {row} of an iterable", *fields])
