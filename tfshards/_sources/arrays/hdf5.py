"""HDF5 files whose datasets share a first axis, as a source of rows."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Reads, Task, batch_rows, task_rows
from tfshards._format.columns import Column, Cursor, Ragged, splits_of
from tfshards._format.interchange import DTYPE_ATTRIBUTE, SHAPE_ATTRIBUTE
from tfshards._format.schema import STRINGS, Field, Schema, numpy_dtype
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays import matlab
from tfshards._sources.arrays.memmap import batches_of, origins_root
from tfshards._storage import storage

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")

_MAX_DEPTH = 64
_MAX_BLOCK_BYTES = 1 << 28


class Table(NamedTuple):
    """The chosen datasets of one file."""

    url: str
    rows: int
    schema: Schema
    row_bytes: int
    chunk_rows: list[int]  # The rows in one chunk of each compressed dataset, widest dataset first.
    matlab_rows: str


@contextlib.contextmanager
def _opened(url: str) -> Iterator[h5py.File]:
    with contextlib.suppress(ModuleNotFoundError):
        # Importing it registers its filters. A worker that was not forked must do that itself.
        importlib.import_module("hdf5plugin")
    with storage.reporting(url), storage.open_file(url) as raw:
        try:
            with h5py.File(raw, "r") as file:
                yield file
        except (OSError, RuntimeError, KeyError, OverflowError) as error:
            # The library reports bad content as an OSError with no number.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            kinds.require(url, url, ["hdf5"])
            raise InputError(f"{url} is cut short, damaged or no HDF5 file: {error}.") from None


def _datasets(
    group: h5py.Group, skipped: Skipped, path: tuple[Any, ...] = ()
) -> Iterator[h5py.Dataset]:
    if len(path) > _MAX_DEPTH:
        raise InputError(
            f"HDF5 groups are nested more than {_MAX_DEPTH} deep at {group.name[:200]}."
        )
    for name in sorted(group, key=str):
        if isinstance(name, bytes):
            skipped.add("hdf5_names_not_in_utf8", example=f"{name!r}.")
        elif name in matlab.OWN_GROUPS and not path:
            continue
        elif not isinstance(group.get(name, getlink=True), h5py.HardLink):
            skipped.add("hdf5_links")
        elif isinstance(item := group[name], h5py.Dataset):
            yield item
        elif isinstance(item, h5py.Group) and item.id not in (*path, group.id):
            yield from _datasets(item, skipped, (*path, group.id))


def column_names(url: str) -> list[str]:
    with _opened(url) as file:
        return [dataset.name[1:] for dataset in _datasets(file, Skipped())]


def open_table(
    file: InputFile, columns: Sequence[str], skipped: Skipped, matlab_rows: str = "first"
) -> Table:
    """Describes the datasets called `columns`, or all that have rows."""
    with _opened(file.url) as opened:
        datasets = _datasets(opened, Skipped() if columns else skipped)
        found = {each.name[1:]: matlab.as_saved(each, matlab_rows) for each in datasets}
        for name in columns:
            if name not in found or not found[name].shape:
                raise InputError(
                    f'{file.url} has no column "{name}" with rows (found: {", ".join(found)}).'
                )
        chosen = {name: found[name] for name in columns or found if found[name].shape}
        skipped.add("hdf5_scalars", 0 if columns else len(found) - len(chosen))
        if not chosen:
            raise InputError(f"{file.url} has no dataset with rows.")
        matlab.check(chosen, file.url, skipped)
        first, *others = chosen
        rows = len(chosen[first])
        for name in others:
            if len(chosen[name]) != rows:
                raise InputError(
                    f'{file.url}: column "{first}" has {rows:,} rows, but "{name}" has '
                    f"{len(chosen[name]):,}. Choose columns of one length with --columns."
                    f"{matlab.hint(chosen)}"
                )
        schema = {name: _field(each, file.url) for name, each in chosen.items()}
        by_width = sorted(chosen.values(), key=_row_bytes, reverse=True)
        chunk_rows = [each.chunks[0] for each in by_width if _is_filtered(each)]
        row_bytes = sum(map(_row_bytes, by_width))
        # Variable-length values are never compressed, so the file's size is a good estimate.
        if any(each.dtype.hasobject for each in by_width):
            row_bytes = max(row_bytes, (file.size or 0) // max(rows, 1))
        return Table(file.url, rows, schema, row_bytes, chunk_rows, matlab_rows)


def _is_filtered(dataset: h5py.Dataset) -> bool:
    return bool(dataset.chunks and dataset.id.get_create_plist().get_nfilters())


def _row_bytes(dataset: h5py.Dataset) -> int:
    return math.prod(dataset.shape[1:]) * dataset.dtype.itemsize


def _field(dataset: h5py.Dataset, url: str) -> Field:
    dtype, shape = dataset.dtype.base, (*dataset.shape[1:], *dataset.dtype.shape)
    marked = dataset.attrs.get(DTYPE_ATTRIBUTE)
    try:
        if dataset.is_virtual or dataset.external:
            raise OptionError("its data lies in other files. Import those.")
        plan = dataset.id.get_create_plist()
        for code, _, _, name in map(plan.get_filter, range(plan.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise OptionError(
                    f"it needs the filter {name.decode(errors='replace') or code}. Run `pip "
                    "install hdf5plugin`, which has the common ones."
                )
        if text := h5py.check_string_dtype(dtype):
            return Field("string" if text.encoding == "utf-8" else "bytes", shape)
        if (inner := h5py.check_vlen_dtype(dtype)) is None:
            return Field(marked if marked == "bfloat16" else dtype.name, shape)
        if marked in STRINGS:
            return Field(marked, shape)
        if shape:
            raise OptionError("each of its rows has several lengths.")
        shape = tuple(np.ravel(dataset.attrs.get(SHAPE_ATTRIBUTE, -1)).tolist())
        return Field(marked or np.dtype(inner).name, shape)
    except OptionError as error:
        raise InputError(
            f'{url}: column "{dataset.name[1:]}" of {dtype} cannot be imported: {error} '
            "To leave it out, name the others with --columns."
        ) from None


def check_alike(tables: Sequence[Table]) -> None:
    first = tables[0]
    for table in tables[1:]:
        for name in {**first.schema, **table.schema}:
            one, other = (each.schema.get(name, "missing") for each in (first, table))
            if one != other:
                raise InputError(
                    f'Column "{name}" is {one} in {first.url}, but {other} in {table.url}.'
                )


def flow_of(tables: Sequence[Table]) -> Flow:
    total = sum(table.rows for table in tables)

    def tasks() -> Iterator[Task]:
        first = 0
        for table in tables:
            step = _aligned(task_rows(table.row_bytes, total), table.chunk_rows)
            for start in range(0, table.rows, step):
                stop = min(start + step, table.rows)
                name = f"{table.url}, rows {start:,} to {stop:,}"
                rows = range(first + start, first + stop)
                yield Task(name, (table, start, stop), len(rows), rows, Reads([table.url], name))
            first += table.rows

    content = Content(tables[0].schema, origins_root=origins_root(each.url for each in tables))
    return Flow(tasks(), _read, total, "row", content, num_rows=total)


def _aligned(rows: int, chunk_rows: list[int]) -> int:
    """Rounds up the number of rows in a task, so that tasks end on the boundaries of chunks.

    If aligning with every dataset would make tasks too large, they align only with the widest, and
    are made large enough that few chunks of the others are cut.

    >>> _aligned(1000, []), _aligned(1000, [64, 96]), _aligned(1000, [101, 997, 89])
    (1000, 1152, 15958)
    """
    unit = math.lcm(*chunk_rows)
    if unit > 16 * max([rows, *chunk_rows]):
        rows, unit = max(rows, 16 * max(chunk_rows)), chunk_rows[0]
    return -(-rows // unit) * unit


def _read(work: tuple[Table, int, int], _: Skipped) -> Iterator[Batch]:
    table, start, stop = work
    step = batch_rows(table.row_bytes)
    with _opened(table.url) as file:
        datasets = {n: matlab.as_saved(file[n], table.matlab_rows) for n in table.schema}
        cursors = {
            name: Cursor(_blocks(datasets[name], field, start, stop, step))
            for name, field in table.schema.items()
        }
        yield from batches_of(cursors, table.url, start, stop, step)


def _blocks(
    dataset: h5py.Dataset, field: Field, start: int, stop: int, step: int
) -> Iterator[Column]:
    """Yields a dataset's rows in blocks of whole chunks, so that none is decompressed twice."""
    if _is_filtered(dataset):
        chunk, most = dataset.chunks[0], max(_MAX_BLOCK_BYTES // max(_row_bytes(dataset), 1), 1)
        step = min(-(-step // chunk) * chunk, most)
    while start < stop:
        after = min(start - start % step + step, stop)
        yield _column(dataset[start:after], dataset, field)
        start = after


def _column(values: np.ndarray, dataset: h5py.Dataset, field: Field) -> Column:
    if field.dtype in STRINGS:
        is_text = h5py.check_string_dtype(dataset.dtype.base)
        return values.astype(object) if is_text else np.frompyfunc(np.ndarray.tobytes, 1, 1)(values)
    dtype = numpy_dtype(field.dtype)
    if not field.is_ragged:
        return values.view(dtype) if field.dtype == "bfloat16" else values.astype(dtype, copy=False)
    stored = np.dtype(h5py.check_vlen_dtype(dataset.dtype))
    # h5py leaves the bytes of such rows in the file's order, whatever dtype it gives them.
    flat = np.frombuffer(b"".join([row.tobytes() for row in values]), stored)
    flat = flat.view(dtype) if field.dtype == "bfloat16" else flat.astype(dtype)
    return Ragged(flat, splits_of(list(map(len, values))))
