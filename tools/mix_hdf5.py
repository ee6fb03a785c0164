#!/usr/bin/env python3
"""Mixes the rows of BERT HDF5 shards into TFRecord shards."""

from absl import app, flags

from tfshards._cli.running import as_command, write_and_summarize
from tfshards._scripts.mix_hdf5 import mix_hdf5

INPUTS = flags.DEFINE_list("input_files", None, "Files, or folders of .hdf5 files.", required=True)
SHARDS = flags.DEFINE_integer("num_output_shards", None, "How many to write.", required=True)
OUTPUT_DIR = flags.DEFINE_string("output_dir", None, "Where they go.", required=True)
SEED = flags.DEFINE_integer("random_seed", 12345, "Decides the order.")
WRITE_PLAN = flags.DEFINE_bool("write_plan", False, "Also write the indices and the two pickles.")


def main(_: list[str]) -> None:
    arguments = INPUTS.value, OUTPUT_DIR.value, SHARDS.value, SEED.value, WRITE_PLAN.value
    with as_command():
        write_and_summarize(lambda: mix_hdf5(*arguments))


if __name__ == "__main__":
    app.run(main)
