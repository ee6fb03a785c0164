"""The same rows in every format, each written by that format's own library."""

import csv
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet

from tfshards._flow.needs import Needs
from tfshards._inputs.skipped import Skipped
from tfshards._sources import formats
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.streams import Stream


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(rows):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def as_arrow(rows, new=pyarrow.ipc.new_stream):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=9)
    return file.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


NESTED = {
    "a.jsonl": as_jsonl,
    "a.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "a.parquet": as_parquet,
    "a.arrow": as_arrow,
    "a.feather": lambda rows: as_arrow(rows, pyarrow.ipc.new_file),
}
TABLES = {
    **NESTED,
    "line.json": lambda rows: json.dumps(rows).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "a.csv": as_csv,
    "A.TSV": lambda rows: as_csv(rows, delimiter="\t"),
    "excel.csv": lambda rows: b"\xef\xbb\xbf" + as_csv(rows, delimiter=";") + b";;\r\n\r\n",
}


def as_tar(members, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def as_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def plain_rows(data):
    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return [{name: plain(value) for name, value in row.items()} for row in data]


def batches_of(content, format, block_size=1 << 19, **given):
    """Runs one format's parser alone."""
    object.__setattr__(options := RecordOptions(**given), "block_size", block_size)
    reading = Reading("a", options, Needs(columns=(lambda _: True,), exact_numbers=True), Skipped())
    return formats.by_name()[format].read(Stream(io.BytesIO(content)), reading)
