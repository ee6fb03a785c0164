"""A plan's stages and sources, as facts and as tables."""

import collections
from typing import Any

from tfshards._base.errors import check_int
from tfshards._base.words import counted
from tfshards._order.timeline import Stage, trained
from tfshards._plan.messages import unit_of
from tfshards._plan.parts import epochs_before
from tfshards._plan.plan import Plan
from tfshards._storage import storage
from tfshards._view.display import printable

_SHOWN_WEIGHTS = 6

Table = tuple[list[str], list[list[str]]]  # The headings, and the rows.


def plan_facts(plan: Plan, steps: int | None) -> dict[str, Any]:
    """Returns a plan's facts. With `steps`, they include each source's use before that step."""
    timeline = plan._timeline
    unit, streams = unit_of(timeline.sources[0]), [each.stream for each in timeline.sources]
    sources: dict[Any, dict[str, Any]] = {}
    for each in streams:
        sources.setdefault(each.entry, {"path": str(each.entry), "size": 0})["size"] += each.size
    if steps is not None:
        steps = check_int("steps", steps, 0, timeline.last_step())
        used, passed_over = collections.Counter[Any](), collections.Counter[Any]()
        for stream, count in zip(streams, trained(timeline, steps), strict=True):
            used[stream.entry] += count
        for progress in timeline.progress_before(steps):
            passed_over[progress.source.stream.entry] += progress.passed_over
        for entry, epochs in epochs_before(timeline, steps).items():
            sources[entry] |= {f"{unit}s": used[entry], "epochs": epochs}
            sources[entry] |= {"passed_over": passed_over[entry]} if unit == "token" else {}
    return {
        "kind": "plan",
        **vars(timeline.settings) | ({"max_seq_len": None} if unit == "row" else {}),
        "steps": steps,
        "stages": [_stage(stage, unit) for stage in timeline.stages],
        "sources": list(sources.values()),
        "exclusions": [
            {"step": each.step, "dataset": each.dataset, "count": len(each.numbers)}
            for each in plan._exclusions
        ],
    }


def _stage(stage: Stage, unit: str) -> dict[str, Any]:
    total, weights = sum(weight for _, weight in stage.mixture.weights), dict[str, float]()
    for stream, weight in stage.mixture.weights:
        name = str(stream.entry)
        weights[name] = weights.get(name, 0) + float(weight / total)
    return {
        "step": stage.step,
        "global_batch_size": stage.batch_size,
        "seq_len": stage.mixture.seq_len if unit == "token" else None,
        "skip": stage.change.skip,
        "weights": weights,
    }


def summary(report: dict[str, Any]) -> str:
    parts = [
        f"Seed {report['seed']}",
        f"{report['shuffle']} shuffle",
        counted(report["lanes"], "lane"),
    ]
    if report["max_seq_len"]:
        parts.append(f"max_seq_len {report['max_seq_len']:,}")
    return f"{', '.join(parts)}."


def tables(report: dict[str, Any]) -> dict[str, Table]:
    paths = [source["path"] for source in report["sources"]]
    short = [storage.base_name(path) for path in paths]
    names = dict(zip(paths, short if len(set(short)) == len(set(paths)) else paths, strict=True))
    unit = "Tokens" if report["max_seq_len"] else "Rows"
    stages = [
        {
            "From step": f"{stage['step']:,}",
            "Batch": f"{stage['global_batch_size']:,}",
            "Length": f"{stage['seq_len']:,}" if stage["seq_len"] else "",
            "Skips": counted(stage["skip"], "step") if stage["skip"] else "",
            "Weights": _weights(stage["weights"], names),
        }
        for stage in report["stages"]
    ]
    sources = [
        {
            "Source": source["path"],
            f"{unit} in all": f"{source['size']:,}",
            f"{unit} used": f"{source[unit.lower()]:,}" if "epochs" in source else "",
            "Epochs": f"{source['epochs']:,.2f}" if "epochs" in source else "",
            "Tokens passed over": f"{source['passed_over']:,}" if source.get("passed_over") else "",
        }
        for source in report["sources"]
    ]
    title = (
        "Sources"
        if report["steps"] is None
        else f"Sources after {counted(report['steps'], 'step')}"
    )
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
