#!/usr/bin/env python3
"""Tokenizes one text file with GPT-2 into TFRecord files of one record each."""

from absl import app, flags

from tfshards._cli.running import as_command, write_and_summarize
from tfshards._scripts.make_tfrecords import make_tfrecords

TXT_FN = flags.DEFINE_string("txt_fn", None, "The text file.", required=True)
OUT_DIR = flags.DEFINE_string("out_dir", None, "Where the files go.", required=True)
CHUNK_SIZE = flags.DEFINE_integer("chunk_size", 2**24, "The ids in each file but the last.")
flags.DEFINE_integer("read_buffer_size", 2**10, "Has no effect: the ids are the whole file's.")


def main(_: list[str]) -> None:
    with as_command():
        write_and_summarize(lambda: make_tfrecords(TXT_FN.value, OUT_DIR.value, CHUNK_SIZE.value))


if __name__ == "__main__":
    app.run(main)
