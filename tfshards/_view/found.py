"""The reports of `find` and `overlap`, as text."""

import json
from collections.abc import Iterator
from typing import Any

from tfshards._base.words import counted
from tfshards._view.display import printable
from tfshards._view.traces import origin_text

Report = dict[str, Any]
_SHOWN_STEPS, _SHOWN_HOLDERS, _SHOWN_CHARACTERS = 8, 3, 100


def matches_text(report: Report, noun: str) -> str:
    total = report["num_matches"]
    matches = f"{total:,} {'match' if total == 1 else 'matches'}"
    lines = [f"{report['dataset']}: {matches} in {_share(report, noun)}.", *_trained(report)]
    for match in report["matches"]:
        context = f"{match['before']}[[{match['text']}]]{match['after']}"
        lines += ["", _heading(noun, match), f"    {_on_one_line(context)}", *_steps(report, match)]
        if (steps := match.get("match_steps")) != match.get("steps"):
            lines.append(f"    This match itself was in {_listed(steps) if steps else 'no step'}.")
    return _joined(lines, report["num_found"] - len(report["matches"]), noun)


def overlap_text(report: Report, noun: str, count: int) -> str:
    items = f"{len(report['items']):,} of {counted(report['num_items'], 'item')}"
    lines = [f"{report['dataset']}: found {items}, in {_share(report, noun)}.", *_trained(report)]
    if "steps" in report:
        unseen = [i for i in report["items"] if not any(each["steps"] for each in i["found_in"])]
        is_exact = all(len(item["found_in"]) == item["num_found"] for item in unseen)
        seen = f"{'' if is_exact else 'at least '}{len(report['items']) - len(unseen):,}"
        lines.append(f"Items that it trained on: {seen}.")
    for item in report["items"][:count]:
        text = item["text"][:_SHOWN_CHARACTERS]
        lines += ["", _heading("item", item), f"    {_on_one_line(text)}"]
        lines[-1] += "..." if len(text) < len(item["text"]) else ""
        for holder in item["found_in"][:_SHOWN_HOLDERS]:
            share = int(holder["share"] * 100 + 1e-9)  # Rounding up could make a part seem whole.
            lines += [f"  {share}% is in {_place(noun, holder)}", *_steps(report, holder)]
        if (more := item["num_found"] - _SHOWN_HOLDERS) > 0:
            lines.append(f"  It is also in {counted(more, f'more {noun}')}.")
    return _joined(lines, len(report["items"]) - count, "item")


def _share(report: Report, noun: str) -> str:
    return f"{report['num_found']:,} of {counted(report['num_searched'], noun)}"


def _trained(report: Report) -> Iterator[str]:
    if "steps" in report:
        steps, count = report["steps"], report["num_trained"]
        yield f"Before step {steps}, the plan trained on {count:,} of them."


def _heading(noun: str, record: Report) -> str:
    return _place(noun.capitalize(), record)


def _place(noun: str, record: Report) -> str:
    field = f", {record['field']}" if record.get("field") else ""
    origin = origin_text(record["origin"]).replace("\n", "\\n")
    return f"{noun} {record['number']}{field}: {origin}"


def _on_one_line(text: str) -> str:
    """Escapes line breaks, so that no text can pass for a line of the report."""
    return json.dumps(text, ensure_ascii=False)


def _steps(report: Report, record: Report) -> Iterator[str]:
    if "steps" not in report:
        return
    past = f"Trained on at {_listed(record['steps'])}." if record["steps"] else "Not trained on."
    if record["next_step"] is None:
        yield f"    {past} No later step trains on it."
    else:
        yield f"    {past} It next comes at step {record['next_step']}."


def _listed(steps: list[int]) -> str:
    more = f" and {len(steps) - _SHOWN_STEPS:,} more" if len(steps) > _SHOWN_STEPS else ""
    listed = ", ".join(map(str, steps[:_SHOWN_STEPS]))
    return f"{'step' if len(steps) == 1 else 'steps'} {listed}{more}"


def _joined(lines: list[str], more: int, noun: str) -> str:
    if more > 0:
        lines += ["", f"Raise --count to see {counted(more, f'more {noun}')}."]
    return printable("\n".join(lines))
