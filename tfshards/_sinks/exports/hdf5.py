"""Columns as the datasets of one HDF5 file, which `import-hdf5` turns back into the same rows."""

import itertools
import shutil
import tempfile
from collections.abc import Callable
from typing import BinaryIO

import h5py
import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._build.job import Job
from tfshards._flow.flow import Flow
from tfshards._format.columns import Column, Columns, Ragged
from tfshards._format.interchange import DTYPE_ATTRIBUTE, SHAPE_ATTRIBUTE
from tfshards._format.schema import STRINGS, numpy_dtype
from tfshards._sinks.exports.arrays import Arrays, ColumnFacts, arrays_of
from tfshards._sinks.exports.export import Export, claimed
from tfshards._storage import storage

_FILE = "data.hdf5"


class Hdf5(Export):
    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        arrays, url = arrays_of(self.data, flow(), job.runner), storage.join(self.out_dir, _FILE)
        with claimed(self.out_dir, {_FILE: {}}, job.options.overwrite), storage.create(url) as raw:
            _write(raw, arrays)
        return [_FILE]


def _write(raw: BinaryIO, table: Arrays) -> None:
    # HDF5 needs to seek, and an upload cannot, so write to a local file first.
    if not raw.seekable():
        with tempfile.TemporaryFile() as local:
            _write(local, table)
            local.seek(0)
            shutil.copyfileobj(local, raw)
        return
    with h5py.File(raw, "w") as file:
        datasets = {name: _create(file, name, facts) for name, facts in table.columns.items()}
        written = dict.fromkeys(table.columns, 0)

        def write(batch: Columns) -> None:
            for name, column in batch.items():
                values = _values(column, datasets[name].dtype)
                if values.size:
                    # Plain assignment would take rows of equal length for one more axis.
                    place = np.s_[written[name] : written[name] + len(values)]
                    datasets[name].write_direct(values, dest_sel=place)
                written[name] += len(values)

        table.for_each_batch(write)


def _create(file: h5py.File, name: str, facts: ColumnFacts) -> h5py.Dataset:
    field = facts.field
    if field.dtype in STRINGS:
        text = h5py.string_dtype("utf-8" if field.dtype == "string" else "ascii")
        dtype = h5py.vlen_dtype(np.uint8) if facts.has_nul else text
    else:
        dtype = np.dtype(np.uint16) if field.dtype == "bfloat16" else numpy_dtype(field.dtype)
    try:
        if field.is_ragged:
            dataset = file.create_dataset(name, (facts.rows,), h5py.vlen_dtype(dtype))
            dataset.attrs[SHAPE_ATTRIBUTE] = field.shape
        else:
            dataset = file.create_dataset(name, (facts.rows, *field.shape), dtype)
    except (ValueError, TypeError) as error:
        raise DatasetError(
            f'HDF5 cannot have a dataset called "{name}" here: {error}. Use --to=npy.'
        ) from None
    if field.dtype == "bfloat16" or facts.has_nul:
        dataset.attrs[DTYPE_ATTRIBUTE] = field.dtype
    return dataset


def _values(column: Column, dtype: np.dtype) -> np.ndarray:
    inner = h5py.check_vlen_dtype(dtype)
    if isinstance(column, Ragged):
        flat = column.values.view(inner)
        rows = [flat[start:stop] for start, stop in itertools.pairwise(column.splits.tolist())]
        return np.fromiter(rows, object, len(rows)).astype(dtype)
    if inner is None:
        return np.ascontiguousarray(column).view(dtype)
    if h5py.check_string_dtype(dtype):
        return column.astype(dtype)
    strings = (np.frombuffer(value, np.uint8) for value in column.flat)
    return np.fromiter(strings, object, column.size).reshape(column.shape).astype(dtype)
