#!/usr/bin/env python3
"""Times plans with many sources and many stages, on the corpus that make_corpus.py builds."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import batches_per_second, report, run_part

import tfshards

SIZES = {"global_batch_size": 512, "seq_len": 2048, "seed": 0}
HOST = {"stride": 8, "offset": 3}
MIXTURE_PROGRAM = f"""
import json, sys, time, tensorflow, tfshards
def now():
    status = dict(line.split(":") for line in open("/proc/self/status"))
    read = int(open("/proc/self/io").read().split()[1])
    peak, threads = int(status["VmHWM"].split()[0]) / 1e3, int(status["Threads"])
    return dict(cpu=time.process_time(), wall=time.time(), peak=peak, threads=threads, read=read)
paths, steps = [f"{{sys.argv[1]}}/{{n}}" for n in range(int(sys.argv[2]))], int(sys.argv[3])
imported = now()
batches = iter(tfshards.train_batches(tfshards.Plan(paths, **{SIZES}), **{HOST}))
next(batches)
marks = [imported, now()]
for step in range(1, steps + 1):
    next(batches)
    if step % 100 == 0:
        marks.append(now())
print(json.dumps(marks))
"""


def tokenized(corpus: Path, out: Path) -> tfshards.Dataset:
    return tfshards.tokenize(corpus / "big.txt", out / "data", store_as="bytes")


def linked(data: tfshards.Dataset, count: int) -> list[Path]:
    """Makes datasets whose files are links to those of one."""
    folders = [Path(data.path).with_name(str(number)) for number in range(count)]
    for folder in folders:
        folder.mkdir()
        for file in Path(data.path).iterdir():
            os.link(file, folder / file.name)
    return folders


def mixtures(corpus: Path, out: Path, rounds: int) -> None:
    linked(data := tokenized(corpus, out), 1024)

    def run(sources: int, steps: int) -> list[dict[str, float]]:
        command = [sys.executable, "-c", MIXTURE_PROGRAM, out, str(sources), str(steps)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    runs = [{sources: run(sources, 0) for sources in (3, 300, 1024)} for _ in range(rounds)]
    seconds = {}
    for sources in runs[0]:
        marks = [each[sources] for each in runs]
        seconds[sources] = statistics.median(first["cpu"] - start["cpu"] for start, first in marks)
        report(f"{sources} sources: CPU seconds from the imports to a batch", seconds[sources])
        report("  peak MB by then", max(first["peak"] for _, first in marks))
    report("300 sources, over 3", seconds[300] / seconds[3], most=5)
    token_bytes, threads = tfshards.inspect(data)["size"] / data.num_tokens, {}
    for sources in runs[0]:
        marks = run(sources, 15_000)
        middle, last, tokens = marks[-101], marks[-1], 10_000 * 64 * 2048
        threads[sources] = max(each["threads"] for each in marks)
        most_mb, most_read = (2000, 1.3) if sources <= 300 else (None, None)
        report(f"{sources} sources, 15,000 steps: peak MB", last["peak"], most=most_mb)
        report("  threads", threads[sources], most=threads[3])
        report("  million tokens/s", tokens / (last["wall"] - middle["wall"]) / 1e6)
        share = (last["read"] - middle["read"]) / (tokens * token_bytes)
        report("  bytes read, over the host's share", share, most=most_read)


def stages(corpus: Path, out: Path, rounds: int) -> None:
    paths, start = linked(tokenized(corpus, out), 3), time.perf_counter()
    plan = tfshards.Plan(paths, **SIZES)
    for number in range(1, 1000):
        weights = dict(zip(paths, [1, 1 + number % 7, number / 100], strict=True))
        plan = plan.change(1000 * number, source=weights, global_batch_size=512 + number % 3 * 256)
    report("seconds to build a plan of 1,000 stages", time.perf_counter() - start)

    def to_first_batch(step: int) -> float:
        start = time.perf_counter()
        next(iter(tfshards.train_batches(plan, start_step=step, **HOST)))
        return time.perf_counter() - start

    times = [[to_first_batch(step) for step in (0, 987_654)] for _ in range(rounds + 2)]
    early, late = map(statistics.median, zip(*times, strict=True))
    report("seconds to its first batch", early)
    report("at step 987,654, over at step 0", late / early)


def shuffles(corpus: Path, out: Path, rounds: int) -> None:
    data = tokenized(corpus, out)
    for size in (64, 512):
        cases = {
            shuffle: tfshards.train_batches(
                tfshards.Plan(data, **SIZES | {"global_batch_size": size}, shuffle=shuffle),
                epochs=3 if shuffle != "full" else 1,
            )
            for shuffle in ("coarse", "fine", "full")
        }
        rates = batches_per_second(cases, rounds)
        for shuffle, rate in rates.items():
            report(f"{size} x 2,048, {shuffle}: million tokens/s", rate * size * 2048 / 1e6)
        report("fine, over coarse", rates["fine"] / rates["coarse"], least=0.7)


if __name__ == "__main__":
    run_part(__doc__, mixtures, stages, shuffles)
