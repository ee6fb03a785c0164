"""Describes a manifest in words."""

from typing import Any

from tfshards._base.words import counted, in_words
from tfshards._format.schema import describe, parse_schema
from tfshards._view.display import byte_size

_SHOWN_CLASSES = 20


def contents(manifest: dict[str, Any]) -> str:
    """Returns one line that says what a dataset holds."""
    nouns = ("document", "token") if manifest["kind"] == "tokens" else ("record",)
    if selection := manifest.get("selection"):
        wholes = {noun: counted(selection[f"of_{noun}s"], noun) for noun in nouns}
        return ", ".join(f"{manifest[f'num_{noun}s']:,} of {wholes[noun]}" for noun in nouns)
    counts = ", ".join(counted(manifest[f"num_{noun}s"], noun) for noun in nouns)
    if (each := manifest.get("samples_per_record", 1)) > 1:
        counts = f"{counted(each * manifest['num_records'], 'row')} in {counts},"
    size = byte_size(sum(shard["size"] for shard in manifest["shards"]))
    return f"{counts} in {counted(len(manifest['shards']), 'shard')} ({size})"


def skipped_counts(manifest: dict[str, Any], key: str = "skipped") -> str:
    skipped = manifest.get(key, {})
    return ", ".join(f"{in_words(reason)}: {count:,}" for reason, count in skipped.items())


def training_facts(manifest: dict[str, Any]) -> dict[str, str]:
    """Returns the facts about conversations, the loss mask and packs, by label."""
    found, padding = {}, manifest.get("num_padding", 0)
    if layouts := manifest.get("layouts"):
        found["Layout"] = ", ".join(f"{name} ({count:,})" for name, count in layouts.items())
    if "num_padding" in manifest and manifest["num_tokens"]:
        count, length = manifest["num_records"], manifest["record_tokens"]
        found["Packs"] = f"{count:,} of {length:,} tokens, {1 - padding / count / length:.2%} full"
    counts = manifest.get("mask_counts", {})
    if "num_targets" in manifest:
        counts = {"tokens": manifest["num_tokens"] - padding, "targets": manifest["num_targets"]}
    if real := counts.get("tokens"):
        targets = counts.get("targets", 0)
        found["Targets"] = f"{targets:,}, {targets / real:.1%} of the tokens"
    if lengths := manifest.get("lengths"):
        names = {"0": "shortest", "50": "median", "100": "longest"}
        listed = (f"{names.get(p, f'{p}th percentile')} {count:,}" for p, count in lengths.items())
        found["Lengths"] = ", ".join(listed)
        if "appends" in manifest:
            found["Lengths"] += " (in the last append)"
    return found


def classes(report: dict[str, Any]) -> str:
    fields = []
    for field, names in report.get("class_names", {}).items():
        more = f" and {len(names) - _SHOWN_CLASSES:,} more" if len(names) > _SHOWN_CLASSES else ""
        fields.append(f"{field}: {', '.join(names[:_SHOWN_CLASSES])}{more}")
    return "; ".join(fields)


def facts(report: dict[str, Any]) -> dict[str, str]:
    """Returns the main facts of a report in words, by label."""
    if selection := report.get("selection"):
        return {
            "Selection": selection["description"],
            "Of": f"{selection['dataset']}, version {selection['version']:,}",
            **_of_content(report),
            "Records": "",  # Only its copy would have any.
        }
    recipe = report["recipe"]
    options, hidden = recipe.get("options", {}), ("sha256", "_hint", "schema", "draws")
    shown = {k: v for k, v in options.items() if v is not None and not k.endswith(hidden)}
    history = {
        "Made by": recipe.get("command", ""),
        "Options": ", ".join(f"{key}={value!r}" for key, value in shown.items()),
        "Inputs": _inputs(recipe.get("inputs", {})),
        "Appended": _appends(report.get("appends", [])),
        "Software": ", ".join(f"{name} {version}" for name, version in report["software"].items()),
    }
    if not report["finished"]:
        read = report["share_read"]
        share = "" if read is None else f" ({read:.0%} of the input)"
        state = (
            f"unfinished: {counted(report['tasks_done'], 'task')} read{share}, "
            f"{counted(report['num_shards'], 'shard')} written. Run its command again to finish."
        )
        return {"Dataset": report["path"], "State": state, **history}
    return {
        "Dataset": report["path"],
        **_of_content(report),
        "Skipped": skipped_counts(report) or "nothing",
        "Found": skipped_counts(report, "noted"),
        "Warnings": " ".join(report.get("warnings", ())),
        **history,
    }


def _of_content(report: dict[str, Any]) -> dict[str, str]:
    tokenizer = report.get("tokenizer")
    return {
        "Holds": contents(report),
        "Records": f"{report['num_records']:,}" if report["kind"] == "tokens" else "",
        **training_facts(report),
        "Schema": describe(parse_schema(report["schema"])),
        "Classes": classes(report),
        "Indexed": ", ".join(report.get("index_fields", ())),
        "Tokenizer": f"{tokenizer['name']} ({tokenizer['sha256'][:12]})" if tokenizer else "",
    }


def _appends(appends: list[dict[str, Any]]) -> str:
    inputs = counted(sum(each["count"] for each in appends), "more input")
    return f"{counted(len(appends), 'time')}, from {inputs}" if appends else ""


def _inputs(inputs: dict[str, Any]) -> str:
    if not inputs.get("files"):
        return "an iterable" if inputs and not inputs["repeatable"] else ""
    first = inputs["files"][0]["url"]
    more = f" and {inputs['count'] - 1:,} more" if inputs["count"] > 1 else ""
    size = f" ({byte_size(inputs['size'])})" if inputs["repeatable"] else ""
    return f"{'standard input' if first == '-' else first}{more}{size}"
