"""Dividing text inputs into tasks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Reads, Source, Task, Tokens
from tfshards._sources.text import parquet
from tfshards._sources.text.cuts import Piece
from tfshards._sources.text.encoder import TextBatch
from tfshards._sources.text.reader import Prepared, TextReader
from tfshards._sources.text.reading import Span, TextFile, open_raw

_TARGET_TASKS = 4096
_MAX_GROWTH = 32  # Of the task size, for a very large job.
_FILES_PER_TASK = 256
# With fewer large compressed files than this, one task for each would leave cores idle. The driver
# then decompresses them and hands out the text.
_FEW_FILES = 16


def file_source(
    files: list[InputFile], reader: TextReader, skipped: Skipped, *, driver_reads: bool
) -> Source[Tokens]:
    text_files = [TextFile.of(file, reader.options) for file in files]
    if any(text_file.format == "parquet" for text_file in text_files):
        parquet.require_pyarrow()
    task_size = _task_size(files, reader)
    streamed = few_large_streams(files, reader) if driver_reads else set()

    def is_streamed(text_file: TextFile) -> bool:
        return text_file.file.size is None or text_file in streamed

    def tasks() -> Iterator[Task]:
        for by_driver, group in itertools.groupby(text_files, is_streamed):
            if not by_driver:
                yield from _span_tasks(group, task_size, reader)
                continue
            for text_file in group:
                yield from _stream_tasks(text_file, reader)

    total = sum(file.size or 0 for file in files)
    is_sized = all(file.size is not None for file in files)
    return Source(tasks(), reader, total if is_sized else None, skipped=skipped)


def few_large_streams(files: list[InputFile], reader: TextReader) -> set[TextFile]:
    """Returns the files that the driver reads, where it may."""
    least = _task_size(files, reader) // 4
    large = (TextFile.of(file, reader.options) for file in files if (file.size or 0) > least)
    streams = {each for each in large if not reader.has_spans(each)}
    return streams if len(streams) < _FEW_FILES else set()


def _task_size(files: list[InputFile], reader: TextReader) -> int:
    total, smallest = sum(file.size or 0 for file in files), reader.options.task_size
    # It grows in steps, so that mending one line does not move the tasks of every file.
    return smallest * min(max(total // _TARGET_TASKS // smallest, 1), _MAX_GROWTH)


def string_source(strings: Iterable[Any], reader: TextReader) -> Source[Tokens]:
    skipped = Skipped()
    batches = reader.read_strings(strings, skipped)
    return Source(_prepared_tasks("the iterable", batches, skipped, reader, None), reader, None)


def _span_tasks(
    text_files: Iterable[TextFile], task_size: int, reader: TextReader
) -> Iterator[Task]:
    """Splits large files and gathers small ones."""
    spans: list[Span] = []
    weight = 0
    for text_file in text_files:
        size = text_file.file.size or 0
        step = task_size if reader.has_spans(text_file) else max(size, 1)
        for start in range(0, max(size, 1), step):
            spans.append(Span(text_file, start, min(start + step, size)))
            weight += spans[-1].stop - start
            if weight >= task_size or len(spans) == _FILES_PER_TASK:
                yield _span_task(spans, weight)
                spans, weight = [], 0
    if spans:
        yield _span_task(spans, weight)


def _span_task(spans: list[Span], weight: int) -> Task:
    more = f" and {len(spans) - 1} more files" if len(spans) > 1 else ""
    name = f"{spans[0].text_file.file.name} from byte {spans[0].start:,}{more}"
    bounds = [(span.start, span.stop) for span in spans]
    return Task(
        name, spans, weight, reads=Reads([s.text_file.file.url for s in spans], str(bounds))
    )


def _stream_tasks(text_file: TextFile, reader: TextReader) -> Iterator[Task]:
    skipped = Skipped()
    with open_raw(text_file.file) as raw:
        batches = reader.read_stream(raw, text_file, skipped)
        tell = None if text_file.file.size is None else raw.tell
        tasks = _prepared_tasks(text_file.file.name, batches, skipped, reader, tell)
        for number, task in enumerate(tasks):
            yield task._replace(reads=Reads([text_file.file.url], f"stretch {number}"))


def _prepared_tasks(
    name: str,
    batches: Iterator[TextBatch],
    skipped: Skipped,
    reader: TextReader,
    tell: Callable[[], int] | None,
) -> Iterator[Task]:
    """Gathers batches into tasks. Progress is the file's position, or else the characters read."""
    group: list[TextBatch] = []
    size = position = 0
    for batch in itertools.chain(batches, [None]):
        if batch is not None:
            group.append(batch)
            size += sum(map(len, batch.parts if isinstance(batch, Piece) else batch))
        if batch is None or size >= reader.options.task_size:
            weight = tell() - position if tell else size
            yield Task(name, Prepared(group, skipped.take()), weight)
            group, size, position = [], 0, position + weight
