#!/usr/bin/env python3
"""Mixes the rows of BERT HDF5 shards into TFRecord shards."""

import dataclasses
import functools
import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags
from replacing import replacing_own

from tfshards._base.errors import InputError, check_int
from tfshards._build.build import Source, build
from tfshards._build.job import Job
from tfshards._build.options import MAX_SHARDS
from tfshards._build.settings import FileContent, Settings
from tfshards._cli.running import as_command, write_and_summarize
from tfshards._flow.flow import Flow, Task
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.arrays import bert
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage

INPUTS = flags.DEFINE_list("input_files", None, "Files, or folders of .hdf5 files.", required=True)
SHARDS = flags.DEFINE_integer("num_output_shards", None, "How many to write.", required=True)
OUTPUT_DIR = flags.DEFINE_string("output_dir", None, "Where they go.", required=True)
SEED = flags.DEFINE_integer("random_seed", 12345, "Decides the order.")
WRITE_PLAN = flags.DEFINE_bool("write_plan", False, "Also write the indices and the two pickles.")


_PIECE = 1 << 20


@dataclasses.dataclass
class _Opened(Source):
    """The rows of files that have been opened already."""

    flow: Flow
    files: list[InputFile]
    skipped: Skipped
    settings: Settings

    def open(self, job: Job) -> Flow:
        job.reads(self.files)
        job.skipped.update(self.skipped.to_json())
        return self.flow


class _Placing(Shuffle):
    """Puts each row in a given place."""

    def __init__(self, places: np.ndarray) -> None:
        super().__init__(0)
        self._places, self.settings = places, Settings()

    def keys_of(self, number: int, task: Task) -> Callable[[np.ndarray], np.ndarray]:
        assert task.rows is not None
        own = self._places[task.rows.start : task.rows.stop].astype(np.uint64)
        return (own * np.uint64((2**64 - 1) // len(self._places))).take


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
    plan: dict[str, FileContent] = {}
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
    flow, options = bert.flow_of(tables, schema), replacing_own(output_dir, "mix_hdf5")
    source = _Opened(flow, files, skipped, Settings(options=settings, files=plan))
    sink = RowShards(output_dir, options, list(map(len, slices)))
    return build("mix_hdf5", source, [_Placing(places)], sink, options)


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


def main(_: list[str]) -> None:
    arguments = INPUTS.value, OUTPUT_DIR.value, SHARDS.value, SEED.value, WRITE_PLAN.value
    with as_command():
        write_and_summarize(lambda: mix_hdf5(*arguments))


if __name__ == "__main__":
    app.run(main)
