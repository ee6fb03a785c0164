"""`tfshards inspect`: what a dataset holds and how it was made, or what a plan will do."""

import contextlib
import json as json_module
import os
from typing import Any

from tfshards._base.errors import DatasetError, OptionError, StorageError
from tfshards._build.commit import interrupted_commit
from tfshards._build.workspace import Workspace
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import find_manifest, is_unfinished
from tfshards._format.redaction import redacted
from tfshards._format.selection import Selection, is_selection, opened
from tfshards._format.stored import Stored
from tfshards._inputs.files import Inputs
from tfshards._plan.plan import Plan
from tfshards._plan.saved import is_plan
from tfshards._storage import storage
from tfshards._view import files, kept
from tfshards._view.display import fact_table, printable
from tfshards._view.facts import facts
from tfshards._view.overview import overview
from tfshards._view.plans import plan_facts, plan_text

_OF_SELECTIONS_TOO = ("kind", "schema", "token_key", "tokenizer", "vocab_size", "class_names")


class Report(dict[str, Any]):
    """A dataset's or a plan's facts. It prints as the command does, and is a page in a notebook."""

    _as_json = False
    _data: Dataset | None = None

    def __repr__(self) -> str:
        if self._as_json:
            return json_module.dumps(self, indent=1)
        if self.get("kind") == "plan":
            return plan_text(self)
        table = fact_table(files.file_facts(self) if self.get("kind") == "files" else facts(self))
        return f"{table}\n\n{printable(kept.as_text(self))}" if "kept" in self else table

    def _repr_html_(self) -> str | None:
        return None if self._as_json else overview(self, self._data).html()


def inspect(
    dataset: Inputs | Selection | Plan,
    *,
    json: bool = False,
    html: storage.PathLike | None = None,
    steps: int | None = None,
) -> Report:
    """Describes a dataset, a selection or a plan, or how far an unfinished dataset has got.

    Args:
        dataset: A dataset, a selection, a plan, or a file, folder or glob of TFRecord files.
        json: Print every fact, as JSON.
        html: The path of an HTML file to write as well. It is one self-contained page, with charts
            and decoded samples.
        steps: For a plan, also show each source's tokens and epochs after this many steps.

    Returns:
        The manifest as a dict, with `path`, `finished`, `num_shards` and `size` added. `kept` says
        what any kept fields hold. For a selection, its own counts and `selection`. For a plan, its
        settings, `stages` and `sources`.
    """
    data = None
    if isinstance(dataset, Plan):
        found = {"path": None, **plan_facts(dataset, steps)}
    elif isinstance(dataset, str | os.PathLike) and is_plan(url := storage.to_url(dataset)):
        found = {"path": url, **plan_facts(Plan.load(url), steps)}
    elif steps is not None:
        raise OptionError(f"steps is for a plan, and {dataset} is none. Leave it out.")
    elif (path := files.dataset_path(dataset)) is None:
        found = files.report_of(dataset, files.found(dataset, None))
    elif is_selection(path):
        data = Dataset(opened(path))
        found = _selection_facts(
            data, None if isinstance(path, Selection) else storage.to_url(path)
        )
    elif not find_manifest(url := storage.to_url(path)) and is_unfinished(url):
        found = _dataset_facts(url, _progress(url), finished=False)
    else:
        data = Dataset(path)
        found = _dataset_facts(data.path, data.manifest, finished=True)
    report = Report(redacted(found))
    if data is not None:
        # A dataset's manifest is worth seeing even where its files are damaged.
        with contextlib.suppress(DatasetError, StorageError):
            report |= _looked_up(data._stored)
    report._as_json, report._data = json, data
    if html is not None:
        overview(report, data).write(html)
    return report


def _dataset_facts(path: str, content: dict[str, Any], *, finished: bool) -> dict[str, Any]:
    shards = content["shards"]
    size = sum(shard["size"] for shard in shards)
    return {"path": path, "finished": finished, "num_shards": len(shards), "size": size, **content}


def _selection_facts(data: Dataset, path: str | None) -> dict[str, Any]:
    own, whole = data._stored, data._stored.whole
    found = {key: data.manifest[key] for key in _OF_SELECTIONS_TOO if key in data.manifest}
    about: dict[str, Any] = {"description": own.choice and own.choice.description}
    about |= {"dataset": data.path, "version": data.version, "of_records": whole.num_rows}
    if own.manifest.kind == "tokens":
        found |= {"num_documents": own.count, "num_tokens": own.num_tokens}
        about |= {"of_documents": whole.count, "of_tokens": whole.num_tokens}
    return {
        "path": path or data.path,
        "finished": True,
        "selection": about,
        "num_records": len(data),
        **found,
    }


def _looked_up(data: Stored) -> dict[str, Any]:
    """Returns the facts that take some reading: kept fields, and a small selection's targets."""
    found, counts_targets = dict[str, Any](), data.choice and data.count and data.manifest.has_mask
    if kept.may_keep_fields(data) or counts_targets:
        facts = kept.looked_at(data)
        if fields := kept.kept_facts(facts):
            found["kept"] = fields
        if counts_targets and len(facts.numbers) == data.count:
            found["num_targets"] = sum(facts.column("num_targets"))
    return found


def _progress(path: str) -> dict[str, Any]:
    job = Workspace(path).job() or {}
    receipts = Workspace(path, job.pop("replacing")).finished_receipts()
    shards = [receipt["shard"] for receipt in receipts.values() if "shard" in receipt]
    if plan := interrupted_commit(path):
        shards = plan["manifest"]["shards"]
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
