"""Datasets and other TFRecord files as tasks, and as rows."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.words import without_secrets
from tfshards._flow.batch import Batch
from tfshards._flow.encoded import Encoded
from tfshards._flow.flow import Content, Flow, Reads, Task, task_rows
from tfshards._format import origins_file
from tfshards._format.columns import count_rows
from tfshards._format.decode import decode_records
from tfshards._format.origins import Origins
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile

# A dataset, or one file that has no index.
Input = Stored | RecordFile


def name_of(each: Input) -> str:
    return without_secrets(each.path) if isinstance(each, Stored) else each.file.name


def total_bytes(inputs: Sequence[Input]) -> int:
    return sum(each.size if isinstance(each, Stored) else each.file.size or 0 for each in inputs)


def begins_stream(inputs: Sequence[Input], number: int) -> bool:
    """Whether file `number` starts a token stream, because no earlier input has any data.

    Neighbouring files form one stream, so a document may go on from one into the next.
    """
    earlier = itertools.islice(inputs, number)
    return not any(isinstance(other, Stored) or other.file.size for other in earlier)


def tasks_of(inputs: Sequence[Input], *, small: bool = False) -> Iterator[Task]:
    """Divides the inputs into tasks. `small` ones give results that the driver can hold.

    A task's work is the input's index and a range of its rows. For a file with no index, the range
    is None, and the task reads the whole file.
    """
    all_indexed, first = all(isinstance(each, Stored) for each in inputs), 0
    for number, each in enumerate(inputs):
        if isinstance(each, RecordFile):
            reads = Reads([each.file.url], str(begins_stream(inputs, number)))
            yield Task(each.file.url, (number, None), each.file.size or 0, reads=reads)
            continue
        count = each.num_rows
        size = each.size // max(count, 1)
        step = task_rows(4 * size, 0) if small else task_rows(size, count)
        for start in range(0, count, step):
            stop = min(start + step, count)
            weight = each.size * stop // count - each.size * start // count
            rows = range(first + start, first + stop) if all_indexed else None
            name = f"{each.path}, from record {start:,}"
            yield Task(name, (number, range(start, stop)), weight, rows)
        first += count


def flow_of(inputs: Sequence[Input], content: Content, in_files: Schema) -> Flow:
    """Returns the inputs' rows. `in_files` says how the bare TFRecord files store the fields."""
    stored = [each for each in inputs if isinstance(each, Stored)]
    roots = [root for each in stored for root in origins_file.roots_of(each)]
    roots += [name_of(each) for each in inputs if isinstance(each, RecordFile)]
    content = dataclasses.replace(
        content, origins_root=origins_file.root_of(roots) if roots else None
    )
    count = sum(each.num_rows for each in stored) if len(stored) == len(inputs) else None
    read = functools.partial(read_rows, inputs, in_files, bool(roots))
    return Flow(tasks_of(inputs), read, total_bytes(inputs), content=content, num_rows=count)


def read_rows(
    inputs: Sequence[Input], in_files: Schema, with_origins: bool, work: Any, _: Skipped
) -> Iterator[Batch]:
    each, rows, done = inputs[work[0]], work[1], 0
    if isinstance(each, RecordFile):
        for payloads in each.batches():
            own = Origins.of(each.file.name, range(done + 1, (done := done + len(payloads)) + 1))
            yield Batch(decode_records(payloads, in_files, each.file.url), own)
        return
    origins = origins_file.read_origins(each, rows.start, rows.stop) if with_origins else None
    for columns, count in _stored_rows(each, rows):
        own = origins.between(done, done := done + count) if origins else Origins.unknown(count)
        yield Batch(columns, own)


def _stored_rows(data: Stored, rows: range) -> Iterator[tuple[Any, int]]:
    if data.manifest.adopted:  # Its records need not be as we would encode them.
        for columns in data.rows(rows.start, rows.stop, data.manifest.schema):
            yield columns, count_rows(columns)
        return
    for records, payloads, url in data.records(rows.start, rows.stop):
        yield Encoded(records, data.manifest.schema, url, payloads), len(payloads)
