#!/usr/bin/env python3
"""Times fetching rows, documents and origins by their numbers, and searching a datastore."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import fsspec
import numpy as np
from measure import report, run, run_part

import tfshards

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import s3

TAKEN, DELAY = 8192, 0.03
KEYS, WIDTH, QUERIES = 1_000_000, 128, 1024
STORE_PROGRAM = f"""
import sys, time, numpy as np, tfshards
data, rng = tfshards.open("s3://data/" + sys.argv[1]), np.random.default_rng(0)
start = time.perf_counter()
if sys.argv[1] == "rows":
    data.take(rng.integers(len(data), size={TAKEN}))
else:
    data.documents(numbers := rng.integers(data.num_documents, size=100)), data.origins(numbers)
print(time.perf_counter() - start)
"""
BUILD_PROGRAM = "import sys; from tfshards import memory; memory.build_knn(*sys.argv[1:])"


def seconds(rounds: int, *cases: Callable[[], object]) -> list[float]:
    """Medians, taken in turns after one round to warm the caches."""
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(rounds + 1):
        for case, own in zip(cases, times, strict=True):
            start = time.perf_counter()
            case()
            own.append(time.perf_counter() - start)
    return [statistics.median(each[1:]) for each in times]


def rows(corpus: Path, out: Path, rounds: int) -> None:
    import bench_rows  # It imports TensorFlow.

    for kind in (bench_rows.bert, bench_rows.table, bench_rows.pairs):
        rng, path = np.random.default_rng(0), out.with_name(kind.__name__)
        bench_rows.write(kind(rng, bench_rows.ROWS), path)
        data, numbers = tfshards.open(path), rng.integers(bench_rows.ROWS, size=TAKEN)
        loop, take = seconds(
            rounds,
            lambda data=data, numbers=numbers: [data[number] for number in numbers],
            lambda data=data, numbers=numbers: data.take(numbers),
        )
        report(f"{path.name}: milliseconds for take", take * 1000)
        report("  times as fast as a loop", loop / take, least=10)


def store(corpus: Path, out: Path, rounds: int) -> None:
    """The store is SeaweedFS on loopback, behind a relay that delays each request."""
    rng = np.random.default_rng(0)
    tokens = tfshards.tokenize(corpus / "big.txt", out, separator="\n\n", store_as="bytes")
    np.save(array := out.with_name("x.npy"), rng.random((200_000, WIDTH), np.float32))
    table = tfshards.import_memmap({"x": array}, out.with_name("rows"))
    print(f"{tokens.num_documents:,} documents in {len(tokens.files)} shards")
    (folder := out.with_name("server")).mkdir()
    (server := s3.Server(folder)).start()
    try:
        os.environ.update(s3.environment(server.port))
        s3.wait_for_bucket("s3://data")
        for name, data, most in [("tokens", tokens, 250), ("rows", table, None)]:
            fsspec.filesystem("s3").put(data.path, f"s3://data/{name}", recursive=True)
            with s3.relay(server.port, DELAY) as (port, requests, _):
                command = [sys.executable, "-c", STORE_PROGRAM, name]
                options = {"env": os.environ | s3.environment(port)}
                times = [float(subprocess.check_output(command, **options)) for _ in range(rounds)]
            report(f"{name}: requests, with opening it", requests.total() / rounds, most=most)
            report("  seconds", statistics.median(times))
    finally:
        server.kill()


def knn(corpus: Path, out: Path, rounds: int) -> None:
    """The keys lie around 10,000 points, as a model's states lie around their next tokens."""
    import faiss

    rng, prefix = np.random.default_rng(0), out.with_name("dstore")
    centres = rng.standard_normal((10_000, WIDTH), np.float32)
    tokens = rng.integers(len(centres), size=KEYS + QUERIES)
    points = centres[tokens] + rng.standard_normal((len(tokens), WIDTH), np.float32) / 2
    keys, queries = np.split(points, [KEYS])
    keys.tofile(f"{prefix}_keys.npy")
    tokens[:KEYS].tofile(f"{prefix}_vals.npy")
    data = tfshards.import_datastore(prefix, out.with_name("store"), preset="fp32")
    built = run([sys.executable, "-c", BUILD_PROGRAM, data.path, out])
    report("seconds to build", built.wall)
    report("  peak MB", built.anonymous_mb)
    report("  MB of the index", (out / "index.faiss").stat().st_size / 1e6)
    ours, index = tfshards.memory.load_knn(out), faiss.read_index(f"{out}/index.faiss")
    vals = np.memmap(f"{prefix}_vals.npy", np.int64, "r", shape=(KEYS, 1))
    for count, k, repeats in [(QUERIES, 1024, 1), (QUERIES, 8, 1), (1, 1024, 100)]:
        batches = [queries[n : n + count] for n in range(repeats)]
        plain, own = seconds(
            rounds,
            lambda some=batches, k=k: [vals[index.search(each, k)[1]] for each in some],
            lambda some=batches, k=k: [ours.search(each, k, ["vals"]) for each in some],
        )
        report(f"{count:,} x {k:,} neighbours: milliseconds", own * 1000 / repeats)
        report("  over FAISS with a memmap", own / plain, most=1.5)
    exact, found = faiss.knn(queries[:100], keys, 8)[1], ours.search(queries[:100], 8)["numbers"]
    report(
        f"share of the 8 nearest that {ours.factory} finds",
        (exact[..., None] == found[:, None]).any(2).mean(),
    )


if __name__ == "__main__":
    run_part(__doc__, rows, store, knn)
