"""What a plan needs to know of its datasets."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._base.words import without_secrets
from tfshards._format.manifest import Manifest
from tfshards._format.schema import STRINGS, numpy_dtype
from tfshards._format.selection import Selection, Where
from tfshards._format.stored import Stored, pinned_by
from tfshards._order.blocks import ChosenRows, Stream
from tfshards._order.shares import MAX_SOURCES
from tfshards._storage import storage

Sources = (
    storage.PathLike | Selection | Mapping[Any, float] | Sequence[storage.PathLike | Selection]
)
MAX_SELECTED = 50_000_000  # A reader holds 8 bytes for each row, and a graph may have 2 GB.


class Weighted(NamedTuple):
    """One entry of a mixture, as the user gave it.

    A `weight` of None means its size. If it names a version, `shards` counts that version's shards.
    """

    data: Stored
    where: Where | None
    weight: Fraction | None
    shards: int | None

    @property
    def stop(self) -> int:
        """The number of the dataset's shards that it covers."""
        return len(self.data.manifest.shards) if self.shards is None else self.shards


def open_mixture(source: Sources, known: Mapping[str, Stored]) -> list[Weighted]:
    """Opens a mixture's datasets, except for those that the plan already has in `known`."""
    by_place, found = {each.real_path: each for each in known.values()}, []
    for each, weight in _weights(source):
        if isinstance(each, Selection):
            url, where = each.path, each._where
        else:
            url, where = storage.to_url(each), None
        shards = len(pinned.manifest.shards) if (pinned := pinned_by(each)) else None
        real = url if url in by_place else storage.real_url(url)
        # A loaded plan knows a URL only without its credentials.
        by_place[real] = by_place.get(real) or by_place.get(without_secrets(real)) or Stored(url)
        found.append(Weighted(by_place[real], where, weight, shards))
    return found


def _weights(source: Sources) -> list[tuple[Any, Fraction | None]]:
    """Returns a mixture's entries, without those of weight 0."""
    if isinstance(source, str | os.PathLike | Selection):
        return [(source, Fraction(1))]
    weights: list[tuple[Any, Fraction | None]]
    if isinstance(source, Mapping):
        for path, weight in source.items():
            if not isinstance(weight, Real) or not 0 <= weight < math.inf:
                raise OptionError(
                    f"The weight of {path} must be a number from 0 up; got {weight!r}."
                )
        weights = [(path, Fraction(float(weight))) for path, weight in source.items() if weight]
    elif isinstance(source, list | tuple):
        weights = [(path, None) for path in source]
    else:
        raise OptionError(
            f"source must be a dataset, a list of them or {{dataset: weight}}; got {source!r}."
        )
    if not 0 < len(weights) <= MAX_SOURCES:
        raise OptionError(
            f"A mixture needs 1 to {MAX_SOURCES:,} datasets with a weight above 0; got "
            f"{len(weights):,}."
        )
    return weights


def without_copies(
    mixture: list[Weighted], known: Mapping[str, Stored], taken: Mapping[str, int]
) -> list[Weighted]:
    """Puts a `known` dataset in the place of its copy, so that the plan goes on in it.

    `taken` counts the shards that the plan reads of each. The copy may be of any version that has
    them, but one that the original has outgrown must be named with its version.
    """
    named = {each.data.path for each in mixture}
    if named <= known.keys():
        return mixture
    originals = {
        content_digest(data.manifest, shards): data
        for path, data in reversed(list(known.items()))
        for shards in [*data.manifest.first_shards[1:], len(data.manifest.shards)]
        if path not in named and shards >= taken.get(path, 0)
    }
    result, copies = [], dict[Stored, Stored]()
    for each in mixture:
        data, original = each.data, None
        if data.path not in known:
            original = originals.get(content_digest(data.manifest, each.stop))
        if original and copies.setdefault(original, data) is data:
            if each.shards is None and each.stop < len(original.manifest.shards):
                raise OptionError(
                    f"{data.path} is a copy of {original.path}, which has grown since. To take in "
                    "the growth, name the original. To go on without it, name "
                    f"tfshards.open({data.path!r}, version={data.version})."
                )
            log.info(
                f"{data.path} has the content of {original.path}, so the plan goes on in that."
            )
            each = each._replace(data=original)
        result.append(each)
    return result


def stream_of(data: Stored, copy: int, shards: range, where: Where | None = None) -> Stream:
    part, each = data.part(shards), data.manifest.samples_per_record
    if data.manifest.kind == "tokens":
        start = int(data.token_splits[shards.start])
        packs = data.manifest.pack_length
        return Stream(data.path, part.num_tokens, None, 1, copy, shards, start, packs)
    start = int(data.record_splits[shards.start]) * each
    if where is None:
        return Stream(data.path, part.num_rows, row_bytes(part), each, copy, shards, start)
    rows = where.rows(data, shards) - start if where.value != "null" else np.zeros(0, np.int64)
    if len(rows := rows[(rows >= 0) & (rows < part.num_rows)]) > MAX_SELECTED:
        raise OptionError(
            f"{data.path} has {len(rows):,} rows where {where}, and a selection in a plan may have "
            f"{MAX_SELECTED:,}. Write them as a dataset of their own."
        )
    choice = ChosenRows(where, part.num_rows, rows)
    return Stream(data.path, len(rows), row_bytes(part), each, copy, shards, start, None, choice)


def row_bytes(data: Stored) -> int:
    """Returns the approximate size of a row.

    It is computed from the schema where possible, so that the order does not depend on `store_as`.
    """
    fields = data.manifest.schema.values()
    if any(field.is_ragged or field.dtype in STRINGS for field in fields):
        return data.record_bytes // data.manifest.samples_per_record
    return sum(field.size * numpy_dtype(field.dtype).itemsize for field in fields)


def content_digest(manifest: Manifest, shards: int | None = None) -> str:
    """Hashes what decides the values in a dataset, or in its first `shards`, and nothing else."""
    content = [
        manifest.kind,
        sorted([name, f.dtype, f.shape, f.stored_as] for name, f in manifest.schema.items()),
        manifest.token_key,
        manifest.samples_per_record,
        sorted(manifest.shared_fields),
        [[each.size, each.crc32c, each.records, each.tokens] for each in manifest.shards[:shards]],
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def fingerprint(content: Any) -> int:
    """Returns an int64 by which a saved iterator knows its data: some JSON, or datasets in it."""
    text = json.dumps(content, default=lambda data: content_digest(data.manifest))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


def reopened(data: Stored) -> Stored:
    """Opens a dataset again if its manifest has changed. Any change but an append is an error."""
    if data.is_current():
        return data
    now, shards = Stored(data.path), len(data.manifest.shards)
    check_content(now, content_digest(data.manifest), shards)
    return now


def check_content(data: Stored, digest: str, shards: int) -> None:
    if content_digest(data.manifest, shards) != digest:
        raise DatasetError(
            f"{data.path} is not the dataset that the plan was made with: its content differs. "
            "Resharding counts as a change too. Put that dataset back, or make a new plan."
        )


def check_token_options(data: Stored, has_length: bool, segments: bool = False) -> None:
    if data.manifest.kind == "tokens" and not has_length:
        raise OptionError(f"{data.path} holds tokens, so it needs seq_len, such as seq_len=2048.")
    if data.manifest.kind == "rows" and (has_length or segments):
        raise OptionError(
            f"{data.path} holds rows, which take neither seq_len nor segments. If its records "
            "are one stream of tokens, adopt or reshard it with --token_key."
        )
