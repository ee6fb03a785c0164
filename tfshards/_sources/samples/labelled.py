"""Folders that have a subfolder for each label, as rows of whole files."""

import dataclasses
import functools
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
from tfshards._format.columns import Columns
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


def folder_of(url: str, files: Sequence[InputFile]) -> str:
    """Returns the folder that an input names, or in which its file or its pattern begins."""
    root = url
    while root != "/" and not all(file.url.startswith(f"{root}/") for file in files):
        root = storage.parent(root)
    return root


def placed_under(url: str, files: Sequence[InputFile]) -> list[Sample]:
    """Labels the files of the input at `url`. The label of one in no subfolder is empty."""
    root = folder_of(url, files)
    paths = {file: file.url[len(root) :].lstrip("/").split("/") for file in files}
    inside = [parts for parts in paths.values() if len(parts) > 1]
    # In `train/cat/1.jpg`, the label is the second folder.
    has_splits = all(is_split(parts[0]) for parts in inside)
    depth = int(has_splits and any(len(parts) > 2 for parts in inside))
    return [
        Sample(file, "/".join(parts), parts[depth] if len(parts) >= depth + 2 else "")
        for file, parts in paths.items()
    ]


def samples_under(url: str, files: Sequence[InputFile], skipped: Skipped) -> list[Sample]:
    """Returns the files of the input at `url` that have labels."""
    samples = []
    for each in placed_under(url, files):
        if each.label and not is_litter(each.path):
            samples.append(each)
        else:
            is_usual = is_litter(each.path) or may_be_companion(each.file.url)
            skipped.add("other_files", example=None if is_usual else each.file.name)
    if not samples:
        raise _no_labels(url, files[0])
    return samples


def is_litter(path: str) -> bool:
    parts = path.split("/")
    return parts[-1].lower() in _LITTER or "__MACOSX" in parts


def is_image(path: str) -> bool:
    return bool(_IMAGE.fullmatch(path))


def _no_labels(url: str, first: InputFile) -> InputError:
    if first.url == url and first.size is not None:
        kind = kinds.identify(first.name, kinds.peek_at(first.url))
        if kind.format not in ("image", "unknown"):
            return InputError(kinds.describe(first.name, kind))
    return InputError(
        f"{url} has neither tar files nor subfolders with files in them. Give the folder that "
        "holds one subfolder for each label, or the files and a metadata.jsonl."
    )


def without_strays(samples: list[Sample], skipped: Skipped) -> tuple[list[Sample], str]:
    """Returns the samples to keep, and the name of the field for their content.

    If at least half of the files are images, the others are left out.
    """
    images = [each for each in samples if is_image(each.path)]
    if 2 * len(images) < len(samples):
        return samples, "data"
    strays = (each.file.name for each in samples if not is_image(each.path))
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
        labels: The number of each label. It is empty if the samples have none.
    """

    def __init__(
        self, samples: list[Sample], field: str, labels: Sequence[str], skipped: Skipped
    ) -> None:
        self._samples, self.field = samples, field
        self.labels = numbered_labels(self._samples, labels) if samples[0].label else {}
        self.skipped = skipped

    def new_among(self, files: list[InputFile], job: Job) -> list[InputFile]:
        return job.new_among(files, may_repeat=True)

    def open(self, job: Job) -> Flow:
        job.reads(files := self.new_among([each.file for each in self._samples], job))
        new = set(files)
        samples = [each for each in self._samples if each.file in new]
        if large := next((file for file in files if (file.size or 0) > _MAX_FILE), None):
            raise InputError(f"{large.name} is too large, since a row must stay under 2 GiB.")
        if self.labels:
            earlier = job.earlier.class_names.get("label", []) if job.earlier else []
            self.labels = numbered_labels(samples, list(dict.fromkeys([*earlier, *self.labels])))
            job.declare(Settings(options={"labels": list(self.labels)}))
        return self.flow_of(samples, job)

    def content(self) -> Content:
        label_dtypes = {"label": "int32", "label_name": "string"} if self.labels else {}
        dtypes = {self.field: "bytes", **label_dtypes, "file": "string"}
        return Content(
            {name: Field(dtype) for name, dtype in dtypes.items()},
            {"label": list(self.labels)} if self.labels else {},
            index_fields=list(label_dtypes),
            noun="row",
        )

    def flow_of(self, samples: list[Sample], job: Job) -> Flow:
        root = root_of(each.file.name for each in samples)
        content = dataclasses.replace(self.content(), origins_root=root)
        tasks = (_task(some, self.labels) for some in groups(samples, flows.TASK_BYTES))
        read = functools.partial(_read, self.field, self.labels)
        return Flow(tasks, read, size_of(samples), "B", content)


def _task(samples: Sequence[Sample], labels: dict[str, int]) -> Task:
    numbers = [labels[each.label] for each in samples]
    reads = Reads([each.file.url for each in samples], str(numbers))
    return Task(samples[0].file.name, samples, size_of(samples), reads=reads)


def _read(
    field: str, labels: dict[str, int], samples: Sequence[Sample], skipped: Skipped
) -> Iterator[Batch]:
    for some in groups(samples, 8 * flows.BATCH_BYTES):
        yield batch_of(field, labels, some, {}, skipped)


def batch_of(
    field: str, labels: dict[str, int], samples: Sequence[Sample], more: Columns, skipped: Skipped
) -> Batch:
    """Reads some samples into a batch. `more` has any other columns of their rows."""
    contents = storage.for_each(_content, samples, samples[0].file.url)
    columns: Columns = {field: np.array(contents, object)}
    if labels:
        columns["label"] = np.array([labels[each.label] for each in samples], np.int32)
        columns["label_name"] = np.array([_text(each.label) for each in samples], object)
    columns["file"] = np.array([_text(each.path) for each in samples], object)
    is_kept = [bool(content) or field != "image" for content in contents]
    names = [each.file.name for each in samples]
    if not all(is_kept):
        skipped.add("empty_files", is_kept.count(False), names[is_kept.index(False)])
    return Batch(columns | more, Origins.listed(names, [1] * len(samples), ())).only(is_kept)


def _content(sample: Sample) -> bytes:
    content = storage.read(sample.file.url)
    if content.startswith(kinds.LFS_MAGIC):
        raise InputError(kinds.describe(sample.file.name, kinds.Kind("lfs")))
    return content


def _text(name: str) -> bytes:
    return name.encode(errors="backslashreplace")  # A file's name need not be UTF-8.


def size_of(samples: Sequence[Sample]) -> int:
    return sum(each.file.size or 0 for each in samples)


def groups(samples: Sequence[Sample], most_bytes: int) -> Iterator[Sequence[Sample]]:
    start = size = 0
    for stop, each in enumerate(samples, 1):
        size += each.file.size or 0
        if size >= most_bytes or stop - start == _FILES_PER_TASK or stop == len(samples):
            yield samples[start:stop]
            start, size = stop, 0
