"""`tfshards import-tokens`: other projects' token files to a token dataset."""

from typing_extensions import Unpack

from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import WriteKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import RECORD_TOKENS, SHARD_TOKENS
from tfshards._inputs.files import Inputs
from tfshards._sinks.token_shards import TokenShards, TokenSizes
from tfshards._sources.tokens.source import TokenFiles
from tfshards._storage import storage


@takes(WriteOptions)
def import_tokens(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    dtype: str | None = None,
    eos_id: int | None = None,
    tokenizer: storage.PathLike | None = None,
    shard_tokens: int = SHARD_TOKENS,
    record_tokens: int = RECORD_TOKENS,
    drop_remainder: bool = False,
    split: str | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Imports the token files of nanoGPT, llm.c, litdata, Megatron, datatrove, Dolma and others.

    A file's index says where its documents start. Without an index, `eos_id` divides the documents,
    and without either, each file is one document. A loss mask beside a file comes along. The arrays
    that `export` wrote come back with their documents, loss mask and packs.

    Args:
        inputs: A file, folder or glob, or a list of them. Indexes are found beside the files.
        out_dir: The dataset's folder.
        dtype: The dtype of the ids, such as `uint16` or `uint32`, for files that do not record it.
        eos_id: The id that ends each document, or in llm.c files begins it.
        tokenizer: The tokenizer that made the ids. It is kept, for decoding and for mixtures.
        shard_tokens: The number of tokens in every shard but the last.
        record_tokens: The number of tokens in every record but a shard's last.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.
    """
    source, write = TokenFiles(inputs, dtype, eos_id, tokenizer, split), WriteOptions(**options)
    sink = TokenShards(out_dir, TokenSizes(shard_tokens, record_tokens, drop_remainder), write)
    return build("import-tokens", source, [], sink, write)
