"""`tfshards reshard`: datasets and TFRecord files to one new dataset."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base.errors import InputError, OptionError
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.row_writer import write_rows
from tfshards._build.runner import Runner
from tfshards._build.token_writer import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._commands.copying import Copying
from tfshards._commands.row_schemas import common_schema
from tfshards._format.dataset import Dataset
from tfshards._format.schema import as_stored
from tfshards._format.stored import Stored
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._sources import datasets
from tfshards._sources.datasets import Input
from tfshards._storage import storage
from tfshards._tokenizers.files import load


@takes(RowOptions)
def reshard(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    shard_tokens: int | None = None,
    record_tokens: int | None = None,
    drop_remainder: bool = False,
    token_key: str | None = None,
    document_per_record: bool = False,
    split: str | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Merges, splits, shuffles or re-encodes datasets, or anybody's TFRecord files.

    With a seed, it shuffles the rows of a row dataset, or the whole documents of a token dataset.

    Args:
        inputs: Datasets, or files, folders or globs of TFRecord files, compressed or not.
        out_dir: The new dataset's folder.
        shard_tokens: For a token dataset, the number of tokens in every shard but the last. By
            default, 16,777,216.
        record_tokens: For a token dataset, the number of tokens in every record but a shard's last.
            By default, 8,192.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        token_key: The int64 feature that holds token ids, to turn files or rows into a token
            dataset. Their other features are left out, and counted.
        document_per_record: With `token_key`, make each record a document of its own. No EOS is
            added, and the documents that lack one are counted.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), RowOptions(**options), Skipped()
    copying = Copying.of("reshard", inputs, out_dir, write, skipped, split)
    if copying.base and not copying.opened:
        return copying.base.as_it_is()
    if token_key is None and not any(each.manifest.kind == "tokens" for each in copying.stored):
        if shard_tokens or record_tokens or drop_remainder or document_per_record:
            raise OptionError(
                "These are rows. Use --num_shards, or name their tokens with --token_key."
            )
        return _write_rows(copying, write, skipped)
    shard_tokens = SHARD_TOKENS if shard_tokens is None else shard_tokens
    sizes = TokenSizes(
        shard_tokens, RECORD_TOKENS if record_tokens is None else record_tokens, drop_remainder
    )
    if length := _pack_length(copying.opened, record_tokens, write.seed):
        sizes = TokenSizes.of_packs(shard_tokens, length)
    return _write_tokens(
        copying, write, skipped, datasets.Ids(token_key, document_per_record), sizes
    )


def _write_rows(copying: Copying, write: RowOptions, skipped: Skipped) -> Dataset:
    fields, found = common_schema(copying.opened, Runner(write, copying.out_dir))
    schema = {name: as_stored(field, write.store_as) for name, field in fields.items()}
    if write.index_fields is None and not copying.base:
        indexed = [name for each in copying.stored for name in each.manifest.index_fields]
        write = dataclasses.replace(write, index_fields=indexed)
    about, kept = copying.tokenizer()
    if not (job := copying.job(write, {}, kept)):
        return Dataset(copying.out_dir)
    source = datasets.row_source(copying.opened, schema, found, skipped)
    return write_rows(job, source, schema, tokenizer=about, class_names=copying.class_names())


def _write_tokens(
    copying: Copying, write: RowOptions, skipped: Skipped, ids: datasets.Ids, sizes: TokenSizes
) -> Dataset:
    if write.index_fields:
        raise OptionError("These are tokens, which have no fields to index. Drop --index_fields.")
    if write.num_shards:
        raise OptionError("These are tokens. Use --shard_tokens instead of --num_shards.")
    token_key, is_shuffled = ids.key, write.seed is not None
    for each in copying.opened:
        _check_tokens(each, token_key, is_shuffled and not ids.document_per_record)
    about, kept = copying.tokenizer()
    if about and (encoded := about.pop("fields", None)) and token_key not in encoded:
        about, kept = None, {}
    settings = {"token_key": token_key, **vars(sizes)}
    settings |= {"document_per_record": True} if ids.document_per_record else {}
    if not (job := copying.job(write, settings, kept)):
        return Dataset(copying.out_dir)
    if ids.document_per_record:
        ids = ids._replace(eos_id=_as_eos(datasets.common_end(copying.opened, ids), kept))
    source = datasets.token_source(copying.opened, ids, is_shuffled, skipped)
    return write_tokens(job, source, sizes, max_id=copying.max_id, tokenizer=about, seed=write.seed)


def _as_eos(end: int | None, tokenizer_files: dict[str, Any]) -> int | None:
    """Returns `end`, unless a tokenizer shows it to be ordinary text, such as a full stop."""
    if end is None or end == datasets.NO_EOS or not tokenizer_files:
        return end
    ((name, content),) = tokenizer_files.items()
    tokenizer = load(content, name)
    return end if tokenizer.id_to_token(end) in tokenizer.special_tokens() else datasets.NO_EOS


def _check_tokens(each: Input, token_key: str | None, shuffling: bool) -> None:
    name = each.path if isinstance(each, Stored) else each.file.url
    if not (isinstance(each, Stored) and each.manifest.kind == "tokens"):
        if token_key is None:
            raise OptionError(
                f"{name} is no token dataset, unlike another input. Name its tokens with "
                "--token_key."
            )
        field = each.manifest.schema.get(token_key) if isinstance(each, Stored) else None
        if isinstance(each, Stored) and "int" not in getattr(field, "dtype", ""):
            raise InputError(
                f'{name} has no integer field "{token_key}" (found: '
                f"{', '.join(each.manifest.schema)})."
            )
    totals = each.manifest.totals() if isinstance(each, Stored) else {}
    if shuffling and not totals.get("num_documents") and totals.get("num_records") != 0:
        raise OptionError(
            f"{name} records no documents, so there are none to shuffle. Drop --seed, or pass "
            "--document_per_record."
        )


def _pack_length(
    opened: Sequence[Input], record_tokens: int | None, seed: int | None
) -> int | None:
    """Returns the length of the packs, if the inputs hold any. They must stay whole."""
    lengths = [each.manifest.pack_length if isinstance(each, Stored) else None for each in opened]
    if not any(lengths):
        return None
    if len({*lengths, record_tokens or lengths[0]}) > 1 or seed is not None:
        raise OptionError(
            "reshard can only copy packs, and merge them with packs of the same length. To "
            "shuffle them, change their length or add other documents, use `tfshards pack`."
        )
    return lengths[0]
