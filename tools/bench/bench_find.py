#!/usr/bin/env python3
"""Times `find` and `overlap` beside `tokenize`, and `Plan.exposures`."""

import json
import random
import shutil
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from measure import TFSHARDS, Command, compare, report, run, run_part

import tfshards
from tfshards._order.blocks import Stream
from tfshards._order.search import Search
from tfshards._order.timeline import Change, Settings, Timeline

ITEMS, DOCUMENTS, STEPS = 15_000, 100_000, 500_000
PROMPT = "Read the following passage, and then choose the answer that fits it best: "


def _items(corpus: Path, path: Path) -> Path:
    """Writes items of 2 to 100 words, a third with a prompt. One in ten is in the corpus."""
    with (corpus / "prose.txt").open() as file:
        rng, words = random.Random(0), list(filter(None, file.read(1 << 23).split(" ")))
    with path.open("w") as file:
        for number in range(ITEMS):
            start = rng.randrange(len(words) - 100)
            own = words[start : start + rng.randint(2, 100)]
            text = " ".join(own if number % 10 == 0 else rng.sample(own, len(own)))
            file.write(json.dumps({"text": text if number % 3 else PROMPT + text}) + "\n")
    return path


def _searches(data: Path, items: Path) -> dict[str, Command]:
    return {
        f"find, {data.name}": [*TFSHARDS, "find", data, "of the kernel"],
        f"find in any case, {data.name}": [*TFSHARDS, "find", data, "Straße", "--ignore_case"],
        f"overlap, {data.name}": [*TFSHARDS, "overlap", data, f"--items={items}"],
    }


def speed(corpus: Path, out: Path, rounds: int) -> None:
    """The documents are pages of prose, and then each of its lines."""
    items = _items(corpus, out.with_name("items.jsonl"))
    inputs = {"pages": [corpus / "prose.jsonl"], "lines": [corpus / "prose.txt", "--separator=\\n"]}
    for name, given in inputs.items():
        tokenizing: Command = [*TFSHARDS, "tokenize", *map(str, given), "--store_as=bytes"]
        run([*tokenizing, f"--out_dir={out.with_name(name)}"])
        cases = {f"tokenize, {name}": [*tokenizing, f"--out_dir={out}"]}
        first, *others = compare(cases | _searches(out.with_name(name), items), out, rounds).items()
        for (label, result), most in zip(others, (1, 1, 1.5), strict=True):
            report(f"{label}, over tokenizing", result.wall / first[1].wall, most=most)


def scale(corpus: Path, out: Path, rounds: int) -> None:
    """The last dataset is one document with all the text."""
    items = _items(corpus, out.with_name("items.jsonl"))
    small, large, whole = (out.with_name(name) for name in ("once", "tenfold", "one document"))
    pages, path = corpus / "prose.jsonl", out.with_name("tenfold.jsonl")
    with path.open("wb") as file:
        for _ in range(10):
            with pages.open("rb") as part:
                shutil.copyfileobj(part, file)
    for text, data in [(pages, small), (path, large), (corpus / "prose.txt", whole)]:
        run([*TFSHARDS, "tokenize", text, "--store_as=bytes", f"--out_dir={data}"])
    few, many, long = (compare(_searches(e, items), out, rounds) for e in (small, large, whole))
    report("peak MB with one document", max(each.peak_mb for each in long.values()), most=500)
    for (name, once), tenfold in zip(few.items(), many.values(), strict=True):
        report(f"{name}: time of ten times the data", tenfold.wall / once.wall, most=12)
        report(f"{name}: peak MB", max(once.peak_mb, tenfold.peak_mb), most=500)


def exposures(corpus: Path, out: Path, rounds: int) -> None:
    """The first runs go through a real dataset several times. The last have a size and no data."""
    data = tfshards.tokenize(corpus / "prose.txt", out, separator="\n", store_as="bytes")
    rng = np.random.default_rng(0)
    asked = data.select(numbers=rng.choice(data.num_documents, DOCUMENTS, replace=False))
    for shuffle in ("fine", "coarse", "full"):
        plan = tfshards.Plan(data, global_batch_size=8, seq_len=64, seed=0, shuffle=shuffle)
        plan = plan.change(STEPS // 2, source={data: 3, data.select("number % 3 = 0"): 1})
        plan, start = plan.skip(1000, 50).exclude(9000, data.sample(0.01)), time.perf_counter()
        found = plan.exposures(asked, STEPS)
        assert len(found.next_steps) == DOCUMENTS
        count = sum(map(len, found.values()))
        report(f"{shuffle}: seconds for {count:,} exposures", time.perf_counter() - start, most=10)
    starts = np.sort(rng.integers(4 * 10**11, size=DOCUMENTS))
    weights = tuple(((Stream(f"{n}", n * 10**11, None),), Fraction(n)) for n in (4, 1))
    for shuffle in ("fine", "coarse", "full"):
        timeline = Timeline(Settings(0, 512, shuffle, 2048)).changed(Change(0, weights, 512, 2048))
        start = time.perf_counter()
        list(Search(timeline, 0).uses(starts, starts + 1000, range(STEPS)))
        report(f"{shuffle}: seconds among 500 billion tokens", time.perf_counter() - start, most=10)


if __name__ == "__main__":
    run_part(__doc__, speed, scale, exposures)
