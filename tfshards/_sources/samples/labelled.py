"""Folders that have a subfolder for each label, as rows of whole files."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import InputError, OptionError, check_choice
from tfshards._format.columns import Columns
from tfshards._format.schema import Field, Schema
from tfshards._inputs import kinds
from tfshards._inputs.companions import may_be_companion
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import is_split
from tfshards._sources import source
from tfshards._sources.holdout import Holdout, key_of
from tfshards._sources.source import Reads, Source, Task
from tfshards._storage import storage

_IMAGE = re.compile(r".*\.(avif|bmp|gif|heic|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.I | re.S)
_LITTER = ("thumbs.db", "desktop.ini")
_FILES_PER_TASK = 1024
_MAX_FILE = 2**31 - 2**16


class Sample(NamedTuple):
    """A file, its path from the folder that was named, and the name of its label."""

    file: InputFile
    path: str
    label: str


def samples_under(url: str, files: Sequence[InputFile], skipped: Skipped) -> list[Sample]:
    """Labels the files that were found in the folder, or by the glob, at `url`."""
    root = url
    while glob.has_magic(root) and not storage.info(root):
        root = storage.parent(root)
    paths = {file: file.url[len(root) :].lstrip("/").split("/") for file in files}
    inside = {file: parts for file, parts in paths.items() if len(parts) > 1}
    # In `train/cat/1.jpg`, the label is the second folder.
    has_splits = all(is_split(parts[0]) for parts in inside.values())
    depth = int(has_splits and any(len(parts) > 2 for parts in inside.values()))
    samples = []
    for file, parts in paths.items():
        is_extra = parts[-1].lower() in _LITTER or "__MACOSX" in parts
        if len(parts) < depth + 2 or is_extra:
            is_usual = is_extra or may_be_companion(file.url)
            skipped.add("other_files", example=None if is_usual else file.name)
        else:
            samples.append(Sample(file, "/".join(parts), parts[depth]))
    if not samples:
        raise _no_labels(url, files[0])
    return samples


def _no_labels(url: str, first: InputFile) -> InputError:
    if first.url == url and first.size is not None:
        kind = kinds.identify(first.name, kinds.peek_at(first.url))
        if kind.format not in ("image", "unknown"):
            return InputError(kinds.describe(first.name, kind))
    return InputError(
        f"{url} has neither tar files nor subfolders with files in them. Give the folder that "
        "holds one subfolder for each label."
    )


def without_strays(samples: list[Sample], skipped: Skipped) -> tuple[list[Sample], str]:
    """Returns the samples to keep, and the name of the field for their content.

    If at least half of the files are images, the others are left out.
    """
    images = [each for each in samples if _IMAGE.fullmatch(each.path)]
    if 2 * len(images) < len(samples):
        return samples, "data"
    strays = (each.file.name for each in samples if not _IMAGE.fullmatch(each.path))
    skipped.add("other_files", len(samples) - len(images), next(strays, None))
    return images, "image"


def numbered_labels(samples: Sequence[Sample], given: Sequence[str]) -> dict[str, int]:
    found = sorted({each.label for each in samples})
    if given and (unknown := sorted(set(found) - set(given))):
        raise OptionError(f'labels lacks "{unknown[0]}", which is a subfolder. Add it.')
    return {name: number for number, name in enumerate(given or found)}


@dataclasses.dataclass(frozen=True)
class LabelledFiles:
    field: str
    labels: dict[str, int]
    holdout: Holdout

    def __post_init__(self) -> None:
        for name in self.holdout.fields:
            check_choice("holdout_key", name, [*self.schema, "all"])

    @property
    def schema(self) -> Schema:
        dtypes = {self.field: "bytes", "label": "int32", "label_name": "string", "file": "string"}
        return {name: Field(dtype) for name, dtype in dtypes.items()}

    def source(self, samples: Sequence[Sample], skipped: Skipped) -> Source[Columns]:
        for file in (each.file for each in samples if (each.file.size or 0) > _MAX_FILE):
            raise InputError(f"{file.name} is too large, since a row must stay under 2 GiB.")
        tasks = (
            Task(some[0].file.name, some, _size(some), reads=self._reads(some))
            for some in _groups(samples, source.TASK_BYTES)
        )
        return Source(tasks, self._read, _size(samples), skipped=skipped)

    def _reads(self, samples: Sequence[Sample]) -> Reads:
        labels = [self.labels[each.label] for each in samples]
        return Reads([each.file.url for each in samples], str(labels))

    def _read(self, samples: Sequence[Sample], skipped: Skipped) -> Iterator[Columns]:
        for some in _groups(samples, 8 * source.BATCH_BYTES):
            contents = storage.for_each(_content, some, some[0].file.url)
            rows = [
                (content, self.labels[each.label], _text(each.label), _text(each.path))
                for each, content in zip(some, contents, strict=True)
                if self._is_wanted(each, content, skipped)
            ]
            if rows:
                data, labels, names, paths = np.array(rows, object).T
                yield dict(
                    zip(self.schema, (data, labels.astype(np.int32), names, paths), strict=True)
                )

    def _is_wanted(self, sample: Sample, content: bytes, skipped: Skipped) -> bool:
        if not content and self.field == "image":
            skipped.add("empty_files", example=sample.file.name)
            return False
        if not self.holdout:
            return True
        row = {self.field: content, "label_name": sample.label, "file": sample.path}
        row["label"] = sample.label
        key = b"\0".join(key_of(row[name]) for name in self.holdout.fields or [self.field])
        return self.holdout.wanted([key], skipped, "row")[0]


def _content(sample: Sample) -> bytes:
    content = storage.read(sample.file.url)
    if content.startswith(kinds.LFS_MAGIC):
        raise InputError(kinds.describe(sample.file.name, kinds.Kind("lfs")))
    return content


def _text(name: str) -> bytes:
    return name.encode(errors="backslashreplace")  # A file's name need not be UTF-8.


def _size(samples: Sequence[Sample]) -> int:
    return sum(each.file.size or 0 for each in samples)


def _groups(samples: Sequence[Sample], most_bytes: int) -> Iterator[Sequence[Sample]]:
    start = size = 0
    for stop, each in enumerate(samples, 1):
        size += each.file.size or 0
        if size >= most_bytes or stop - start == _FILES_PER_TASK or stop == len(samples):
            yield samples[start:stop]
            start, size = stop, 0
