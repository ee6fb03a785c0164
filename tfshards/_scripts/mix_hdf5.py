"""BERT HDF5 shards mixed by numpy's legacy permutation, as `tools/mix_hdf5.py` writes them."""

import functools
import itertools
import os
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, check_int
from tfshards._build.job import Content, Job
from tfshards._build.options import MAX_SHARDS
from tfshards._build.recipe import make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._scripts.replacing import replacing_own
from tfshards._sources.arrays import bert
from tfshards._storage import storage

_PIECE = 1 << 20


def mix_hdf5(
    input_files: Sequence[str], output_dir: str, num_shards: int, seed: int, write_plan: bool
) -> Dataset:
    num_shards = check_int("num_output_shards", num_shards, 1, MAX_SHARDS)
    seed, skipped = check_int("random_seed", seed, 0, 2**32 - 1), Skipped()
    files = _sorted_files(input_files, skipped)
    tables = [bert.open_table(file, skipped) for file in files]
    schema, total = bert.checked_schema(tables, None, None), sum(table.rows for table in tables)
    # The same order as `RandomState(seed).permutation(total)`, in half the memory.
    order: np.ndarray = np.arange(total, dtype=np.uint32 if total < 2**32 else np.int64)
    np.random.RandomState(seed).shuffle(order)
    places = np.empty_like(order)
    for start in range(0, total, _PIECE):
        places[order[start : start + _PIECE]] = np.arange(start, min(start + _PIECE, total))
    size = -(-total // num_shards)
    slices = [order[n * size : (n + 1) * size] for n in range(num_shards)]
    plan: dict[str, Content] = {}
    if write_plan:
        plan = {
            f"indices_{n}.npy": functools.partial(_save_indices, each)
            for n, each in enumerate(slices)
        }
        plan["lookup_table.pkl"] = _LookupTable([table.rows for table in tables]).save
        plan["meta_data.pkl"] = pickle.dumps(
            {"seq_len": schema["input_ids"].size, "pred_len": schema["masked_lm_ids"].size}
        )
    settings = {"num_output_shards": num_shards, "random_seed": seed, "write_plan": write_plan}
    job = Job(
        storage.to_url(output_dir),
        replacing_own(output_dir, "mix_hdf5"),
        make_recipe("mix_hdf5", settings, files),
        files=plan,
        inputs=files,
    )
    source = bert.bert_source(tables, schema, skipped)
    return write_rows(job, source, schema, places=places, shard_rows=list(map(len, slices)))


def _sorted_files(paths: Sequence[str], skipped: Skipped) -> list[InputFile]:
    """Sorts the paths as they were written, and does not search a folder in depth."""
    names = []
    for path in paths:
        url = storage.to_url(path)
        if (storage.info(url) or {}).get("type") != "directory":
            names.append(path)
        elif found := [
            name for name in storage.sizes(url) if name.lower().endswith(".hdf5") and name[0] != "."
        ]:
            names += [os.path.join(path, name) for name in found]
        else:
            raise InputError(f"{url} has no .hdf5 file in it. Check the path.")
    return find_files(sorted(names), skipped)


def _save_indices(indices: np.ndarray, file: Any) -> None:
    np.save(file, indices.astype(np.int64))


class _LookupTable:
    """Pickles as `{row: (file, row in the file)}`, which is never built here."""

    def __init__(self, counts: list[int]) -> None:
        self._counts = counts

    def __reduce__(self) -> tuple[Any, ...]:
        places = (
            zip(itertools.repeat(file), range(count)) for file, count in enumerate(self._counts)
        )
        return dict, (), None, None, enumerate(itertools.chain.from_iterable(places))

    def save(self, file: Any) -> None:
        pickler = pickle.Pickler(file)
        pickler.fast = True  # Otherwise it remembers every tuple.
        pickler.dump(self)
