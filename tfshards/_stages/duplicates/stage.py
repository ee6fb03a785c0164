"""The stage that links each document or row to earlier ones that are like it.

Each gets some keys, and a sort brings equal keys together. In a run of equal keys, every record is
compared with the first alone, so the work and the memory do not depend on how long the run is.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._build.sorted_parts import Keyed
from tfshards._build.sorting import sorted_by_key
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts
from tfshards._flow.flow import Flow
from tfshards._format.framing import Records
from tfshards._format.origins import Origins
from tfshards._inputs.skipped import Skipped


class Fingerprints(NamedTuple):
    """For the records at some `indexes` of a batch, a key and a row of uint64 `values` each."""

    indexes: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class Likeness(Protocol):
    """A dataclass whose attributes decide which records are alike."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    label: ClassVar[str]

    def fingerprints(self, facts: Facts) -> Iterator[Fingerprints]:
        """Yields fingerprints such that records which are alike share a key."""

    def agree(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """Tells from their values which pairs of records with one key are alike."""


class Link(Stage):
    """Turns the batches of a `Lineup` into arrays whose rows are a position and an earlier one."""

    def __init__(self, likeness: Likeness) -> None:
        self._likeness = likeness
        self.settings = Settings(options={likeness.label: dataclasses.asdict(likeness)})

    def apply(self, flow: Flow, job: Job) -> Flow:
        keyed = dataclasses.replace(flow.then(self._keyed), label=self._likeness.label)
        return sorted_by_key(job, keyed, None).then(self._links)

    def _keyed(self, batches: Iterator[Batch[Facts]], _: Skipped) -> Iterator[Keyed]:
        for batch in batches:
            for indexes, keys, values in self._likeness.fingerprints(batch.columns):
                records = Records(values.tobytes(), np.full(len(values), values[0].nbytes))
                yield Keyed(records, keys, Origins.of("", batch.origins.rows[indexes]))

    def _links(self, batches: Iterator[Keyed], _: Skipped) -> Iterator[np.ndarray]:
        """The sort is stable, so the first of a run has its least position."""
        carried = None  # The first record of the run that the last batch ended in.
        for records, keys, origins in batches:
            values = np.frombuffer(records.data, "<u8").reshape(len(keys), -1)
            columns = [keys, origins.rows, values]
            if carried:
                columns = [np.concatenate(pair) for pair in zip(carried, columns, strict=True)]
            keys, positions, values = columns
            is_first = np.append(True, keys[1:] != keys[:-1])
            starts, later = np.flatnonzero(is_first), np.flatnonzero(~is_first)
            firsts = starts[np.cumsum(is_first)[later] - 1]
            is_alike = self._likeness.agree(values[later], values[firsts])
            carried = [column[starts[-1:]] for column in columns]
            if is_alike.any():
                yield np.stack([positions[later[is_alike]], positions[firsts[is_alike]]], 1)
