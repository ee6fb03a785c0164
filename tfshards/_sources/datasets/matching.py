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


class Matched(NamedTuple):
    """The numbers of those that are in both datasets.

    Attributes:
        sources: Their numbers in the first.
        targets: Their numbers in the second.
        changed: The numbers in the second of any that have a source's origin and other content.
    """

    sources: np.ndarray
    targets: np.ndarray
    changed: np.ndarray


def matched(runner: Runner, source: Selection, data: Stored) -> Matched:
    """Looks for a selection's members in a dataset. In packs, a long document may be in pieces."""
    target = Members(everything_in(data)).flow()
    wanted = _entries(runner, Members(source).flow(), data.manifest.pack_length)
    origins = np.unique(wanted["origin"])
    found = _entries(runner, target.mapped(functools.partial(_with_origins, origins)), None)
    is_found, is_wanted = np.isin(wanted["key"], found["key"]), np.isin(found["key"], wanted["key"])
    lost = wanted["origin"][~is_found & (wanted["origin"] != _NO_ORIGIN)]
    is_changed = ~is_wanted & np.isin(found["origin"], lost)
    numbers = found["number"]
    return Matched(np.unique(wanted["number"][is_found]), numbers[is_wanted], numbers[is_changed])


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
