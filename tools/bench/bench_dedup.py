#!/usr/bin/env python3
"""Times `dedup`, and compares what it removes with exact Jaccard similarities.

The part `datatrove` runs the Python that DATATROVE_PYTHON names, which needs
`pip install datatrove orjson regex spacy tokenizers "xxhash<4"`.

The peaks are those of anonymous memory, since the other column includes this script's own arrays.
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
from bench_select import EOS, crawl
from measure import TFSHARDS, compare, report, run_part

import tfshards

SAMPLE_STEP = 3  # Every third page takes datatrove about a minute.
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.readers import JsonlReader

source, out, cores = sys.argv[1], sys.argv[2], int(sys.argv[3])
signatures, buckets, removed = (f"{out}/{name}" for name in ("signatures", "buckets", "removed"))
stages = [
    ([JsonlReader(source), dedup.MinhashDedupSignature(signatures)], cores),
    ([dedup.MinhashDedupBuckets(signatures, buckets)], dedup.MinhashConfig().num_buckets),
    ([dedup.MinhashDedupCluster(buckets, removed)], 1),
]
for number, (steps, tasks) in enumerate(stages):
    options = {"workers": min(cores, tasks), "logging_dir": f"{out}/logs{number}"}
    LocalPipelineExecutor(steps, tasks=tasks, start_method="fork", **options).run()
"""


def _dedup(data: Path, out: Path, *flags: str) -> list[str | Path]:
    return [*TFSHARDS, "dedup", data, f"--out_dir={out}", *flags]


def _imported(ids: np.ndarray, folder: Path) -> Path:
    ids.astype(np.uint16, copy=False).tofile(path := folder.with_name("ids.bin"))
    tfshards.import_tokens(path, folder, dtype="uint16", eos_id=EOS, store_as="bytes")
    path.unlink()
    return folder


def speed(corpus: Path, out: Path, rounds: int) -> None:
    """The prose as pages, and then as lines, which have about a hundredth of their length."""
    tfshards.export(crawl(corpus, 1), lines := out.with_name("text"), to="jsonl")
    for name, text in [("pages", corpus / "prose.jsonl"), ("lines", lines)]:
        tfshards.tokenize(text, data := out.with_name(name), store_as="bytes")
        cases = {
            "tokenize": [*TFSHARDS, "tokenize", text, "--store_as=bytes", f"--out_dir={out}"],
            "dedup": _dedup(data, out),
            "dedup --near": _dedup(data, out, "--near"),
        }
        tokenizing, exact, near = compare(cases, out, rounds).values()
        report(f"{name}, time of dedup over tokenizing", exact.wall / tokenizing.wall)
        report(f"{name}, time of --near over tokenizing", near.wall / tokenizing.wall, most=3)


def datatrove(corpus: Path, out: Path, rounds: int) -> None:
    """datatrove gets a file for each core, and its stage that writes the text is left out."""
    cores, sample = len(os.sched_getaffinity(0)), out.with_name("sample")
    pages = (corpus / "prose.jsonl").read_bytes().splitlines(keepends=True)[::SAMPLE_STEP]
    sample.mkdir()
    for number in range(cores):
        (sample / f"{number}.jsonl").write_bytes(b"".join(pages[number::cores]))
    tfshards.tokenize(sample, data := out.with_name("data"), store_as="bytes")
    python = os.environ.get("DATATROVE_PYTHON", sys.executable)
    cases = {
        "datatrove": [python, "-c", DATATROVE, sample, out, str(cores)],
        "dedup --near": _dedup(data, out, "--near"),
    }
    theirs, ours = compare(cases, out, rounds).values()
    report("times as fast as datatrove", theirs.wall / ours.wall, least=30)


def _jaccard(*pair: np.ndarray) -> float:
    a, b = (set(zip(*(ids[n:].tolist() for n in range(5)), strict=False)) for ids in pair)
    return len(a & b) / len(a | b)


def accuracy(corpus: Path, out: Path, rounds: int) -> None:
    """Each original is a stretch of the prose, and its copy has some tokens replaced."""
    ids, rng = tfshards.tokenize(corpus / "prose.txt", out).tokens(), np.random.default_rng(0)
    pairs = []
    for start in range(0, len(ids) - 2000, 2000):
        original = np.append(ids[start : start + int(2 ** rng.uniform(5, 10))], EOS)
        copy, changes = original.copy(), 1 + int(len(original) * rng.random() ** 3 / 5)
        copy[rng.integers(len(copy) - 1, size=changes)] = rng.integers(EOS, size=changes)
        pairs.append((original, copy))
    stream = np.concatenate(list(itertools.chain(*zip(*pairs, strict=True))))
    kept = tfshards.dedup(_imported(stream, out.with_name("planted")), near=True)
    is_kept = np.isin(range(2 * len(pairs)), kept.document_numbers()).reshape(2, -1)
    # An original that is itself a repeat leaves its copy with more than one partner.
    exact = np.array([_jaccard(*each) for each in pairs])[is_kept[0]]
    is_removed = ~is_kept[1][is_kept[0]]
    for low, high in itertools.pairwise([0, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 1]):
        own = is_removed[(low < exact) & (exact <= high)]
        label = f"% removed of {len(own):,} copies from {low} to {high}"
        report(label, 100 * own.mean(), least=99 if high == 1 else None, most=None if low else 1)


def scaling(corpus: Path, out: Path, rounds: int) -> None:
    """The large set has the pages ten times, with other ids each time, so that none repeats."""
    ids = tfshards.tokenize(corpus / "prose.jsonl", out).tokens().astype(np.uint16)
    tables = (np.append(np.random.default_rng(n).permutation(EOS), EOS) for n in range(10))
    tenfold = np.concatenate([each.astype(np.uint16)[ids] for each in tables])
    pages = [_imported(e, out.with_name(f"{len(e)} tokens")) for e in (ids, tenfold)]
    del ids, tenfold
    _scaled(pages, out, rounds)


def repeats(corpus: Path, out: Path, rounds: int) -> None:
    """A million lines, and ten million, most of which are repeats."""
    _scaled([crawl(corpus, 1), crawl(corpus, 10)], out, rounds)


def _scaled(datasets: list[Path], out: Path, rounds: int) -> None:
    few, many = compare({e.name: _dedup(e, out, "--near") for e in datasets}, out, rounds).values()
    report("time of ten times the data", many.wall / few.wall, most=12)
    report("peak MB", many.anonymous_mb, most=500)


def extremes(corpus: Path, out: Path, rounds: int) -> None:
    """One document three million times, a million that nearly agree, and two of 100M tokens."""
    rng = np.random.default_rng(0)
    page = np.append(rng.integers(EOS, size=63), EOS).astype(np.uint16)
    alike = np.tile(page, (10**6, 1))
    alike[:, :2] = rng.integers(EOS, size=(10**6, 2))
    long = np.append(rng.integers(EOS, size=10**8, dtype=np.uint16), page[-1:])
    streams = {"equal": np.tile(page, 3 * 10**6), "alike": alike, "long": np.append(long, long[9:])}
    cases = {n: _dedup(_imported(e, out.with_name(n)), out, "--near") for n, e in streams.items()}
    del streams, alike, long
    report("peak MB", max(e.anonymous_mb for e in compare(cases, out, rounds).values()), most=500)


if __name__ == "__main__":
    run_part(__doc__, speed, datatrove, accuracy, scaling, repeats, extremes)
