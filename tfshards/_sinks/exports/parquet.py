"""A dataset as Parquet files: a row for each of its rows, or for each of its documents."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfshards._base.errors import import_extra
from tfshards._build.job import Job
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow
from tfshards._flow.tokens import Tokens
from tfshards._format import origins_file
from tfshards._format.columns import splits_of
from tfshards._format.marks import PADDING, TARGET
from tfshards._format.origins import Origins
from tfshards._format.schema import numpy_dtype
from tfshards._format.stored import Stored
from tfshards._format.token_columns import MASK_COLUMN
from tfshards._sinks.exports import arrow_rows
from tfshards._sinks.exports.export import FilePerTask
from tfshards._sinks.exports.labels import LABELS_COLUMN, with_labels
from tfshards._storage import storage

_ROW_GROUP_BYTES = 1 << 25
_KEPT_AT_ONCE = 1 << 16
_KEPT_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}


class Parquet(FilePerTask):
    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        import_extra("pyarrow.parquet", "parquet", "Writing Parquet")
        data, source, none = self.data, flow(), np.zeros(0, np.int64)
        empty: Any = Tokens(none, none, none if source.content.span_keys else None)
        source = dataclasses.replace(source, tasks=list(source.tasks))
        if data.manifest.kind == "rows":
            rows = arrow_rows.Rows.of(data, source, job.runner)
            convert: Callable[[Batch], Any] = rows.table
            empty = {n: np.zeros(0, numpy_dtype(f.dtype)) for n, f in data.manifest.schema.items()}
        else:
            convert = functools.partial(_document_batch, _kept_types(data))
        schema = with_labels(convert(Batch(empty, Origins.unknown(0)))).schema
        write = functools.partial(_write_file, schema)
        return self.write_files(job, source.mapped(convert), "parquet", write)


def _write_file(schema: Any, url: str, batches: Iterable[Any]) -> None:
    import pyarrow.parquet

    with storage.create(url) as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in map(with_labels, batches):
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group, schema))


def _kept_types(data: Stored) -> dict[str, str]:
    """Returns the type of each field that was kept with the documents' origins.

    A field whose values are not all of one plain type gets `json`, and is written as JSON text.
    """
    found, count = dict[str, set[str]](), int(data.document_splits[-1])
    options = [data.manifest.recipe, *data.manifest.appends]
    is_tokenized = data.manifest.recipe.get("command", "").startswith("tokenize")
    if is_tokenized and not any(each["options"].get("keep") for each in options):
        return {}
    for start in range(0, count if origins_file.roots_of(data) else 0, _KEPT_AT_ONCE):
        origins = origins_file.read_origins(data, start, min(start + _KEPT_AT_ONCE, count))
        for number in np.flatnonzero(np.diff(origins.kept.splits)).tolist():
            for name, value in origins.fields(number).items():
                types = found.setdefault(name, set())
                if value is not None:
                    types.add(_type_of(value))
    return {name: types.pop() if len(types) == 1 else "json" for name, types in found.items()}


def _type_of(value: Any) -> str:
    if type(value) is int and not -(2**63) <= value < 2**63:
        return "json"
    is_broken = type(value) is str and value != value.encode(errors="replace").decode()
    return "json" if is_broken else _KEPT_TYPES.get(type(value), "json")


def _document_batch(kept: dict[str, str], batch: Batch[Tokens]) -> Any:
    import pyarrow

    tokens, origins, bounds = batch.columns, batch.origins, batch.columns.bounds
    flat: dict[str, Any] = {"input_ids": tokens.ids.astype(np.int32)}
    if tokens.marks is not None:
        is_real = tokens.marks != PADDING
        flat["input_ids"] = flat["input_ids"][is_real]
        flat[MASK_COLUMN] = tokens.marks[is_real] == TARGET
        bounds = splits_of(is_real)[bounds]
    offsets = bounds.astype(np.int32)
    arrays = {n: pyarrow.ListArray.from_arrays(offsets, pyarrow.array(v)) for n, v in flat.items()}
    names = [name.encode(errors="backslashreplace").decode() for name in origins.names]
    arrays["file"] = pyarrow.array(names, pyarrow.string()).take(origins.files)
    arrays["row"] = pyarrow.array(origins.rows, pyarrow.int64())
    fields = list(map(origins.fields, range(origins.size))) if kept else []
    for name, kind in kept.items():
        values = [json.dumps(f.get(name)) if kind == "json" else f.get(name) for f in fields]
        is_taken = name in arrays or (name == LABELS_COLUMN and MASK_COLUMN in arrays)
        column = f"kept/{name}" if is_taken else name
        arrays[column] = pyarrow.array(values, "string" if kind == "json" else kind)
    return pyarrow.RecordBatch.from_pydict(arrays)
