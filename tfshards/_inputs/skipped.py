"""Counting what is left out of an input."""

import bisect
import collections
import dataclasses
import itertools
from typing import Any

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._base.words import in_words, without_secrets

_PERCENTILES = (0, 50, 90, 99, 100)


@dataclasses.dataclass
class Skipped:
    """What a job counts while it reads.

    Attributes:
        counts: What was left out, by reason.
        noted: What was kept though it is odd, by reason.
        remarks: An example or some advice, by reason.
        layouts: The number of conversations in each layout.
        mask_counts: The numbers of `tokens` and of `targets` in conversations that become rows.
        splits: The number of records that the holdout gave to each split.
        lengths: The number of conversations of each length in tokens. The keys are strings, so that
            they survive JSON.
        lines: For a file that the next task goes on with, how many of its lines this task has had.
        identities: The `FileIdentity` of each file that was read from its start to its end, by URL.
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    noted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)
    layouts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    mask_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    splits: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lengths: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lines: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    identities: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(
        self, reason: str, count: int = 1, example: str | None = None, remark: str = ""
    ) -> None:
        if count:
            self.counts[reason] += count
        if remark:
            self.remarks.setdefault(reason, remark)
        if example:
            self.remarks.setdefault(reason, f"The first: {without_secrets(example)}")

    def note(self, reason: str, count: int, advice: str) -> None:
        if count:
            self.noted[reason] += count
            self.remarks.setdefault(reason, without_secrets(advice))

    def to_json(self) -> dict[str, Any]:
        return {name: dict(values) for name, values in vars(self).items()}

    def update(self, other: dict[str, Any]) -> None:
        """Adds what `to_json` gave."""
        self.counts.update(other["counts"])
        self.noted.update(other["noted"])
        self.layouts.update(other.get("layouts"))
        self.mask_counts.update(other.get("mask_counts"))
        self.splits.update(other["splits"])
        self.identities |= other["identities"]
        self.lengths.update(other.get("lengths"))
        self.remarks = other["remarks"] | self.remarks

    def take(self) -> dict[str, Any]:
        """Returns what has been counted so far, as JSON, and starts again from nothing."""
        taken = self.to_json()
        for values in vars(self).values():
            values.clear()
        return taken

    def statistics(self) -> dict[str, Any]:
        """Returns what it has counted of conversations, as a manifest's attributes."""
        lengths = sorted(map(int, self.lengths))
        ranks = list(itertools.accumulate(self.lengths[str(length)] for length in lengths))
        percentiles = {
            str(percent): lengths[bisect.bisect_left(ranks, -(-ranks[-1] * percent // 100))]
            for percent in (_PERCENTILES if lengths else ())
        }
        return {
            "layouts": dict(sorted(self.layouts.items())),
            "mask_counts": dict(sorted(self.mask_counts.items())),
            "lengths": percentiles,
        }

    def check_result(self, count: int, noun: str) -> None:
        """Raises an error if bad rows left the dataset empty. If it is empty otherwise, warns."""
        if not count and (bad := self.counts["bad_rows"]):
            raise InputError(
                f"There is no {noun} to write, and {bad:,} rows are bad. {self.remarks['bad_rows']}"
            )
        if not count:
            log.warning(f"There is no {noun} to write, so the dataset is empty.")

    def report(self) -> dict[str, Any]:
        """Logs the counts, and returns them as a manifest's attributes."""
        for verb, counts in [("Skipped", self.counts), ("Found", self.noted)]:
            for reason, count in sorted(counts.items()):
                what = f"{verb} {in_words(reason)}"
                if remark := self.remarks.get(reason):
                    log.warning(f"{what}: {count:,}. {remark}", without_count=f"{what}. {remark}")
                else:
                    log.info(f"{what}: {count:,}.", without_count="")
        return {
            "skipped": dict(sorted(self.counts.items())),
            "noted": dict(sorted(self.noted.items())),
            "splits": dict(sorted((+self.splits).items())),
            "warnings": list(filter(None, map(self.remarks.get, sorted(self.noted)))),
        }
