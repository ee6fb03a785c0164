#!/usr/bin/env python3
"""Times conditions, training from selections, and copying them.

The datasets take minutes to write, so they stay in the corpus's folder.
"""

import itertools
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from measure import TFSHARDS, batches_per_second, compare, report, run, run_part

import tfshards

CONDITION = "lang = 'en' AND score > 0.25 AND url LIKE '%.org/%'"  # It takes a random half.
EOS = 50256
SIZES = {"global_batch_size": 256, "seq_len": 2048, "seed": 0}
FIRST_BATCH = """
import os, sys, time, tfshards
train_batches = (tfshards.numpy if sys.argv[1] == "numpy" else tfshards).train_batches
start = time.perf_counter()
next(iter(train_batches(tfshards.Plan(sys.argv[2], **{sizes}))))
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


def _lines(corpus: Path) -> Iterator[str]:
    lines = [line for line in (corpus / "prose.txt").read_text().splitlines() if len(line) > 40]
    return itertools.cycle(lines)


def crawl(corpus: Path, millions: int) -> Path:
    """Returns a dataset whose documents are lines of prose, with three kept fields."""
    if not (folder := corpus / f"crawl-{millions}M").exists():
        rng, lines = random.Random(0), itertools.islice(_lines(corpus), millions * 10**6)
        with (path := corpus / "crawl.jsonl").open("w") as file:
            for number, text in enumerate(lines):
                lang, url = rng.choice(["en", "en", "de"]), f"https://example.org/{number}"
                record = {"text": text, "lang": lang, "score": round(rng.random(), 4), "url": url}
                file.write(json.dumps(record) + "\n")
        tfshards.tokenize(path, folder, keep=["lang", "score", "url"])
        path.unlink()
    return folder


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def conditions(corpus: Path, out: Path, rounds: int) -> None:
    small, large = crawl(corpus, 1), crawl(corpus, 10)
    flags = [f"--where={CONDITION}", f"--out_dir={out}"]
    cases = {
        "1M documents": [*TFSHARDS, "select", small, *flags],
        "10M documents": [*TFSHARDS, "select", large, *flags],
        "a split of 10M": [*TFSHARDS, "split", large, "--shares=a:98,b:2", flags[1]],
    }
    few, many, _ = compare(cases, out, rounds).values()
    report("million documents a second", 10 / many.wall, least=1)
    report("peak MB", many.peak_mb, most=500)
    report("time of ten times the documents", many.wall / few.wall, most=12)
    run([*TFSHARDS, "select", large, flags[0], "--out_dir", half := out.with_name("half")])
    report("saved bytes for each document", _size(half) / 10**7, most=2)


def starting(corpus: Path, out: Path, rounds: int) -> None:
    """Times from opening the data to the first batch, in a new process, without the imports."""
    tfshards.select(large := crawl(corpus, 10), out, where=CONDITION)
    script = [sys.executable, "-c", FIRST_BATCH.format(sizes=SIZES)]
    for reader in ("numpy", "tf.data"):
        commands: Any = [[*script, reader, each] for each in (large, out)] * rounds
        seconds = [
            float(subprocess.run(e, capture_output=True, check=True).stdout) for e in commands
        ]
        whole, half = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
        report(f"{reader}, seconds to the first batch", whole)
        report(f"{reader}, seconds more with the half", half - whole, most=1)


def training(corpus: Path, out: Path, rounds: int) -> None:
    """The ids are those of the prose, repeated to a billion, so that no run passes an epoch."""
    ids, rng = tfshards.tokenize(corpus / "prose.txt", out).tokens(), np.random.default_rng(0)
    ids, path = np.resize(ids.astype(np.uint16), 10**9), out.with_name("ids.bin")
    for length in (1000, 100):  # The shorter documents keep the ends of the longer ones.
        ids[rng.integers(len(ids), size=len(ids) // length)] = EOS
        ids.tofile(path)
        for store_as in ("list", "bytes"):
            options: Any = {"dtype": "uint16", "eos_id": EOS, "store_as": store_as}
            data = tfshards.import_tokens(path, out, overwrite=True, **options)
            print(f"{store_as}, with {data.num_tokens // data.num_documents} tokens in a document")
            draws, plans = rng.random(data.num_documents), [tfshards.Plan(data, **SIZES)]
            for share in (0.5, 0.1):
                selection = data.select(numbers=np.flatnonzero(draws < share))
                plans.append(tfshards.Plan(selection, **SIZES))
            for library in (tfshards.numpy, tfshards):
                readers = {str(id(e)): library.train_batches(e, stop_step=190) for e in plans}
                whole, half, tenth = batches_per_second(readers, rounds).values()
                report(f"  {library.__name__}, speed of a half", half / whole, least=0.4)
                report(f"  {library.__name__}, speed of a tenth", tenth / whole)


def copying(corpus: Path, out: Path, rounds: int) -> None:
    pages = tfshards.tokenize(corpus / "prose.jsonl", out.with_name("pages"))
    for name, data in [("lines", tfshards.open(crawl(corpus, 1))), ("pages", pages)]:
        data.sample(0.5).save(half := out.with_name(f"half of the {name}"))
        tfshards.export(half, text := out.with_name(f"text of the {name}"), to="jsonl")
        keep = ["--keep=lang,score,url"] if name == "lines" else []
        cases = {
            f"copying {name}": [*TFSHARDS, "reshard", half, f"--out_dir={out}"],
            f"tokenizing {name}": [*TFSHARDS, "tokenize", text, *keep, f"--out_dir={out}"],
        }
        copy, again = compare(cases, out, rounds).values()
        report(f"time of copying the {name}, over tokenizing", copy.wall / again.wall, most=1)


if __name__ == "__main__":
    run_part(__doc__, conditions, starting, training, copying)
