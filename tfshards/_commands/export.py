"""`tfshards export`: a dataset in another format, or metadata for another reader."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from tfshards._base.errors import DatasetError, OptionError, check_choice
from tfshards._base.words import without_secrets
from tfshards._build.options import WriteOptions
from tfshards._build.progress import progress_bar
from tfshards._build.runner import Runner
from tfshards._exports import dali, flat, hdf5
from tfshards._exports.parquet import ParquetExport
from tfshards._exports.table import Table, as_table
from tfshards._exports.tfds import TfdsExport
from tfshards._format import layout
from tfshards._format.columns import Columns
from tfshards._format.stored import Stored
from tfshards._format.token_columns import PADDING_COLUMN
from tfshards._inputs import exported
from tfshards._storage import storage

_HDF5_FILE = "data.hdf5"


class Exported(list[str]):
    """The paths of the files that were written."""

    def __str__(self) -> str:
        return "\n".join(map(without_secrets, self))

    def __repr__(self) -> str:
        return repr(list(map(without_secrets, self)))


def export(
    dataset: storage.PathLike,
    out_dir: storage.PathLike | None = None,
    *,
    to: str,
    split: str = "train",
    workers: int | None = None,
    overwrite: bool = False,
) -> Exported:
    """Writes a dataset's values in another format, or the metadata that another reader needs.

    Values keep their dtypes. `export.json` describes the files.

    Args:
        dataset: The dataset's folder.
        out_dir: The folder for the exported files. It is required, except for `tfds`, where the
            default is the dataset's own folder.
        to: The format: `parquet`, `hdf5`, `npy` for one `.npy` file per column, or `memmap` for one
            headerless file per column. `tfds` writes the metadata with which TensorFlow Datasets
            reads the shards, and `dali` writes their indexes for NVIDIA DALI.
        split: For `tfds`, the name of the split. A new split is added to those in `out_dir`.
        workers: The number of worker processes. By default, one for each CPU that this process may
            use.
        overwrite: Replace an earlier export. No other file is ever replaced.

    Returns:
        The paths of the files. Those of `dali` are in the order of the dataset's `files`.
    """
    check_choice("to", to, ("memmap", "npy", "hdf5", "parquet", "tfds", "dali"))
    if out_dir is None and to != "tfds":
        raise OptionError("out_dir is required. It says where the files go.")
    data, options = Stored(dataset), WriteOptions(workers=workers, overwrite=overwrite)
    out_dir = data.path if out_dir is None else storage.to_url(out_dir)
    # No other process sees what lies in memory://.
    runner = Runner(options, data.path if data.path.startswith("memory://") else out_dir)
    data.check_sizes()
    if to == "dali":
        names = _export_indexes(data, out_dir, overwrite)
    elif to == "tfds":
        names = _export_metadata(TfdsExport(data, out_dir, split), out_dir, overwrite)
    elif to == "parquet":
        names = (files := ParquetExport(data, runner)).names
        with _claimed(out_dir, {n: {} for n in names}, overwrite, listing=layout.HIDDEN_EXPORT):
            files.write(out_dir)
    else:
        names = _export_arrays(as_table(data, runner), out_dir, to, overwrite)
    return Exported(storage.join(out_dir, name) for name in names)


def _export_metadata(metadata: TfdsExport, out_dir: str, overwrite: bool) -> list[str]:
    earlier = {} if overwrite else exported.unchanged_files(out_dir) or {}
    kept = earlier if metadata.join(out_dir, earlier) else {}
    names = [*metadata.links, *metadata.files]
    with _claimed(out_dir, {name: {} for name in (*kept, *names)}, overwrite or bool(kept)):
        for name, target in metadata.links.items():
            storage.remove(url := storage.join(out_dir, name))
            with storage.reporting(url):
                os.symlink(target, url)
        for name, content in metadata.files.items():
            storage.write(storage.join(out_dir, name), content)
    return names


def _export_indexes(data: Stored, out_dir: str, overwrite: bool) -> list[str]:
    shards = dali.index_names(data)
    described = {name: {"shard": without_secrets(data.url(s.name))} for name, s in shards.items()}

    def is_written(name: str) -> bool:  # Whether an interrupted export wrote this file.
        url = storage.join(out_dir, name)
        return name in shards and storage.read(url) == dali.index_text(data, shards[name])

    with (
        _claimed(out_dir, described, overwrite, is_written),
        progress_bar("export", len(shards), "file") as bar,
    ):
        for name, shard in shards.items():
            storage.write(storage.join(out_dir, name), dali.index_text(data, shard))
            bar.update()
        data.check_unchanged()
    return list(shards)


def _export_arrays(table: Table, out_dir: str, to: str, overwrite: bool) -> list[str]:
    files = []
    described: dict[str, Any] = {_HDF5_FILE: {}}
    if to != "hdf5":
        # kNN-LM opens a datastore as headerless files called PREFIX_keys.npy and PREFIX_vals.npy.
        is_store = {"keys", "vals"} <= set(table.columns) <= {"keys", "vals", "lang"}
        pattern = "{}.npy" if to == "npy" else "dstore_{}.npy" if is_store else "{}.bin"
        files = [
            file
            for each in table.columns.items()
            for file in flat.flat_files(*each, pattern, to == "npy")
        ]
        described = {file.name: file.describe() for file in files}
        if length := table.data.manifest.pack_length:
            described[pattern.format(PADDING_COLUMN)]["pack_length"] = length
    with _claimed(out_dir, described, overwrite), contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(storage.create(storage.join(out_dir, name))) for name in described
        ]
        if to == "hdf5":
            hdf5.write_hdf5(opened[0], table)
        else:
            for file, raw in zip(files, opened, strict=True):
                file.begin(raw, to == "npy")

            def append(batch: Columns) -> None:
                for file, raw in zip(files, opened, strict=True):
                    file.append(raw, batch[file.column])

            table.for_each_batch(append)
    return list(described)


@contextlib.contextmanager
def _claimed(
    out_dir: str,
    files: dict[str, Any],
    overwrite: bool,
    is_written: Callable[[str], bool] = lambda _: False,
    listing: str = layout.EXPORT,
) -> Iterator[None]:
    """Refuses to replace files that no export wrote, and lists the new files after the block."""
    present, owned = storage.sizes(out_dir), exported.unchanged_files(out_dir, listing)
    for name in (listing, *files) if owned is None else files:
        if name in present and name not in (owned or ()) and not is_written(name):
            raise DatasetError(
                f"{storage.join(out_dir, name)} is in the way, and tfshards did not write it, or "
                "it has changed since. Choose another out_dir."
            )
    if owned is not None and not overwrite:
        raise DatasetError(f"{out_dir} holds an earlier export. Pass --overwrite to replace it.")
    storage.make_folder(out_dir)
    yield
    for name in set(owned or ()).difference(files):
        storage.remove(storage.join(out_dir, name))
    exported.save_list(out_dir, listing, files)
