"""`tfshards.write` and `tfshards.write_tasks`: any rows that Python can produce."""

from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import Unpack

from tfshards._base.choices import BadRows
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.user.sources import Rows, Tasks
from tfshards._sources.user.tasks import ReadTask
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def write(
    rows: Iterable[Mapping[str, Any]],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: BadRows = "fail",
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Writes rows as they come, in bounded memory.

    Args:
        rows: Any iterable of dicts. It is iterated once, in this process.
        out_dir: The dataset's folder.
        schema: Each field's dtype, or `(dtype, shape)` with -1 for a free axis. By default, it is
            inferred from the first 1,000 rows.
        bad_rows: Whether a row that does not fit the schema should `fail` the run, or be counted
            and left out (`skip`).
    """
    source, own = Rows(rows, schema, bad_rows), RowOptions(**options)
    return build("write", source, [Shuffle(own.seed)], RowShards(out_dir, own), own)


@takes(RowOptions)
def write_tasks(
    read_task: ReadTask,
    tasks: Iterable[Any],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: BadRows = "fail",
    version: str | int | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Writes the rows of many tasks, which run in parallel. The rows keep the order of the tasks.

    Args:
        read_task: A function that takes one task and yields its rows as dicts. It runs in a worker
            process. It may be called more than once for a task, and must then give the same rows.
        tasks: The values to call `read_task` with. Each can be anything that can be pickled, such
            as a file name or a range.
        out_dir: The dataset's folder.
        schema: As for `write`. By default, it is inferred from the first rows of a few tasks.
        bad_rows: Whether a row that does not fit the schema should `fail` the run, or be counted
            and left out (`skip`).
        version: Any label, such as `1`, that you change whenever the code or the data that it reads
            changes. With a version, a rerun keeps finished work. Without one, every call runs all
            the tasks.
    """
    source, rows = Tasks(read_task, tasks, schema, bad_rows, version), RowOptions(**options)
    return build("write_tasks", source, [Shuffle(rows.seed)], RowShards(out_dir, rows), rows)
