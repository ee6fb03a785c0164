"""What a finished step writes down, so that a rerun need not do it again. It is stored as JSON."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Receipt(TypedDict, total=False):
    """Each kind of step fills in some of these keys.

    Attributes:
        identity: A digest of everything that decides the step's outputs.
        outputs: The size of each of the dataset's files that the step wrote, by name.
        weight: How far the step moves the progress bar.
        parts: The parts that a task wrote, each as the attributes of a `Part`.
        skipped: What a task left out, from `Skipped.to_json`.
        reads: The URLs of the inputs that a task read, or None if it may have read any.
        shard: The attributes of the `Shard` that the step wrote or adopted.
        files: The manifest's entries for the files that were written beside that shard.
        ranges: After a shuffle's last pass, each range of keys and the parts that hold it.
        survey: The features in an adopted file, as the attributes of a `Survey`.
        max_id: The largest token id in an adopted file.
        full: Up to two distinct token counts among an adopted file's records, leaving out the last
            record. Two are enough to show that the records differ in length.
        last: The token count of an adopted file's last record, as a list of one. It is empty if the
            file has no records.
    """

    identity: str
    outputs: dict[str, int]
    weight: int
    parts: Sequence[Sequence[Any]]
    skipped: dict[str, Any]
    reads: list[str] | None
    shard: dict[str, Any]
    files: dict[str, dict[str, Any]]
    ranges: Sequence[Sequence[Any]]
    survey: dict[str, Any]
    max_id: int
    full: list[int]
    last: list[int]


Receipts = dict[str, Receipt]  # Maps the key of each step to its receipt.
