"""A plan's stages and sources, as facts and as tables."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.errors import check_int
from tfshards._base.words import counted, without_secrets
from tfshards._format import descriptions
from tfshards._format.choice import Choice
from tfshards._format.stored import Stored
from tfshards._order.blocks import Entry, Stream
from tfshards._order.timeline import Stage, trained
from tfshards._plan.datasets import reopened, stream_of
from tfshards._plan.messages import unit_of
from tfshards._plan.parts import epochs_before, parts_of
from tfshards._plan.plan import Plan
from tfshards._storage import storage
from tfshards._view.display import printable

_SOURCE = re.compile(r"(.*?)(?: where (.+?)( \[[0-9a-f]{8}\])?)?", re.DOTALL)
_SHOWN_WEIGHTS = 6

Table = tuple[list[str], list[list[str]]]  # The headings, and the rows.


def plan_facts(plan: Plan, steps: int | None) -> dict[str, Any]:
    """Returns a plan's facts. With `steps`, they include each source's use before that step."""
    timeline = plan._timeline
    unit, streams = unit_of(timeline.sources[0]), [each.stream for each in timeline.sources]
    now = {path: reopened(data) for path, data in plan._datasets.items()}
    sources = {
        entry: _source(now[entry.name], entry, parts) for entry, parts in parts_of(timeline).items()
    }
    if steps is not None:
        steps = check_int("steps", steps, 0, timeline.last_step())
        used, passed_over = collections.Counter[Any](), collections.Counter[Any]()
        for stream, count in zip(streams, trained(timeline, steps), strict=True):
            used[stream.entry] += count
        for progress in timeline.progress_before(steps):
            passed_over[progress.source.stream.entry] += progress.passed_over
        for entry, epochs in epochs_before(timeline, steps).items():
            sources[entry] |= {f"{unit}s": used[entry], "epochs": epochs}
            if unit == "token":
                sources[entry]["passed_over"] = passed_over[entry]
    return {
        "kind": "plan",
        **vars(timeline.settings),
        "max_seq_len": timeline.settings.max_seq_len if unit == "token" else None,
        "steps": steps,
        "stages": list(_stages(timeline.stages, unit)),
        "sources": list(sources.values()),
        "exclusions": [
            {"step": e.step, "dataset": without_secrets(e.dataset), "count": len(e.numbers)}
            for e in plan._exclusions
        ],
    }


def _source(data: Stored, entry: Entry, parts: list[Stream]) -> dict[str, Any]:
    """Returns a source's size in the plan, and how much it has grown beyond that."""
    growth = range(parts[-1].shards.stop, len(data.manifest.shards))
    if isinstance(entry.where, Choice):  # Such a selection never grows.
        growth = range(0)
    return {
        "path": without_secrets(str(entry)),
        "size": sum(part.size for part in parts),
        "not_taken_in": stream_of(data, entry.copy, growth, entry.where).size if growth else 0,
    }


def _stages(stages: Sequence[Stage], unit: str) -> Iterator[dict[str, Any]]:
    """Yields each stage's facts. `left_out` counts what it lacks of a source's earlier size."""
    largest = collections.Counter[Entry]()
    for stage in stages:
        total, weights = sum(weight for _, weight in stage.weights), dict[str, float]()
        sizes = collections.Counter[Entry]()
        for parts, weight in stage.weights:
            name = without_secrets(str(parts[0].entry))
            weights[name] = weights.get(name, 0) + float(weight / total)
            sizes[parts[0].entry] += sum(part.size for part in parts)
        largest |= sizes
        left_out = {entry: count for entry, count in (largest - sizes).items() if entry in sizes}
        yield {
            "step": stage.step,
            "global_batch_size": stage.batch_size,
            "seq_len": stage.seq_len if unit == "token" else None,
            "skip": stage.change.skip,
            "weights": weights,
            "left_out": {without_secrets(str(entry)): count for entry, count in left_out.items()},
        }


def summary(report: dict[str, Any]) -> str:
    lanes = counted(report["lanes"], "lane")
    length = f", max_seq_len {report['max_seq_len']:,}" if report["max_seq_len"] else ""
    if steps := report["group_by_length"]:
        length = f", grouped by length within {counted(steps, 'step')}"
    return f"Seed {report['seed']}, {report['shuffle']} shuffle, {lanes}{length}."


def _short_names(sources: list[str]) -> list[str]:
    """Leaves out the folders, and the conditions that all the sources share."""
    parts = [_SOURCE.fullmatch(source).groups("") for source in sources]  # type: ignore[union-attr]
    terms = [descriptions.terms_of(condition) if condition else [] for _, condition, _ in parts]
    shared = set(terms[0]).intersection(*terms)
    names = []
    for (path, condition, mark), own in zip(parts, terms, strict=True):
        if shared and (rest := [term for term in own if term not in shared]):
            condition, mark = f"... {descriptions.joined(rest)}", ""
        names.append(storage.base_name(path) + (f" where {condition}{mark}" if condition else ""))
    return names


def tables(report: dict[str, Any]) -> dict[str, Table]:
    paths = [source["path"] for source in report["sources"]]
    short = _short_names(paths)
    names = dict(zip(paths, short if len(set(short)) == len(set(paths)) else paths, strict=True))
    unit = "Tokens" if report["max_seq_len"] else "Rows"
    stages = [
        {
            "From step": f"{stage['step']:,}",
            "Batch": f"{stage['global_batch_size']:,}",
            "Length": f"{stage['seq_len']:,}" if stage["seq_len"] else "",
            "Skips": counted(stage["skip"], "step") if stage["skip"] else "",
            "Weights": _weights(stage["weights"], names),
            f"{unit} left out": ", ".join(
                f"{count:,} of {names[path]}" for path, count in stage["left_out"].items()
            ),
        }
        for stage in report["stages"]
    ]
    sources = [
        {
            "Source": source["path"],
            f"{unit} in all": f"{source['size']:,}",
            f"{unit} not taken in": f"{source['not_taken_in']:,}" if source["not_taken_in"] else "",
            f"{unit} used": f"{source[unit.lower()]:,}" if "epochs" in source else "",
            "Epochs": f"{source['epochs']:,.2f}" if "epochs" in source else "",
            "Tokens passed over": f"{source['passed_over']:,}" if source.get("passed_over") else "",
        }
        for source in report["sources"]
    ]
    steps = report["steps"]
    title = "Sources" if steps is None else f"Sources after {counted(steps, 'step')}"
    exclusions = [
        {
            "From step": f"{each['step']:,}",
            "Source": names.get(each["dataset"], each["dataset"]),
            "Documents" if report["max_seq_len"] else "Rows": f"{each['count']:,}",
        }
        for each in report["exclusions"]
    ]
    shown = {"Stages": stages, title: sources, "Exclusions": exclusions}
    return {name: _table(rows) for name, rows in shown.items() if rows}


def _weights(weights: dict[str, float], names: dict[str, str]) -> str:
    shown = [f"{names[path]} {100 * weight:.3g}%" for path, weight in weights.items()]
    if len(shown) > _SHOWN_WEIGHTS:
        shown[_SHOWN_WEIGHTS - 1 :] = [f"and {len(shown) - _SHOWN_WEIGHTS + 1:,} more"]
    return ", ".join(shown)


def _table(rows: list[dict[str, str]]) -> Table:
    """Leaves out the columns that are empty."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return headings, [[row[heading] for heading in headings] for row in rows]


def plan_text(report: dict[str, Any]) -> str:
    parts = [summary(report)]
    for title, (headings, rows) in tables(report).items():
        widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in [headings, *rows])
        parts.append("\n  ".join([f"{title}:", *lines]))
    return printable("\n\n".join(parts))
