"""One text file to one-record token shards, as `tools/make_tfrecords.py` writes them."""

from tfshards._base.errors import DatasetError, check_int
from tfshards._build.tokens import MAX_RECORD_TOKENS
from tfshards._commands.tokenize import tokenize
from tfshards._format import layout, storage
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import find_manifest


def make_tfrecords(txt_fn: str, out_dir: str, chunk_size: int) -> Dataset:
    """Writes GPT-2's ids with no special tokens, and replaces anybody's `tokens-NNNNN.tfrecord`."""
    chunk_size = check_int("chunk_size", chunk_size, 1, MAX_RECORD_TOKENS)
    old = find_manifest(storage.to_url(out_dir))
    if old and old.kind != "tokens":
        raise DatasetError(f"{out_dir} holds a row dataset. Choose another out_dir.")
    return tokenize(
        txt_fn,
        out_dir,
        input_format="text",
        bos="none",
        eos="none",
        shard_tokens=chunk_size,
        record_tokens=chunk_size,
        overwrite=True,
        _replaces=layout.TOKEN_SHARD,
    )
