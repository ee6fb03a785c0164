"""Datasets and other TFRecord files as tokens."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._flow import tokens
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow
from tfshards._flow.tokens import Tokens
from tfshards._format import foreign, origins_file
from tfshards._format.columns import flatten, in_stream, splits_of
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import MARK_OF_KEY, TARGETS_KEY, marks_of
from tfshards._format.origins import Origins
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile
from tfshards._sources.datasets.rows import Input, begins_stream, name_of, tasks_of, total_bytes

MAX_WHOLE_DOCUMENT = 1 << 26
NO_EOS = -1

_LEFT_OUT = "A token dataset holds only the ids. Without --token_key, every field is kept."
_JOINED = "If each record is a text of its own, pass --document_per_record."
_UNENDED = (
    "None is added, so a model gets no token to stop at. To have one, tokenize the text with "
    "`tfshards tokenize`."
)
_SAMPLED_BATCHES, _SAMPLED_RECORDS = 8, 100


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
        if _has_record_documents(each, ids) and total_bytes([each])
    )
    ends = (end for each in itertools.islice(found, _SAMPLED_BATCHES) for end in _last_ids(*each))
    counts = collections.Counter(itertools.islice(ends, _SAMPLED_RECORDS))
    common = (int(end) for end, count in counts.items() if 2 * count > counts.total())
    return next(common, NO_EOS) if counts else None


def _last_ids(batch: Tokens, lengths: np.ndarray) -> np.ndarray:
    return batch.ids[np.cumsum(lengths)[lengths > 0] - 1]


def flow_of(inputs: Sequence[Input], ids: Ids, *, whole_documents: bool, **content: Any) -> Flow:
    """Returns the inputs' tokens. With `whole_documents`, no batch ends inside a document."""
    stored = [each for each in inputs if isinstance(each, Stored)]
    for each in stored:
        if (each.manifest.tokenizer or {}).get("task") == "sft":
            raise InputError(
                f"{each.path} holds conversations as rows, and would lose their loss mask. For "
                "documents, run `tokenize-chat` without --as_rows."
            )
    masked = [each.manifest.schema for each in stored if each.manifest.has_mask]
    span_keys = tuple(key for key in MARK_OF_KEY if any(key in schema for schema in masked))
    roots = [root for each in stored for root in _roots(each, ids)]
    roots += [name_of(each) for each in inputs if _has_record_documents(each, ids)]
    root = origins_file.root_of(roots) if roots else None
    flow = Flow(
        (task._replace(rows=None) for task in tasks_of(inputs)),
        functools.partial(_read_documents if whole_documents else _read_tokens, inputs, ids),
        total_bytes(inputs),
        content=Content(span_keys=span_keys, origins_root=root, **content),
    )
    return flow.mapped(tokens.with_marks) if span_keys else flow


def _roots(each: Input, ids: Ids) -> Sequence[str]:
    """Returns the roots of an input's origins, if those belong to its documents."""
    if isinstance(each, Stored) and (each.manifest.kind == "tokens" or ids.document_per_record):
        return origins_file.roots_of(each)
    return ()


def _has_record_documents(each: Input, ids: Ids) -> bool:
    """Whether each record becomes a document. A dataset that has documents keeps its own."""
    return ids.document_per_record and not (isinstance(each, Stored) and each.document_splits[-1])


def _read_tokens(
    inputs: Sequence[Input], ids: Ids, work: Any, skipped: Skipped
) -> Iterator[Batch[Tokens]]:
    number, rows = work
    each = inputs[number]
    if isinstance(each, Stored):
        found, begins = stored_tokens(each, ids.key, rows.start, rows.stop), rows.start == 0
        kept = each.manifest.token_fields(str(each.manifest.token_key or ids.key))
        for name in each.manifest.schema.keys() - kept.keys():
            skipped.add(f'field "{name}"', len(rows), remark=_LEFT_OUT)
    else:
        found, begins = _file_tokens(each, str(ids.key), skipped), begins_stream(inputs, number)
    first = rows.start if rows else 0
    if _has_record_documents(each, ids):
        yield from _as_documents(found, each, first, ids, skipped)
        return
    has_documents = isinstance(each, Stored) and each.manifest.kind == "tokens"
    document = each.before(first)[1] if isinstance(each, Stored) and _roots(each, ids) else None
    for part, lengths in found:
        starts = part.starts
        if not (has_documents or len(starts)) and len(set(lengths[:-1].tolist())) > 1:
            skipped.note("records_joined_into_one_document", len(lengths), _JOINED)
        if not len(part.ids):
            continue
        origins = Origins.unknown(len(starts))
        if isinstance(each, Stored) and document is not None:
            origins = origins_file.read_origins(each, document, document := document + len(starts))
        if begins and not (len(starts) and starts[0] == 0):
            starts, origins = np.append(0, starts), Origins.joined([Origins.unknown(1), origins])
        yield Batch(Tokens(part.ids, starts, part.marks), origins)
        begins = False


def _as_documents(
    found: Iterator[tuple[Tokens, np.ndarray]], each: Input, first: int, ids: Ids, skipped: Skipped
) -> Iterator[Batch[Tokens]]:
    """Makes a document of each record. It keeps the origin of its row, if that has one."""
    for part, lengths in found:
        kept = np.flatnonzero(lengths)
        skipped.add("empty_documents", len(lengths) - len(kept))
        if ids.eos_id is not None:
            count = int((_last_ids(part, lengths) != ids.eos_id).sum())
            skipped.note("documents_with_no_EOS", count, _UNENDED)
        origins = Origins.of(name_of(each), kept + first + 1)
        if isinstance(each, Stored) and _roots(each, ids):
            own = origins_file.read_origins(each, first, first + len(lengths)).at(kept)
            places = np.arange(own.size)
            origins = Origins.joined([own, origins]).at(
                np.where(own.rows, places, places + own.size)
            )
        yield Batch(Tokens(part.ids, splits_of(lengths)[kept]), origins)
        first += len(lengths)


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


def as_stored(data: Stored, work: Any, _: Skipped) -> Iterator[Batch[Tokens]]:
    for part, _lengths in stored_tokens(data, None, work[1].start, work[1].stop):
        yield Batch(part, Origins.unknown(len(part.starts)))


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
) -> Iterator[Batch[Tokens]]:
    """Yields the documents that start in a range of records, and reads on to the last one's end."""
    data, rows = inputs[work[0]], work[1]
    if _has_record_documents(data, ids):
        yield from _read_tokens(inputs, ids, work, skipped)
        return
    assert isinstance(data, Stored)
    held: list[Batch[Tokens]] = []  # The start of a document that has not ended yet.
    inside = ((True, batch) for batch in _read_tokens(inputs, ids, work, skipped))
    rest = stored_tokens(data, ids.key, rows.stop, data.num_rows)
    beyond = ((False, Batch(part, Origins.unknown(len(part.starts)))) for part, _ in rest)
    for is_mine, batch in itertools.chain(inside, beyond):
        starts, size = batch.columns.starts, len(batch.columns.ids)
        if not is_mine and not held:
            return
        if held:
            held.append(tokens.between(batch, 0, starts[0] if len(starts) else size))
            if sum(len(part.columns.ids) for part in held) > MAX_WHOLE_DOCUMENT:
                raise InputError(
                    f"{data.path} has a document of over {MAX_WHOLE_DOCUMENT:,} tokens, which "
                    "is too long to shuffle, pack or export whole."
                )
        if len(starts) and not is_mine:
            break
        if len(starts):
            yield tokens.joined([*held, tokens.between(batch, starts[0], starts[-1])])
            held = [tokens.between(batch, starts[-1], size)]
    if held:
        yield tokens.joined(held)
