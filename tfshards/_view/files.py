"""Describes TFRecord files that have no manifest."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.errors import DatasetError, InputError, OptionError
from tfshards._base.words import counted, without_secrets
from tfshards._format import foreign, layout
from tfshards._format.columns import rows_of
from tfshards._format.decode import decode_features, parse_features
from tfshards._format.features import Survey
from tfshards._format.schema import describe, parse_schema
from tfshards._format.selection import Selection
from tfshards._inputs import series, splits
from tfshards._inputs.braces import is_pattern
from tfshards._inputs.files import Inputs, as_list
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import (
    RecordFile,
    declared,
    find_record_files,
    is_dataset,
    sampled_schema,
    tfds_splits,
)
from tfshards._storage import storage
from tfshards._view.display import byte_size
from tfshards._view.facts import classes

_COUNTED_BYTES = 1 << 25  # Records are counted only if the files' total size is at most this.


def dataset_path(source: Inputs | Selection) -> Any:
    """Returns what should be a dataset or a selection, or None if the source is TFRecord files."""
    if isinstance(source, Selection):
        return source
    first, *others = paths = as_list(source if isinstance(source, list | tuple) else [source])  # type: ignore[list-item]
    if others:
        if (path := next(filter(is_dataset, paths), None)) is not None:
            raise OptionError(f"{path} is a dataset. Look at one at a time.")
        return None
    if is_dataset(first):
        return first
    if not (details := storage.info(url := storage.to_url(first))):
        return None if is_pattern(url) else first
    if details["type"] != "directory":
        return first if storage.base_name(url) == layout.MANIFEST else None
    # A folder with indexes but no manifest is a damaged dataset, and must not be read as plain
    # files.
    names = storage.listing(url)
    return first if not names or any(map(layout.INDEX.fullmatch, names)) else None


def found(
    source: Inputs, split: str | None, damaged: dict[str, str] | None = None
) -> list[RecordFile]:
    files = find_record_files(source, Skipped(), split=split or splits.ALL, damaged=damaged)
    series.note_gaps([each.file.name for each in files], gaps := Skipped())
    gaps.report()
    return files


def first_rows(files: Sequence[RecordFile], start: int, count: int) -> Iterator[dict[str, Any]]:
    """Yields `count` rows from record `start` on, and reads no further.

    A record that is not an `Example` becomes a row with one field of bytes, called `record`.
    """
    records = ((each.file.name, payload) for each in files for payload in each.payloads())
    known = declared(files)[0]
    for url, payload in itertools.islice(records, start, start + count):
        try:
            features = parse_features(payload, url)
            schema = Survey().see([features], url).schema() | known
        except (DatasetError, InputError):
            features, schema = {}, {}
        if schema or not payload:
            yield next(rows_of(decode_features([features], schema, url), schema)) if schema else {}
        else:
            yield {"record": bytes(payload)}


def report_of(source: Inputs, files: Sequence[RecordFile]) -> dict[str, Any]:
    size, counts = sum(each.file.size or 0 for each in files), [each.expected for each in files]
    if None in counts and size <= _COUNTED_BYTES:
        counts = [sum(map(len, each.batches())) for each in files]
    try:
        schema = sampled_schema(list(files))
    except InputError:
        # This raises an error for a damaged file. Whole records that are not Examples are fine.
        next(foreign.payloads(files[0].file.url, files[0].compression), None)
        if any(row.keys() - {"record"} for row in first_rows(files, 0, 1)):
            raise
        schema = {}
    sizes = dict.fromkeys(tfds_splits(files), 0)
    for each in (each for each in files if each.split in sizes):
        sizes[each.split] += each.expected or 0
    return {
        "path": ", ".join(without_secrets(os.fspath(path)) for path in as_list(source)[:3]),
        "kind": "files",
        "size": size,
        "num_records": None if None in counts else sum(filter(None, counts)),
        "schema": {name: {**vars(f), "shape": list(f.shape)} for name, f in schema.items()},
        "class_names": declared(files)[1],
        "splits": sizes,
        "files": [
            {"url": each.file.name, "size": each.file.size, "compression": each.compression}
            for each in files
        ],
    }


def file_facts(report: dict[str, Any]) -> dict[str, str]:
    holds = f"{counted(len(report['files']), 'file')} ({byte_size(report['size'])})"
    if (count := report["num_records"]) is None:
        holds += ". `tfshards verify` counts their records"
    note = "These files have no manifest. `tfshards adopt` makes a dataset of them."
    if not report["splits"]:
        note += " It reads every record, whereas this schema is that of a sample."
    compressions = sorted({each["compression"] or "none" for each in report["files"]})
    return {
        "Files": report["path"],
        "Holds": holds if count is None else f"{counted(count, 'record')} in {holds}",
        "Compression": ", ".join(compressions),
        "Splits": ", ".join(f"{name}: {count:,}" for name, count in report["splits"].items()),
        "Schema": describe(parse_schema(report["schema"])) if report["schema"] else "no features",
        "Classes": classes(report),
        "Note": note,
    }
