"""`tfshards import-hdf5`: HDF5 files to a row dataset."""

from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.errors import OptionError, as_names, check_choice, check_int
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays import bert, hdf5
from tfshards._storage import storage


@takes(RowOptions)
def import_hdf5(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    columns: Sequence[str] = (),
    preset: str | None = None,
    max_seq_length: int | None = None,
    max_predictions: int | None = None,
    split: str | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Imports HDF5 files whose datasets share a first axis, with one row for each index on it.

    Args:
        inputs: A file, folder or glob, or a list of them.
        out_dir: The dataset's folder.
        columns: The datasets to take, such as `x,group/y`. By default, all.
        preset: `bert` turns the NVIDIA and unpacked MLPerf layouts into the seven features of
            Google's BERT trainer.
        max_seq_length: For BERT rows of variable length, the width to pad tokens to. By default,
            the width in the files with fixed-length rows, or else 512.
        max_predictions: For BERT rows of variable length, the width to pad the masked positions to.
            By default, the width in the files with fixed-length rows, or else 76.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), RowOptions(**options), Skipped()
    names = [name.strip("/") for name in as_names("columns", columns)]
    widths = {"max_seq_length": max_seq_length, "max_predictions": max_predictions}
    widths = {
        name: check_int(name, width, 1) for name, width in widths.items() if width is not None
    }
    files = find_files(inputs, skipped, out_dir=out_dir, suffixes=hdf5.SUFFIXES, split=split)
    if (base := Base.of(out_dir, write, "import-hdf5")) and not (files := base.new_among(files)):
        return base.as_it_is()
    if preset is None:
        if widths:
            raise OptionError(f"{' and '.join(widths)} only go with --preset=bert.")
        tables = [hdf5.open_table(file, names, skipped) for file in files]
        hdf5.check_alike(tables)
        schema, source = tables[0].schema, hdf5.table_source(tables, skipped)
    else:
        check_choice("preset", preset, ("bert",))
        if names:
            raise OptionError("--preset=bert chooses its own columns. Drop --columns.")
        tables = [bert.open_table(file, skipped) for file in files]
        schema = bert.checked_schema(
            tables, widths.get("max_seq_length"), widths.get("max_predictions")
        )
        source = bert.bert_source(tables, schema, skipped)
    settings = {"columns": names, "preset": preset, **widths, **write._recipe()}
    return write_rows(
        Job(out_dir, write, make_recipe("import-hdf5", settings, files), inputs=files, base=base),
        source,
        schema,
    )
