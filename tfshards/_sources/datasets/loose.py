"""The source of TFRecord files that are to stay where they are."""

from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import InputError, OptionError
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Content, Flow, Task
from tfshards._format.manifest import find_manifest
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import (
    RESHARD,
    RecordFile,
    check_finished,
    declared,
    find_record_files,
)
from tfshards._storage import storage


class LooseFiles(Source):
    """Each task's work is one `RecordFile`. The content is what TFDS says of them, if anything."""

    def __init__(self, inputs: Inputs, split: str | None) -> None:
        self.skipped, self.settings = Skipped(), Settings(options={"split": split})
        self._found = {
            each.file: each for each in find_record_files(inputs, self.skipped, split=split)
        }
        for file, compression, *_ in self._found.values():
            if compression:
                raise InputError(
                    f"{file.url} is {compression}-compressed, so it cannot be sought in. {RESHARD}"
                )
            if file.name != file.url:
                raise InputError(
                    f"{file.name} is a signed link, which a manifest must not hold. "
                    "Use `tfshards reshard`."
                )

    def open(self, job: Job) -> Flow:
        job.reads(files := job.new_among(list(self._found)))
        tasks = [Task(file.name, self._found[file], file.size or 0) for file in files]
        content = Content(*declared(list(self._found.values())))
        return Flow(tasks, _payloads, sum(task.weight for task in tasks), content=content)

    def folder(self, out_dir: storage.PathLike | None) -> str:
        """Returns where the manifest goes, which by default is beside the files."""
        files = list(self._found)
        folders = {storage.parent(file.url) for file in files}
        if out_dir is None and len(folders) > 1:
            raise OptionError(
                "The files lie in several folders. Say where the manifest goes, with --out_dir."
            )
        folder = storage.to_url(out_dir or min(folders))
        old, targets = find_manifest(folder), [storage.real_url(file.url) for file in files]
        check_finished(targets)
        # Replacing that dataset would remove the very files to adopt.
        if old and not old.adopted and storage.real_url(folder) in map(storage.parent, targets):
            raise OptionError(
                f"{folder} is a dataset already. Use it as it is, or give another out_dir."
            )
        return folder


def _payloads(file: RecordFile, _: Skipped) -> Iterator[Any]:
    return file.batches()
