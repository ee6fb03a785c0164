#!/usr/bin/env python3
"""Measures the padding that `group_by_length` saves, and what it costs in speed and start-up."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from measure import batches_per_second, report, run_part

import tfshards

READERS: dict[str, Any] = {"numpy": tfshards.numpy, "tf.data": tfshards}
ROWS, MANY_ROWS, BATCH, GROUP = 48_000, 1_000_000, 32, 50


def _lengths(rows: int) -> dict[str, list[np.ndarray]]:
    """Returns the log-normal lengths of each kind of row, one array for each free axis."""
    rng = np.random.default_rng(0)
    one, other = rng.lognormal(5, 0.83, (2, rows))
    source = rng.lognormal(3.2, 0.83, rows)
    return {
        "one length": [one],
        "translations": [source, source * rng.lognormal(0.1, 0.2, rows)],
        "two unrelated lengths": [one, other],
    }


def _written(out: Path, lengths: list[np.ndarray]) -> tfshards.Dataset:
    ids = np.random.default_rng(1).integers(50_000, size=1 << 16, dtype=np.int32)
    names = ["ids", "other_ids"][: len(lengths)]
    rows = (
        {name: ids[: int(size) + 1] for name, size in zip(names, sizes, strict=True)}
        for sizes in zip(*lengths, strict=True)
    )
    schema = dict.fromkeys(names, ("int32", [-1]))
    return tfshards.write(rows, out, schema=schema, overwrite=True, workers=1)


def _plan(data: tfshards.Dataset, group: int | None) -> tfshards.Plan:
    return tfshards.Plan(data, global_batch_size=BATCH, seed=0, group_by_length=group)


def _padding(plan: tfshards.Plan, multiple: int) -> float:
    collate = tfshards.pad_collater(multiple=multiple)
    batches = tfshards.numpy.train_batches(plan, epochs=1, collate=collate)
    masks = [batch[name] for batch in batches for name in batch if name.endswith("_mask")]
    return 100 - 100 * sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)


def padding(corpus: Path, out: Path, rounds: int) -> None:
    for name, lengths in _lengths(ROWS).items():
        data = _written(out, lengths)
        report(f"{name}, ungrouped, % padding", _padding(_plan(data, None), 1))
        plan, target = _plan(data, GROUP), 20 if len(lengths) == 1 else None
        report(f"{name}, grouped, % padding", _padding(plan, 1), most=target)
        report(f"{name}, grouped, to multiples of 8, % padding", _padding(plan, 8), most=target)


def speed(corpus: Path, out: Path, rounds: int) -> None:
    data = _written(out, _lengths(MANY_ROWS // 4)["one length"])
    plans = {"ungrouped": _plan(data, None), "grouped": _plan(data, GROUP)}
    for (name, reader), hosts in itertools.product(READERS.items(), (1, 8)):
        options = {"stop_step": 4000, "stride": hosts, "offset": 0}
        options["collate"] = tfshards.pad_collater()
        cases = {key: reader.train_batches(plan, **options) for key, plan in plans.items()}
        for key, rate in batches_per_second(cases, rounds).items():
            report(f"{name}, one host of {hosts}, {key}, padded batches a second", rate)


def start(corpus: Path, out: Path, rounds: int) -> None:
    data = _written(out, _lengths(MANY_ROWS)["one length"])
    report("MB of shards", sum(file.stat().st_size for file in out.glob("*.tfrecord")) / 1e6)
    seconds: dict[str, list[float]] = {}
    for _, name, group in itertools.product(range(rounds), READERS, (None, GROUP)):
        read, begun = READERS[name].train_batches, time.perf_counter()
        next(iter(read(_plan(data, group), start_step=20_025)))
        seconds.setdefault(f"{name}, group_by_length={group}", []).append(
            time.perf_counter() - begun
        )
    for case, each in seconds.items():
        report(f"{case}, seconds to the first batch", statistics.median(each))


if __name__ == "__main__":
    run_part(__doc__, padding, speed, start)
