#!/usr/bin/env python3
"""Times a resume, Beam's overhead, and the driver's work for a very large job."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np
from bench_tokenize import repeated, tokenize
from measure import Command, compare, report, run, run_part

import tfshards
from tfshards._build import sorted_parts, sorting
from tfshards._inputs.skipped import Skipped

TASK_BYTES, PARTS_PER_TASK, PART_TOKENS = 1 << 27, 4, 1 << 23


def kill_at(fraction: float, command: Command, out: Path, size: int) -> None:
    """Kills the job and its workers when that much of the input is tokenized."""
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
    weights: dict[Path, int] = {}
    while sum(weights.values()) < fraction * size:
        time.sleep(0.01)
        if process.poll() is not None:
            raise subprocess.SubprocessError(f"{command} ended before it could be killed.")
        for path in {*out.glob(".tfshards-work/receipts/task-*.json")} - {*weights}:
            weights[path] = json.loads(path.read_text())["weight"]
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def resume(corpus: Path, out: Path, rounds: int) -> None:
    for text in (corpus / "big.txt", repeated(corpus / "big.txt", out.with_name("tenfold.txt"))):
        command, cleans, reruns = tokenize(out, text), [], []
        for _ in range(rounds):
            cleans.append(run(command).wall)
            shutil.rmtree(out)
            kill_at(0.85, command, out, text.stat().st_size)
            reruns.append(run(command).wall)
            shutil.rmtree(out)
        clean, rerun = statistics.median(cleans), statistics.median(reruns)
        report(f"{text.name}, seconds of a clean run", clean)
        report("a rerun after a kill at 85%, over that", rerun / clean, most=0.7)


def mending(corpus: Path, out: Path, rounds: int) -> None:
    text = out.with_name("broken.jsonl")
    text.write_bytes((corpus / "prose.jsonl").read_bytes() * 4 + b'{"text": "cut')
    command, cleans, reruns = tokenize(out, text, "--bad_rows=skip"), [], []
    for _ in range(rounds):
        cleans.append(run(command).wall)
        shutil.rmtree(out)
        subprocess.run(tokenize(out, text), stderr=subprocess.DEVNULL)
        reruns.append(run(command).wall)
        shutil.rmtree(out)
    report("seconds of a clean run", clean := statistics.median(cleans))
    report("a rerun after a broken last line", statistics.median(reruns) / clean, most=0.5)


def shuffling(corpus: Path, out: Path, rounds: int) -> None:
    """Counts the slices that a shuffle reads, with parts of about 100 rows."""
    for count in (1000, 10_000, 100_000):
        np.save(file := out.with_name("n.npy"), np.arange(count))
        for name, fewest in [("in one pass", 10**9), ("in several", sorting._FEWEST_SLICES)]:
            with (
                mock.patch.object(sorted_parts, "SORTED_BYTES", 8000),
                mock.patch.object(sorting, "_FEWEST_SLICES", fewest),
                mock.patch("tfshards._flow.flow.TASK_BYTES", 800),
                mock.patch.object(
                    sorted_parts, "_entries", _counted(sorted_parts._entries, calls := [])
                ),
            ):
                tfshards.import_memmap({"n": file}, out, seed=0, workers=1, overwrite=True)
            report(f"{count:,} rows, {name}", len(calls))


def _counted(function, calls):
    return lambda *arguments: calls.append(None) or function(*arguments)


def beam(corpus: Path, out: Path, rounds: int) -> None:
    text = repeated(corpus / "big.txt", out.with_name("tenfold.txt"))
    cases = {"local": tokenize(out, text), "beam": tokenize(out, text, "--runner=beam")}
    local, on_beam = compare(cases, out, rounds).values()
    report("Beam on this machine, over a local run", on_beam.wall / local.wall)
    report("MB of text per second and core", text.stat().st_size / 1e6 / local.cpu)
    facts = tfshards.inspect(tfshards.tokenize(corpus / "big.txt", out).path)
    size = (corpus / "big.txt").stat().st_size
    report("bytes of text per token", size / facts["num_tokens"])
    report("bytes of shards per token", facts["size"] / facts["num_tokens"])


def _pretend_task(step, context):
    """Leaves the files that a task leaves, but empty."""
    names = [f"{step.key}-{number}" for number in range(PARTS_PER_TASK)]
    for name in names:
        Path(context.workspace.part_url(name)).touch()
    parts = [(name, 0, "0" * 8, PART_TOKENS, 0) for name in names]
    receipt = {"parts": parts, "weight": step.task.weight, "skipped": Skipped().to_json()}
    context.workspace.save_receipt(step.key, receipt)
    return receipt


def _pretend_shard(step, context):
    tokens = sum(stop - start for _, start, stop in step.ranges)
    shard = {"name": step.name, "index": f"index-{step.number:05}.bin", "tokens": tokens}
    shard |= {"size": 2 * tokens, "records": tokens // step.record_tokens, "documents": 1}
    receipt = {"shard": {**shard, "crc32c": "0" * 8}}
    context.workspace.save_receipt(f"shard-{step.number}", receipt)
    return receipt


def _driver_seconds(count: int, out: Path) -> tuple[float, float]:
    """Tokenizes sparse files on Beam with steps that only pretend, and times all but those."""
    from tfshards._build import beam, beam_worker, commit, parts
    from tfshards._sinks import token_steps

    (inputs := out.with_name(f"inputs-{count}")).mkdir(exist_ok=True)
    for number in range(count // 10):
        with open(inputs / f"{number:05}.txt", "wb") as file:
            file.truncate(10 * TASK_BYTES)
    seconds, real_commit = {"workers": 0.0}, commit.commit

    class Pipeline(beam._Pipeline):
        def __init__(self, options, wave, pieces, outcome):
            start = time.perf_counter()
            for piece in pieces:
                beam_worker.run_bundle(piece, wave)
            os.sync()
            seconds["workers"] += time.perf_counter() - start
            super().__init__(options, wave, pieces, outcome)

        def _run(self, pipeline):
            seconds["description"] = pipeline.to_runner_api().ByteSize()
            self._outcome.set_result(None)

    def timed_commit(*arguments):
        start = time.perf_counter()
        real_commit(*arguments)
        seconds["commit"] = time.perf_counter() - start

    with (
        mock.patch.object(parts.WriteParts, "run", _pretend_task),
        mock.patch.object(token_steps.WriteTokenShard, "run", _pretend_shard),
        mock.patch.object(beam, "_Pipeline", Pipeline),
        mock.patch.object(commit, "commit", timed_commit),
    ):
        start = time.perf_counter()
        data = tfshards.tokenize(
            inputs, out, runner="beam", shard_tokens=PARTS_PER_TASK * PART_TOKENS
        )
        total = time.perf_counter() - start
    report(
        f"{len(data.files):,} shards: MB of manifest", (out / "manifest.json").stat().st_size / 1e6
    )
    report("MB of a pipeline's description", seconds["description"] / 1e6)
    shutil.rmtree(out)
    return total - seconds["workers"] - seconds["commit"], seconds["commit"]


def planning(corpus: Path, out: Path, rounds: int) -> None:
    _driver_seconds(4100, out)  # Imports Beam and loads the tokenizer.
    small, large = _driver_seconds(10_000, out), _driver_seconds(100_000, out)
    for name, tenth, whole in zip(("planning", "commit"), small, large, strict=True):
        report(f"{name}, seconds for 10,000 tasks and shards", tenth)
        report(f"{name}, seconds for 100,000", whole, most=60)


if __name__ == "__main__":
    run_part(__doc__, resume, mending, shuffling, beam, planning)
