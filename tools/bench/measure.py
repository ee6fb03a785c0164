"""Timing whole processes, in turns, so that a noisy machine treats all cases alike."""

import argparse
import dataclasses
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import psutil

BASELINES = [sys.executable, Path(__file__).with_name("baselines.py")]
TFSHARDS = [sys.executable, "-m", "tfshards"]

Command = Sequence[str | Path]


@dataclasses.dataclass(frozen=True)
class Result:
    """Seconds, and the megabytes of the largest process."""

    wall: float
    cpu: float
    driver_cpu: float
    peak_mb: float
    anonymous_mb: float


def run(command: Command) -> Result:
    os.sync()  # Leaves no earlier case's writing for this one to pay for.
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log)
        anonymous, next_look = 0, start
        # Not reaped yet, so that the driver's own CPU time can still be read.
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            if time.perf_counter() > next_look:
                anonymous = max(anonymous, _anonymous_bytes(process.pid))
                next_look += 0.1
            time.sleep(0.01)
        wall, own = time.perf_counter() - start, process.cpu_times()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read().decode()[-3000:]}")
    cpu = usage.ru_utime + usage.ru_stime
    return Result(wall, cpu, own.user + own.system, usage.ru_maxrss / 1e3, anonymous / 1e6)


def _anonymous_bytes(pid: int) -> int:
    """The most that a process or one of its children holds, not counting mapped files."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        infos = [psutil.Process(int(each)).memory_info() for each in [pid, *children]]
    except (OSError, psutil.Error):
        return 0
    return max(info.rss - info.shared for info in infos)


def compare(
    cases: dict[str, Command],
    out: Path,
    rounds: int,
) -> dict[str, Result]:
    """Runs each case once per round with `out` removed, and prints and returns the medians."""
    results: dict[str, list[Result]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, command in cases.items():
            shutil.rmtree(out, ignore_errors=True)
            results[name].append(run(command))
    shutil.rmtree(out, ignore_errors=True)
    print("| Case | Wall, s | Range | CPU, s | Driver CPU, s | Peak MB | Anonymous MB |")
    print("|---|---|---|---|---|---|---|")
    medians = {}
    for name, each in results.items():
        columns = zip(*map(dataclasses.astuple, each), strict=True)
        medians[name] = median = Result(*map(statistics.median, columns))
        walls = [result.wall for result in each]
        print(
            f"| {name} | {median.wall:.2f} | {min(walls):.2f}-{max(walls):.2f} | {median.cpu:.2f} "
            f"| {median.driver_cpu:.2f} | {median.peak_mb:.0f} | {median.anonymous_mb:.0f} |"
        )
    return medians


def batches_per_second(cases: Mapping[str, Iterable[object]], rounds: int) -> dict[str, float]:
    """The median of whole passes from Python, taken in turns after one to warm the caches."""
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, dataset in cases.items():
            start = time.perf_counter()
            rates[name].append(sum(1 for _ in dataset) / (time.perf_counter() - start))
    return {name: statistics.median(each[1:]) for name, each in rates.items()}


def report(
    label: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    """Prints a figure, and whether it meets its target."""
    verdict = ""
    if least is not None:
        verdict = f" (target: at least {least:g}; {'met' if value >= least else 'MISSED'})"
    if most is not None:
        verdict = f" (target: at most {most:g}; {'met' if value <= most else 'MISSED'})"
    print(f"{label}: {value:,.2f}{verdict}", flush=True)


def run_part(about: str, *parts: Callable[[Path, Path, int], None]) -> None:
    """The `main` of a script whose parts take the corpus, a folder to write and the rounds."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.corpus) as scratch:
        by_name[args.part](args.corpus, Path(scratch, "out"), args.rounds)
