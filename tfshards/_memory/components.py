"""`load_memory`: one process's share of a memory, laid out for its devices."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError, check_choice, check_fraction, check_int
from tfshards._format.columns import splits_of
from tfshards._format.schema import NUMBERS, dtype_name, numpy_dtype
from tfshards._memory.array_file import ArrayShard, read_shard
from tfshards._memory.config import ENCODER, Config
from tfshards._memory.sharded import check_aligned, open_shards


def load_memory(
    config: Any, *, process_index: int, process_count: int, local_device_count: int
) -> dict[str, np.ndarray]:
    """Loads a memory's components as numpy arrays whose first axis is this process's devices.

    `docs/memory.md` lists the components and the keys of the config.

    Args:
        config: Nested dicts, or an `ml_collections.ConfigDict`.
        process_index: This process's number, from 0.
        process_count: The number of processes.
        local_device_count: The number of this process's devices.
    """
    config, count = Config(config), check_int("process_count", process_count, 1)
    offset = check_int("process_index", process_index, 0, count - 1)
    devices = check_int("local_device_count", local_device_count, 1)
    stride = count * config.count("memory_reduction", 1)
    share = check_fraction("memory_prop", config.get("memory_prop", 1))
    # Everything is checked before the first of many gigabytes is read.
    plans, entries = {}, {}
    for name, key, dtype in _components(config):
        shards = open_shards(config.get(key), stride, offset)
        total, row = _rows(shards), shards[0].field.shape
        rows = int(share * total)
        about = f"{key} gives process {offset} {rows:,} rows of {shards[0].field}"
        about += f" (memory_prop {share} of {total:,})" if share < 1 else ""
        if name == "memory_keys":
            shape = _key_shape(config, devices, (rows, *row), about)
            entries[key] = total * math.prod(row[:-1])
        else:
            _check_divides(rows, {"local_device_count": devices}, about)
            shape, entries[key] = (devices, rows // devices, *row), total
        plans[name] = shards, rows, dtype, shape
    if len(set(entries.values())) > 1:
        counts = ", ".join(f"{key} has {rows:,}" for key, rows in entries.items())
        raise InputError(f"A memory's components must have the same rows, but {counts}.")
    # Keys that were saved with several in each row have fewer rows, so they are left out here.
    check_aligned([shards for shards, *_ in plans.values() if _rows(shards) in entries.values()])
    return {
        name: _load(shards, rows, dtype, wraps=name == "memory_identifiers").reshape(shape)
        for name, (shards, rows, dtype, shape) in plans.items()
    }


def _rows(shards: list[ArrayShard]) -> int:
    return sum(shard.padded_rows for shard in shards)


def _components(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yields each component's name, the config key of its file pattern, and its dtype."""
    model_dtype = dtype_name(config.get(f"{ENCODER}.dtype"))
    check_choice(f"{ENCODER}.dtype", model_dtype, NUMBERS)
    yield "memory_keys", "memory_key_pattern", model_dtype
    yield "memory_identifiers", "memory_id_pattern", "int32"
    yield "memory_entity_ids", "memory_entity_id_pattern", "int32"
    if config.get(f"{ENCODER}.separate_memory_values", False):
        yield "memory_values", "memory_value_pattern", model_dtype
    if config.get("same_entity_set_retrieval_weight", 0) > 0:
        yield "memory_text_entities", "memory_text_entities_pattern", "int32"


def _key_shape(config: Config, devices: int, found: tuple[int, ...], about: str) -> tuple[int, ...]:
    rows, width = config.count(f"{ENCODER}.rows"), config.count(f"{ENCODER}.memory_key_dim")
    if len(found) < 2 or found[-1] != width:
        raise OptionError(f"{about}, but {ENCODER}.memory_key_dim is {width:,}.")
    keys = math.prod(found[:-1])
    _check_divides(keys, {"local_device_count": devices, f"{ENCODER}.rows": rows}, about)
    return devices, rows, keys // (devices * rows), width


def _check_divides(count: int, factors: dict[str, int], about: str) -> None:
    if count % (product := math.prod(factors.values())) or not count:
        named = " x ".join(f"{name} ({value:,})" for name, value in factors.items())
        remedy = (
            f"Choose a memory_prop that leaves a multiple of {product:,}."
            if "(memory_prop" in about
            else f"Save them with shard_size_divisible={product}."
        )
        raise OptionError(f"{about}, which do not divide among {named}. {remedy}")


def _load(shards: list[ArrayShard], rows: int, dtype: str, *, wraps: bool) -> np.ndarray:
    """Loads the first `rows` rows as `dtype`. With `wraps`, values may overflow int32.

    It converts piece by piece, so that the array is never all in memory in its stored dtype.
    """
    array = np.zeros((rows, *shards[0].field.shape), numpy_dtype(dtype))
    for shard, start in zip(shards, splits_of([each.padded_rows for each in shards]), strict=False):
        if start >= rows:
            break
        for piece in read_shard(shard):
            wanted = piece[: rows - start]
            array[start : start + len(wanted)] = converted = wanted.astype(array.dtype, copy=False)
            if dtype == "int32" and not wraps and (changed := wanted[converted != wanted]).size:
                raise InputError(f"{shard.url} holds {changed[0]}, which is no int32 entity id.")
            if (start := start + len(wanted)) == rows:
                break
    return array
