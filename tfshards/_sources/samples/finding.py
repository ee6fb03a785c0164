"""Whether the inputs of `import-files` are tars or labelled folders."""

from collections.abc import Sequence
from typing import NamedTuple

from tfshards._base.errors import InputError
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile, Inputs, find_groups
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import ALL, splits_of
from tfshards._sources.samples.labelled import Sample, samples_under, without_strays


class Found(NamedTuple):
    """Tar files or labelled files, but not both.

    Attributes:
        labels: For a split other than `train`, the labels in an order that agrees with that one's.
    """

    tars: list[InputFile]
    samples: list[Sample]
    skipped: Skipped
    labels: Sequence[str] = ()


def find_samples(inputs: Inputs, out_dir: str, split: str | None) -> Found:
    found = _found(inputs, out_dir, split)
    if not found.samples or split is None or split.lower() in (ALL, "train"):
        return found
    # A split may lack some classes, and must number the others as the training split does.
    every, _ = without_strays(_found(inputs, out_dir, ALL).samples, Skipped())
    splits = splits_of([each.file.name for each in every])
    trained = {each.label for each, own in zip(every, splits, strict=True) if own == "train"}
    own, _ = without_strays(found.samples, Skipped())
    return found._replace(labels=[*sorted(trained), *sorted({e.label for e in own} - trained)])


def _found(inputs: Inputs, out_dir: str, split: str | None) -> Found:
    skipped = Skipped()
    tars, samples = list[InputFile](), list[Sample]()
    groups = find_groups(inputs, skipped, out_dir=out_dir, companions="keep", split=split)
    for url, files, _ in groups:
        if own := _tars_among(files):
            tars += own
            skipped.add("other_files", len(files) - len(own))
        else:
            samples += samples_under(url, files, skipped)
    if tars and samples:
        raise InputError(
            f"{tars[0].name} is a tar file, and {samples[0].file.name} lies in a label's folder. "
            "Their fields differ, so import each kind by itself."
        )
    return Found(tars, samples, skipped)


def _tars_among(files: list[InputFile]) -> list[InputFile]:
    """Returns the tar files, if they are the bulk of what was found."""
    if len(files) == 1:
        if (file := files[0]).size is None:
            raise InputError(f"A tar file is read twice, and {file.name} cannot be. Save it first.")
        return files if kinds.identify(file.name, kinds.peek_at(file.url)).format == "tar" else []
    tars = [file for file in files if kinds.by_name(file.name).format == "tar"]
    is_bulk = 2 * sum(file.size or 0 for file in tars) > sum(file.size or 0 for file in files)
    return tars if is_bulk else []
