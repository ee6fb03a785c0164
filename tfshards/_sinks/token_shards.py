"""The sink that writes a stream of tokens as shards of one size."""

import dataclasses
import functools

from tfshards._base import log
from tfshards._base.errors import OptionError, check_int
from tfshards._build.dataset_sink import DatasetSink
from tfshards._build.job import Job
from tfshards._build.options import WriteOptions
from tfshards._build.parts import Part, PartRange
from tfshards._build.schedule import write_parts
from tfshards._build.settings import Settings
from tfshards._flow.flow import Content, Flow
from tfshards._flow.tokens import narrowest_dtype
from tfshards._format.manifest import RECORD_TOKENS, TOKEN_KEY, Manifest, token_schema
from tfshards._format.schema import Schema
from tfshards._sinks.token_steps import TokenPartWriter, WriteTokenShard
from tfshards._storage import storage

# A record must stay under 2 GiB, at up to 5 bytes for each id and 4 for each document start.
MAX_RECORD_TOKENS = 200_000_000


@dataclasses.dataclass(frozen=True)
class TokenSizes:
    shard_tokens: int
    record_tokens: int = RECORD_TOKENS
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

    def for_packs(self, length: int) -> "TokenSizes":
        """Returns the sizes for packs: each record is one pack, and a shard holds whole packs."""
        if self.record_tokens not in (RECORD_TOKENS, length):
            raise OptionError(
                f"record_tokens must be {length:,}, the packs' length. Leave it out, or use "
                "`tfshards pack` to change it."
            )
        return TokenSizes(max(self.shard_tokens // length, 1) * length, length)


class TokenShards(DatasetSink):
    """Writes a token dataset. With `only_packs`, the size of a record is a stage's option."""

    def __init__(
        self,
        out_dir: storage.PathLike,
        sizes: TokenSizes,
        options: WriteOptions,
        *,
        only_packs: bool = False,
    ) -> None:
        super().__init__(out_dir)
        self._sizes, self._store_as, self._only_packs = sizes, options.store_as, only_packs
        self.settings = Settings(lasting={"store_as": options.store_as})

    def prepare(self, flow: Flow, job: Job) -> None:
        if length := flow.content.pack_length:
            self._sizes = self._sizes.for_packs(length)
        if job.appending and not self._only_packs and job.appending.manifest.pack_length != length:
            job.appending.refuse("it and the new data are not both packs of one length")
        job.declare(Settings(options={"shard_tokens": self._sizes.shard_tokens}))
        if not self._only_packs:
            lasting = {"record_tokens": self._sizes.record_tokens}
            options = {"drop_remainder": self._sizes.drop_remainder}
            job.declare(Settings(lasting=lasting, options=options))

    def write(self, flow: Flow, job: Job) -> Manifest:
        content, earlier, sizes = flow.content, job.earlier, self._sizes
        largest_id = (earlier.vocab_size or 1) - 1 if earlier else 0
        plan = _TokenPlan(sizes, self._store_as, content, largest_id)
        new_writer = functools.partial(TokenPartWriter, plan.part_dtype)
        form = plan.part_dtype, content.span_keys
        _, shards, files = write_parts(job, flow, new_writer, form, plan)
        if content.noun:
            job.check_result(sum(s.tokens for s in shards) + plan.remainder, content.noun)
        if plan.remainder and not shards:
            log.warning(
                "The tokens fill no record, so the dataset is empty. Lower --record_tokens."
            )
        job.skipped.add("remainder_tokens", plan.remainder)
        return Manifest(
            "tokens",
            plan.schema,
            shards,
            TOKEN_KEY,
            content.tokenizer,
            vocab_size=((plan.max_id or 0) if content.tokenizer else plan.largest_id) + 1,
            record_tokens=sizes.record_tokens,
            files=files,
        )


class _TokenPlan:
    """The `ShardPlan` for tokens.

    `largest_id` begins as that of the dataset to append to, so that the new shards do not get a
    narrower dtype.
    """

    def __init__(self, sizes: TokenSizes, store_as: str, content: Content, largest_id: int) -> None:
        self.max_id = None if content.max_id is None else max(content.max_id, largest_id)
        self.part_dtype, self.largest_id = narrowest_dtype(content.max_id), largest_id
        self._sizes, self._store_as, self._content = sizes, store_as, content
        self._total: int | None = None
        self.remainder = 0

    @property
    def schema(self) -> Schema:
        return token_schema(self._store_as, self.max_id or 0, self._content.span_keys)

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
        self.largest_id = max([self.largest_id, *(part.largest for part in parts)])
        if self.max_id is None:
            self.max_id = self.largest_id

    def step(self, number: int, ranges: list[PartRange]) -> WriteTokenShard:
        size, root = self._sizes.record_tokens, self._content.origins_root
        return WriteTokenShard(number, ranges, self.schema, size, self.part_dtype, root)
