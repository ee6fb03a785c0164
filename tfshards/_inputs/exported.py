"""The list that an export leaves in its folder. It tells tfshards' own files from the user's."""

import contextlib
import json
from typing import Any

from tfshards._base import log
from tfshards._format import layout
from tfshards._inputs import tfds
from tfshards._inputs.files import find_files
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

_MARK = "tfshards-export"


def unchanged_files(folder: str, listing: str = layout.EXPORT) -> dict[str, Any] | None:
    """Returns the entries of the exported files that are unchanged, or None if there is no list."""
    earlier: Any = None
    with contextlib.suppress(ValueError):
        earlier = json.loads(storage.read_if_present(storage.join(folder, listing)) or b"")
    if not (isinstance(earlier, dict) and earlier.get("format") == _MARK):
        return None
    present = storage.sizes(folder)
    return {
        name: about
        for name, about in earlier.get("files", {}).items()
        if name in present and about.get("stamp") == _stamp(folder, name)
    }


def save_list(folder: str, listing: str, files: dict[str, Any]) -> None:
    listed = {name: {**about, "stamp": _stamp(folder, name)} for name, about in files.items()}
    content = json.dumps({"format": _MARK, "files": listed}, indent=1)
    storage.write(storage.join(folder, listing), content.encode())


def retire(folder: str) -> None:
    """Removes exported metadata from a folder whose shards are about to change.

    TFDS's metadata or DALI's indexes for the old shards would make a reader misread the new ones.

    An export that is a copy of the values is still whole, so it stays.
    """
    if (files := unchanged_files(folder)) is None:
        return
    if tfds.INFO not in files and not any("shard" in about for about in files.values()):
        log.warning(f"The export in {folder} is older than the dataset. Export again.")
        return
    for name in (*files, layout.EXPORT):
        storage.remove(storage.join(folder, name))
    log.warning(f"The export in {folder} described the old shards, so it is removed. Export again.")


def _stamp(folder: str, name: str) -> str:
    file = find_files(storage.join(folder, name), Skipped())[0]
    return f"{file.size} {file.stamp}"
