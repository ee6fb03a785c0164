"""`tfshards reshard`: datasets and TFRecord files to one new dataset."""

from typing_extensions import Unpack

from tfshards._base.errors import OptionError
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.field_index import ONLY_ROWS
from tfshards._format.manifest import RECORD_TOKENS, SHARD_TOKENS
from tfshards._sinks.row_shards import RowShards
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.datasets.opening import Datasets, Opened
from tfshards._sources.datasets.source import DatasetRows, DatasetTokens
from tfshards._stages.columns.copying import KeepNesting
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def reshard(
    inputs: Datasets,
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

    It also makes the copy of a selection. With a seed, it shuffles the rows of a row dataset, or
    the whole documents of a token dataset.

    Args:
        inputs: Datasets or selections, or files, folders or globs of TFRecord files, compressed
            or not.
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
    """
    write = RowOptions(**options)
    opened, stages = Opened("reshard", inputs, out_dir, split), [Shuffle(write.seed)]
    if token_key is None and not opened.has_tokens:
        if shard_tokens or record_tokens or drop_remainder or document_per_record:
            raise OptionError(
                "These are rows. Use --num_shards, or name their tokens with --token_key."
            )
        keeping = [KeepNesting(opened.inputs), *stages]
        return build("reshard", DatasetRows(opened), keeping, RowShards(out_dir, write), write)
    if write.index_fields:
        raise OptionError(f"These are tokens, so drop --index_fields. {ONLY_ROWS}")
    if write.num_shards:
        raise OptionError("These are tokens. Use --shard_tokens instead of --num_shards.")
    sizes = TokenSizes(
        SHARD_TOKENS if shard_tokens is None else shard_tokens,
        RECORD_TOKENS if record_tokens is None else record_tokens,
        drop_remainder,
    )
    source = DatasetTokens(opened, token_key, document_per_record)
    return build("reshard", source, stages, TokenShards(out_dir, sizes, write), write)
