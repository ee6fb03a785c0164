"""Writing a token dataset."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError, check_int
from tfshards._build import shuffle
from tfshards._build.job import Job
from tfshards._build.parts import Context, Part, PartRange
from tfshards._build.schedule import write_parts
from tfshards._build.token_steps import WriteTokenShard, fill_part
from tfshards._build.workspace import Receipt, Workspace
from tfshards._format.columns import splits_of
from tfshards._format.dataset import Dataset
from tfshards._format.framing import Records
from tfshards._format.manifest import TOKEN_KEY, Manifest, token_schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Source, Tokens

SHARD_TOKENS = 1 << 24
RECORD_TOKENS = 1 << 13
MAX_RECORD_TOKENS = 200_000_000  # Up to 5 bytes for an id and 4 for a start, in under 2 GiB.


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


def write_tokens(
    job: Job,
    source: Source[Tokens],
    sizes: TokenSizes,
    *,
    max_id: int | None,
    tokenizer: dict[str, Any] | None,
    seed: int | None = None,
    check: Callable[[int, Skipped], None] | None = None,
) -> Dataset:
    """Writes a source's ids.

    Args:
        job: Where and how.
        source: The ids.
        sizes: Of shards and records.
        max_id: A bound on the ids, if one is known.
        tokenizer: What the manifest should say of it.
        seed: Shuffles the documents. Each of the source's batches must then hold whole ones.
        check: Sees the number of tokens and what was skipped, and can still refuse the dataset.
    """
    plan = _TokenPlan(sizes, job.options.store_as, max_id)

    def writer(workspace: Workspace, receipts: dict[str, Receipt]) -> Manifest:
        dtype = plan.part_dtype
        ordered = dataclasses.replace(source, form=repr(dtype))
        if seed is not None:
            documents = source.mapped(functools.partial(_as_records, dtype), dtype)
            ordered = shuffle.shuffled(job, documents, seed, workspace, receipts).mapped(
                functools.partial(_as_tokens, dtype), dtype
            )
        context = Context(workspace, ordered.read, functools.partial(fill_part, dtype))
        _, shards = write_parts(job, ordered, context, receipts, plan)
        if check:
            check(sum(shard.tokens for shard in shards) + plan.remainder, source.skipped)
        if plan.remainder and not shards:
            log.warning(
                "The tokens fill no record, so the dataset is empty. Lower --record_tokens."
            )
        source.skipped.add("remainder_tokens", plan.remainder)
        return Manifest(
            "tokens",
            token_schema(job.options.store_as, plan.max_id or 0),
            shards,
            TOKEN_KEY,
            tokenizer,
            vocab_size=(plan.max_id or 0) + 1,
            record_tokens=sizes.record_tokens,
            **source.skipped.report(),
        )

    return job.run(writer, source.total_weight)


def _as_records(dtype: np.dtype, batch: Tokens) -> Records:
    sizes = np.diff(batch.starts, append=len(batch.ids)) * dtype.itemsize
    return Records(batch.ids.astype(dtype).view(np.uint8).data, sizes)


def _as_tokens(dtype: np.dtype, documents: Records) -> Tokens:
    return Tokens(
        np.frombuffer(documents.data, dtype), splits_of(documents.sizes)[:-1] // dtype.itemsize
    )


class _TokenPlan:
    def __init__(self, sizes: TokenSizes, store_as: str, max_id: int | None) -> None:
        self.max_id, self.remainder = max_id, 0
        self.part_dtype = np.dtype("<u2" if max_id is not None and max_id < 2**16 else "<u4")
        self._sizes, self._store_as = sizes, store_as
        self._total: int | None = None

    def size(self, number: int) -> int | None:
        full = self._sizes.shard_tokens
        if self._total is not None:
            return min(full, left) if (left := self._total - number * full) > 0 else None
        # The narrowest dtype that fits is known only when every id has been seen.
        return None if self.max_id is None and self._store_as == "bytes" else full

    def finish(self, parts: list[Part]) -> None:
        total = sum(part.items for part in parts)
        self.remainder = total % self._sizes.record_tokens if self._sizes.drop_remainder else 0
        self._total = total - self.remainder
        if self.max_id is None:
            self.max_id = max((part.largest for part in parts), default=0)

    def step(self, number: int, ranges: list[PartRange]) -> WriteTokenShard:
        schema = token_schema(self._store_as, self.max_id or 0)
        return WriteTokenShard(number, ranges, schema, self._sizes.record_tokens, self.part_dtype)
