"""Datasets and other TFRecord files as sources, of rows or of tokens."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets
from tfshards._format import foreign, origins
from tfshards._format.columns import Columns, flatten, in_stream, splits_of
from tfshards._format.decode import decode_records
from tfshards._format.framing import Records
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import MARK_OF_KEY, TARGET, TARGETS_KEY, marks_of
from tfshards._format.schema import Schema
from tfshards._format.sides import Sides
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile
from tfshards._sources.source import Reads, Source, Task, Tokens, task_rows

MAX_WHOLE_DOCUMENT = 1 << 26
NO_EOS = -1

_LEFT_OUT = "A token dataset holds only the ids. Without --token_key, every field is kept."
_JOINED = "If each record is a text of its own, pass --document_per_record."
_UNENDED = (
    "None is added, so a model gets no token to stop at. To have one, tokenize the text with "
    "`tfshards tokenize`."
)
_SAMPLED_BATCHES, _SAMPLED_RECORDS = 8, 100

# A dataset, or one file that has no index.
Input = Stored | RecordFile


def tasks_of(inputs: Sequence[Input], *, small: bool = False) -> Iterator[Task]:
    """Divides the inputs into tasks.

    A task's work is the input's index and a range of its rows. For a file with no index, the range
    is None, and the task reads the whole file.
    """
    all_indexed, first = all(isinstance(each, Stored) for each in inputs), 0
    for number, each in enumerate(inputs):
        if isinstance(each, RecordFile):
            reads = Reads([each.file.url], str(_begins_stream(inputs, number)))
            yield Task(each.file.url, (number, None), each.file.size or 0, reads=reads)
            continue
        count = each.num_rows
        size = each.size // max(count, 1)
        step = task_rows(4 * size, 0) if small else task_rows(size, count)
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
    inputs: Sequence[Input], schema: Schema, in_files: Schema, skipped: Skipped
) -> Source[Columns | Records]:
    """Returns the inputs' rows as a source.

    `schema` is the schema to write. `in_files` says how the inputs that are bare TFRecord files
    store the same fields.
    """
    counts = [each.num_rows for each in inputs if isinstance(each, Stored)]
    return Source(
        tasks_of(inputs),
        functools.partial(_read_rows, inputs, schema, in_files),
        _total_bytes(inputs),
        skipped=skipped,
        num_rows=sum(counts) if len(counts) == len(inputs) else None,
    )


def _read_rows(
    inputs: Sequence[Input], schema: Schema, in_files: Schema, work: Any, _: Skipped
) -> Iterator[Columns | Records]:
    each, rows = inputs[work[0]], work[1]
    if isinstance(each, RecordFile):
        yield from (decode_records(batch, in_files, each.file.url) for batch in each.batches())
    elif each.manifest.schema == schema and not each.manifest.adopted:
        yield from (records for records, _, _ in each.records(rows.start, rows.stop))
    else:
        yield from each.rows(rows.start, rows.stop, each.manifest.schema)


class Ids(NamedTuple):
    """How to find tokens in inputs that are not token datasets.

    Attributes:
        key: The feature that holds the ids.
        document_per_record: Whether each record is a document of its own.
        eos_id: With `document_per_record`, the id that should end each document, or `NO_EOS`. If it
            is None, the documents that lack it are not counted.
    """

    key: str | None = None
    document_per_record: bool = False
    eos_id: int | None = None


def common_end(inputs: Sequence[Input], ids: Ids) -> int | None:
    """Returns the id that ends most of the first records that become documents, or `NO_EOS`.

    It returns None if there are none to look at. A pipe cannot be read ahead.
    """
    found = itertools.chain.from_iterable(
        stored_tokens(each, ids.key, 0, each.num_rows)
        if isinstance(each, Stored)
        else _file_tokens(each, str(ids.key), Skipped())
        for each in inputs
        if _has_record_documents(each, ids) and _total_bytes([each])
    )
    ends = (end for each in itertools.islice(found, _SAMPLED_BATCHES) for end in _last_ids(*each))
    counts = collections.Counter(itertools.islice(ends, _SAMPLED_RECORDS))
    common = (int(end) for end, count in counts.items() if 2 * count > counts.total())
    return next(common, NO_EOS) if counts else None


def _last_ids(batch: Tokens, lengths: np.ndarray) -> np.ndarray:
    return batch.ids[np.cumsum(lengths)[lengths > 0] - 1]


def token_source(
    inputs: Sequence[Input], ids: Ids, whole_documents: bool, skipped: Skipped
) -> Source[Tokens]:
    """Returns the inputs' tokens. With `whole_documents`, no batch ends inside a document."""
    stored = [each for each in inputs if isinstance(each, Stored)]
    masked = [each.manifest.schema for each in stored if each.manifest.has_mask]
    span_keys = tuple(key for key in MARK_OF_KEY if any(key in schema for schema in masked))
    read = functools.partial(_read_documents if whole_documents else _read_tokens, inputs, ids)
    tasks = (task._replace(rows=None) for task in tasks_of(inputs))
    roots = [root for each in stored for root in origins.roots_of(each)]
    roots += [_name_of(each) for each in inputs if _has_record_documents(each, ids)]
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
    """Gives a batch that has no loss mask one in which every token is a target."""
    if batch.marks is not None:
        return batch
    return batch._replace(marks=np.full(len(batch.ids), TARGET, np.uint8))


def _name_of(each: Input) -> str:
    return without_secrets(each.path) if isinstance(each, Stored) else each.file.name


def _has_record_documents(each: Input, ids: Ids) -> bool:
    """Whether each record becomes a document. A dataset that has documents keeps its own."""
    return ids.document_per_record and not (isinstance(each, Stored) and each.document_splits[-1])


def _read_tokens(
    inputs: Sequence[Input], ids: Ids, work: Any, skipped: Skipped
) -> Iterator[Tokens]:
    number, rows = work
    each = inputs[number]
    if isinstance(each, Stored):
        found, begins = stored_tokens(each, ids.key, rows.start, rows.stop), rows.start == 0
        kept = each.manifest.token_fields(str(each.manifest.token_key or ids.key))
        for name in each.manifest.schema.keys() - kept.keys():
            skipped.add(f'field "{name}"', len(rows), remark=_LEFT_OUT)
    else:
        found, begins = _file_tokens(each, str(ids.key), skipped), _begins_stream(inputs, number)
    if _has_record_documents(each, ids):
        before = rows.start if rows else 0
        yield from _as_documents(found, _name_of(each), before, ids.eos_id, skipped)
        return
    has_origins = isinstance(each, Stored) and origins.roots_of(each)
    document = each.before(rows.start)[1] if isinstance(each, Stored) and has_origins else None
    has_documents = isinstance(each, Stored) and each.manifest.kind == "tokens"
    for batch, lengths in found:
        if not (has_documents or len(batch.starts)) and len(set(lengths[:-1].tolist())) > 1:
            skipped.note("records_joined_into_one_document", len(lengths), _JOINED)
        if not len(batch.ids):
            continue
        starts, sides = batch.starts, Sides.unknown(len(batch.starts))
        if isinstance(each, Stored) and document is not None:
            sides = origins.read_sides(each, document, document := document + len(starts))
        if begins and not (len(starts) and starts[0] == 0):
            starts, sides = np.append(0, starts), Sides.joined([Sides.unknown(1), sides])
        yield batch._replace(starts=starts, sides=sides)
        begins = False


def _as_documents(
    found: Iterator[tuple[Tokens, np.ndarray]],
    name: str,
    before: int,
    eos_id: int | None,
    skipped: Skipped,
) -> Iterator[Tokens]:
    for batch, lengths in found:
        kept = np.flatnonzero(lengths)
        skipped.add("empty_documents", len(lengths) - len(kept))
        if eos_id is not None:
            count = int((_last_ids(batch, lengths) != eos_id).sum())
            skipped.note("documents_with_no_EOS", count, _UNENDED)
        yield Tokens(batch.ids, splits_of(lengths)[kept], Sides.of(name, kept + before + 1))
        before += len(lengths)


def _begins_stream(inputs: Sequence[Input], number: int) -> bool:
    """Whether file `number` starts the token stream, because no earlier input has any data.

    Neighbouring files form one stream, so a document may go on from one into the next.
    """
    earlier = itertools.islice(inputs, number)
    return not any(isinstance(other, Stored) or other.file.size for other in earlier)


def stored_tokens(
    data: Stored, token_key: str | None, start: int, stop: int
) -> Iterator[tuple[Tokens, np.ndarray]]:
    """Yields the ids of a range of records in batches, each with the lengths of its records."""
    key = str(data.manifest.token_key or token_key)
    if data.manifest.kind == "rows" and TARGETS_KEY in data.manifest.schema:
        raise InputError(f"{data.path} holds shards with a loss mask, which would be lost.")
    for columns in data.rows(start, stop, data.manifest.token_fields(key)):
        ids, splits = flatten(columns[key])
        foreign.check_ids(ids, key, data.path)
        starts = np.zeros(0, np.int64)
        if STARTS_KEY in columns:
            starts = in_stream(flatten(columns[STARTS_KEY]), splits)
        yield Tokens(ids, starts, marks=marks_of(columns, splits)), np.diff(splits)


def _file_tokens(
    file: RecordFile, key: str, skipped: Skipped
) -> Iterator[tuple[Tokens, np.ndarray]]:
    for batch in file.batches():
        records = foreign.parse_all(batch, url := file.file.url)
        names = collections.Counter(itertools.chain.from_iterable(records))
        for name in names.keys() - {key, STARTS_KEY}:
            skipped.add(f'field "{name}"', names[name], remark=_LEFT_OUT)
        ids, splits = foreign.token_ids(records, key, url)
        yield Tokens(ids, in_stream(foreign.document_starts(records, url), splits)), np.diff(splits)


def _read_documents(
    inputs: Sequence[Input], ids: Ids, work: Any, skipped: Skipped
) -> Iterator[Tokens]:
    """Yields the documents that start in a range of records, and reads on to the last one's end."""
    data, rows = inputs[work[0]], work[1]
    if _has_record_documents(data, ids):
        yield from _read_tokens(inputs, ids, work, skipped)
        return
    assert isinstance(data, Stored)
    held: list[Tokens] = []  # The start of a document that has not ended yet.
    inside = ((True, batch) for batch in _read_tokens(inputs, ids, work, skipped))
    beyond = ((False, batch) for batch, _ in stored_tokens(data, ids.key, rows.stop, data.num_rows))
    for is_mine, batch in itertools.chain(inside, beyond):
        starts, size = batch.starts, len(batch.ids)
        if not is_mine and not held:
            return
        if held:
            held.append(batch.between(0, starts[0] if len(starts) else size))
            if sum(len(part.ids) for part in held) > MAX_WHOLE_DOCUMENT:
                raise InputError(
                    f"{data.path} has a document of over {MAX_WHOLE_DOCUMENT:,} tokens, which "
                    "is too long to shuffle, pack or export whole."
                )
        if len(starts) and not is_mine:
            break
        if len(starts):
            yield Tokens.joined([*held, batch.between(starts[0], starts[-1])])
            held = [batch.between(starts[-1], size)]
    if held:
        yield Tokens.joined(held)
