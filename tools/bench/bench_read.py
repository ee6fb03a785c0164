#!/usr/bin/env python3
"""Times `train_batches` beside the usual pipelines, on the corpus that make_corpus.py builds."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baselines
import numpy as np
from measure import batches_per_second, report

import tfshards
from tfshards._format.manifest import load_manifest

BATCH, SEQ_LEN = 64, 2048
EPOCHS = 3
MEMORY_PROGRAM = """
import sys, tensorflow as tf, tfshards
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3
list(tf.data.Dataset.range(2).map(lambda x: x + 1))
before = peak()
for _ in tfshards.train_batches(sys.argv[1], global_batch_size=512, seq_len=8192, seed=0,
                                segments=sys.argv[2] == "True").take(200): pass
print(peak() - before)
"""


def tokens(folder: Path, rounds: int) -> None:
    options = {"global_batch_size": BATCH, "seq_len": SEQ_LEN, "seed": 0, "epochs": EPOCHS}
    files = tfshards.open(folder / "windows").files[:-1]  # The last ends in a short record.
    tfshards.open(folder / "bytes").tokens().astype(np.uint16).tofile(flat := folder / "flat.bin")
    graph, numpy = tfshards.train_batches, tfshards.numpy.train_batches
    cases = {
        "tutorial_reader": baselines.tutorial_reader(files, SEQ_LEN, BATCH),
        "tuned_reader": baselines.tuned_reader(files * EPOCHS, SEQ_LEN, BATCH),
        "graph, list": graph(folder / "list", **options),
        "graph, bytes": graph(folder / "bytes", **options),
        "graph, bytes, one epoch": graph(folder / "bytes", **options | {"epochs": 1}),
        "graph, bytes, segments": graph(folder / "bytes", segments=True, **options),
        "nanoGPT's way": baselines.MemmapReader(flat, SEQ_LEN, BATCH),
        "lean memmap": baselines.MemmapReader(flat, SEQ_LEN, BATCH, lean=True),
        "litdata": baselines.litdata_reader(flat, folder / "litdata", SEQ_LEN, BATCH),
        "numpy, list": numpy(folder / "list", **options),
        "numpy, bytes": numpy(folder / "bytes", **options),
        "numpy, bytes, segments": numpy(folder / "bytes", segments=True, **options),
    }
    rates = batches_per_second(cases, rounds)
    for name, rate in rates.items():
        report(f"{name}, million tokens/s", rate * BATCH * SEQ_LEN / 1e6)
    for ours, other, least in [
        ("graph, list", "tutorial_reader", 2.5),
        ("graph, bytes", "tuned_reader", 1.5),
        ("graph, bytes, one epoch", "tuned_reader", 1.5),
        ("graph, bytes, segments", "graph, bytes", 0.7),
        ("numpy, bytes, segments", "numpy, bytes", 0.6),
        ("numpy, list", "tutorial_reader", 1),
        ("numpy, bytes", "nanoGPT's way", 2),
        ("numpy, bytes", "lean memmap", None),
        ("numpy, bytes", "litdata", 1.5),
    ]:
        report(f"{ours}, over {other}", rates[ours] / rates[other], least=least)


def processes(folder: Path, rounds: int) -> None:
    plan = f"tfshards.Plan(sys.argv[1], global_batch_size={BATCH}, seq_len={SEQ_LEN}, seed=0)"
    cases = {
        module: [
            sys.executable,
            "-c",
            f"import sys, tfshards; next(iter({module}.train_batches({plan})))\n"
            "print(open('/proc/self/status').read())",
            folder / "bytes",
        ]
        for module in ("tfshards", "tfshards.numpy")
    }

    def run(command: list[str]) -> tuple[float, float]:
        start = time.perf_counter()
        status = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        return time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) / 1e3

    graph, numpy = np.median([list(map(run, cases.values())) for _ in range(rounds)], axis=0)
    for number, name in enumerate(["seconds", "peak MB"]):
        report(f"a process that takes one batch from the graph, {name}", graph[number])
        report("  from numpy", numpy[number])
        report("  ratio", numpy[number] / graph[number], most=0.25)


def first_batch_seconds(path: Path, start_step: int) -> tuple[float, float]:
    """The time to build the reader, and to its first batch."""
    start = time.perf_counter()
    batches = tfshards.train_batches(
        path, global_batch_size=BATCH, seq_len=SEQ_LEN, seed=0, start_step=start_step
    )
    built = time.perf_counter()
    next(iter(batches))
    return built - start, time.perf_counter() - start


def starting(folder: Path, rounds: int) -> None:
    times = [
        [first_batch_seconds(folder / "list", step)[1] for step in (0, 10**6)]
        for _ in range(rounds + 2)
    ]
    early, late = np.median(times, axis=0)
    report("seconds to the first batch", early)
    report("at step 1,000,000, over at step 0", late / early, most=1.5)
    # Every shard and index of this dataset is a link to a real one.
    manifest, huge = load_manifest(str(folder / "list")), folder / "trillion"
    huge.mkdir()
    shards = []
    for number in range(-(-(10**12) // manifest.shards[0].tokens)):
        real = manifest.shards[number % (len(manifest.shards) - 1)]
        shards.append(
            dataclasses.replace(
                real, name=f"tokens-{number:05}.tfrecord", index=f"index-{number:05}.bin"
            )
        )
        os.link(folder / "list" / real.name, huge / shards[-1].name)
        os.link(folder / "list" / real.index, huge / shards[-1].index)
    (huge / "manifest.json").write_text(
        json.dumps(dataclasses.replace(manifest, shards=shards, files={}).sealed().to_json())
    )
    built, first = first_batch_seconds(huge, 10**6)
    report(f"seconds to build a reader of a trillion tokens in {len(shards):,} shards", built)
    report("and to its first batch", first)


def footprint(folder: Path, rounds: int) -> None:
    for store_as, segments in [("list", False), ("bytes", False), ("list", True)]:
        command = [sys.executable, "-c", MEMORY_PROGRAM, folder / store_as, str(segments)]
        megabytes = float(subprocess.run(command, capture_output=True, check=True).stdout)
        report(
            f"MB above TensorFlow at 512 x 8,192, {store_as}, segments={segments}",
            megabytes,
            most=1000,
        )
    for store_as in ("list", "bytes"):
        options = {"global_batch_size": BATCH, "seq_len": SEQ_LEN, "seed": 0, "epochs": 1}
        batches = tfshards.train_batches(folder / store_as, stride=8, offset=3, **options)
        next(iter(batches))
        before = int(Path("/proc/self/io").read_text().split()[1])
        sum(1 for _ in batches)
        read = int(Path("/proc/self/io").read_text().split()[1]) - before
        share = tfshards.inspect(folder / store_as)["size"] / 8
        report(f"bytes read by one host of 8, over its share, {store_as}", read / share, most=1.3)


def main() -> None:
    parts = {part.__name__: part for part in (tokens, processes, starting, footprint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    layouts = {
        "list": {},
        "bytes": {"store_as": "bytes"},
        "windows": {"record_tokens": SEQ_LEN + 1, "shard_tokens": (SEQ_LEN + 1) * 8192},
    }
    with tempfile.TemporaryDirectory(dir=args.corpus) as scratch:
        for name, options in layouts.items():
            tfshards.tokenize(args.corpus / "big.txt", Path(scratch, name), **options)
        for name in args.parts:
            parts[name](Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
