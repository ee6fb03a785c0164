"""`tfshards import-files`: labelled folders and WebDataset tars to a row dataset."""

import dataclasses
from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import as_names
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.keywords import SampleKeywords
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.samples.finding import find_samples
from tfshards._sources.samples.labelled import LabelledFiles
from tfshards._sources.samples.webdataset import Tars
from tfshards._stages.columns.options import SampleOptions
from tfshards._stages.columns.stage import TypedColumns
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keys import by_fields
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(SplitOptions, RowOptions)
def import_files(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    labels: Sequence[str] = (),
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    bad_rows: str = "fail",
    **options: Unpack[SampleKeywords],
) -> Dataset:
    """Imports folders that have a subfolder for each label, or WebDataset's tar files.

    Each file keeps its bytes, so an image stays encoded. Nothing is extracted to disk.

    Args:
        inputs: A folder, tar file or glob, or a list of them.
        out_dir: The dataset's folder.
        labels: The subfolders' names, in the order in which to number them, such as `cat,dog`. By
            default, the names that are found, sorted.
        columns: The members of a tar's samples to take, such as `jpg,cls`. By default, all.
        optional: The members that a sample may lack. Each becomes a list of one value or none.
        bad_rows: Whether a sample that lacks a member should `fail` the run, or be counted and
            left out (`skip`).
    """
    splits, rows = among(options, SplitOptions), among(options, RowOptions)
    found = find_samples(inputs, storage.to_url(out_dir), splits.of_files)
    unused = {"labels": labels} if found.tars else {"columns": columns, "optional": optional}
    for flag, value in unused.items():
        if value:
            kind = "tars" if found.tars else "folders"
            log.warning(f"--{flag} has no effect, since the inputs are {kind}.")
    source: Tars | LabelledFiles
    if found.tars:
        source = Tars(found.tars, as_names("optional", optional), bad_rows, found.skipped)
        members = SampleOptions(columns=tuple(as_names("columns", columns)))
        stages = TypedColumns(members).with_holdout(splits)
    else:
        classes = as_names("labels", labels) or found.labels
        source = LabelledFiles(found.samples, classes, found.skipped)
        # A label's number depends on the other labels, so its name is the key.
        names = ["label_name" if name == "label" else name for name in splits.holdout_key]
        splits = dataclasses.replace(splits, holdout_key=names)
        stages = [Holdout(splits, "row", content := by_fields([source.field]), content)]
    sink = RowShards(out_dir, rows)
    return build("import-files", source, [*stages, Shuffle(rows.seed)], sink, rows)
