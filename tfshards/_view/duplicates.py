"""What `dedup` reports."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards._base.words import counted, without_secrets
from tfshards._flow.facts import Facts
from tfshards._format.stored import Stored
from tfshards._view.display import printable
from tfshards._view.traces import origin_text

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 40, 80


def place_of(data: Stored, number: int) -> dict[str, Any]:
    """Says which document or row it is, and where it came from."""
    names, files, rows, _ = Facts(data, np.array([number])).origins
    origin = {"file": names[files[0]] or None, "row": int(rows[0])} if rows[0] else None
    return {"dataset": without_secrets(data.path), "number": number, "origin": origin}


def beginning_of(data: Stored, number: int, field: str | None, decode: Callable[..., str]) -> str:
    tokens = next(Facts(data, np.array([number])).stretches(field), None)
    return decode(tokens.ids[:_SHOWN_TOKENS])[:_SHOWN_CHARACTERS] if tokens else ""


def as_text(report: dict[str, Any], size: str, noun: str) -> str:
    removed = report["removed"]
    reasons = {
        "equal": "equal to an earlier one",
        "similar": "similar to an earlier one",
        "against": "already in --against",
    }
    lines = [f"Kept {size}."]
    if counts := [f"{removed[key]:,} {text}" for key, text in reasons.items() if removed[key]]:
        lines.append(f"Removed {counted(sum(removed.values()), noun)}: {', '.join(counts)}.")
    if noun == "row":
        lines.append(f"Rows were compared by {', '.join(report['fields'])}.")
    if ignored := ", ".join(report["ignored_fields"]):
        lines.append(f"Differences in {ignored} did not count. --field=all compares whole rows.")
    if report["groups"]:
        lines.append("The largest groups:")
    for group in report["groups"]:
        first, more = group["first"], ", ..." if group["removed"] > len(group["repeats"]) else ""
        other = f" of {first['dataset']}" if group["is_against"] else ""
        text = "" if group["text"] is None else f": {group['text']!r}"
        lines.append(f"  {group['removed']:,} like {_named(first, other)}{text}")
        lines.append(f"      {', '.join(_named(each, '') for each in group['repeats'])}{more}")
    return printable("\n".join(lines))


def _named(place: dict[str, Any], dataset: str) -> str:
    name = f"number {place['number']}{dataset}"
    return f"{name} ({origin_text(place['origin'])})" if place["origin"] else name
