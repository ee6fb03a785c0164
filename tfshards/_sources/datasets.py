"""Datasets and other TFRecord files as sources, of rows or of tokens."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format import foreign, index, origins
from tfshards._format.columns import Columns, flatten, in_stream
from tfshards._format.decode import decode_records
from tfshards._format.framing import Records
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import MARK_OF_KEY, TARGET, TARGETS_KEY, marks_of
from tfshards._format.schema import Field, Schema
from tfshards._format.sides import Sides
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile
from tfshards._sources.source import Reads, Source, Task, Tokens, task_rows

MAX_WHOLE_DOCUMENT = 1 << 26

# A dataset, or one file that has no index.
Input = Stored | RecordFile


def _tasks(inputs: Sequence[Input]) -> Iterator[Task]:
    """A task's work is an input's number and a range of its rows, or None for a whole file."""
    all_indexed, first = all(isinstance(each, Stored) for each in inputs), 0
    for number, each in enumerate(inputs):
        if isinstance(each, RecordFile):
            reads = Reads([each.file.url], str(_begins_stream(inputs, number)))
            yield Task(each.file.url, (number, None), each.file.size or 0, reads=reads)
            continue
        count = each.num_rows
        step = task_rows(each.size // max(count, 1), count)
        for start in range(0, count, step):
            stop = min(start + step, count)
            weight = each.size * stop // count - each.size * start // count
            rows = range(first + start, first + stop) if all_indexed else None
            yield Task(
                f"{each.path}, from record {start:,}", (number, range(start, stop)), weight, rows
            )
        first += count


def _total_bytes(inputs: Sequence[Input]) -> int:
    return sum(each.size if isinstance(each, Stored) else each.file.size or 0 for each in inputs)


def row_source(
    inputs: Sequence[Input], schema: Schema, skipped: Skipped
) -> Source[Columns | Records]:
    """`schema` is the one to be written, so that records already in that form are only copied."""
    counts = [each.num_rows for each in inputs if isinstance(each, Stored)]
    return Source(
        _tasks(inputs),
        functools.partial(_read_rows, inputs, schema),
        _total_bytes(inputs),
        skipped=skipped,
        num_rows=sum(counts) if len(counts) == len(inputs) else None,
    )


def _read_rows(
    inputs: Sequence[Input], schema: Schema, work: Any, _: Skipped
) -> Iterator[Columns | Records]:
    each, rows = inputs[work[0]], work[1]
    if isinstance(each, RecordFile):
        as_lists = {name: Field(field.dtype, field.shape) for name, field in schema.items()}
        for batch in foreign.in_batches(foreign.payloads(each.file.url, each.compression)):
            yield decode_records(batch, as_lists, each.file.url)
    elif each.manifest.schema == schema and not each.manifest.adopted:
        yield from (records for records, _, _ in each.records(rows.start, rows.stop))
    else:
        yield from each.rows(rows.start, rows.stop, each.manifest.schema)


def token_source(
    inputs: Sequence[Input], token_key: str | None, whole_documents: bool, skipped: Skipped
) -> Source[Tokens]:
    """With `whole_documents`, which needs datasets, no batch ends inside a document."""
    stored = [each for each in inputs if isinstance(each, Stored)]
    masked = [each.manifest.schema for each in stored if each.manifest.has_mask]
    span_keys = tuple(key for key in MARK_OF_KEY if any(key in schema for schema in masked))
    read = functools.partial(
        _read_documents if whole_documents else _read_tokens, inputs, token_key
    )
    tasks = (task._replace(rows=None) for task in _tasks(inputs))
    roots = [root for each in stored for root in origins.roots_of(each)]
    source = Source(
        tasks,
        read,
        _total_bytes(inputs),
        skipped=skipped,
        origins_root=origins.root_of(roots) if roots else None,
        span_keys=span_keys,
    )
    return source.mapped(with_marks, None) if span_keys else source


def with_marks(batch: Tokens) -> Tokens:
    """Where there is no loss mask, every token is a target."""
    if batch.marks is not None:
        return batch
    return batch._replace(marks=np.full(len(batch.ids), TARGET, np.uint8))


def _read_tokens(
    inputs: Sequence[Input], token_key: str | None, work: Any, skipped: Skipped
) -> Iterator[Tokens]:
    number, rows = work
    each = inputs[number]
    if isinstance(each, Stored):
        batches, begins = stored_tokens(each, token_key, rows.start, rows.stop), rows.start == 0
    else:
        batches, begins = _file_tokens(each, str(token_key)), _begins_stream(inputs, number)
    document = _documents_before(each, rows.start) if isinstance(each, Stored) else None
    for batch in (batch for batch in batches if len(batch.ids)):
        starts, sides = batch.starts, Sides.unknown(len(batch.starts))
        if isinstance(each, Stored) and document is not None:
            sides = origins.read_sides(each, document, document := document + len(starts))
        if begins and not (len(starts) and starts[0] == 0):
            starts, sides = np.append(0, starts), Sides.joined([Sides.unknown(1), sides])
        yield batch._replace(starts=starts, sides=sides)
        begins = False


def _documents_before(data: Stored, record: int) -> int | None:
    """Returns None if there are no origins to look up."""
    if not origins.roots_of(data):
        return None
    number = int(np.searchsorted(data.record_splits, record, "right")) - 1
    first = record - int(data.record_splits[number])
    entry = data.entries(data.manifest.shards[number], first, first)[0]
    return int(data.document_splits[number] + entry[index.DOCUMENTS])


def _begins_stream(inputs: Sequence[Input], number: int) -> bool:
    """Neighbouring files are one stream, so a document may go on from one into the next."""
    earlier = itertools.islice(inputs, number)
    return not any(isinstance(other, Stored) or other.file.size for other in earlier)


def stored_tokens(data: Stored, token_key: str | None, start: int, stop: int) -> Iterator[Tokens]:
    """Yields the ids of a range of records."""
    key = str(data.manifest.token_key or token_key)
    if data.manifest.kind == "rows" and TARGETS_KEY in data.manifest.schema:
        raise InputError(f"{data.path} holds shards with a loss mask, which would be lost.")
    for columns in data.rows(start, stop, data.manifest.token_fields(key)):
        ids = flatten(columns[key])
        foreign.check_ids(ids.values, key, data.path)
        tokens = _tokens(ids, flatten(columns[STARTS_KEY]) if STARTS_KEY in columns else None)
        yield tokens._replace(marks=marks_of(columns, ids.splits))


def _file_tokens(file: RecordFile, key: str) -> Iterator[Tokens]:
    url = file.file.url
    for batch in foreign.in_batches(foreign.payloads(url, file.compression)):
        records = foreign.parse_all(batch, url)
        yield _tokens(foreign.token_ids(records, key, url), foreign.document_starts(records, url))


def _tokens(ids: Any, starts: Any) -> Tokens:
    if starts is None:
        return Tokens(ids.values, np.zeros(0, np.int64))
    return Tokens(ids.values, in_stream(starts, ids.splits))


def _read_documents(
    inputs: Sequence[Input], token_key: str | None, work: Any, skipped: Skipped
) -> Iterator[Tokens]:
    """Yields the documents that start in a range of records, and reads on to the last one's end."""
    data, rows = inputs[work[0]], work[1]
    assert isinstance(data, Stored)
    held: list[Tokens] = []  # The start of a document that has not ended yet.
    inside = ((True, batch) for batch in _read_tokens(inputs, token_key, work, skipped))
    beyond = ((False, batch) for batch in stored_tokens(data, token_key, rows.stop, data.num_rows))
    for is_mine, batch in itertools.chain(inside, beyond):
        starts, size = batch.starts, len(batch.ids)
        if not is_mine and not held:
            return
        if held:
            held.append(batch.between(0, starts[0] if len(starts) else size))
            if sum(len(part.ids) for part in held) > MAX_WHOLE_DOCUMENT:
                raise InputError(
                    f"{data.path} has a document of over {MAX_WHOLE_DOCUMENT:,} tokens, which "
                    "is too long to shuffle or to pack."
                )
        if len(starts) and not is_mine:
            break
        if len(starts):
            yield Tokens.joined([*held, batch.between(starts[0], starts[-1])])
            held = [batch.between(starts[-1], size)]
    if held:
        yield Tokens.joined(held)
