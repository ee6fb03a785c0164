"""Writing a token dataset."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError, check_int
from tfshards._build import shuffle
from tfshards._build.job import Job
from tfshards._build.parts import Part, PartContext, PartRange
from tfshards._build.receipts import Receipts
from tfshards._build.schedule import write_parts
from tfshards._build.survey import surveyed
from tfshards._build.token_steps import TokenPartWriter, WriteTokenShard
from tfshards._build.workspace import Workspace
from tfshards._format.columns import splits_of
from tfshards._format.dataset import Dataset
from tfshards._format.framing import Records
from tfshards._format.manifest import TOKEN_KEY, Manifest, token_schema
from tfshards._format.schema import Schema
from tfshards._format.sides import Sides
from tfshards._sources.packing.packs import Packer, joined_censuses
from tfshards._sources.source import Source, Tokens

SHARD_TOKENS = 1 << 24
RECORD_TOKENS = 1 << 13
_SIZE_BYTES = 4
# A record must stay under 2 GiB, at up to 5 bytes for each id and 4 for each document start.
MAX_RECORD_TOKENS = 200_000_000


@dataclasses.dataclass(frozen=True)
class TokenSizes:
    shard_tokens: int
    record_tokens: int
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        shard = check_int("shard_tokens", self.shard_tokens, 1, 2**60)
        record = check_int("record_tokens", self.record_tokens, 1, MAX_RECORD_TOKENS)
        if self.drop_remainder and not (shard := shard - shard % record):
            raise OptionError(
                f"With --drop_remainder a shard holds whole records, so --shard_tokens must be at "
                f"least --record_tokens, {record:,}."
            )
        object.__setattr__(self, "shard_tokens", shard)
        object.__setattr__(self, "record_tokens", record)

    @classmethod
    def of_packs(cls, shard_tokens: int, length: int) -> "TokenSizes":
        """Returns the sizes for packs: each record is one pack, and a shard holds whole packs."""
        return cls(max(check_int("shard_tokens", shard_tokens, 1) // length, 1) * length, length)


def write_tokens(
    job: Job,
    source: Source[Tokens],
    sizes: TokenSizes,
    *,
    max_id: int | None,
    tokenizer: dict[str, Any] | None,
    seed: int | None = None,
    packer: Packer | None = None,
    noun: str | None = None,
) -> Dataset:
    """Writes a source's ids.

    Args:
        job: Where and how to write.
        source: The ids.
        sizes: The tokens in each shard and in each record.
        max_id: A bound on the ids, if one is known.
        tokenizer: What the manifest should say of the tokenizer.
        seed: Shuffles the documents. Each of the source's batches must then hold whole ones.
        packer: Arranges the documents into packs. It is used instead of `seed`.
        noun: What to call a document, if an empty result should be checked with
            `Skipped.check_result`.
    """
    least_id = (job.base.manifest.vocab_size or 1) - 1 if job.base else 0
    plan = _TokenPlan(sizes, job.options.store_as, max_id, least_id, source)
    writer = TokenWriter(job, source, plan, tokenizer, seed, packer, noun)
    return job.run(writer, source.total_weight)


@dataclasses.dataclass(frozen=True)
class TokenWriter:
    """`write_tokens` describes the attributes."""

    job: Job
    source: Source[Tokens]
    plan: "_TokenPlan"
    tokenizer: dict[str, Any] | None
    seed: int | None
    packer: Packer | None
    noun: str | None

    def write(self, workspace: Workspace, receipts: Receipts) -> Manifest:
        plan, skipped = self.plan, self.source.skipped
        ordered = self._ordered(workspace, receipts)
        new_writer = functools.partial(TokenPartWriter, plan.part_dtype)
        context = PartContext(workspace, ordered.read, new_writer)
        _, shards, files = write_parts(self.job, ordered, context, receipts, plan)
        if self.noun:
            skipped.check_result(sum(shard.tokens for shard in shards) + plan.remainder, self.noun)
        if plan.remainder and not shards:
            log.warning(
                "The tokens fill no record, so the dataset is empty. Lower --record_tokens."
            )
        skipped.add("remainder_tokens", plan.remainder)
        return Manifest(
            "tokens",
            plan.schema,
            shards,
            TOKEN_KEY,
            self.tokenizer,
            vocab_size=((plan.max_id or 0) if self.tokenizer else plan.largest_id) + 1,
            record_tokens=plan.sizes.record_tokens,
            files=files,
            **skipped.statistics(),
            **skipped.report(),
        )

    def _ordered(self, workspace: Workspace, receipts: Receipts) -> Source[Tokens]:
        """Returns the source with its documents in their final order, which may take a shuffle."""
        job, source, dtype = self.job, self.source, self.plan.part_dtype
        form = dtype, source.origins_root is not None, source.span_keys
        if self.packer:
            census = surveyed(job.runner, self.packer.censuses, joined_censuses)
            keyed = self.packer.placed(census).mapped(functools.partial(_as_keyed, dtype), form)
            documents = shuffle.sorted_by_key(job, keyed, workspace, receipts)
        elif self.seed is not None:
            documents = source.mapped(functools.partial(_as_records, dtype), form)
            documents = shuffle.shuffled(job, documents, self.seed, workspace, receipts)
        else:
            return dataclasses.replace(source, form=repr(form))
        return documents.mapped(functools.partial(_as_tokens, dtype, bool(source.span_keys)), form)


def _with_mark(dtype: np.dtype) -> np.dtype:
    return np.dtype([("id", dtype), ("mark", np.uint8)])


def _as_records(dtype: np.dtype, batch: Tokens) -> Records:
    """Turns each document into one byte string, so that it can be shuffled.

    The string holds the size of the side data, the side data, and then the ids with any marks.
    """
    sides = (batch.sides or Sides.unknown(len(batch.starts))).each_as_bytes()
    values = batch.ids.astype(dtype)
    if batch.marks is not None:
        values = np.rec.fromarrays([values, batch.marks], dtype=_with_mark(dtype))
    view = values.view(np.uint8).data
    bounds = np.append(batch.starts, len(values)) * values.itemsize
    heads = [len(each).to_bytes(_SIZE_BYTES, "little") + each for each in sides]
    bodies = (view[start:stop] for start, stop in itertools.pairwise(bounds.tolist()))
    data = b"".join(itertools.chain.from_iterable(zip(heads, bodies, strict=True)))
    return Records(data, np.diff(bounds) + np.fromiter(map(len, heads), np.int64, len(heads)))


def _as_keyed(dtype: np.dtype, batch: Tokens) -> shuffle.Keyed:
    assert batch.keys is not None
    return shuffle.Keyed(_as_records(dtype, batch), batch.keys)


def _as_tokens(dtype: np.dtype, has_marks: bool, documents: Records) -> Tokens:
    data, sides, bodies = memoryview(documents.data), [], []
    for start, stop in itertools.pairwise(splits_of(documents.sizes).tolist()):
        middle = start + _SIZE_BYTES + int.from_bytes(data[start : start + _SIZE_BYTES], "little")
        sides.append(bytes(data[start + _SIZE_BYTES : middle]))
        bodies.append(data[middle:stop])
    values = np.frombuffer(b"".join(bodies), _with_mark(dtype) if has_marks else dtype)
    starts = splits_of(list(map(len, bodies)))[:-1] // values.itemsize
    ids, marks = (values["id"], values["mark"]) if has_marks else (values, None)
    return Tokens(ids, starts, Sides.from_each(sides), marks=marks)


class _TokenPlan:
    """The `ShardPlan` for tokens.

    `least_id` is a lower bound on `max_id`. An append sets it to the dataset's largest id, so that
    the new shards do not get a narrower dtype.
    """

    def __init__(
        self,
        sizes: TokenSizes,
        store_as: str,
        max_id: int | None,
        least_id: int,
        source: Source[Tokens],
    ) -> None:
        self.max_id, self.remainder = None if max_id is None else max(max_id, least_id), 0
        self.part_dtype = np.dtype("<u2" if max_id is not None and max_id < 2**16 else "<u4")
        self.sizes, self._store_as, self._least_id = sizes, store_as, least_id
        self._root, self._span_keys = source.origins_root, source.span_keys
        self._total: int | None = None
        self._first_row = 1  # The input row at which the task of the next part began.

    @property
    def schema(self) -> Schema:
        return token_schema(self._store_as, self.max_id or 0, self._span_keys)

    def size(self, number: int) -> int | None:
        full = self.sizes.shard_tokens
        if self._total is not None:
            return min(full, left) if (left := self._total - number * full) > 0 else None
        # The narrowest dtype that fits is known only when every id has been seen.
        return None if self.max_id is None and self._store_as == "bytes" else full

    def finish(self, parts: list[Part]) -> None:
        total = sum(part.items for part in parts)
        self.remainder = total % self.sizes.record_tokens if self.sizes.drop_remainder else 0
        self._total = total - self.remainder
        self.largest_id = max([self._least_id, *(part.largest for part in parts)])
        if self.max_id is None:
            self.max_id = self.largest_id

    def step(self, number: int, ranges: list[PartRange]) -> WriteTokenShard:
        first_rows = []
        for part, _, stop in ranges:
            first_rows.append(self._first_row)
            if stop == part.items and (row := part.next_row):
                self._first_row = row if row > 0 else self._first_row - 1 - row
        size, dtype = self.sizes.record_tokens, self.part_dtype
        return WriteTokenShard(number, ranges, first_rows, self.schema, size, dtype, self._root)
