"""`tfshards convert`: a MindRecord plug-in's rows to a dataset."""

from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.choices import BadRows
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.user.sources import PluginTasks
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def convert(
    plugin: storage.PathLike,
    out_dir: storage.PathLike,
    *,
    args: Sequence[str] = (),
    bad_rows: BadRows = "fail",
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
    """
    source, rows = PluginTasks(plugin, args, bad_rows, version), RowOptions(**options)
    return build("convert", source, [Shuffle(rows.seed)], RowShards(out_dir, rows), rows)
