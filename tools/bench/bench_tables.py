#!/usr/bin/env python3
"""Times `tokenize` on each format of table, and `import-table` beside the usual loop."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from measure import BASELINES, TFSHARDS, compare, report, run_part

Rows = Callable[[], Iterator[dict[str, Any]]]


def _batches(rows: Iterable[dict[str, Any]], size: int) -> Iterator[Any]:
    rest = iter(rows)
    while some := list(islice(rest, size)):
        yield pyarrow.Table.from_pylist(some)


def save(rows: Rows, path: Path) -> Path:
    """Writes the format that the name says, in little memory."""
    schema = next(_batches(rows(), 1)).schema
    if path.suffix in (".arrow", ".parquet"):
        new = pyarrow.ipc.new_stream if path.suffix == ".arrow" else pyarrow.parquet.ParquetWriter
        with new(str(path), schema) as writer:
            for table in _batches(rows(), 1000 if path.suffix == ".arrow" else 20_000):
                writer.write_table(table)
        return path
    with open(path, "w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            (writer := csv.DictWriter(file, schema.names)).writeheader()
            writer.writerows(rows())
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows())
        else:
            file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows()))
            file.write("]")
    return path


def documents(corpus: Path, times: int) -> Iterator[dict[str, Any]]:
    for _ in range(times):
        with open(corpus / "prose.jsonl", encoding="utf-8") as file:
            yield from map(json.loads, file)


def labelled(corpus: Path, times: int) -> Iterator[dict[str, Any]]:
    """Rows of a classifier's table: 200 characters of text, a name and three numbers."""
    texts = (row["text"] for row in documents(corpus, times))
    parts = (text[start : start + 200] for text in texts for start in range(0, len(text), 200))
    for n, part in enumerate(parts):
        yield {"id": n, "label": n % 7, "score": n % 1000 / 8, "name": f"row {n}", "text": part}


def with_nulls(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Makes a tenth of each column null. The first row stays whole, since it gives the types."""
    for n, row in enumerate(rows):
        yield {key: None if n % 10 == k else value for k, (key, value) in enumerate(row.items(), 1)}


def _tenfold(command: str, rows: Rows, endings: list[str], out: Path) -> None:
    peaks = []
    for ending in endings:
        path = save(rows, out.with_name(f"tenfold.{ending}"))
        case = {f"ten times, {ending}": [*TFSHARDS, command, f"--out_dir={out}", path]}
        peaks += [result.peak_mb for result in compare(case, out, 1).values()]
        path.unlink()
    report("peak MB of any process at ten times the size", max(peaks), most=500)


def texts(corpus: Path, out: Path, rounds: int) -> None:
    endings = ["jsonl", "csv", "arrow", "json"]
    paths = {e: save(lambda: documents(corpus, 1), out.with_name(f"in.{e}")) for e in endings}
    cases = {e: [*TFSHARDS, "tokenize", f"--out_dir={out}", path] for e, path in paths.items()}
    results = compare(cases, out, rounds)
    for ending in endings[1:]:
        report(f"{ending}, over jsonl", results[ending].wall / results["jsonl"].wall, most=1.5)
    if rounds > 1:
        _tenfold("tokenize", lambda: documents(corpus, 10), endings[1:], out)


def rows(corpus: Path, out: Path, rounds: int) -> None:
    endings, cases = ["csv", "jsonl", "parquet"], {}
    for ending in endings:
        path = save(lambda: labelled(corpus, 1), out.with_name(f"in.{ending}"))
        cases[f"table_loop, {ending}"] = [*BASELINES, "table_loop", path, out]
        cases[ending] = [*TFSHARDS, "import-table", f"--out_dir={out}", path]
    results = compare(cases, out, rounds)
    for ending in endings:
        ratio = results[f"table_loop, {ending}"].wall / results[ending].wall
        report(f"{ending}, times faster than table_loop", ratio, least=6)
    if rounds > 1:
        _tenfold("import-table", lambda: labelled(corpus, 10), endings, out)


def nulls(corpus: Path, out: Path, rounds: int) -> None:
    endings, cases = ["csv", "jsonl", "parquet"], {}
    tables = {"": lambda: labelled(corpus, 1), "nulls.": lambda: with_nulls(labelled(corpus, 1))}
    for ending in endings:
        for name, table in tables.items():
            path = save(table, out.with_name(f"in.{name}{ending}"))
            cases[name + ending] = [*TFSHARDS, "import-table", f"--out_dir={out}", path]
    results = compare(cases, out, rounds)
    for ending in endings:
        ratio = results[f"nulls.{ending}"].wall / results[ending].wall
        report(f"{ending} with 10% nulls, over none", ratio, most=1.3)


if __name__ == "__main__":
    run_part(__doc__, texts, rows, nulls)
