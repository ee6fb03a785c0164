"""How a reader lays its datasets end to end, and how it divides what it reads."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._format.columns import splits_of
from tfshards._format.documents import NEAR_TOKENS
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import PADDING_KEY, TARGETS_KEY
from tfshards._format.ranges import Ranges
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored
from tfshards._order.ops import Array, Ops
from tfshards._order.pool import Loads, Missing, runs_of
from tfshards._plan.datasets import row_bytes
from tfshards._storage import storage

_LONGEST_RUN_BYTES = 1 << 22
_GAP_TOKENS = 1 << 12  # Reading through a gap of this size is cheaper than seeking.
_NEAR_BYTES = 1 << 10


class Group:
    """Datasets that are stored alike, so that one decoder reads them as one.

    A **unit** is a token, or a row of a row dataset.

    Attributes:
        datasets: The datasets, in the order in which they are laid end to end.
        manifest: The first dataset's manifest, which says how the records of all are stored.
        stored: Those whose files are read. For a selection, that is its whole dataset.
        splits: The unit at which each of the stored shards begins, and then their total.
        chosen: If the datasets are selections of documents, their tokens among the stored ones.
        size: The number of units in `datasets`.
        id_dtype: For tokens, the narrowest dtype that holds them.
        overlap: The number of tokens that a piece shares with the next one: 1, or 0 for packs.
    """

    def __init__(self, datasets: Sequence[Stored]) -> None:
        self.datasets, self.manifest = datasets, datasets[0].manifest
        self.has_tokens = self.manifest.kind == "tokens"
        self.shards = [shard for data in datasets for shard in data.manifest.shards]
        each = self.manifest.samples_per_record
        self.splits = splits_of(
            [s.tokens if self.has_tokens else s.records * each for s in self.shards]
        )
        self.is_local = all(storage.is_local(url) for data in datasets for url in data.places)
        self.stored, self.id_dtype = [data.whole for data in datasets], _id_dtype(datasets[0])
        self.chosen = _chosen_tokens(datasets)
        self.size = self.chosen.count if self.chosen else int(self.splits[-1])
        self.overlap = int(not self.manifest.is_packed)

    def notes(self, segments: bool) -> Schema:
        """Returns the **notes**: the fields that a reader needs beside the ids.

        They list where documents start, and the spans of targets and of padding.
        """
        keys = [STARTS_KEY, TARGETS_KEY, PADDING_KEY] if segments else [TARGETS_KEY]
        fields = self.manifest.token_fields(str(self.manifest.token_key))
        return {key: fields[key] for key in keys if key in fields}

    def holding(self, ops: Ops, starts: Array) -> Array:
        """Returns the indices in `datasets` of the datasets that hold the pieces at `starts`."""
        splits = splits_of([data.num_tokens or data.num_rows for data in self.datasets])
        return ops.unique(ops.count_to(ops.int64(splits), starts) - 1)[0]

    def runs(self, ops: Ops, missing: Missing, seq_len: Any, load_bytes: int) -> Loads:
        size = max(*(unit_bytes(data) * read_factor(data) for data in self.datasets), 1)
        near = max(_NEAR_BYTES // size, self.manifest.samples_per_record - 1)
        longest, load = (max(each // size, 1) for each in (_LONGEST_RUN_BYTES, load_bytes))
        near = _GAP_TOKENS if self.has_tokens else near
        return runs_of(ops, missing, seq_len, near, longest, load)


def _chosen_tokens(datasets: Sequence[Stored]) -> Ranges | None:
    chosen = [data.choice.tokens for data in datasets if data.choice and data.choice.tokens]
    if len(chosen) < 2:
        return chosen[0] if chosen else None
    bases = splits_of([data.whole.num_tokens for data in datasets])
    return Ranges(np.concatenate([e.edges + base for e, base in zip(chosen, bases, strict=False)]))


def read_factor(data: Stored) -> int:
    """Returns about how many tokens are read for each that is used, as records are read whole."""
    if not (data.choice and data.choice.tokens):
        return 1
    read = min(
        data.whole.num_tokens, data.num_tokens + NEAR_TOKENS * len(data.choice.tokens.starts)
    )
    return max(round(read / max(data.num_tokens, 1)), 1)


def _id_dtype(data: Stored) -> np.dtype:
    manifest = data.manifest
    raw = manifest.schema[manifest.token_key].raw_dtype if manifest.token_key else None
    is_narrow = raw == "uint16" if raw else (manifest.vocab_size or 2**31) <= 2**16
    return np.dtype(np.uint16 if is_narrow else np.int32)


def unit_bytes(data: Stored) -> int:
    """Returns the number of bytes that a reader needs to hold one token or row."""
    if data.manifest.kind == "tokens":
        return _id_dtype(data).itemsize
    return row_bytes(data) if data.manifest.samples_per_record > 1 else data.record_bytes


def _encoding(data: Stored) -> Hashable:
    manifest = data.manifest
    packing = manifest.samples_per_record, tuple(manifest.shared_fields), manifest.record_tokens
    ids = manifest.token_key, _id_dtype(data), data.choice is None
    return frozenset(manifest.schema.items()), ids, packing


class Arrangement:
    """Lays a reader's sources end to end, in groups of datasets that are stored alike.

    Args:
        datasets: Each source's dataset, by the source's number.
        kind: Datasets for which this function returns different values go into different groups.

    Attributes:
        groups: The groups, in order.
        splits: The unit at which each group begins, and then the total.
        bases: The unit at which each source begins, by its number.
        unit_bytes: The memory that one unit of each source takes, by the source's number.
    """

    def __init__(
        self, datasets: Mapping[int, Stored], kind: Callable[[Stored], Hashable] = type
    ) -> None:
        grouped = collections.defaultdict(list)
        for number, data in datasets.items():
            grouped[kind(data), _encoding(data)].append(number)
        self.groups = [Group([datasets[n] for n in numbers]) for numbers in grouped.values()]
        self.splits = splits_of([group.size for group in self.groups])
        order = [number for numbers in grouped.values() for number in numbers]
        starts = splits_of([datasets[n].num_tokens or datasets[n].num_rows for n in order])[:-1]
        self.bases, self.unit_bytes = np.zeros((2, max(datasets) + 1), np.int64).tolist()
        for number, start in zip(order, starts.tolist(), strict=True):
            self.bases[number], self.unit_bytes[number] = start, unit_bytes(datasets[number])

    def part(self, ops: Ops, missing: Missing, group: int) -> Missing:
        """Returns one group's missing pieces, counted from that group's start."""
        if len(self.groups) == 1:
            return missing
        bounds = ops.count_to(missing.starts, ops.int64(self.splits[group : group + 2] - 1))
        own = Missing(*(each[bounds[0] : bounds[1]] for each in missing))
        return own._replace(starts=own.starts - int(self.splits[group]))
