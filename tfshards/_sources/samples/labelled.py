"""Folders that have a subfolder for each label, as rows of whole files."""

import functools
import glob
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow import flow as flows
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Reads, Task
from tfshards._format.origins import Origins
from tfshards._format.origins_file import root_of
from tfshards._format.schema import Field
from tfshards._inputs import kinds
from tfshards._inputs.companions import may_be_companion
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import is_split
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


class LabelledFiles(Source):
    """Samples as rows. `labels` has the classes in order, and `skipped` what finding them left out.

    Attributes:
        field: The name of the field that holds a file's content.
    """

    def __init__(self, samples: list[Sample], labels: Sequence[str], skipped: Skipped) -> None:
        self._samples, self.field = without_strays(samples, skipped)
        self._labels, self.skipped = numbered_labels(self._samples, labels), skipped

    def open(self, job: Job) -> Flow:
        job.reads(files := job.new_among([each.file for each in self._samples], may_repeat=True))
        new = set(files)
        samples = [each for each in self._samples if each.file in new]
        if large := next((file for file in files if (file.size or 0) > _MAX_FILE), None):
            raise InputError(f"{large.name} is too large, since a row must stay under 2 GiB.")
        earlier = job.earlier.class_names.get("label", []) if job.earlier else []
        labels = numbered_labels(samples, list(dict.fromkeys([*earlier, *self._labels])))
        job.declare(Settings(options={"labels": list(labels)}))
        dtypes = {self.field: "bytes", "label": "int32", "label_name": "string", "file": "string"}
        content = Content(
            {name: Field(dtype) for name, dtype in dtypes.items()},
            {"label": list(labels)},
            index_fields=["label", "label_name"],
            origins_root=root_of(file.name for file in files),
            noun="row",
        )
        tasks = (_task(some, labels) for some in _groups(samples, flows.TASK_BYTES))
        read = functools.partial(_read, self.field, labels)
        return Flow(tasks, read, _size(samples), "B", content)


def _task(samples: Sequence[Sample], labels: dict[str, int]) -> Task:
    numbers = [labels[each.label] for each in samples]
    reads = Reads([each.file.url for each in samples], str(numbers))
    return Task(samples[0].file.name, samples, _size(samples), reads=reads)


def _read(
    field: str, labels: dict[str, int], samples: Sequence[Sample], skipped: Skipped
) -> Iterator[Batch]:
    for some in _groups(samples, 8 * flows.BATCH_BYTES):
        contents = storage.for_each(_content, some, some[0].file.url)
        columns = {
            field: np.array(contents, object),
            "label": np.array([labels[each.label] for each in some], np.int32),
            "label_name": np.array([_text(each.label) for each in some], object),
            "file": np.array([_text(each.path) for each in some], object),
        }
        is_kept = [bool(content) or field != "image" for content in contents]
        names = [each.file.name for each in some]
        if not all(is_kept):
            skipped.add("empty_files", is_kept.count(False), names[is_kept.index(False)])
        yield Batch(columns, Origins.listed(names, [1] * len(some), ())).only(is_kept)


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
