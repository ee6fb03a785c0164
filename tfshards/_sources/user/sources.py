"""The sources that run a user's own code: an iterable, a function of tasks, and a plug-in."""

import dataclasses
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, OptionError
from tfshards._base.words import without_secrets
from tfshards._build import local
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.recipe import HINT
from tfshards._build.settings import Settings
from tfshards._flow import flow as flows
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Task
from tfshards._format.redaction import with_hidden_args
from tfshards._format.schema import Field, Schema, describe, parse_schema
from tfshards._inputs.files import InputFile, existing_files
from tfshards._sources.user import tasks as user_tasks
from tfshards._sources.user.dicts import RowRules
from tfshards._sources.user.fingerprint import fingerprint
from tfshards._sources.user.inference import infer_schema, take_sample
from tfshards._sources.user.plugin import Plugin
from tfshards._storage import storage


def _rules(
    job: Job, schema: Mapping[str, Any] | None, bad_rows: str, infer: Callable[[], Schema]
) -> RowRules:
    """Declares the schema: the user's, or that of the dataset to append to, or an inferred one."""
    if schema is not None:
        fields = parse_schema(schema)
    elif job.earlier:
        fields = {name: Field(f.dtype, f.shape) for name, f in job.earlier.schema.items()}
    else:
        log.info(f"The first rows have {describe(fields := infer()):.2000}.")
    job.declare((rules := RowRules(fields, bad_rows, is_inferred=schema is None)).settings)
    return rules


def _check_iterable(name: str, value: Any, holding: str) -> None:
    is_sequence = isinstance(value, Sized) and hasattr(value, "__getitem__")
    if isinstance(value, Mapping | str | bytes) or not (isinstance(value, Iterable) or is_sequence):
        raise OptionError(f"{name} must be an iterable of {holding}; got a {type(value).__name__}.")


def _check_version(version: object) -> None:
    if version is not None and type(version) not in (str, int):
        raise OptionError(
            f'version must be a string or a number, such as "1"; got {version!r:.80}.'
        )


@dataclasses.dataclass
class Rows(Source):
    """Dicts that are read in the caller's process, and encoded by workers."""

    rows: Iterable[Any]
    schema: Mapping[str, Any] | None
    bad_rows: str

    def open(self, job: Job) -> Flow:
        _check_iterable("rows", self.rows, "dicts")
        count = len(self.rows) if isinstance(self.rows, list | tuple) else None
        rest, sample = iter(self.rows), list[Any]()

        def infer() -> Schema:
            sample.extend(take_sample(rest))
            return infer_schema(sample)

        rules = _rules(job, self.schema, self.bad_rows, infer)
        batches = rules.batches(itertools.chain(sample, rest), "", job.skipped)
        tasks, content = _grouped(batches), Content(rules.schema)
        return Flow(tasks, lambda work, _: iter(work), count, "row", content)


def _grouped(batches: Iterator[Batch]) -> Iterator[Task]:
    work, size, first = list[Batch](), 0, 0
    for batch in itertools.chain(batches, [None]):
        if batch:
            work.append(batch)
            size += batch.size
        if work and (batch is None or size >= flows.TASK_BYTES):
            numbers = range(first, first := first + sum(each.count for each in work))
            yield Task(f"the rows from {numbers.start:,}", work, len(numbers), numbers)
            work, size = [], 0


@dataclasses.dataclass
class Tasks(Source):
    """`tfshards.write_tasks` describes the attributes."""

    read_task: user_tasks.ReadTask
    tasks: Iterable[Any]
    schema: Mapping[str, Any] | None
    bad_rows: str
    version: str | int | None

    def open(self, job: Job) -> Flow:
        if not callable(read := self.read_task):
            raise OptionError(f"read_task must be a function of one task; got {read!r:.80}.")
        _check_iterable("tasks", self.tasks, "tasks, such as range(8)")
        _check_version(self.version)
        tasks, first = [(task, _as_input(task, job.out_dir)) for task in self.tasks], 0
        files = {each: _file_at(task) for task, each in tasks}
        if job.appending:
            known = job.appending.inputs
            first = sum(each.file.url.startswith("task ") for each in known.listed)
            if not first and job.appending.manifest.recipe["options"].get("num_tasks"):
                raise DatasetError(
                    f"{job.out_dir} was written by version 0.1.0, which did not record its tasks, "
                    "so nothing shows which are new. Write them to another folder, and mix the two."
                )
            new = known.new_tasks(files) or job.end_early()
            tasks = [pair for pair in tasks if pair[1] in new]
        listed, named = [task for task, _ in tasks], [f for _, e in tasks if (f := files[e])]
        job.inputs, job.taken = [], [*(each for _, each in tasks), *named]
        job.task_paths = [file.url for file in named]
        sample = functools.partial(user_tasks.sampled_schema, read, listed)
        infer = functools.partial(local.call_in_worker, sample, "the first rows")
        rules = _rules(job, self.schema, self.bad_rows, infer)
        hints = {f"read_task{HINT}": fingerprint(read), f"tasks{HINT}": fingerprint(listed)}
        job.declare(Settings(options={"num_tasks": len(listed), "version": self.version, **hints}))
        return user_tasks.flow_of(read, listed, rules, first)


def _file_at(task: Any) -> InputFile | None:
    is_path = isinstance(task, str | os.PathLike) and os.path.isfile(task)
    return existing_files([os.path.abspath(task)])[0] if is_path else None


def _as_input(task: Any, out_dir: str) -> InputFile:
    """Describes a task as an input file, so that an append can tell whether it is new.

    The URL is a digest of the task's value. The stamp also covers any local files that the task
    names, and after a space those in the folder that it is the path of.
    """
    value, state = (fingerprint([task], with_files=each)[:24] for each in (False, True))
    name = os.fspath(task) if isinstance(task, str | os.PathLike) else ""
    url = f"task {value} {storage.base_name(without_secrets(name))[:80]}".rstrip()
    # A task such as "." or "/" is no folder of data.
    own = (os.path.abspath(each) for each in (".", out_dir))
    if os.path.isdir(name) and not any(Path(e).is_relative_to(os.path.abspath(name)) for e in own):
        state += f" {fingerprint(_sizes_in(Path(name)), with_files=False)[:24]}"
    return InputFile(url, 0, state)


def _sizes_in(folder: Path) -> list[tuple[str, int]]:
    """Returns the name and size of each file in a folder, at any depth, that is not hidden."""
    names = glob.glob("**", root_dir=folder, recursive=True)
    return sorted((n, os.path.getsize(folder / n)) for n in names if os.path.isfile(folder / n))


@dataclasses.dataclass
class PluginTasks(Source):
    """`tfshards.convert` describes the attributes."""

    plugin: storage.PathLike
    args: Sequence[str]
    bad_rows: str
    version: str | None

    def open(self, job: Job) -> Flow:
        if isinstance(self.args, str):
            raise OptionError("args must be a list of strings; got one string.")
        _check_version(self.version)
        name, arguments = os.fspath(self.plugin), list(map(str, self.args))
        facts = local.call_in_worker(Plugin(name, arguments).facts, f"the import of {name}")
        values = [each.partition("=")[2] or each for each in arguments]
        tasks = {"num_tasks": facts.num_tasks, "files_in_args_sha256": fingerprint(values)}
        tasks |= {f"{key}_sha256": digest for key, digest in facts.lists.items()}
        hidden = with_hidden_args({"args": arguments})
        rules = RowRules(facts.schema, self.bad_rows, flattens=True)
        _end_if_appended(job, hidden, tasks)
        job.declare(Settings(options={**hidden, "version": self.version, **tasks}) | rules.settings)
        job.inputs = job.taken = facts.files
        flow = user_tasks.flow_of(Plugin(name, arguments, facts), range(facts.num_tasks), rules)
        content = Content(facts.schema, index_fields=facts.index_fields)
        return dataclasses.replace(flow, content=content)


def _end_if_appended(job: Job, arguments: Mapping[str, Any], tasks: Mapping[str, Any]) -> None:
    """Ends an append if the dataset already has the rows of a run with the same arguments.

    A task's number does not show what the task reads, so each list of arguments is one input.
    """
    if not job.earlier:
        return
    for run in [job.earlier.recipe, *job.earlier.appends]:
        if arguments.items() <= (earlier := with_hidden_args(run["options"])).items():
            if not tasks.items() <= earlier.items():
                raise InputError(
                    f"The plug-in now has other tasks than when these arguments went into "
                    f"{job.out_dir}, and nothing shows which are new. Give it arguments that name "
                    "only the new data, or write the whole dataset again with --overwrite."
                )
            job.end_early()
