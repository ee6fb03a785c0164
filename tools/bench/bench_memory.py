#!/usr/bin/env python3
"""Measures memory tables beside graph constants and npy files, on generated data."""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from measure import report

from tfshards import memory

ROWS, WIDTH, SHARDS = 5_000_000, 128, 8
PASSAGES, LENGTH = 32, 128
PEAK_PROGRAM = """
import sys, numpy as np, tensorflow as tf
from tfshards import memory
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
list(tf.data.Dataset.range(2).map(lambda x: x + 1))
before = peak()
if sys.argv[1] == "constant":
    values = tf.constant(memory.load_sharded_array(sys.argv[2], 1, 0))
    lookup = lambda rows: tf.gather(values, rows)
else:
    lookup = memory.MemoryTable.load(*sys.argv[2:]).lookup
list(tf.data.Dataset.range(10_000).batch(100).map(lookup))
print(peak() - before)
"""


def seconds(cases: dict[str, Callable[[], object]], rounds: int) -> list[float]:
    """Medians, taken in turns after one round to warm the caches."""
    times = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            start = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - start)
    medians = [statistics.median(each[1:]) for each in times.values()]
    for name, median in zip(cases, medians, strict=True):
        report(f"{name}, seconds", median)
    return medians


def drain(iterator, count: int) -> None:
    for _ in range(count):
        next(iterator)


def passages(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A mention of two tokens starts at about every sixth, and half of them are linked."""
    starts = (rng.random((PASSAGES, LENGTH)) < 0.35) & (np.arange(LENGTH) % 2 == 0)
    linked = starts & (rng.random(starts.shape) < 0.5)
    batch = {
        "text_ids": rng.integers(30_000, size=starts.shape),
        "text_mask": np.ones_like(starts),
        "dense_span_starts": starts,
        "dense_span_ends": np.roll(starts, 1, 1),
        "dense_mention_mask": linked | np.roll(linked, 1, 1),
        "dense_mention_ids": linked | np.roll(linked, 1, 1),
    }
    return {name: values.astype(np.int64) for name, values in batch.items()}


def loading(folder: Path, rounds: int) -> None:
    cases = {
        "np.load and np.concatenate": lambda: np.concatenate(
            [np.load(path) for path in sorted(folder.glob("npy-*"))]
        ),
        "load_sharded_array": lambda: memory.load_sharded_array(folder / "values", 1, 0),
    }
    plain, ours = seconds(cases, rounds)
    report("loading, over numpy's time", ours / plain, most=1)
    for name, target in [("constant", None), ("table", 1.3)]:
        command = [sys.executable, "-c", PEAK_PROGRAM, name, folder / "values", folder / "hashes"]
        peak = int(subprocess.run(command, capture_output=True, check=True).stdout)
        report(f"peak memory of a {name}, over its size", peak / (ROWS * WIDTH * 4), most=target)


def lookups(folder: Path, hashes: np.ndarray, rng: np.random.Generator, rounds: int) -> None:
    table = memory.MemoryTable.load(folder / "values", folder / "hashes", folder / "entities")
    values = tf.constant(memory.load_sharded_array(folder / "values", 1, 0))
    order, in_order = tf.constant(np.argsort(hashes)), tf.constant(np.sort(hashes))

    def search(queries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        places = tf.searchsorted(in_order, queries)
        return tf.gather(values, tf.gather(order, places)), tf.gather(in_order, places) == queries

    queries = tf.data.Dataset.from_tensor_slices(rng.choice(hashes, (2000, 1024))).repeat()
    cases = {
        f"2,000 x 1,024 hashes, {name}": functools.partial(drain, iter(queries.map(lookup)), 2000)
        for name, lookup in [("searchsorted", search), ("MemoryTable", table.lookup)]
    }
    plain, ours = seconds(cases, rounds)
    report("lookups, times faster than searchsorted", plain / ours, least=1)

    retrieve = memory.retrieval_collater(table, max_retrieval_indices=256)
    options = {"max_mentions": 32, "max_mention_targets": 16, "max_mlm_targets": 32}
    options |= {"mask_rate": 0.1, "mention_mask_rate": 0.2, "vocab_size": 30_000}
    steps = tf.data.Dataset.from_tensors(passages(rng)).repeat().enumerate()
    cases = {}
    for name, length in [("plain", None), ("with entity markers", 192)]:
        first = memory.mention_collater(**options, max_length_with_entity_tokens=length)
        batches = steps.map(lambda n, batch, first=first: retrieve(first(batch, n), n), 4)
        cases[f"1,000 batches, {name}"] = functools.partial(drain, iter(batches), 1000)
    for name, each in zip(cases, seconds(cases, rounds), strict=True):
        report(f"batches/s of {PASSAGES} x {LENGTH}, {name.partition(', ')[2]}", 1000 / each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="A folder with 6 GB free.")
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        folder, hashes = Path(name), rng.integers(2**63, size=ROWS)
        values = rng.random((ROWS, WIDTH), np.float32)
        memory.save_sharded_array(values, folder / "npy", SHARDS, 1, 0, 1, format="npy")
        for prefix, array in [("values", values), ("hashes", hashes), ("entities", hashes % 999)]:
            memory.save_sharded_array(array, folder / prefix, SHARDS, 1, 0, 1)
        del values
        loading(folder, args.rounds)
        lookups(folder, hashes, rng, args.rounds)


if __name__ == "__main__":
    main()
