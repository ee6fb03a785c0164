"""What a plan needs to know of its datasets."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, cast

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._base.words import without_secrets
from tfshards._format.choice import Choice
from tfshards._format.chosen import Chosen
from tfshards._format.references import content_digest
from tfshards._format.schema import STRINGS, numpy_dtype
from tfshards._format.selection import Selection, resolved, unnamed
from tfshards._format.stored import Stored, pinned_by
from tfshards._format.where import Where
from tfshards._order.blocks import ChosenRows, Entry, Stream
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
    where: Where | Choice | None
    weight: Fraction | None
    shards: int | None

    @property
    def stop(self) -> int:
        """The number of the dataset's shards that it covers."""
        if isinstance(self.where, Choice):
            return self.where.shards
        return len(self.data.manifest.shards) if self.shards is None else self.shards


def open_mixture(source: Sources, known: Mapping[str, Stored]) -> list[Weighted]:
    """Opens a mixture's datasets, except for those that the plan already has in `known`."""
    by_place, found = {each.real_path: each for each in known.values()}, []

    def open_once(url: str) -> Stored | Selection:
        real = url if url in by_place else storage.real_url(url)
        # A loaded plan knows a URL only without its credentials.
        data = by_place.get(real) or by_place.get(without_secrets(real)) or resolved(url)
        return by_place.setdefault(real, data) if isinstance(data, Stored) else data

    for each, weight in _weights(source):
        data, where = unnamed(each), None
        data = data if isinstance(data, Selection) else open_once(storage.to_url(each))
        if isinstance(data, Selection):
            data._stored.check_unchanged()
            each, where, data = data, data._where, cast(Stored, open_once(data.path))
        shards = len(pinned.manifest.shards) if (pinned := pinned_by(each)) else None
        found.append(Weighted(data, where, weight, shards))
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


def stream_of(data: Stored, copy: int, shards: range, where: Where | Choice | None) -> Stream:
    if isinstance(where, Choice) and where.tokens:
        Chosen(data, where).check_has_copy()
        return Stream(data.path, where.tokens.count, None, 1, copy, shards, where=where)
    part, each = data.part(shards), data.manifest.samples_per_record
    if data.manifest.kind == "tokens":
        start = int(data.token_splits[shards.start])
        packs = data.manifest.pack_length
        return Stream(data.path, part.num_tokens, None, 1, copy, shards, start, packs)
    start = int(data.record_splits[shards.start]) * each
    if where is None:
        return Stream(data.path, part.num_rows, row_bytes(part), each, copy, shards, start)
    rows = where.rows(data, shards) - start
    if len(rows := rows[(rows >= 0) & (rows < part.num_rows)]) > MAX_SELECTED:
        raise OptionError(
            f"{data.path} has {len(rows):,} rows where {where}, and a selection in a plan may have "
            f"{MAX_SELECTED:,}. Copy them with `tfshards reshard`."
        )
    size, choice = row_bytes(part), ChosenRows(part.num_rows, rows)
    return Stream(data.path, len(rows), size, each, copy, shards, start, None, where, choice)


def selected_documents(data: Stored, entry: Entry) -> Chosen | None:
    """Returns the data of an entry that is a selection of documents, and otherwise None."""
    return Chosen(data, entry.where) if entry.where and data.manifest.kind == "tokens" else None


def row_bytes(data: Stored) -> int:
    """Returns the approximate size of a row.

    It is computed from the schema where possible, so that the order does not depend on `store_as`.
    """
    fields = data.manifest.schema.values()
    if any(field.is_ragged or field.dtype in STRINGS for field in fields):
        return data.record_bytes // data.manifest.samples_per_record
    return sum(field.size * numpy_dtype(field.dtype).itemsize for field in fields)


def fingerprint(content: Any) -> int:
    """Returns an int64 by which a saved iterator knows its data: some JSON, or datasets in it."""
    text = json.dumps(content, default=_known_by)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


def _known_by(data: Stored) -> list[str] | str:
    digest = content_digest(data.manifest)
    return [digest, data.choice.digest] if data.choice else digest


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
