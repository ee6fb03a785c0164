#!/usr/bin/env python3
"""Joins the subsets of a kNN datastore into PREFIX.subset_keys.npy and PREFIX.subset_vals.npy."""

from collections.abc import Sequence
from typing import BinaryIO

from absl import app, flags
from replacing import replacing_own

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, OptionError, check_int
from tfshards._build.build import build
from tfshards._cli.running import as_command, show, write_and_summarize
from tfshards._flow.flow import batch_rows
from tfshards._format.shard import SummingFile
from tfshards._format.verify import file_checksum
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.arrays import datastore
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.datastore import Store
from tfshards._sources.arrays.files import ArrayFile
from tfshards._storage import storage

PREFIX = flags.DEFINE_string("dstore_mmap", None, "The prefix of the subsets.", required=True)
COUNT = flags.DEFINE_integer("num_datasets", None, "The subsets of each language.", required=True)
START = flags.DEFINE_integer("dataset_start", 0, "The first subset to take.")
NUM_LANGS = flags.DEFINE_integer("num_langs", 1, "The number of --langs.")
LANGS = flags.DEFINE_multi_string("langs", [], "A language. Repeat the flag for more.")
SIZE = flags.DEFINE_integer("size", None, "The rows of each subset. It is checked if given.")
DIMENSION = flags.DEFINE_integer("dimension", 1024, "The width of a key.")
OUT_DIR = flags.DEFINE_string("out_dir", None, "Also write the rows as a dataset here.")


def open_subsets(
    prefix: str,
    numbers: range,
    langs: Sequence[str],
    num_langs: int,
    size: int | None,
    dimension: int,
) -> list[Store]:
    if num_langs != max(len(langs), 1):
        raise OptionError(
            f"--num_langs is {num_langs}, but --langs names {len(langs)}: "
            f"{', '.join(langs) or 'none'}."
        )
    if not numbers or numbers.start < 0:
        raise OptionError(
            f"No subset lies from --dataset_start={numbers.start} up to "
            f"--num_datasets={numbers.stop}."
        )
    url, dimension = storage.to_url(prefix), check_int("dimension", dimension, 1)
    chosen: Sequence[str | None] = langs or [None]
    stores = [
        datastore.open_store(datastore.subset_prefix(url, lang, number), lang, "fp32", dimension)
        for lang in chosen
        for number in numbers
    ]
    for store in stores:
        if size is not None and store.keys.rows != size:
            raise InputError(
                f"{store.keys} has {store.keys.rows:,} rows, but --size is {size:,}. Correct it, "
                "or drop it."
            )
    datastore.checked_schema(stores)
    return stores


def merge(stores: Sequence[Store], prefix: str) -> str:
    """Writes `PREFIX.subset_keys.npy` and `PREFIX.subset_vals.npy`, and returns a summary."""
    stem = f"{storage.to_url(prefix)}.subset"
    keys_url, vals_url = f"{stem}_keys.npy", f"{stem}_vals.npy"
    # Neither file gets its final name unless both have been written.
    with storage.create(keys_url) as keys, storage.create(vals_url) as vals:
        unfilled = _concatenate([store.keys for store in stores], keys, keys_url)
        _concatenate([store.vals for store in stores], vals, vals_url)
    if unfilled:
        log.warning(f"Unfilled rows, whose keys are all zero: {unfilled:,}. They are kept.")
    return (
        f"{stem}_keys.npy and {stem}_vals.npy: {sum(store.keys.rows for store in stores):,} rows."
    )


def _concatenate(parts: Sequence[ArrayFile], raw: BinaryIO, url: str) -> int:
    """Writes the parts to what will be `url`, and returns how many of their rows are all zeros."""
    file, zeros = SummingFile(raw), 0
    for array in parts:
        for rows in arrays.read_rows(array, 0, array.rows, batch_rows(array.row_bytes)):
            file.write(rows.reshape(-1).view("u1").data)
            zeros += len(datastore.unfilled_rows(rows))
    # An existing file may be replaced if it has the same content, or if the hidden note beside it
    # has its checksum, which shows that tfshards wrote it.
    note = storage.join(storage.parent(url), f".{storage.base_name(url)}.tfshards")
    noted = (storage.read_if_present(note) or b"").decode(errors="replace").split()
    present = file_checksum(url) if storage.info(url) else file.checksum
    if present not in (file.checksum, *noted):
        raise DatasetError(f"{url} is in the way, and tfshards did not write it. Move it first.")
    storage.write(note, f"{file.checksum} {present}".encode())
    return zeros


def main(_: list[str]) -> None:
    with as_command():
        numbers = range(START.value, COUNT.value)
        stores = open_subsets(
            PREFIX.value, numbers, LANGS.value, NUM_LANGS.value, SIZE.value, DIMENSION.value
        )
        show(merge(stores, PREFIX.value))
        if OUT_DIR.value:
            options = replacing_own(OUT_DIR.value, "import-datastore")
            source, sink = datastore.Datastores(stores, False), RowShards(OUT_DIR.value, options)
            write_and_summarize(lambda: build("import-datastore", source, [], sink, options))


if __name__ == "__main__":
    app.run(main)
