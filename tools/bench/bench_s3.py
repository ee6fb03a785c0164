#!/usr/bin/env python3
"""Times epochs from SeaweedFS behind a relay that adds 30 ms, with and without the disk cache."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
from loguru import logger
from measure import report

import tfshards

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import s3

URL, DELAY = "s3://data/tokens", 0.03
CASES = ("no cache", "first epoch", "restart", "local disk")


def train(reader: str, path: str, cache: str, seed: int, epochs: int) -> tuple[float, float]:
    """Returns millions of tokens for each second and each CPU second, from the first request on."""
    logger.remove()
    os.environ["TFSHARDS_CACHE_DIR"] = cache
    module = tfshards.numpy if reader == "numpy" else tfshards
    sizes = {"global_batch_size": 64, "seq_len": 2048}
    batches = module.train_batches(path, **sizes, seed=seed, epochs=epochs)
    cpu, wall = time.process_time(), time.perf_counter()
    millions = sum(1 for _ in batches) * 64 * 2048 / 1e6
    return millions / (time.perf_counter() - wall), millions / (time.process_time() - cpu)


def one_process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare(reader: str, local: tfshards.Dataset, server: s3.Server, rounds: int) -> None:
    size = sum(path.stat().st_size for path in Path(local.path).iterdir())
    with s3.relay(server.port, DELAY) as (port, requests, sent):
        os.environ.update(s3.environment(port))

        def run(process: Executor, *arguments: object) -> list[float]:
            requests.clear()
            sent.clear()
            speeds = process.submit(train, reader, *arguments).result()
            return [*speeds, requests.total(), 100 * sent.total() / size]

        results = []
        with one_process() as first, one_process() as restarted:
            for _ in range(rounds):
                with tempfile.TemporaryDirectory(dir=Path(local.path).parent) as cache:
                    row = [run(first, URL, folder, 0, 1) for folder in ("", cache)]
                    row += [run(restarted, path, cache, 1, 3) for path in (URL, local.path)]
                results.append(row)
    medians = np.median(results, axis=0)
    print(f"| {reader} | M tokens/s | M tokens for each CPU second | Requests | Fetched, % |")
    print("|---|---|---|---|---|")
    for case, row in zip(CASES, medians, strict=True):
        print(f"| {case} | {row[0]:.0f} | {row[1]:.0f} | {row[2]:,.0f} | {row[3]:.2f} |")
    plain, filling, filled, disk = medians
    report("the first epoch's time, over that with no cache", plain[0] / filling[0], most=1.15)
    report("the speed after a restart, over a local disk's", filled[0] / disk[0], least=0.8)
    report("what three epochs then fetch, in % of the data", filled[3], most=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reader", choices=["graph", "numpy"], help="By default, both.")
    args = parser.parse_args()
    os.environ["TFSHARDS_RETRY_SECONDS"] = "0"  # After Ctrl-C, no reader may wait for the server.
    with tempfile.TemporaryDirectory(dir=args.corpus) as scratch:
        (server := s3.Server(Path(scratch))).start()
        try:
            os.environ.update(s3.environment(server.port))
            data = tfshards.tokenize(args.corpus / "big.txt", f"{scratch}/t", store_as="bytes")
            s3.wait_for_bucket("s3://data")
            fsspec.filesystem("s3").put(data.path, URL, recursive=True)
            for reader in [args.reader] if args.reader else ["graph", "numpy"]:
                compare(reader, data, server, args.rounds)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
