#!/usr/bin/env python3
"""Times an epoch from a SeaweedFS server on loopback, behind a relay that adds 30 ms a request."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
from measure import report

import tfshards

sys.path.append(str(ROOT := Path(__file__).parents[2]))
from tests.support import s3

URL = "s3://data/tokens"
PROGRAM = f"""
import sys, time, tfshards
reader = tfshards.numpy if sys.argv[1] == "numpy" else tfshards
batches = reader.train_batches({URL!r}, global_batch_size=64, seq_len=2048, seed=0, epochs=1)
next(batches := iter(batches))
cpu, wall = time.process_time(), time.perf_counter()
millions = sum(1 for _ in batches) * 64 * 2048 / 1e6
print(millions / (time.process_time() - cpu), millions / (time.perf_counter() - wall))
"""


def epoch(server: s3.Server, checkout: Path, reader: str) -> list[float]:
    """Returns millions of tokens for each CPU second and each second, and the requests."""
    with s3.relay(server.port, 0.03) as (port, requests, _):
        output = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, reader],
            cwd=checkout,
            env=os.environ | s3.environment(port),
            stderr=subprocess.DEVNULL,
        )
    return [*map(float, output.split()), requests.total()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--beside", type=Path, help="A checkout of another version, to compare.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cases = {"graph": (ROOT, "graph"), "numpy": (ROOT, "numpy")}
    cases |= {"the other version": (args.beside, "graph")} if args.beside else {}
    with tempfile.TemporaryDirectory(dir=args.corpus) as scratch:
        (server := s3.Server(Path(scratch))).start()
        try:
            os.environ.update(s3.environment(server.port))
            s3.wait_for_bucket("s3://data")
            data = tfshards.tokenize(args.corpus / "big.txt", f"{scratch}/t", store_as="bytes")
            fsspec.filesystem("s3").put(data.path, URL, recursive=True)
            runs = [[epoch(server, *case) for case in cases.values()] for _ in range(args.rounds)]
        finally:
            server.kill()
    medians = [
        list(map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True)
    ]
    for name, (per_cpu, per_second, requests) in zip(cases, medians, strict=True):
        report(f"{name}: million tokens for each CPU second", per_cpu)
        report("  million tokens/s", per_second)
        report("  requests", requests)
    if args.beside:
        report("tokens for each CPU second, over the other", medians[0][0] / medians[2][0], least=3)
        report("requests, over the other", medians[0][2] / medians[2][2], most=0.5)


if __name__ == "__main__":
    main()
