"""The source of the commands that look through a dataset or a selection."""

import functools
import hashlib
from collections.abc import Iterator

import numpy as np

from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts, numbers_at_once
from tfshards._flow.flow import Flow, Task
from tfshards._format.columns import splits_of
from tfshards._format.nesting import ColumnType, read_type
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Selection
from tfshards._format.stored import Stored
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.skipped import Skipped

TASK_BATCHES = 16


class Members(Source):
    """The documents or rows of a selection, as `Facts`."""

    def __init__(self, selection: Selection, task_batches: int = TASK_BATCHES) -> None:
        self._data, self._numbers = selection._stored, selection._numbers
        self._task_batches = task_batches

    def open(self, job: Job) -> Flow:
        (data := self._data).check_sizes()
        stamp = hashlib.sha256(data.manifest.to_bytes() + self._numbers.edges.tobytes())
        job.inputs = [InputFile(data.path, data.size, stamp.hexdigest())]
        return self.flow()

    def flow(self) -> Flow:
        data = self._data
        row_type = read_type(data.path, data.manifest) if data.manifest.kind == "rows" else None
        read = functools.partial(_read, data, row_type)
        return Flow(self._tasks(), read, self._numbers.count, data.noun)

    def _tasks(self) -> Iterator[Task]:
        data, numbers, each = self._data, self._numbers, self._data.manifest.samples_per_record
        shards = data.manifest.shards
        counts = [
            s.documents if data.manifest.kind == "tokens" else s.records * each for s in shards
        ]
        firsts = numbers.before(splits_of(counts)).tolist()
        for shard, first, after in zip(shards, firsts, firsts[1:], strict=False):
            size = numbers_at_once(data, shard)
            for start in range(first, after, size * self._task_batches):
                own = numbers.part(start, min(start + size * self._task_batches, after))
                name = f"{data.path}, from {data.noun} {own.span[0]:,}"
                yield Task(name, (own.edges, size), own.count)


def _read(
    data: Stored, row_type: ColumnType | None, work: tuple[np.ndarray, int], _: Skipped
) -> Iterator[Batch[Facts]]:
    numbers, size = Ranges(work[0]).rows(), work[1]
    for start in range(0, len(numbers), size):
        yield Facts(data, numbers[start : start + size], row_type).as_batch()
