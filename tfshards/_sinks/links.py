"""The sink that keeps pairs of positions in a work folder, for the driver to go through."""

from collections.abc import Callable, Iterator

import numpy as np

from tfshards._base import log
from tfshards._build.build import Sink
from tfshards._build.job import Job
from tfshards._build.schedule import write_parts
from tfshards._build.workspace import Workspace, digest
from tfshards._flow.flow import Flow
from tfshards._format.shard import SummingFile
from tfshards._storage import storage

_PART_LINKS = 1 << 19


class Links(Sink[Iterator[np.ndarray]]):
    """Takes arrays of two columns, and returns them. They last as long as `working_in(out_dir)`."""

    def __init__(self, out_dir: str) -> None:
        self.out_dir = out_dir

    def run(self, job: Job, flow: Callable[[], Flow]) -> Iterator[np.ndarray]:
        job.workspace, job.scope = Workspace(self.out_dir), digest(job.recipe)
        job.workspace.make_folders()
        job.receipts = job.workspace.all_receipts()
        if done := sum(key.startswith(job.scope) for key in job.receipts):
            log.info(f"Resuming {self.out_dir}: {done:,} steps are done.", reuses=True)
        parts = write_parts(job, flow(), _LinkWriter, None, phase="links").parts
        contents = (storage.read(job.workspace.part_url(part.name)) for part in parts)
        return (np.frombuffer(each, "<i8").reshape(-1, 2) for each in contents)


class _LinkWriter:
    def __init__(self, file: SummingFile) -> None:
        self._file, self._count = file, 0

    def add(self, batch: np.ndarray) -> None:
        self._file.write(batch.astype("<i8").tobytes())
        self._count += len(batch)

    @property
    def is_full(self) -> bool:
        return self._count >= _PART_LINKS

    def finish(self) -> tuple[int, int]:
        return self._count, self._file.size
