#!/usr/bin/env python3
"""Times origins, `trace` and exclusions."""

import random
import statistics
import time
from pathlib import Path

from measure import TFSHARDS, batches_per_second, compare, report, run, run_part

import tfshards


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def lookups(corpus: Path, out: Path, rounds: int) -> None:
    """The documents are lines of one word."""
    opened = []
    for millions in (1, 10, 100):
        with (path := out.with_name("lines.txt")).open("w") as file:
            file.writelines("one\ntwo\n" * 500_000 for _ in range(millions))
        folder = out.with_name(f"{millions}M")
        result = run([*TFSHARDS, "tokenize", path, "--separator=\\n", f"--out_dir={folder}"])
        print(f"{millions}M documents: {result.wall:.1f} s, {result.peak_mb:.0f} MB")
        opened.append(tfshards.open(folder))
        for file in folder.glob("origins-*"):  # Otherwise only the small one is soon in the cache.
            file.read_bytes()
    seconds: list[list[float]] = [[] for _ in opened]
    for _ in range(1000 * rounds):
        for data, own in zip(opened, seconds, strict=True):
            number, start = random.randrange(data.num_documents), time.perf_counter()
            row = data.origin(number)["row"]
            own.append(time.perf_counter() - start)
            assert row == number + 1
    medians = list(map(statistics.median, seconds))
    report("microseconds for a lookup among 1M", medians[0] * 1e6)
    report("a lookup among 100M, over that", medians[-1] / medians[0], most=1.2)


def tracing(corpus: Path, out: Path, rounds: int) -> None:
    """Each line of `big.txt` is a document, so a row has far more of them than usual."""
    sizes = {"global_batch_size": 512, "seq_len": 2048, "seed": 0}
    prose = tfshards.tokenize(corpus / "prose.jsonl", out.with_name("prose"))
    lines = tfshards.tokenize(corpus / "big.txt", out.with_name("lines"), separator="\n")
    plain, start = tfshards.Plan([prose, lines], **sizes), time.perf_counter()
    excluding = plain.exclude(0, lines, random.sample(range(lines.num_documents), 10**6))
    report("seconds to exclude a million documents", time.perf_counter() - start)
    excluding.change(10, source=prose).save(path := out.with_name("plan.json"))
    report("MB of that plan", path.stat().st_size / 1e6)
    flags = {
        "step 41,200": ["--step=41200"],
        "step 1,000,000,000": ["--step=1000000000"],
        "a page": ["--step=41200", f"--html={out}/page.html"],
        "a document": ["--document=1234", f"--dataset={prose.path}", "--step=41200"],
        "step 0, with short documents": ["--step=0"],
    }
    cases = {name: [*TFSHARDS, "trace", path, *own] for name, own in flags.items()}
    results = compare(cases, out, rounds)
    report("seconds of the slowest trace", max(each.wall for each in results.values()), most=2)
    for library in (tfshards.numpy, tfshards):
        readers = {
            name: library.train_batches(plan, stride=8, offset=0, stop_step=600)
            for name, plan in [("plain", plain), ("excluding", excluding)]
        }
        rates = batches_per_second(readers, rounds)
        report(f"{library.__name__}, speed with them", rates["excluding"] / rates["plain"])


if __name__ == "__main__":
    run_part(__doc__, lookups, tracing)
