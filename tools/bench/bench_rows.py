#!/usr/bin/env python3
"""Times shuffled batches of rows beside a plain tf.data pipeline, `datasets` and litdata.

The last two are timed by row_peers.py, which `--peers` runs with a Python that has them. The
datasets are kept in the corpus for the next run.
"""

import argparse
import json
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from measure import batches_per_second, report

import tfshards

BATCH, ROWS, EPOCHS, PEER_ROWS = 256, 200_000, 2, 20_000


def bert(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    return {
        "input_ids": rng.integers(30_522, size=(rows, 128)),
        "input_mask": rng.integers(2, size=(rows, 128)),
        "segment_ids": rng.integers(2, size=(rows, 128)),
        "masked_lm_positions": rng.integers(128, size=(rows, 20)),
        "masked_lm_ids": rng.integers(30_522, size=(rows, 20)),
        "next_sentence_labels": rng.integers(2, size=rows),
    }


def table(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """Like Criteo's: 13 measurements and 26 categories, of which some have many values."""
    floats = {f"I{n}": rng.random(rows, np.float32) for n in range(13)}
    return floats | {f"C{n}": rng.integers(10 ** (1 + n % 6), size=rows) for n in range(26)}


def pairs(rng: np.random.Generator, rows: int) -> dict[str, list[np.ndarray]]:
    def sentences() -> list[np.ndarray]:
        ends = np.cumsum(rng.integers(5, 60, size=rows))
        return np.split(rng.integers(32_000, size=ends[-1]), ends[:-1])

    return {"source": sentences(), "target": sentences()}


def write(columns: dict, path: Path) -> None:
    """Writes a dataset in the default storage, and its first rows as Parquet for the peers."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    ragged = {name: ("int64", [-1]) for name, each in columns.items() if isinstance(each, list)}
    tfshards.write(rows, path, schema=ragged or None)
    first = {name: pa.array(list(each[:PEER_ROWS])) for name, each in columns.items()}
    pq.write_table(pa.table(first), path.with_suffix(".parquet"))


def plain_pipeline(data: tfshards.Dataset, epochs: int) -> tf.data.Dataset:
    spec = {
        name: tf.io.RaggedFeature(field.dtype)
        if field.is_ragged
        else tf.io.FixedLenFeature(field.shape, field.dtype)
        for name, field in data.schema.items()
    }
    batches = tf.data.TFRecordDataset(data.files * epochs).shuffle(10_000).batch(BATCH, True)
    parsed = batches.map(lambda records: tf.io.parse_example(records, spec), tf.data.AUTOTUNE)
    return parsed.prefetch(tf.data.AUTOTUNE)


def rows_per_second(path: Path, rounds: int, epochs: int) -> dict[str, float]:
    plan = tfshards.Plan(path, global_batch_size=BATCH, seed=0)
    cases = {
        "plain tf.data": plain_pipeline(tfshards.open(path), epochs),
        "numpy": tfshards.numpy.train_batches(plan, epochs=epochs),
        "graph": tfshards.train_batches(plan, epochs=epochs),
    }
    return {name: rate * BATCH for name, rate in batches_per_second(cases, rounds).items()}


def first_batch_of_images(path: Path) -> None:
    rng = np.random.default_rng(0)
    rows = ({"image": rng.bytes(100_000), "label": n % 10} for n in range(2000))
    data = tfshards.open(path) if path.exists() else tfshards.write(rows, path)
    seconds = {"graph": [], "plain tf.data": []}
    spec = {"image": tf.io.FixedLenFeature([], tf.string)}
    plain = tf.data.TFRecordDataset(data.files).shuffle(1000).batch(32)
    builders = {
        "graph": lambda: tfshards.train_batches(tfshards.Plan(data, global_batch_size=32, seed=0)),
        "plain tf.data": lambda: plain.map(lambda records: tf.io.parse_example(records, spec)),
    }
    for name, build in [*builders.items()] * 3:
        start = time.process_time()
        next(iter(build()))
        seconds[name].append(time.process_time() - start)
    report("CPU seconds to the first batch of images", np.median(seconds["graph"]), most=1.1)
    report("  in a plain pipeline", np.median(seconds["plain tf.data"]))


def slow_collate(path: Path) -> None:
    plan, work = tfshards.Plan(path, global_batch_size=BATCH, seed=0), np.random.bytes(1 << 19)

    def collate(batch: dict, seed: np.ndarray) -> int:
        return len(zlib.compress(work))

    options = {"stop_step": 60, "collate": collate}
    cases = {n: tfshards.numpy.train_batches(plan, collate_threads=n, **options) for n in (1, 2)}
    rates = batches_per_second(cases, 1)
    report("a slow collate in numpy, on 2 threads over 1", rates[2] / rates[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder to write in")
    parser.add_argument("--peers", help="a Python that has datasets and litdata")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    rates = {}
    for kind in (bert, table, pairs):
        if not (path := args.corpus / kind.__name__).with_suffix(".parquet").exists():
            write(kind(np.random.default_rng(0), ROWS), path)
        rates[path.name] = rows_per_second(path, args.rounds, EPOCHS)
    if args.peers:
        files = [args.corpus / f"{name}.parquet" for name in rates]
        command = [args.peers, Path(__file__).with_name("row_peers.py"), str(BATCH), *files]
        for name, each in json.loads(subprocess.check_output(command).splitlines()[-1]).items():
            rates[name] |= each
    print("| Rows a second |", " | ".join(rates), "|\n|---|---|---|---|")
    for name in rates["bert"]:
        print(f"| {name} |", " | ".join(f"{each[name]:,.0f}" for each in rates.values()), "|")
    for kind, each in rates.items():
        for name, least in [("numpy", 1), ("graph", 0.9)]:
            report(f"{kind}, {name} over plain", each[name] / each["plain tf.data"], least=least)
    first_batch_of_images(args.corpus / "images")
    slow_collate(args.corpus / "pairs")


if __name__ == "__main__":
    main()
