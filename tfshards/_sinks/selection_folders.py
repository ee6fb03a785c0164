"""The folders in which `select` and `split` save their selections."""

import collections
import hashlib
import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

from tfshards._base.errors import DatasetError, OptionError
from tfshards._format import layout, saved_selection
from tfshards._format.selection import Selection
from tfshards._storage import storage

MAX_FOLDERS = 10_000
_NAME_BYTES = 200


def folder_name(label: Any) -> str:
    """Returns a part's own folder name, which stays inside `out_dir` whatever the label is.

    >>> [folder_name(each) for each in ["en", "../a b", "", None, 2.5, True]]
    ['en', '%2E.%2Fa b', '(empty)', '(none)', '2.5', 'true']
    """
    if label is None or label in ("", b""):
        return "(none)" if label is None else "(empty)"
    text = label.hex() if isinstance(label, bytes) else label
    text = text if isinstance(text, str) else json.dumps(text)
    name = "".join(
        each if each.isalnum() else urllib.parse.quote(each, " +,@", errors="surrogatepass")
        for each in text
    )
    if name.startswith(".") or name == layout.MANIFEST:
        name = name.replace(".", "%2E", 1)
    if len(content := name.encode()) <= _NAME_BYTES:
        return name
    head = content[: _NAME_BYTES - 20].decode(errors="ignore")
    return f"{head}({hashlib.sha256(content).hexdigest()[:16]})"


def _no_capitals(name: str) -> str:
    return "".join("%" + c.encode().hex("%").upper() if c.isupper() else c for c in name)


def save_parts(out_dir: str, parts: Mapping[Any, Selection], family: str, overwrite: bool) -> None:
    """Saves each part in a folder of its own, once all are known to be free.

    An earlier split goes whole if it is of the same `family`, or if one of its parts is replaced.
    A part that stayed could overlap ours.
    """
    named = {folder_name(label): part for label, part in parts.items()}
    # Some disks ignore letter case, so capitals are escaped in names that differ only by it.
    alike = collections.Counter(map(str.casefold, named))
    named = {n if alike[n.casefold()] == 1 else _no_capitals(n): e for n, e in named.items()}
    if len(named) < len(parts):
        raise OptionError(
            'Two values, such as 1 and "1", would share a folder. Use select on each.'
        )
    if len(named) > MAX_FOLDERS:
        raise OptionError(f"There are {len(named):,} parts, and at most {MAX_FOLDERS:,} are saved.")
    families = _families_in(out_dir)
    earlier = {family, *(families[name] for name in named if name in families)}
    left = sorted(families.keys() - named.keys())
    stale = [storage.join(out_dir, name) for name in left if families[name] in earlier]
    if stale and not overwrite:
        raise DatasetError(
            f"{stale[0]} is a part of an earlier split, and would overlap the new parts. Choose "
            "another out_dir, or pass --overwrite to remove it."
        )
    writes = [
        part._writer(storage.join(out_dir, name), overwrite, family) for name, part in named.items()
    ]
    storage.for_each(saved_selection.remove, stale, out_dir)
    storage.for_each(lambda write: write(), writes, out_dir)


def _families_in(out_dir: str) -> dict[str, str]:
    """Returns the family of each part of a split in a folder, by the part's name."""
    listed = storage.listing(out_dir).items()
    names = [name for name, each in listed if each["type"] == "directory" and name != layout.WORK]
    urls = [storage.join(out_dir, name) for name in names]
    found = storage.for_each(saved_selection.family_in, urls, out_dir)
    return {name: family for name, family in zip(names, found, strict=True) if family}
