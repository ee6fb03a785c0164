"""`tfshards convert`: a MindRecord plug-in's rows to a dataset."""

import dataclasses
import os
from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.errors import InputError, OptionError
from tfshards._build import local
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.recipe import check_version, make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._format.dataset import Dataset
from tfshards._format.recipe import Recipe
from tfshards._format.redaction import with_hidden_args
from tfshards._sources.user.dicts import RowRules
from tfshards._sources.user.fingerprint import fingerprint
from tfshards._sources.user.plugin import Plugin
from tfshards._sources.user.tasks import task_source
from tfshards._storage import storage


@takes(RowOptions)
def convert(
    plugin: storage.PathLike,
    out_dir: storage.PathLike,
    *,
    args: Sequence[str] = (),
    bad_rows: str = "fail",
    version: str | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Runs the tasks of a MindRecord plug-in, an `mr_api.py`, in worker processes.

    Args:
        plugin: The plug-in's file, its folder, or the name of its module or package.
        out_dir: The dataset's folder.
        args: The plug-in's own arguments. At the command line they follow `--`. The dataset keeps
            only a digest of them.
        bad_rows: Whether a row that does not fit the schema should `fail` the run, or be counted
            and left out (`skip`).
        version: Any label, such as `1`, that you change whenever the plug-in or the data that it
            reads changes. With a version, a rerun keeps finished work. Without one, every run does
            all the tasks.

    Returns:
        The dataset, opened.
    """
    out_dir, write = storage.to_url(out_dir), RowOptions(**options)
    if isinstance(args, str):
        raise OptionError("args must be a list of strings; got one string.")
    check_version(version)
    name, arguments = os.fspath(plugin), list(map(str, args))
    facts = local.call_in_worker(Plugin(name, arguments).facts, f"the import of {name}")
    base = Base.of(out_dir, write, "convert")
    if write.index_fields is None and not base:
        write = dataclasses.replace(write, index_fields=facts.index_fields)
    rules = RowRules(facts.schema, bad_rows, flattens=True)
    settings = {
        **with_hidden_args({"args": arguments}),
        "version": version,
        "num_tasks": facts.num_tasks,
        "files_in_args_sha256": fingerprint([each.partition("=")[2] or each for each in arguments]),
        **{f"{key}_sha256": digest for key, digest in facts.lists.items()},
    }
    recipe = make_recipe("convert", {**settings, **rules.recipe(), **write._recipe()}, facts.files)
    if base and _has_run(base, recipe):
        return base.as_it_is()
    source = task_source(Plugin(name, arguments, facts), range(facts.num_tasks), rules)
    return write_rows(
        Job(out_dir, write, recipe, base=base, taken=facts.files), source, facts.schema
    )


def _has_run(base: Base, recipe: Recipe) -> bool:
    """Whether the dataset already has the rows of a run with the same arguments.

    A task's number does not show what the task reads, so an append treats each list of arguments as
    one input.
    """
    new = recipe["options"]
    for run in [base.manifest.recipe, *base.manifest.appends]:
        old = with_hidden_args(run["options"])
        if old.get("args_sha256") == new["args_sha256"]:
            facts = [name for name in new if name == "num_tasks" or name.endswith("_sha256")]
            if any(old.get(name) != new[name] for name in facts):
                raise InputError(
                    f"The plug-in now has other tasks than when these arguments went into "
                    f"{base.path}, and nothing shows which are new. Give it arguments that name "
                    "only the new data, or write the whole dataset again with --overwrite."
                )
            return True
    return False
