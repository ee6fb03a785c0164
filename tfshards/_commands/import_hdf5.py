"""`tfshards import-hdf5`: HDF5 files to a row dataset."""

from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.choices import Hdf5Preset, MatlabRows
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.arrays.hdf5_source import Hdf5Files
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def import_hdf5(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    columns: Sequence[str] = (),
    preset: Hdf5Preset | None = None,
    max_seq_length: int | None = None,
    max_predictions: int | None = None,
    split: str | None = None,
    matlab_rows: MatlabRows = "first",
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
        matlab_rows: Whether the `first` or the `last` axis of MATLAB's arrays counts the rows. With
            `last`, a row's axes are in reverse order, as h5py shows them.
    """
    widths = {"max_seq_length": max_seq_length, "max_predictions": max_predictions}
    source = Hdf5Files(inputs, columns, preset, split, matlab_rows, **widths)
    rows = RowOptions(**options)
    return build("import-hdf5", source, [Shuffle(rows.seed)], RowShards(out_dir, rows), rows)
