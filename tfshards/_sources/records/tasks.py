"""Dividing files of text or records into tasks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from tfshards._flow.batch import Batch
from tfshards._flow.flow import Reads, Task, Transform
from tfshards._inputs.input_file import InputFile, TablePart, constants_of
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.streams import KnownFile, Span, open_raw

_TARGET_TASKS = 4096
_MAX_GROWTH = 32  # A very large job's tasks are at most this many times the usual size.
_FILES_PER_TASK = 256
# A stream is a file that cannot be read from the middle, such as a compressed one. With fewer large
# streams than this, one task for each would leave cores idle. The driver then reads them itself,
# and hands their batches to the workers.
_FEW_FILES = 16


class _Prepared(NamedTuple):
    """The work of a task whose batches the driver has already read, as from a pipe."""

    batches: list[Batch]
    skipped: dict[str, Any]


class _Spans(list[Span]):
    """A task's spans. They travel as plain tuples, which pickle far quicker than named ones."""

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [
            (file if isinstance(file, TablePart) else tuple(file), kind, start, stop)
            for (file, kind), start, stop in self
        ]
        return _spans_of, (rows,)


def _spans_of(rows: list[Any]) -> list[Span]:
    return [
        Span(KnownFile(file if isinstance(file, TablePart) else InputFile(*file), kind), *bounds)
        for file, kind, *bounds in rows
    ]


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Splits files into tasks, and reads the batches of a task in a worker.

    Attributes:
        task_size: The usual bytes of input in a task.
        has_spans: Whether a file can be read from the middle.
        read: Yields the batches in a span of an open file.
        transforms: What is done to each file's batches as they are read.
    """

    task_size: int
    has_spans: Callable[[KnownFile], bool] = bool
    read: Callable[[BinaryIO, Span, Skipped], Iterator[Batch]] | None = None
    transforms: tuple[Transform, ...] = ()

    def transformed(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for transform in self.transforms:
            batches = transform(batches, skipped)
        return batches

    def _read(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[Batch]:
        assert self.read is not None
        return self.transformed(self.read(raw, span, skipped), skipped)

    def batches(self, work: list[Span] | _Prepared, skipped: Skipped) -> Iterator[Batch]:
        """Yields a task's batches, in a worker."""
        if isinstance(work, _Prepared):
            skipped.update(work.skipped)
            yield from work.batches
            return
        for span in work:
            with open_raw(file := span.known.file) as raw:
                yield from self._read(raw, span, skipped)
            lines = skipped.lines.pop(file.name, 0)
            skipped.lines.clear()  # An archive leaves those of its members.
            if span.stop < span.size:
                skipped.lines[file.name] = lines

    def tasks(self, files: Sequence[KnownFile], *, driver_reads: bool) -> Iterator[Task]:
        task_size = self._task_size(files)
        streamed = self.few_large_streams(files) if driver_reads else set()
        for by_driver, group in itertools.groupby(
            files, lambda known: known.file.size is None or known in streamed
        ):
            if not by_driver:
                yield from self._span_tasks(group, task_size)
                continue
            for known in group:
                yield from self._stream_tasks(known)

    def few_large_streams(self, files: Sequence[KnownFile]) -> set[KnownFile]:
        """Returns the large files that cannot be read from the middle, if there are only a few.

        The driver reads these itself when `tasks` is called with `driver_reads`.
        """
        least = self._task_size(files) // 4
        large = (known for known in files if (known.file.size or 0) > least)
        streams = {known for known in large if not self.has_spans(known)}
        return streams if len(streams) < _FEW_FILES else set()

    def _task_size(self, files: Sequence[KnownFile]) -> int:
        total, smallest = sum(known.file.size or 0 for known in files), self.task_size
        # The size grows in whole multiples, so that mending one line rarely moves the boundaries of
        # the other tasks, whose finished work would be lost.
        return smallest * min(max(total // _TARGET_TASKS // smallest, 1), _MAX_GROWTH)

    def _span_tasks(self, files: Iterable[KnownFile], task_size: int) -> Iterator[Task]:
        """Splits large files and gathers small ones."""
        spans: list[Span] = []
        weight = 0
        for known in files:
            size = known.file.size or 0
            step = task_size if self.has_spans(known) else max(size, 1)
            for start in range(0, max(size, 1), step):
                spans.append(Span(known, start, min(start + step, size)))
                weight += spans[-1].stop - start
                if weight >= task_size or len(spans) == _FILES_PER_TASK:
                    yield _span_task(spans, weight)
                    spans, weight = [], 0
        if spans:
            yield _span_task(spans, weight)

    def _stream_tasks(self, known: KnownFile) -> Iterator[Task]:
        file, skipped = known.file, Skipped()
        with open_raw(file) as raw:
            batches = self._read(raw, Span(known, 0, file.size or 0), skipped)
            tasks = self.prepared(file.name, batches, skipped, raw.tell if file.size else None)
            for number, task in enumerate(tasks):
                yield task._replace(reads=_reads([file], f"{known.kind} stretch {number}"))

    def prepared(
        self, name: str, batches: Iterator[Batch], skipped: Skipped, tell: Callable[[], int] | None
    ) -> Iterator[Task]:
        """Groups batches that the driver reads into tasks.

        A task's weight is how far `tell` has advanced, or without `tell` the size of its batches.
        """
        group: list[Batch] = []
        size = position = 0
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                group.append(batch)
                size += batch.size
            if batch is None or size >= self.task_size:
                weight = max(tell() - position, 0) if tell else size
                yield Task(name, _Prepared(group, skipped.take()), weight)
                group, size, position = [], 0, position + weight


def total_size(files: Sequence[KnownFile]) -> int | None:
    sizes = [known.file.size for known in files]
    return None if None in sizes else sum(filter(None, sizes))


def _span_task(spans: list[Span], weight: int) -> Task:
    more = f" and {len(spans) - 1} more files" if len(spans) > 1 else ""
    name = f"{spans[0].known.file.name} from byte {spans[0].start:,}{more}"
    bounds = [(span.known.format, span.start, span.stop) for span in spans]
    files = [span.known.file for span in spans]
    return Task(name, _Spans(spans), weight, reads=_reads(files, str(bounds)))


def _reads(files: Sequence[InputFile], part: str) -> Reads:
    constants = [each for file in files for each in constants_of(file)]
    return Reads([file.url for file in files], f"{part} {constants}" if constants else part)
