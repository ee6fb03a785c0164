"""`tfshards.write` and `tfshards.write_tasks`: any rows that Python can produce."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._base.words import without_secrets
from tfshards._build import local
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.recipe import HINT, check_version, make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._format.dataset import Dataset
from tfshards._format.schema import Field, Schema, describe, parse_schema
from tfshards._inputs.files import InputFile
from tfshards._sources.user.dicts import RowRules, iterable_source
from tfshards._sources.user.fingerprint import fingerprint
from tfshards._sources.user.inference import infer_schema, take_sample
from tfshards._sources.user.tasks import ReadTask, sampled_schema, task_source
from tfshards._storage import storage


@takes(RowOptions)
def write(
    rows: Iterable[Mapping[str, Any]],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: str = "fail",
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

    Returns:
        The dataset, opened.
    """
    out_dir, write_options = storage.to_url(out_dir), RowOptions(**options)
    _check_iterable("rows", rows, "dicts")
    count = len(rows) if isinstance(rows, list | tuple) else None
    base = Base.of(out_dir, write_options, "write")
    if schema is None and base:
        fields = _plain(base.manifest.schema)
    elif schema is None:
        sample = take_sample(rows := iter(rows))
        fields, rows = _inferred(infer_schema(sample)), itertools.chain(sample, rows)
    else:
        fields = parse_schema(schema)
    rules = RowRules(fields, bad_rows, is_inferred=schema is None)
    recipe = make_recipe("write", {**rules.recipe(), **write_options._recipe()}, None)
    return write_rows(
        Job(out_dir, write_options, recipe, base=base), iterable_source(rows, rules, count), fields
    )


@takes(RowOptions)
def write_tasks(
    read_task: ReadTask,
    tasks: Iterable[Any],
    out_dir: storage.PathLike,
    *,
    schema: Mapping[str, Any] | None = None,
    bad_rows: str = "fail",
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

    Returns:
        The dataset, opened.
    """
    out_dir, write_options = storage.to_url(out_dir), RowOptions(**options)
    if not callable(read_task):
        raise OptionError(f"read_task must be a function of one task; got {read_task!r:.80}.")
    _check_iterable("tasks", tasks, "tasks, such as range(8)")
    check_version(version)
    listed, base = list(tasks), Base.of(out_dir, write_options, "write_tasks")
    taken = list(map(_as_input, listed))
    if base:
        if not base.inputs.listed and base.manifest.recipe["options"].get("num_tasks"):
            raise DatasetError(
                f"{out_dir} was written by version 0.1.0, which did not record its tasks, so "
                "nothing shows which are new. Write them to another folder, and mix the two."
            )
        new = set(base.inputs.new_by_stamp(taken))
        listed = [task for task, each in zip(listed, taken, strict=True) if each in new]
        if not (taken := [each for each in taken if each in new]):
            return base.as_it_is()
    if schema is None and base:
        fields = _plain(base.manifest.schema)
    elif schema is None:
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
    source = task_source(read_task, listed, rules, len(base.inputs.listed) if base else 0)
    return write_rows(Job(out_dir, write_options, recipe, base=base, taken=taken), source, fields)


def _as_input(task: Any) -> InputFile:
    """Describes a task as an input file, so that an append can tell whether it is new.

    The URL is a digest of the task's value. The stamp also covers any local files that the task
    names.
    """
    value, state = (fingerprint([task], with_files=each)[:24] for each in (False, True))
    name = os.fspath(task) if isinstance(task, str | os.PathLike) else ""
    return InputFile(
        f"task {value} {storage.base_name(without_secrets(name))[:80]}".rstrip(), 0, state
    )


def _plain(schema: Schema) -> Schema:
    return {name: Field(field.dtype, field.shape) for name, field in schema.items()}


def _check_iterable(name: str, value: Any, holding: str) -> None:
    can_iterate = isinstance(value, Iterable) or (
        isinstance(value, Sized) and hasattr(value, "__getitem__")
    )
    if isinstance(value, Mapping | str | bytes) or not can_iterate:
        raise OptionError(f"{name} must be an iterable of {holding}; got a {type(value).__name__}.")


def _inferred(schema: Schema) -> Schema:
    log.info(f"The first rows have {describe(schema):.2000}.")
    return schema
