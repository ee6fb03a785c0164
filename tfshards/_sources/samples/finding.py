"""Whether the inputs of `import-files` are tars, labelled folders or files with metadata."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfshards._base.choices import BadRows
from tfshards._base.errors import InputError
from tfshards._inputs import kinds
from tfshards._inputs.files import Group, InputFile, Inputs, as_list, find_groups
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import ALL, splits_of
from tfshards._sources.samples.described import described_samples
from tfshards._sources.samples.labelled import Sample, folder_of, samples_under, without_strays
from tfshards._sources.samples.metadata import Metadata, find_metadata
from tfshards._storage import storage


class Found(NamedTuple):
    """Tar files or samples, but not both.

    Attributes:
        labels: The labels in an order that agrees with that of the other splits, if there are any.
        tables: The tables that describe the samples.
    """

    tars: list[InputFile]
    samples: list[Sample]
    skipped: Skipped
    labels: Sequence[str] = ()
    tables: Sequence[Metadata] = ()


def find_samples(inputs: Inputs, out_dir: str, split: str | None, bad_rows: BadRows) -> Found:
    skipped, tars, groups = Skipped(), list[InputFile](), list[Group]()
    for group in find_groups(inputs, skipped, out_dir=out_dir, companions="keep", split=split):
        if own := _tars_among(group.files):
            tars += own
            skipped.add("other_files", len(group.files) - len(own))
        else:
            groups.append(group)
    if tables := find_metadata(groups, bad_rows, skipped):
        samples = described_samples(groups, tables, bad_rows, skipped)
    else:
        samples = [each for url, files, _ in groups for each in samples_under(url, files, skipped)]
    if tars and samples:
        raise InputError(
            f"{tars[0].name} is a tar file, and {samples[0].file.name} lies in a label's folder. "
            "Their fields differ, so import each kind by itself."
        )
    if not samples or not samples[0].label:
        return Found(tars, samples, skipped, (), tables)
    others = {url: own for group in groups for url, own in _siblings(group).items()}
    if split and split.lower() not in (ALL, "train"):
        others = dict.fromkeys(map(storage.to_url, as_list(inputs)), ALL) | others
    return Found([], samples, skipped, _agreed_labels(samples, others, out_dir), tables)


def _siblings(group: Group) -> dict[str, str]:
    """For an input such as `pets/val`, returns those such as `pets/train`, with their splits."""
    folder = folder_of(group.url, group.files)
    parent, name = storage.parent(folder), storage.base_name(folder)
    if splits_of([name]) in ([], ["train"]):
        return {}
    found = {}
    for other in storage.listing_if_allowed(parent) or ():
        # Beside a third name, two show splits only if nothing else sets them apart.
        if splits := splits_of([f"{other}/1.png", f"{name}/1.png", "1.png"]):
            found[storage.join(parent, other) + group.url[len(folder) :]] = splits[0]
    return found


def _agreed_labels(samples: list[Sample], others: Mapping[str, str], out_dir: str) -> list[str]:
    """Orders the labels: those of the training split, and then those that only other splits have.

    `others` has the inputs that hold the other splits, each with its split or `ALL`.
    """
    every, trained = set[str](), set[str]()
    for url, split in others.items():
        with contextlib.suppress(InputError):  # A test split often has no labels.
            (group,) = find_groups(url, Skipped(), out_dir=out_dir, companions="keep", split=ALL)
            found, _ = without_strays(samples_under(url, group.files, Skipped()), Skipped())
            names = [each.file.name for each in found]
            splits = splits_of(names) if split == ALL else [split] * len(found)
            every.update(each.label for each in found)
            trained.update(e.label for e, own in zip(found, splits, strict=False) if own == "train")
    own = {each.label for each in without_strays(samples, Skipped())[0]}
    return [*sorted(trained), *sorted((every | own) - trained)] if every else []


def _tars_among(files: list[InputFile]) -> list[InputFile]:
    """Returns the tar files, if they are the bulk of what was found."""
    if len(files) == 1:
        if (file := files[0]).size is None:
            raise InputError(f"A tar file is read twice, and {file.name} cannot be. Save it first.")
        return files if kinds.identify(file.name, kinds.peek_at(file.url)).format == "tar" else []
    tars = [file for file in files if kinds.by_name(file.name).format == "tar"]
    is_bulk = 2 * sum(file.size or 0 for file in tars) > sum(file.size or 0 for file in files)
    return tars if is_bulk else []
