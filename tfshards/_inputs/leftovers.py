"""Recognizes leftovers: the scratch folders, logs and caches that other programs leave in data."""

import collections
import json
import re
from collections.abc import Sequence

from tfshards._base.errors import InputError
from tfshards._storage import storage

_LEFTOVER = re.compile(
    r"_temporary|_spark_metadata|_delta_log|_symlink_format_manifest|_impala_insert_staging"
    r"|__magic(_job-.+)?|beam-temp-.+-[0-9a-f]{32}|[0-9a-f]{16,}\.incomplete"
    r"|.+(\._COPYING_|_\$folder\$|_builder\.lock|incomplete_info\.lock)"
)
# What `map`, `filter`, `shuffle` and `select` write beside a dataset's own files.
_CACHE = re.compile(r"cache-[0-9a-f]{16,}(_\d+_of_\d+)?\.arrow|indices\.arrow|tmp[a-z0-9_]{8}")


def is_leftover(name: str) -> bool:
    return bool(_LEFTOVER.fullmatch(name))


def caches(urls: Sequence[str]) -> set[str]:
    """Returns the files that lie beside a dataset of Hugging Face's, and are no part of it."""
    arrow_files = collections.defaultdict(list)
    for url in urls:
        if url.endswith(".arrow") or _CACHE.fullmatch(storage.base_name(url)):
            arrow_files[storage.parent(url)].append(url)
    found, states = set(), {url for url in urls if url.endswith("/state.json")}
    for folder, beside in arrow_files.items():
        own = _listed_in(state) if (state := storage.join(folder, "state.json")) in states else None
        if own:
            found |= {state, storage.join(folder, "dataset_info.json")}.intersection(urls)
        own = own or {url for url in beside if not _CACHE.fullmatch(storage.base_name(url))}
        if own:
            found |= set(beside) - own
    return found


def _listed_in(state: str) -> set[str] | None:
    """Returns the files that `save_to_disk` has listed, if it wrote this `state.json`."""
    folder = storage.parent(state)
    try:
        content = json.loads(storage.read(state))
        own = {storage.join(folder, each["filename"]) for each in content["_data_files"]}
    except (ValueError, LookupError, TypeError):
        return None
    if content.get("_indices_data_files"):
        raise InputError(
            f"{folder} holds only some of the rows in its files, by a list of indices. Save a copy "
            "without one: `datasets.load_from_disk(FOLDER).flatten_indices().save_to_disk(COPY)`."
        )
    return own
