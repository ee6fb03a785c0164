#!/usr/bin/env python3
"""Tokenizes one text file with GPT-2 into TFRecord files of one record each."""

from absl import app, flags

from tfshards._base.errors import DatasetError, check_int
from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._cli.running import as_command, write_and_summarize
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._sinks.token_shards import MAX_RECORD_TOKENS, TokenShards, TokenSizes
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.text.plain import Layout
from tfshards._sources.text.source import TextFiles
from tfshards._stages.text.stage import Tokenize
from tfshards._storage import storage
from tfshards._tokenizers import library

TXT_FN = flags.DEFINE_string("txt_fn", None, "The text file.", required=True)
OUT_DIR = flags.DEFINE_string("out_dir", None, "Where the files go.", required=True)
CHUNK_SIZE = flags.DEFINE_integer("chunk_size", 2**24, "The ids in each file but the last.")
flags.DEFINE_integer("read_buffer_size", 2**10, "Has no effect: the ids are the whole file's.")


class _ReplacingShards(TokenShards):
    """A sink that also replaces any `tokens-NNNNN.tfrecord` files, as the original script did."""

    def replaceable_files(self, old: Manifest | None) -> set[str]:
        shards = filter(layout.TOKEN_SHARD.fullmatch, storage.sizes(self.out_dir))
        return super().replaceable_files(old).union(shards)


def make_tfrecords(txt_fn: str, out_dir: str, chunk_size: int) -> Dataset:
    """Writes GPT-2's ids, with no special tokens."""
    chunk_size = check_int("chunk_size", chunk_size, 1, MAX_RECORD_TOKENS)
    old = find_manifest(url := storage.to_url(out_dir))
    if old and old.kind != "tokens":
        raise DatasetError(f"{out_dir} holds a row dataset. Choose another out_dir.")
    source = TextFiles(txt_fn, RecordOptions(input_format="text"), None, Layout())
    options = WriteOptions(overwrite=True)
    sink = _ReplacingShards(url, TokenSizes(chunk_size, chunk_size), options)
    with library.one_thread():
        return build("tokenize", source, [Tokenize("gpt2", bos="none", eos="none")], sink, options)


def main(_: list[str]) -> None:
    with as_command():
        write_and_summarize(lambda: make_tfrecords(TXT_FN.value, OUT_DIR.value, CHUNK_SIZE.value))


if __name__ == "__main__":
    app.run(main)
