"""Columns as flat files: `.npy`, or memmaps with no header."""

import contextlib
import math
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfshards._build.job import Job
from tfshards._flow.flow import Flow
from tfshards._format.columns import Column, Columns, flatten
from tfshards._format.schema import STRINGS, numpy_dtype
from tfshards._format.stored import Stored
from tfshards._format.token_columns import PADDING_COLUMN
from tfshards._sinks.exports.arrays import ColumnFacts, arrays_of
from tfshards._sinks.exports.export import Export, claimed
from tfshards._storage import storage

_MAX_FIXED_WIDTH = 1024


class Flat(Export):
    """Writes a file for each column. One `with_header` is an `.npy` file."""

    def __init__(self, data: Stored, out_dir: str, *, with_header: bool) -> None:
        super().__init__(data, out_dir)
        self._with_header = with_header

    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        arrays, with_header = arrays_of(self.data, flow(), job.runner), self._with_header
        # kNN-LM opens a datastore as headerless files called PREFIX_keys.npy and PREFIX_vals.npy.
        is_store = {"keys", "vals"} <= set(arrays.columns) <= {"keys", "vals", "lang"}
        pattern = "{}.npy" if with_header else "dstore_{}.npy" if is_store else "{}.bin"
        columns = arrays.columns.items()
        files = [file for each in columns for file in _flat_files(*each, pattern, with_header)]
        described = {file.name: file.describe() for file in files}
        if length := self.data.manifest.pack_length:
            described[pattern.format(PADDING_COLUMN)]["pack_length"] = length
        with (
            claimed(self.out_dir, described, job.options.overwrite),
            contextlib.ExitStack() as stack,
        ):
            urls = (storage.join(self.out_dir, name) for name in described)
            opened = [stack.enter_context(storage.create(url)) for url in urls]
            for file, raw in zip(files, opened, strict=True):
                file.begin(raw, with_header)

            def append(batch: Columns) -> None:
                for file, raw in zip(files, opened, strict=True):
                    file.append(raw, batch[file.column])

            arrays.for_each_batch(append)
        return list(described)


class FlatFile(NamedTuple):
    """One array to write. `convert` turns a batch of its column into the array's next values."""

    name: str
    column: str
    dtype: np.dtype
    shape: tuple[int, ...]
    convert: Callable[[Column], np.ndarray]
    starts_with_zero: bool = False

    def begin(self, file: BinaryIO, with_header: bool) -> None:
        if with_header:
            descr = np.lib.format.dtype_to_descr(self.dtype)
            header = {"descr": descr, "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(file, header)
        if self.starts_with_zero:
            file.write(bytes(self.dtype.itemsize))

    def append(self, file: BinaryIO, column: Column) -> None:
        values = np.ascontiguousarray(self.convert(column), self.dtype)
        file.write(values.reshape(-1).view(np.uint8).data)

    def describe(self) -> dict[str, Any]:
        dtype = self.dtype.str if self.dtype.kind in "US" else self.dtype.name
        return {"column": self.column, "dtype": dtype, "shape": list(self.shape)}


def _flat_files(
    name: str, facts: ColumnFacts, pattern: str, with_header: bool
) -> Iterator[FlatFile]:
    """Yields a column's values, and its offsets if its rows or strings differ in length."""
    field, is_text = facts.field, facts.field.dtype in STRINGS
    # A field's name is the user's text: it must not lead out of the folder, or clash with offsets.
    stem = urllib.parse.quote(name, safe=" ").replace(".", "%2E")
    main, shape = pattern.format(stem), (facts.rows, *field.shape)
    if not is_text and not field.is_ragged:
        yield FlatFile(main, name, numpy_dtype(field.dtype), shape, np.asarray)
    elif is_text and with_header and not facts.has_nul and facts.widest <= _MAX_FIXED_WIDTH:
        kind, convert = ("U", _decoded) if field.dtype == "string" else ("S", np.asarray)
        yield FlatFile(main, name, np.dtype(f"{kind}{max(facts.widest, 1)}"), shape, convert)
    else:
        dtype = np.dtype(np.uint8) if is_text else numpy_dtype(field.dtype)
        yield FlatFile(main, name, dtype, (facts.values,), _end_to_end)
        offsets = pattern.format(f"{stem}.offsets")
        count = math.prod(shape) if is_text else facts.rows
        yield FlatFile(offsets, name, np.dtype(np.int64), (count + 1,), _Ends(is_text), True)


def _decoded(column: Column) -> np.ndarray:
    texts = flatten(column).values
    return np.array([text.decode("utf-8", "surrogateescape") for text in texts], object)


def _end_to_end(column: Column) -> np.ndarray:
    values = flatten(column).values
    return np.frombuffer(b"".join(values), np.uint8) if values.dtype == object else values


class _Ends:
    """Returns the end offset of each row or string, and keeps counting from batch to batch."""

    def __init__(self, is_text: bool) -> None:
        self._is_text, self._done = is_text, 0

    def __call__(self, column: Column) -> np.ndarray:
        values, splits = flatten(column)
        lengths = list(map(len, values)) if self._is_text else np.diff(splits)
        ends = self._done + np.cumsum(lengths, dtype=np.int64)
        self._done += int(np.sum(lengths))
        return ends
