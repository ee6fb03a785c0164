#!/usr/bin/env python3
"""Times a plug-in beside the usual loop, and lookups in the index of fields."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from measure import BASELINES, TFSHARDS, compare, report

import tfshards

PLUGIN = """
import numpy as np

mindrecord_schema = {{
    "label": {{"type": "int32"}},
    "name": {{"type": "string"}},
    "ids": {{"type": "int32", "shape": [128]}},
    "data": {{"type": "bytes"}},
}}
mindrecord_index_fields = ["label"]

def mindrecord_task_number():
    return {tasks}

def mindrecord_dict_data(task):
    rng = np.random.default_rng(task)
    ids, data = rng.integers(30_000, size=({rows}, 128), dtype=np.int32), rng.bytes(1 << 21)
    for n in range({rows}):
        yield {{"label": n % 1000, "name": f"{{task}}/{{n}}.jpg", "ids": ids[n], "data": data[n : n
        + {size}]}}
"""


def plugin(rounds: int) -> None:
    for name, tasks, rows, size in [("small", 40, 10_000, 2048), ("large", 2, 1000, 1 << 20)]:
        Path(name).mkdir()
        Path(name, "mr_api.py").write_text(PLUGIN.format(tasks=tasks, rows=rows, size=size))
    command = [*TFSHARDS, "convert", "--out_dir=out"]
    cases = {
        "plugin_loop": [*BASELINES, "plugin_loop", "small", "out"],
        "convert": [*command, "small"],
        "convert, names indexed too": [*command, "small", "--index_fields=label,name"],
        "2,000 rows of 1 MB, shuffled": [*command, "large", "--seed=0"],
    }
    loop, ours, _, large = compare(cases, Path("out"), rounds).values()
    report("convert, times faster than plugin_loop", loop.wall / ours.wall, least=3)
    report("peak MB with 1 MB rows", large.peak_mb, most=1000)


def lookups() -> None:
    def read_task(task: int):
        return ({"id": n, "label": n % 1000} for n in range(task * 50_000, (task + 1) * 50_000))

    datasets = [
        tfshards.write_tasks(read_task, range(tasks), f"rows{tasks}", index_fields=["id", "label"])
        for tasks in (10, 100)
    ]
    cases = {
        "one row by id": lambda data, n: data.where("id", n * 7919 % len(data))[0],
        "the last 20 rows of a label": lambda data, n: data.where("label", n)[-20:],
        "counts of 1,000 labels": lambda data, n: data.counts("label"),
    }
    for name, lookup in cases.items():
        times = [[], []]
        for number in range(300):
            for data, each in zip(datasets, times, strict=True):
                start = time.perf_counter()
                lookup(data, number)
                each.append(time.perf_counter() - start)
        small, large = map(statistics.median, times)
        report(f"{name}: {large * 1e3:.2f} ms in 5,000,000, over 500,000", large / small, most=2)


def wide() -> None:
    kinds = {"integers": lambda n: n, "floats": lambda n: n / 3, "strings": str}
    for name, value in kinds.items():
        rows = [{f"f{field}": value(n * field) for field in range(2000)} for n in range(1000)]
        start = time.process_time()
        tfshards.write(rows, name, workers=1)
        report(f"CPU seconds for 1,000 rows of 2,000 {name}", time.process_time() - start, most=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="A folder with 10 GB free.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch.resolve()) as folder:
        os.chdir(folder)
        plugin(args.rounds)
        lookups()
        wide()


if __name__ == "__main__":
    main()
