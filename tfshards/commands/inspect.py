"""`tfshards inspect`: what a dataset holds and how it was made."""

import json as json_module
from typing import Any

from tfshards.build.workspace import Workspace
from tfshards.commands.display import byte_size, counted, table
from tfshards.format import layout, storage
from tfshards.format.manifest import find_manifest, is_unfinished, load_manifest
from tfshards.format.schema import describe, parse_schema


class Report(dict[str, Any]):
    """A dataset's facts as a dict, which prints as the command does."""

    as_json = False

    def __str__(self) -> str:
        return json_module.dumps(self, indent=1) if self.as_json else table(facts(self))

    def __repr__(self) -> str:
        return str(self)


def inspect(dataset: storage.PathLike, *, json: bool = False) -> Report:
    """Describes a dataset, or says how far an unfinished one has got.

    Args:
        dataset: The dataset's folder.
        json: Print every fact, as JSON.

    Returns:
        The manifest as a dict, with `path`, `finished`, `num_shards` and `size` added.
    """
    path = storage.to_url(dataset)
    manifest = find_manifest(path)
    if manifest is None and is_unfinished(path):
        content = _progress(path)
    else:
        content = (manifest or load_manifest(path)).to_json()
    shards = content["shards"]
    size = sum(shard["size"] for shard in shards)
    report = Report(
        path=path, finished=bool(manifest), num_shards=len(shards), size=size, **content
    )
    report.as_json = json
    return report


def _progress(path: str) -> dict[str, Any]:
    job = json_module.loads(storage.read(Workspace(path).url(layout.JOB)))
    receipts = Workspace(path, job.pop("replacing")).finished_receipts()
    shards = [receipt["shard"] for receipt in receipts.values() if "shard" in receipt]
    # The tasks that follow a shuffle's first pass read no more of the input.
    first = {key: each for key, each in receipts.items() if key.startswith("scatter")} or receipts
    weights = [receipt["weight"] for receipt in first.values() if "weight" in receipt]
    total, _ = job.pop("total_weight"), job.pop("division")
    return {
        "tasks_done": len(weights),
        "share_read": sum(weights) / total if total else None,
        "software": job.pop("software"),
        "recipe": job,
        "shards": sorted(shards, key=lambda shard: shard["name"]),
    }


def contents(manifest: dict[str, Any]) -> str:
    """One line on what a dataset holds."""
    nouns = ("document", "token") if manifest["kind"] == "tokens" else ("record",)
    counts = ", ".join(counted(manifest[f"num_{noun}s"], noun) for noun in nouns)
    size = byte_size(sum(shard["size"] for shard in manifest["shards"]))
    return f"{counts} in {counted(len(manifest['shards']), 'shard')} ({size})"


def skipped_counts(manifest: dict[str, Any], key: str = "skipped") -> str:
    skipped = manifest.get(key, {})
    return ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in skipped.items())


def facts(report: dict[str, Any]) -> dict[str, str]:
    """The main facts of a report, in words."""
    recipe = report["recipe"]
    options = recipe.get("options", {})
    shown = {
        k: v for k, v in options.items() if v is not None and not k.endswith(("sha256", "schema"))
    }
    origin = {
        "Made by": recipe.get("command", ""),
        "Options": ", ".join(f"{key}={value!r}" for key, value in shown.items()),
        "Inputs": _inputs(recipe.get("inputs", {})),
        "Software": ", ".join(f"{name} {version}" for name, version in report["software"].items()),
    }
    if not report["finished"]:
        share = (
            "" if report["share_read"] is None else f" ({report['share_read']:.0%} of the input)"
        )
        state = (
            f"unfinished: {counted(report['tasks_done'], 'task')} read{share}, "
            f"{counted(report['num_shards'], 'shard')} written. Run its command again to finish."
        )
        return {"Dataset": report["path"], "State": state, **origin}
    tokenizer = report.get("tokenizer")
    return {
        "Dataset": report["path"],
        "Holds": contents(report),
        "Records": f"{report['num_records']:,}" if report["kind"] == "tokens" else "",
        "Schema": describe(parse_schema(report["schema"])),
        "Indexed": ", ".join(report.get("index_fields", ())),
        "Tokenizer": f"{tokenizer['name']} ({tokenizer['sha256'][:12]})" if tokenizer else "",
        "Skipped": skipped_counts(report) or "nothing",
        "Found": skipped_counts(report, "noted"),
        **origin,
    }


def _inputs(inputs: dict[str, Any]) -> str:
    if not inputs.get("files"):
        return "an iterable" if inputs and not inputs["repeatable"] else ""
    first = inputs["files"][0]["url"]
    more = f" and {inputs['count'] - 1:,} more" if inputs["count"] > 1 else ""
    size = f" ({byte_size(inputs['size'])})" if inputs["repeatable"] else ""
    return f"{'standard input' if first == '-' else first}{more}{size}"
