"""`tfshards.write` and `tfshards.write_tasks`: any rows that Python can produce."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._build import local
from tfshards._build.job import Job
from tfshards._build.options import RowOptions
from tfshards._build.recipe import HINT, check_version, make_recipe
from tfshards._build.rows import write_rows
from tfshards._format import storage
from tfshards._format.dataset import Dataset
from tfshards._format.schema import Schema, describe, parse_schema
from tfshards._sources.user.fingerprint import fingerprint
from tfshards._sources.user.inference import infer_schema, take_sample
from tfshards._sources.user.rows import RowRules, iterable_source
from tfshards._sources.user.tasks import ReadTask, sampled_schema, task_source


def write(
    rows: Iterable[Mapping[str, Any]],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: str = "fail",
    **options: Any,
) -> Dataset:
    """Writes rows as they come, in bounded memory.

    Args:
        rows: Any iterable of dicts. It is gone through once, in this process.
        out_dir: The dataset's folder.
        schema: Each field's dtype, or `(dtype, shape)` with -1 for a free axis. By default, it is
            inferred from the first 1,000 rows.
        bad_rows: `skip` counts the rows that do not fit the schema, instead of stopping.
        **options: `num_shards`, `seed`, `index_fields`, `store_as`, `workers`, `overwrite`,
            `runner` and `beam_options`.

    Returns:
        The dataset, opened.
    """
    out_dir, write_options = storage.to_url(out_dir), RowOptions(**options)
    _check_iterable("rows", rows, "dicts")
    count = len(rows) if isinstance(rows, list | tuple) else None
    if schema is None:
        sample = take_sample(rows := iter(rows))
        fields, rows = _inferred(infer_schema(sample)), itertools.chain(sample, rows)
    else:
        fields = parse_schema(schema)
    rules = RowRules(fields, bad_rows, is_inferred=schema is None)
    recipe = make_recipe("write", {**rules.recipe(), **write_options._recipe()}, None)
    return write_rows(
        Job(out_dir, write_options, recipe), iterable_source(rows, rules, count), fields
    )


def write_tasks(
    read_task: ReadTask,
    tasks: Iterable[Any],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: str = "fail",
    version: str | int | None = None,
    **options: Any,
) -> Dataset:
    """Writes the rows of many tasks, which run in parallel. The rows keep the order of the tasks.

    Args:
        read_task: Yields one task's rows, a dict each, in a worker process. It may be called more
            than once for a task, and must then give the same rows.
        tasks: Anything that can be pickled, such as file names or ranges.
        out_dir: The dataset's folder.
        schema: As for `write`. By default, it is inferred from the first rows of a few tasks.
        bad_rows: `skip` counts the rows that do not fit the schema, instead of stopping.
        version: Your name for this state of the code and of all that it reads. With one, a rerun
            keeps finished work. Without one, every call runs all the tasks.
        **options: `num_shards`, `seed`, `index_fields`, `store_as`, `workers`, `overwrite`,
            `runner` and `beam_options`.

    Returns:
        The dataset, opened.
    """
    out_dir, write_options = storage.to_url(out_dir), RowOptions(**options)
    if not callable(read_task):
        raise OptionError(f"read_task must be a function of one task; got {read_task!r:.80}.")
    _check_iterable("tasks", tasks, "tasks, such as range(8)")
    check_version(version)
    listed = list(tasks)
    if schema is None:
        sample = functools.partial(sampled_schema, read_task, listed)
        fields = _inferred(local.call_in_worker(sample, "the first rows"))
    else:
        fields = parse_schema(schema)
    rules = RowRules(fields, bad_rows, is_inferred=schema is None)
    settings = {
        "num_tasks": len(listed),
        "version": version,
        f"read_task{HINT}": fingerprint(read_task),
        f"tasks{HINT}": fingerprint(listed),
    }
    recipe = make_recipe(
        "write_tasks", {**settings, **rules.recipe(), **write_options._recipe()}, []
    )
    return write_rows(
        Job(out_dir, write_options, recipe), task_source(read_task, listed, rules), fields
    )


def _check_iterable(name: str, value: Any, holding: str) -> None:
    can_iterate = isinstance(value, Iterable) or (
        isinstance(value, Sized) and hasattr(value, "__getitem__")
    )
    if isinstance(value, Mapping | str | bytes) or not can_iterate:
        raise OptionError(f"{name} must be an iterable of {holding}; got a {type(value).__name__}.")


def _inferred(schema: Schema) -> Schema:
    log.info(f"The first rows have {describe(schema)}.")
    return schema
