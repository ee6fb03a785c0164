"""Counting what is left out of an input."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets


@dataclasses.dataclass
class Skipped:
    """What was left out, and what was kept though it is odd: counts by reason, and a remark."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    noted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    remarks: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, reason: str, count: int = 1, example: str | None = None) -> None:
        if count:
            self.counts[reason] += count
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
        self.remarks = other["remarks"] | self.remarks

    def take(self) -> dict[str, Any]:
        """Returns what has been counted so far, as JSON, and starts again from nothing."""
        taken = self.to_json()
        for values in vars(self).values():
            values.clear()
        return taken

    def report(self) -> dict[str, Any]:
        """Logs the counts, and returns them as a manifest's attributes."""
        for verb, counts in [("Skipped", self.counts), ("Found", self.noted)]:
            for reason, count in sorted(counts.items()):
                message = f"{verb} {reason.replace('_', ' ')}: {count:,}."
                if remark := self.remarks.get(reason):
                    log.warning(f"{message} {remark}")
                else:
                    log.info(message)
        return {
            "skipped": dict(sorted(self.counts.items())),
            "noted": dict(sorted(self.noted.items())),
            "warnings": [self.remarks[reason] for reason in sorted(self.noted)],
        }


def refusing_only_bad(noun: str) -> Callable[[int, Skipped], None]:
    """Returns the check of a job's result: a dataset may be empty, but not through bad rows."""

    def check(count: int, skipped: Skipped) -> None:
        if not count and (bad := skipped.counts["bad_rows"]):
            raise InputError(
                f"There is no {noun} to write, and {bad:,} rows are bad. "
                f"{skipped.remarks['bad_rows']}"
            )
        if not count:
            log.warning(f"There is no {noun} to write, so the dataset is empty.")

    return check
