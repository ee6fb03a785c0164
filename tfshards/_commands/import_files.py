"""`tfshards import-files`: labelled folders and WebDataset tars to a row dataset."""

import dataclasses
from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import InputError, as_names
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._commands.tables import write_table
from tfshards._format.dataset import Dataset
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile, Inputs, find_groups
from tfshards._inputs.skipped import Skipped
from tfshards._sources.holdout import Holdout
from tfshards._sources.records import readers
from tfshards._sources.samples import labelled, webdataset
from tfshards._sources.tables.reader import TableReader
from tfshards._storage import storage


@takes(RowOptions)
def import_files(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    labels: Sequence[str] = (),
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    bad_rows: str = "fail",
    holdout: float | None = None,
    holdout_key: Sequence[str] = (),
    split: str | None = None,
    **options: Unpack[RowKeywords],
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
        holdout: The fraction of the rows that belongs to the validation split.
        holdout_key: The fields that decide a row's split, or `all`. By default, the file's content,
            or the first member of a tar's sample that stays bytes.
        split: With `holdout`, the split to write: `train`, which is the default, or `validation`.
            Otherwise, the split to take from inputs that are named by split, or `all`.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), RowOptions(**options), Skipped()
    chosen = webdataset.SampleOptions(
        columns=tuple(as_names("columns", columns)),
        optional=tuple(as_names("optional", optional)),
        bad_rows=bad_rows,
        holdout=Holdout.of(holdout, split, holdout_key),
    )
    tars, samples = list[InputFile](), list[labelled.Sample]()
    split = None if chosen.holdout else split
    for url, files, _ in find_groups(
        inputs, skipped, out_dir=out_dir, companions="keep", split=split
    ):
        if own := _tars_among(files):
            tars += own
            skipped.add("other_files", len(files) - len(own))
        else:
            samples += labelled.samples_under(url, files, skipped)
    if tars and samples:
        raise InputError(
            f"{tars[0].name} is a tar file, and {samples[0].file.name} lies in a label's folder. "
            "Their fields differ, so import each kind by itself."
        )
    unused = {"labels": labels} if tars else {"columns": columns, "optional": optional}
    for flag in filter(unused.get, unused):
        log.warning(
            f"--{flag} has no effect, since the inputs are {'tars' if tars else 'folders'}."
        )
    if not tars:
        return _write_labelled(samples, as_names("labels", labels), chosen, out_dir, write, skipped)
    known = readers.identified(tars, chosen)
    for file, kind in known:
        if kind and kind.format != "tar":
            raise InputError(kinds.describe(file.name, kind))
    reader = TableReader(chosen, webdataset.read_span)
    return write_table("import-files", reader, known, out_dir, write, skipped)


def _tars_among(files: list[InputFile]) -> list[InputFile]:
    """Returns the tar files, if they are the bulk of what was found."""
    if len(files) == 1:
        if (file := files[0]).size is None:
            raise InputError(f"A tar file is read twice, and {file.name} cannot be. Save it first.")
        return files if kinds.identify(file.name, kinds.peek_at(file.url)).format == "tar" else []
    tars = [file for file in files if kinds.by_name(file.name).format == "tar"]
    is_bulk = 2 * sum(file.size or 0 for file in tars) > sum(file.size or 0 for file in files)
    return tars if is_bulk else []


def _write_labelled(
    samples: list[labelled.Sample],
    names: list[str],
    chosen: webdataset.SampleOptions,
    out_dir: str,
    write: RowOptions,
    skipped: Skipped,
) -> Dataset:
    samples, field = labelled.without_strays(samples, skipped)
    labels, files = labelled.numbered_labels(samples, names), [each.file for each in samples]
    if base := Base.of(out_dir, write, "import-files"):
        if not (new := set(files := base.inputs.new_among(files, may_repeat=True))):
            return base.as_it_is()
        samples = [each for each in samples if each.file in new]
        earlier = [base.manifest.recipe, *base.manifest.appends][-1]["options"].get("labels", [])
        labels = labelled.numbered_labels(samples, list(dict.fromkeys([*earlier, *labels])))
    elif write.index_fields is None:
        write = dataclasses.replace(write, index_fields=["label", "label_name"])
    settings = {"labels": list(labels), **chosen.holdout.recipe(), **write._recipe()}
    job = Job(out_dir, write, make_recipe("import-files", settings, files), inputs=files, base=base)
    rows = labelled.LabelledFiles(field, labels, chosen.holdout)
    return write_rows(
        job,
        rows.source(samples, skipped),
        rows.schema,
        class_names={"label": list(labels)},
        noun="row",
    )
