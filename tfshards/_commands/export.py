"""`tfshards export`: a dataset in another format, or metadata for another reader."""

from tfshards._base.choices import ExportFormat
from tfshards._base.errors import OptionError, check_choice
from tfshards._base.words import without_secrets
from tfshards._build.build import build
from tfshards._build.options import RunOptions
from tfshards._format.selection import Selection, opened
from tfshards._sinks.exports.dali import Dali
from tfshards._sinks.exports.export import Export
from tfshards._sinks.exports.flat import Flat
from tfshards._sinks.exports.hdf5 import Hdf5
from tfshards._sinks.exports.json_lines import JsonLines
from tfshards._sinks.exports.parquet import Parquet
from tfshards._sinks.exports.tfds import Tfds
from tfshards._sources.datasets.source import AsStored
from tfshards._storage import storage


class Exported(list[str]):
    """The paths of the files that were written."""

    def __str__(self) -> str:
        return "\n".join(map(without_secrets, self))

    def __repr__(self) -> str:
        return repr(list(map(without_secrets, self)))


def export(
    dataset: storage.PathLike | Selection,
    out_dir: storage.PathLike | None = None,
    *,
    to: ExportFormat,
    split: str = "train",
    workers: int | None = None,
    overwrite: bool = False,
) -> Exported:
    """Writes a dataset's values in another format, or the metadata that another reader needs.

    Values keep their dtypes. `export.json` describes the files.

    Args:
        dataset: A dataset or a selection.
        out_dir: The folder for the exported files. It is required, except for `tfds`, where the
            default is the dataset's own folder.
        to: The format: `parquet`, `hdf5`, `npy` for one `.npy` file per column, or `memmap` for one
            headerless file per column. `jsonl` gives each document's text and kept fields, or each
            row's values. `tfds` writes the metadata with which TensorFlow Datasets reads the
            shards, and `dali` writes their indexes for NVIDIA DALI.
        split: For `tfds`, the name of the split. A new split is added to those in `out_dir`.
        workers: The number of worker processes. By default, one for each CPU that this process may
            use.
        overwrite: Replace an earlier export. No other file is ever replaced.

    Returns:
        The paths of the files. Those of `dali` are in the order of the dataset's `files`.
    """
    check_choice("to", to, ExportFormat)
    if out_dir is None and to != "tfds":
        raise OptionError("out_dir is required. It says where the files go.")
    data = opened(dataset)
    if data.choice and to in ("tfds", "dali"):
        raise OptionError(
            f"--to={to} describes whole shards, and a selection has none of its own. Export the "
            "copy that `tfshards reshard` makes of it."
        )
    if to not in ("parquet", "jsonl"):
        data.check_has_copy()
    out_dir = data.path if out_dir is None else storage.to_url(out_dir)
    sink: Export
    if to == "tfds":
        sink = Tfds(data, out_dir, split)
    elif to in ("memmap", "npy"):
        sink = Flat(data, out_dir, with_header=to == "npy")
    else:
        sink = {"hdf5": Hdf5, "parquet": Parquet, "jsonl": JsonLines, "dali": Dali}[to](
            data, out_dir
        )
    options = RunOptions(workers=workers, overwrite=overwrite)._for_reading([data.path])
    names = build("export", AsStored(data), [], sink, options)
    return Exported(storage.join(out_dir, name) for name in names)
