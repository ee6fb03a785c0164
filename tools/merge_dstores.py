#!/usr/bin/env python3
"""Joins the subsets of a kNN datastore into PREFIX.subset_keys.npy and PREFIX.subset_vals.npy."""

from absl import app, flags

from tfshards._cli.running import as_command, show, write_and_summarize
from tfshards._commands.import_datastore import write_stores
from tfshards._scripts.merge_dstores import merge, open_subsets
from tfshards._scripts.replacing import replacing_own

PREFIX = flags.DEFINE_string("dstore_mmap", None, "The prefix of the subsets.", required=True)
COUNT = flags.DEFINE_integer("num_datasets", None, "The subsets of each language.", required=True)
START = flags.DEFINE_integer("dataset_start", 0, "The first subset to take.")
NUM_LANGS = flags.DEFINE_integer("num_langs", 1, "The number of --langs.")
LANGS = flags.DEFINE_multi_string("langs", [], "A language. Repeat the flag for more.")
SIZE = flags.DEFINE_integer("size", None, "The rows of each subset. It is checked if given.")
DIMENSION = flags.DEFINE_integer("dimension", 1024, "The width of a key.")
OUT_DIR = flags.DEFINE_string("out_dir", None, "Also write the rows as a dataset here.")


def main(_: list[str]) -> None:
    with as_command():
        numbers = range(START.value, COUNT.value)
        stores = open_subsets(
            PREFIX.value, numbers, LANGS.value, NUM_LANGS.value, SIZE.value, DIMENSION.value
        )
        show(merge(stores, PREFIX.value))
        if OUT_DIR.value:
            options = replacing_own(OUT_DIR.value, "import-datastore")
            write_and_summarize(lambda: write_stores(stores, OUT_DIR.value, options, False))


if __name__ == "__main__":
    app.run(main)
