"""Finds a dataset's documents or rows again in another that was packed or resharded from it.

Two are the same if they have one origin and one content. That needs no record of how the second
dataset was made, so it holds through any number of steps, and for datasets of earlier releases.
"""

import base64
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfshards._build.runner import Runner
from tfshards._build.survey import run_in_order
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts, hashes
from tfshards._flow.flow import Flow
from tfshards._format.columns import ranges
from tfshards._format.selection import Selection, everything_in
from tfshards._format.stored import Stored
from tfshards._sources.datasets.members import Members

_ENTRY = np.dtype([("number", "<i8"), ("origin", "<u8"), ("key", "<u8")])
_NO_ORIGIN = 0
_COMPARED_AT_ONCE = 1 << 10
_TELLING_IDS = 8  # Fewer may stand in another document by chance.


class Matched(NamedTuple):
    """The numbers of those that are in both datasets.

    Attributes:
        sources: Their numbers in the first.
        targets: Their numbers in the second.
        changed: The number in the second of the first that is a source with other content, if any.
    """

    sources: np.ndarray
    targets: np.ndarray
    changed: int | None


def matched(runner: Runner, source: Selection, data: Stored) -> Matched:
    """Looks for a selection's members in a dataset. In packs, a long document may be in pieces."""
    target = Members(everything_in(data)).flow()
    wanted = _entries(runner, Members(source).flow(), data.manifest.pack_length)
    origins = np.unique(wanted["origin"])
    found = _entries(runner, target.mapped(functools.partial(_with_origins, origins)), None)
    is_found, is_wanted = np.isin(wanted["key"], found["key"]), np.isin(found["key"], wanted["key"])
    lost = wanted[~is_found & (wanted["origin"] != _NO_ORIGIN)]
    suspects = found[~is_wanted & np.isin(found["origin"], lost["origin"])]
    changed = next(_changed(source._stored, lost, data, suspects), None)
    # Another iterable's document may end in the same short piece, but then it begins otherwise.
    is_first = np.diff(wanted["number"], prepend=-1) > 0
    absent = wanted["number"][is_first & ~is_found & np.isin(wanted["origin"], suspects["origin"])]
    same = wanted[is_found & ~np.isin(wanted["number"], absent)]
    targets = found["number"][np.isin(found["key"], same["key"])]
    return Matched(np.unique(same["number"]), targets, changed)


def _changed(source: Stored, lost: np.ndarray, data: Stored, suspects: np.ndarray) -> Iterator[int]:
    """Yields the numbers of the `suspects` that are one of the `lost`, whose origins they have.

    All iterables number their items alike, so an origin with no file proves nothing. There the ids
    must show that both were cut from one document, if they are of one tokenizer.
    """
    ours, theirs = ((each.manifest.tokenizer or {}).get("sha256") for each in (source, data))
    for start in range(0, len(suspects), _COMPARED_AT_ONCE):
        some = suspects[start : start + _COMPARED_AT_ONCE]
        own = lost[np.isin(lost["origin"], some["origin"])]
        numbers, firsts = np.unique(own["number"], return_index=True)
        pieces, facts = dict[int, list[memoryview]](), Facts(data, some["number"])
        for origin, ids in zip(
            own["origin"][firsts], Facts(source, numbers).contents(), strict=True
        ):
            pieces.setdefault(origin, []).extend(_cut(ids, data.manifest.pack_length))
        for entry, file, ids in zip(some, facts.origins.files, facts.contents(), strict=True):
            is_sure = facts.origins.names[file] or ours != theirs
            if is_sure or any(_is_recut(e, ids) for e in pieces[entry["origin"]]):
                yield int(entry["number"])


def _is_recut(piece: memoryview, ids: memoryview) -> bool:
    """Whether some ids are an expected piece that was cut short, or hold it and more."""
    return piece[: len(ids)] == ids or (len(piece) >= _TELLING_IDS and bytes(piece) in bytes(ids))


def paired(runner: Runner, source: Selection, copy: Selection) -> np.ndarray:
    """Returns `[2, n]`: the numbers in both of each pair of members that are the same."""
    wanted = _entries(runner, Members(source).flow(), copy._stored.manifest.pack_length)
    found = np.sort(_entries(runner, Members(copy).flow(), None), order="key")
    first, after = (np.searchsorted(found["key"], wanted["key"], s) for s in ("left", "right"))
    own = np.repeat(wanted["number"], after - first)
    return np.stack([own, found["number"][ranges(first, after - first)]])


def _origin_hashes(facts: Facts) -> np.ndarray:
    names, files, rows, _ = facts.origins
    of_names = hashes([name.encode(errors="surrogatepass") for name in names], "origin")
    return np.where(rows > 0, of_names[files] + rows.astype(np.uint64), np.uint64(_NO_ORIGIN))


def _with_origins(origins: np.ndarray, batch: Batch[Facts]) -> Batch[Facts]:
    """Keeps those with one of some ascending origins, so that the others' tokens are not read."""
    own = _origin_hashes(batch.columns)
    return batch.only(np.searchsorted(origins, own, "right") > np.searchsorted(origins, own))


def _entries(runner: Runner, flow: Flow, pack_length: int | None) -> np.ndarray:
    found: list[str] = []
    collect = functools.partial(_encoded_entries, pack_length)
    run_in_order(runner, dataclasses.replace(flow, label="matching"), collect, found.append)
    return np.frombuffer(b"".join(map(base64.b64decode, found)), _ENTRY)


def _encoded_entries(pack_length: int | None, batches: Iterable[Batch[Facts]]) -> str:
    parts = []
    for facts in (batch.columns for batch in batches if batch.count):
        pieces = [
            (n, piece) for n, c in enumerate(facts.contents()) for piece in _cut(c, pack_length)
        ]
        owners, entries = [owner for owner, _ in pieces], np.empty(len(pieces), _ENTRY)
        entries["number"], entries["origin"] = facts.numbers[owners], _origin_hashes(facts)[owners]
        entries["key"] = hashes([piece for _, piece in pieces], "content") + entries["origin"]
        parts.append(entries.tobytes())
    return base64.b64encode(b"".join(parts)).decode()


def _cut(ids: Any, length: int | None) -> Iterator[Any]:
    """Yields the pieces into which `pack` splits a document. To truncate is to keep the first."""
    if length is None:
        yield ids
        return
    for start in range(0, max(len(ids) - 1, 1), length - 1):
        yield ids[start : start + length]
