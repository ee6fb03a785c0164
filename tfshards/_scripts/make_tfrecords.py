"""One text file to one-record token shards, as `tools/make_tfrecords.py` writes them."""

from tfshards._base.errors import DatasetError, check_int
from tfshards._build.job import Job
from tfshards._build.options import WriteOptions
from tfshards._build.token_writer import MAX_RECORD_TOKENS, TokenSizes
from tfshards._commands.tokenize import Encoding, write_text
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._sources.text.options import TextOptions
from tfshards._storage import storage


class _ReplacingJob(Job):
    """A job that also replaces any `tokens-NNNNN.tfrecord` files, as the original script did."""

    def replaceable_files(self, old: Manifest | None) -> set[str]:
        shards = filter(layout.TOKEN_SHARD.fullmatch, storage.sizes(self.out_dir))
        return super().replaceable_files(old).union(shards)


def make_tfrecords(txt_fn: str, out_dir: str, chunk_size: int) -> Dataset:
    """Writes GPT-2's ids, with no special tokens."""
    chunk_size = check_int("chunk_size", chunk_size, 1, MAX_RECORD_TOKENS)
    old = find_manifest(url := storage.to_url(out_dir))
    if old and old.kind != "tokens":
        raise DatasetError(f"{out_dir} holds a row dataset. Choose another out_dir.")
    return write_text(
        txt_fn,
        url,
        TextOptions(input_format="text", text_key="text", separator=None),
        Encoding("gpt2", bos="none", eos="none"),
        TokenSizes(chunk_size, chunk_size),
        WriteOptions(overwrite=True),
        job_type=_ReplacingJob,
    )
