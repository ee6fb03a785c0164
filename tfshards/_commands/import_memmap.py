"""`tfshards import-memmap`: arrays in files to a row dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._inputs.files import Inputs
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.arrays.named import NamedArrays
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def import_memmap(
    inputs: Inputs | Mapping[str, Inputs],
    out_dir: storage.PathLike,
    *,
    dtype: Sequence[str] | Mapping[str, Any] = (),
    shape: Sequence[str] | Mapping[str, Any] = (),
    split: str | None = None,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Imports named columns from `.npy` files, `.npz` files and files with no header.

    Args:
        inputs: `NAME=PATH` for each column, or in Python a dict of paths by name. A path may be a
            glob or a folder, and a name may be repeated to add more files. From an `.npz` file, the
            column takes the array called NAME, or the only array, or the one named as `PATH:ARRAY`.
            An `.npz` path with no NAME gives a column for each of its arrays.
        out_dir: The dataset's folder.
        dtype: The dtype of each column whose files have no header, as in `NAME:float32`. In Python,
            it can also be a dict.
        shape: The shape of one row of a column whose files have no header, as in `NAME:1024` or
            `NAME:3,32,32`. By default, a row is one value.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.
    """
    source, rows = NamedArrays(inputs, dtype, shape, split), RowOptions(**options)
    return build("import-memmap", source, [Shuffle(rows.seed)], RowShards(out_dir, rows), rows)
