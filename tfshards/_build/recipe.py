"""Making a recipe, and telling whether two recipes give the same dataset."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfshards._format.recipe import Recipe, RecipeInputs
from tfshards._format.redaction import with_hidden_args
from tfshards._inputs.files import InputFile

# A recipe lists this many files. Any others count only towards its totals and its digest.
LISTED_FILES = 1000
_SHOWN_CHANGES = 3
_DIGEST = "_sha256"
# An option whose name ends in this is a hint: a different value shows a change, but an equal value
# does not rule one out.
HINT = "_hint"


def make_recipe(command: str, options: dict[str, Any], files: Sequence[InputFile] | None) -> Recipe:
    """Returns a job's recipe. `files` is None if the input exists only in the caller's process."""
    inputs: RecipeInputs = {"repeatable": False}
    if files is not None:
        files = [file.recorded() for file in files]
        inputs = {
            "repeatable": all(file.size is not None for file in files),
            "count": len(files),
            "size": sum(file.size or 0 for file in files),
            "sha256": inputs_digest(files),
            "files": [file._asdict() for file in files[:LISTED_FILES]],
        }
        if not all(file.stamp for file in files[LISTED_FILES:]):
            inputs["unstamped"] = True
    # Pass it through JSON, so that it equals the recipe that is later read from the manifest.
    return json.loads(json.dumps({"command": command, "options": options, "inputs": inputs}))


def inputs_digest(files: Sequence[InputFile]) -> str:
    return hashlib.sha256(json.dumps([file.recorded() for file in files]).encode()).hexdigest()


def is_repeatable(recipe: Recipe) -> bool:
    return bool(recipe.get("inputs", {}).get("repeatable"))


def uncertainty(*recipes: Recipe) -> str:
    """Says why equal recipes might still give other data. The empty string means they cannot."""
    for each in recipes:
        options, inputs = each.get("options", {}), each.get("inputs", {})
        if each.get("command") in ("write_tasks", "convert") and options.get("version") is None:
            return "without a version, nothing shows that the code gives the same rows"
        if not is_repeatable(each):
            return "a pipe or an iterable cannot be compared with an earlier input"
        if _lacks_stamps(inputs):
            return "an input has no ETag or time, so nothing shows that it is the same"
    return ""


def is_certain(recipe: Recipe) -> bool:
    return not uncertainty(recipe)


def _lacks_stamps(inputs: RecipeInputs) -> bool:
    return "unstamped" in inputs or not all(file["stamp"] for file in inputs["files"])


def is_mended(failed: Recipe, new: Recipe) -> bool:
    """Whether two recipes differ only in their inputs, or in that bad rows are now skipped."""
    if new["options"].get("bad_rows") == "skip":
        failed = {**failed, "options": {**failed["options"], "bad_rows": "skip"}}
    return failed["command"] == new["command"] and not any(_option_changes(failed, new))


def describe_changes(old: Recipe, new: Recipe) -> str:
    """Says how two recipes differ. The empty string means that they give the same dataset.

    >>> describe_changes(make_recipe("x", {"seed": 1}, []), make_recipe("x", {"seed": 2}, []))
    'seed was 1 and is now 2'
    """
    if old.get("command") != new["command"]:
        return f"it was made by {old.get('command')}"
    changes = [*_option_changes(old, new), *_input_changes(old.get("inputs", {}), new["inputs"])]
    more = len(changes) - _SHOWN_CHANGES
    return "; ".join(changes[:_SHOWN_CHANGES]) + (f"; and {more:,} more" if more > 0 else "")


def _option_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for group in ("options", "software", "division"):
        before, after = with_hidden_args(old.get(group, {})), new.get(group, {})
        for name in {**before, **after}:
            # Datasets of 0.2.0 record `formats`, which follow from their inputs.
            if before.get(name) == after.get(name) or name == "formats":
                continue
            if name == "version" and None in (before.get(name), after.get(name)):
                continue  # `uncertainty` reports a missing version, so the tasks run again.
            if name.endswith((HINT, _DIGEST)):
                yield f"{name.rpartition('_')[0]} changed"
            else:
                yield f"{name} was {before.get(name)!r} and is now {after.get(name)!r}"


def _input_changes(old: RecipeInputs, new: RecipeInputs) -> list[str]:
    if not (old.get("repeatable") and new["repeatable"]):
        return ["a pipe or an iterable cannot be compared with an earlier input"]
    if old.get("sha256") == new.get("sha256"):
        return []
    before, after = ({file["url"]: file for file in side["files"]} for side in (old, new))
    if _lacks_stamps(old) and list(before) == list(after) and old["count"] == new["count"]:
        return []
    changes = [
        f"{url} was modified" for url in before if after.get(url, before[url]) != before[url]
    ]
    if max(old["count"], new["count"]) <= LISTED_FILES:
        changes += [f"{url} is no longer an input" for url in before if url not in after]
        changes += [f"{url} is a new input" for url in after if url not in before]
    return changes or [
        f"the inputs or their order changed ({old['count']:,} files of {old['size']:,} bytes then, "
        f"{new['count']:,} of {new['size']:,} now)"
    ]
