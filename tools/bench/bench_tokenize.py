#!/usr/bin/env python3
"""Times `tfshards tokenize` beside its baselines, on the corpus that make_corpus.py builds."""

import shutil
from pathlib import Path

from measure import BASELINES, TFSHARDS, Command, compare, report, run_part

BYTES, PLAIN = "--store_as=bytes", "--engine=tokenizers"


def tokenize(out: Path, *arguments: str | Path) -> Command:
    return [*TFSHARDS, "tokenize", f"--out_dir={out}", *arguments]


def repeated(text: Path, tenfold: Path) -> Path:
    with open(tenfold, "wb") as target:
        for _ in range(10):
            with open(text, "rb") as source:
                shutil.copyfileobj(source, target)
    return tenfold


def speed(corpus: Path, out: Path, rounds: int) -> None:
    big = corpus / "big.txt"
    results = compare({"original": [*BASELINES, "original", big, out]}, out, rounds=1)
    cases = {
        "tokenizer_alone": [*BASELINES, "tokenizer_alone", big],
        "list": tokenize(out, big),
        "bytes": tokenize(out, big, BYTES),
        "tokenizers, bytes": tokenize(out, big, BYTES, PLAIN),
        "prose.txt": tokenize(out, corpus / "prose.txt"),
        "prose.jsonl": tokenize(out, corpus / "prose.jsonl"),
        "prose.txt by line": tokenize(out, corpus / "prose.txt", r"--separator=\n"),
    }
    results |= compare(cases, out, rounds)
    wall = {name: result.wall for name, result in results.items()}
    report("list, times faster than original", wall["original"] / wall["list"], least=12)
    report("bytes, times faster than original", wall["original"] / wall["bytes"], least=18)
    over = wall["tokenizers, bytes"] / wall["tokenizer_alone"]
    report("tokenizers, bytes, over tokenizer_alone", over, most=1.15)
    report("prose.jsonl, over prose.txt", wall["prose.jsonl"] / wall["prose.txt"], most=1.4)
    ours = [
        result.peak_mb
        for name, result in results.items()
        if name not in ("original", "tokenizer_alone")
    ]
    report("peak MB of any process", max(ours), most=500)


def old(corpus: Path, out: Path, rounds: int) -> None:
    """Both engines and the original method, for when `tokenizers` 0.2x is installed."""
    text = corpus / "prose.txt"
    slow = {
        "original": [*BASELINES, "original", text, out],
        "tokenizers, list": tokenize(out, text, PLAIN),
    }
    original, plain = compare(slow, out, rounds=1).values()
    quick = {"list": tokenize(out, text), "bytes": tokenize(out, text, BYTES)}
    default, fast = compare(quick, out, rounds).values()
    report("tokenizers, list, times faster than original", original.wall / plain.wall)
    report("list, times faster than original", original.wall / default.wall)
    report("bytes, times faster than original", original.wall / fast.wall, least=18)


def scale(corpus: Path, out: Path, rounds: int) -> None:
    """Memory on ten times the input, and the work that only the driver can do."""
    big = corpus / "big.txt"
    tenfold = repeated(big, out.with_name("tenfold.txt"))
    cases = {
        "big.txt, tokenizers": tokenize(out, big, PLAIN),
        "ten times big.txt, tokenizers": tokenize(out, tenfold, PLAIN),
        "big.txt, bytes": tokenize(out, big, BYTES),
        "ten times big.txt, bytes": tokenize(out, tenfold, BYTES),
    }
    once, ten, fast_once, fast_ten = compare(cases, out, rounds).values()
    report("peak memory at ten times the input, over once", ten.anonymous_mb / once.anonymous_mb)
    report("the same with gigatoken", fast_ten.anonymous_mb / fast_once.anonymous_mb)
    report("driver's % of the CPU time, big.txt", 100 * once.driver_cpu / once.cpu)
    growth = (ten.driver_cpu - once.driver_cpu) / (ten.cpu - once.cpu)
    report("driver's % of the CPU time that further input adds", 100 * growth, most=100 / 64)


def files(corpus: Path, out: Path, rounds: int) -> None:
    """The work that only the driver can do, on 100,000 small files."""
    small = out.with_name("small")
    with open(corpus / "big.txt", encoding="utf-8") as text:
        for number in range(100_000):
            (small / f"{number // 1000:02}").mkdir(parents=True, exist_ok=True)
            (small / f"{number // 1000:02}/{number:05}.txt").write_text(text.read(5100), "utf-8")
    (result,) = compare({"100,000 files": tokenize(out, small)}, out, rounds).values()
    report("driver's % of the CPU time", 100 * result.driver_cpu / result.cpu, most=15)
    report("cores kept busy", result.cpu / result.wall)


if __name__ == "__main__":
    run_part(__doc__, speed, old, scale, files)
