#!/usr/bin/env python3
"""Times the importers beside what people do today, on generated data."""

import argparse
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measure import BASELINES, TFSHARDS, compare, report

FILE_ROWS, KEY_ROWS, DIMENSION = 50_000, 500_000, 1024
COPY_PROGRAM = """
import os, sys, numpy as np
os.mkdir(sys.argv[2])
for part, dtype in [("keys", np.float32), ("vals", np.int64)]:
    source = np.memmap(f"{sys.argv[1]}_{part}.npy", dtype, "r")
    target = np.memmap(f"{sys.argv[2]}/{part}", dtype, "w+", shape=source.shape)
    target[:] = source
    target.flush()
"""


def write_bert(path: Path, rng: np.random.Generator) -> None:
    """NVIDIA's layout."""
    mask = np.arange(128) < rng.integers(64, 129, (FILE_ROWS, 1))
    columns = {
        "input_ids": (rng.integers(30_522, size=mask.shape) * mask).astype("i4"),
        "input_mask": mask.astype("i1"),
        "segment_ids": (mask & (np.arange(128) > rng.integers(64, size=(FILE_ROWS, 1)))).astype(
            "i1"
        ),
        "masked_lm_positions": np.sort(rng.integers(1, 64, (FILE_ROWS, 20))).astype("i4"),
        "masked_lm_ids": rng.integers(30_522, size=(FILE_ROWS, 20)).astype("i4"),
        "next_sentence_labels": rng.integers(2, size=FILE_ROWS).astype("i1"),
    }
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, compression="gzip")


def hdf5(folder: Path, rounds: int) -> None:
    rng, out = np.random.default_rng(0), folder / "out"
    for name in ("once", "ten"):
        (folder / name).mkdir()
    for number in range(8):
        write_bert(folder / f"once/{number}.hdf5", rng)
        for copy in range(10):
            (folder / f"ten/{copy}{number}.hdf5").hardlink_to(folder / f"once/{number}.hdf5")
    command = [*TFSHARDS, "import-hdf5", "--seed=0", f"--out_dir={out}"]
    cases = {
        "hdf5_loop": [*BASELINES, "hdf5_loop", folder / "once", out],
        "400,000 rows": [*command, folder / "once"],
        "4,000,000 rows": [*command, folder / "ten"],
    }
    loop, once, ten = compare(cases, out, rounds).values()
    report("import-hdf5, times faster than hdf5_loop", loop.wall / once.wall, least=5)
    report("time at ten times the rows, over once", ten.wall / once.wall)
    report("memory at ten times the rows, over once", ten.anonymous_mb / once.anonymous_mb)
    report("peak anonymous MB", ten.anonymous_mb, most=1000)


def datastore(folder: Path, rounds: int) -> None:
    rng, out = np.random.default_rng(0), folder / "out"
    with open(folder / "big_keys.npy", "wb") as big, open(folder / "small_keys.npy", "wb") as small:
        for number in range(100):
            keys = rng.random((KEY_ROWS // 100, DIMENSION), np.float32)
            for file in (big, small) if number < 10 else (big,):
                file.write(keys.data)
    for name, rows in [("big", KEY_ROWS), ("small", KEY_ROWS // 10)]:
        rng.integers(50_000, size=rows).tofile(folder / f"{name}_vals.npy")
    command = [*TFSHARDS, "import-datastore", "--preset=fp32", f"--out_dir={out}"]
    cases = {
        "memmap copy": [sys.executable, "-c", COPY_PROGRAM, folder / "big", out],
        "2 GB": [*command, folder / "big"],
        "0.2 GB": [*command, folder / "small"],
        "2 GB, shuffled": [*command, folder / "big", "--seed=0"],
    }
    copy, big, small, shuffled = compare(cases, out, rounds).values()
    report("import-datastore, over the copy", big.wall / copy.wall, most=2)
    report("time at ten times the rows, over once", big.wall / small.wall)
    report("memory at ten times the rows, over once", big.anonymous_mb / small.anonymous_mb)
    report("peak anonymous MB", max(big.anonymous_mb, shuffled.anonymous_mb), most=1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="A folder with 10 GB free.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for part in (hdf5, datastore):
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            part(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
