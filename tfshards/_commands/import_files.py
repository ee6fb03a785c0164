"""`tfshards import-files`: labelled or captioned files and WebDataset tars to a row dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.choices import BadRows
from tfshards._base.errors import as_names, by_name
from tfshards._build.build import Source, build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.keywords import SampleKeywords
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.samples.described import AddFiles, DescribedFiles
from tfshards._sources.samples.finding import find_samples
from tfshards._sources.samples.labelled import LabelledFiles, without_strays
from tfshards._sources.samples.webdataset import Tars
from tfshards._stages.columns.options import SampleOptions, TableOptions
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
    dtype: Sequence[str] | Mapping[str, Any] = (),
    bad_rows: BadRows = "fail",
    **options: Unpack[SampleKeywords],
) -> Dataset:
    """Imports folders of files with labels or captions, or WebDataset's tar files.

    Each file keeps its bytes, so an image stays encoded. Nothing is extracted to disk. A
    `metadata.jsonl`, `.csv` or `.parquet` beside the files gives them its columns.

    Args:
        inputs: A folder, tar file or glob, or a list of them.
        out_dir: The dataset's folder.
        labels: The subfolders' names, in the order in which to number them, such as `cat,dog`. By
            default, the names that are found, sorted.
        columns: The members of a tar's samples to take, such as `jpg,cls`, or the columns of the
            metadata. By default, all.
        optional: The members that a sample may lack. Each becomes a list of one value or none.
        dtype: The dtype of a column of the metadata, as for `import_table`.
        bad_rows: Whether a sample that lacks a member, its file or its row of metadata should
            `fail` the run, or be counted and left out (`skip`).
    """
    splits, rows = among(options, SplitOptions), among(options, RowOptions)
    found = find_samples(inputs, storage.to_url(out_dir), splits.of_files, bad_rows)
    given = {"labels": labels, "columns": columns, "optional": optional, "dtype": dtype}
    labels = as_names("labels", labels) or found.labels
    columns = tuple(as_names("columns", columns))
    source: Source
    if found.tars:
        kind, used = "tars", ["columns", "optional"]
        source = Tars(found.tars, as_names("optional", optional), bad_rows, found.skipped)
        stages = TypedColumns(SampleOptions(columns=columns)).with_holdout(splits)
    elif found.tables:
        kind, used = "files with metadata", ["columns", "dtype"]
        source = DescribedFiles(found.samples, labels, found.skipped, found.tables, bad_rows)
        used += ["labels"] if source.labels else []
        typed = TypedColumns(TableOptions(columns=columns, dtypes=by_name("dtype", dtype)))
        stages = [typed, AddFiles(source), _holdout(splits, source)]
        # A key of the metadata's alone need not be among the columns, and may have nulls or lists.
        own_fields = {"all", *(source.content().schema or ())}
        if splits.holdout_key and own_fields.isdisjoint(splits.holdout_key):
            stages.insert(0, stages.pop())
    else:
        kind, used = "folders", ["labels"]
        samples, field = without_strays(found.samples, found.skipped)
        source = LabelledFiles(samples, field, labels, found.skipped)
        stages = [_holdout(splits, source)]
    for flag, value in given.items():
        if value and flag not in used:
            log.warning(f"--{flag} has no effect, since the inputs are {kind}.")
    sink = RowShards(out_dir, rows)
    return build("import-files", source, [*stages, Shuffle(rows.seed)], sink, rows)


def _holdout(splits: SplitOptions, source: LabelledFiles) -> Holdout:
    if source.labels:  # A label's number depends on the other labels, so its name is the key.
        names = ["label_name" if name == "label" else name for name in splits.holdout_key]
        splits = dataclasses.replace(splits, holdout_key=names)
    return Holdout(splits, "row", content := by_fields([source.field]), content)
