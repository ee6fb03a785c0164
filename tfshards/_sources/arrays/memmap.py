"""Named columns of arrays, each in one or more files, as a source of rows."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Reads, Task, batch_rows, task_rows
from tfshards._format.columns import Cursor, splits_of
from tfshards._format.origins import Origins
from tfshards._format.origins_file import root_of
from tfshards._format.schema import Schema
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays.files import ArrayFile, read_rows

ArrayColumns = Mapping[str, Sequence[ArrayFile]]
# For each column, rows `start` up to `stop` of each array that a task touches.
Work = dict[str, list[tuple[ArrayFile, int, int]]]


def checked_schema(columns: ArrayColumns) -> Schema:
    """Checks that each column's files agree, and that the columns are equally long."""
    for name, (first, *others) in columns.items():
        for other in others:
            if other.field != first.field:
                raise InputError(
                    f'Column "{name}" is {first.field} in {first}, but {other.field} in {other}.'
                )
    lengths = {name: sum(array.rows for array in arrays) for name, arrays in columns.items()}
    for (one, count), (another, other_count) in itertools.pairwise(lengths.items()):
        if count != other_count:
            raise InputError(
                f'Column "{one}" has {count:,} rows ({columns[one][0]}), but "{another}" has '
                f"{other_count:,} ({columns[another][0]}). Check the files, dtypes and shapes."
            )
    return {name: arrays[0].field for name, arrays in columns.items()}


def column_tasks(columns: ArrayColumns, first_row: int = 0) -> Iterator[Task]:
    splits = {name: splits_of([array.rows for array in arrays]) for name, arrays in columns.items()}
    total = int(next(iter(splits.values()))[-1])
    row_bytes = sum(arrays[0].row_bytes for arrays in columns.values())
    cuts = np.arange(0, total, task_rows(row_bytes, total))
    # A compressed array can be read only from its start, so no task begins inside one.
    packed = [
        (splits[name][n], splits[name][n + 1])
        for name, arrays in columns.items()
        for n, array in enumerate(arrays)
        if array.member
    ]
    cuts = np.append(cuts, np.array(packed, np.int64))
    for low, high in packed:
        cuts = cuts[(cuts <= low) | (cuts >= high)]
    for start, stop in itertools.pairwise(np.unique([0, *cuts, total]).tolist()):
        work = {
            name: _pieces(arrays, splits[name], start, stop) for name, arrays in columns.items()
        }
        name = f"{next(iter(work.values()))[0][0]}, rows {start:,} to {stop:,}"
        reads = Reads([piece[0].url for pieces in work.values() for piece in pieces], repr(work))
        yield Task(name, work, stop - start, range(first_row + start, first_row + stop), reads)


def _pieces(
    arrays: Sequence[ArrayFile], splits: np.ndarray, start: int, stop: int
) -> list[tuple[ArrayFile, int, int]]:
    numbers = range(np.searchsorted(splits, start, "right") - 1, np.searchsorted(splits, stop))
    return [
        (arrays[n], max(start - int(splits[n]), 0), min(stop - int(splits[n]), arrays[n].rows))
        for n in numbers
    ]


def read_columns(work: Work, _: Skipped) -> Iterator[Batch]:
    step = batch_rows(sum(pieces[0][0].row_bytes for pieces in work.values()))
    read = functools.partial(read_rows, step=step)
    cursors = {
        name: Cursor(itertools.chain.from_iterable(itertools.starmap(read, pieces)))
        for name, pieces in work.items()
    }
    # A row's origin is its place in the first column's files.
    for array, start, stop in next(iter(work.values())):
        yield from batches_of(cursors, array.url, start, stop, step)


def batches_of(
    cursors: Mapping[str, Cursor], url: str, start: int, stop: int, step: int
) -> Iterator[Batch]:
    """Takes rows `start` up to `stop` of the file `url` from each column, `step` at a time."""
    for first in range(start, stop, step):
        rows = range(first + 1, min(first + step, stop) + 1)
        columns = {name: cursor.take(len(rows)) for name, cursor in cursors.items()}
        yield Batch(columns, Origins.of(without_secrets(url), rows))


def origins_root(urls: Iterable[str]) -> str:
    return root_of(map(without_secrets, urls))


def flow_of(columns: ArrayColumns, schema: Schema) -> Flow:
    first = next(iter(columns.values()))
    rows = sum(array.rows for array in first)
    content = Content(schema, origins_root=origins_root(array.url for array in first))
    return Flow(column_tasks(columns), read_columns, rows, "row", content, num_rows=rows)
