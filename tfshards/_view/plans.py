"""A plan's stages and sources, as facts and as tables."""

from typing import Any

from tfshards._base.errors import check_int
from tfshards._base.words import counted
from tfshards._format import storage
from tfshards._order.timeline import Stage, Timeline, trained
from tfshards._plan.messages import unit_of
from tfshards._view.display import printable

_SHOWN_WEIGHTS = 6

Table = tuple[list[str], list[list[str]]]  # The headings, and the rows.


def plan_facts(timeline: Timeline, steps: int | None) -> dict[str, Any]:
    """With `steps`, each source also has what it gives to the batches before that step."""
    unit = unit_of(timeline.sources[0])
    sources = [
        {"path": source.stream.name, "size": source.stream.size} for source in timeline.sources
    ]
    if steps is not None:
        steps = check_int("steps", steps, 0, timeline.last_step())
        progress = dict(enumerate(timeline.progress_before(steps)))
        for number, (source, used) in enumerate(
            zip(sources, trained(timeline, steps), strict=True)
        ):
            own = progress.get(number)
            source[f"{unit}s"], source["epochs"] = used, own.epochs if own else 0.0
            if unit == "token":
                source["passed_over"] = own.passed_over if own else 0
    settings = vars(timeline.settings) | ({"max_seq_len": None} if unit == "row" else {})
    stages = [_stage(stage, unit) for stage in timeline.stages]
    return {"kind": "plan", **settings, "steps": steps, "stages": stages, "sources": sources}


def _stage(stage: Stage, unit: str) -> dict[str, Any]:
    total, weights = sum(weight for _, weight in stage.mixture.weights), dict[str, float]()
    for stream, weight in stage.mixture.weights:
        weights[stream.name] = weights.get(stream.name, 0) + float(weight / total)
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
    return {"Stages": _table(stages), title: _table(sources)}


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
