"""`tfshards export`: a dataset back to arrays, or indexes of its shards."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tfshards._base.errors import DatasetError, check_choice
from tfshards._build.progress import progress_bar
from tfshards._exports import dali, flat, hdf5
from tfshards._exports.table import Table, as_table
from tfshards._format import layout, storage
from tfshards._format.columns import Columns, count_rows
from tfshards._format.stored import Stored
from tfshards._inputs.files import find_files
from tfshards._inputs.skipped import Skipped

_MARK = "tfshards-export"
_HDF5_FILE = "data.hdf5"


class Exported(list[str]):
    """The paths of the files that were written."""

    def __str__(self) -> str:
        return "\n".join(self)


def export(
    dataset: storage.PathLike, out_dir: storage.PathLike, *, to: str, overwrite: bool = False
) -> Exported:
    """Writes a dataset's values as arrays, or DALI's indexes of its shards.

    Values keep their dtypes. `export.json` describes the files.

    Args:
        dataset: The dataset's folder.
        out_dir: Where the files go.
        to: `npy` for one `.npy` file per column, `memmap` for the same with no header, `hdf5`, or
            `dali` for one `.idx` file per shard.
        overwrite: Replace an earlier export. No other file is ever replaced.

    Returns:
        The paths of the files. Those of `dali` are in the order of the dataset's `files`.
    """
    check_choice("to", to, ("memmap", "npy", "hdf5", "dali"))
    data, out_dir = Stored(dataset), storage.to_url(out_dir)
    data.check_copyable()
    if to == "dali":
        names = _export_indexes(data, out_dir, overwrite)
    else:
        names = _export_arrays(data, out_dir, to, overwrite)
    return Exported(storage.join(out_dir, name) for name in names)


def _export_indexes(data: Stored, out_dir: str, overwrite: bool) -> list[str]:
    shards = dali.index_names(data)
    described = {name: {"shard": data.url(shard.name)} for name, shard in shards.items()}

    def is_written(name: str) -> bool:  # By an export that was cut short.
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


def _export_arrays(data: Stored, out_dir: str, to: str, overwrite: bool) -> list[str]:
    table, files = as_table(data), []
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
    with _claimed(out_dir, described, overwrite), contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(storage.create(storage.join(out_dir, name))) for name in described
        ]
        if to == "hdf5":
            hdf5.write_hdf5(opened[0], table.columns, _with_progress(table))
        else:
            for file, raw in zip(files, opened, strict=True):
                file.begin(raw, to == "npy")
            for batch in _with_progress(table):
                for file, raw in zip(files, opened, strict=True):
                    file.append(raw, batch[file.column])
    return list(described)


def _with_progress(table: Table) -> Iterator[Columns]:
    with progress_bar("export", next(iter(table.columns.values())).rows, "row") as bar:
        for batch in table.batches():
            yield batch
            bar.update(count_rows(batch))


@contextlib.contextmanager
def _claimed(
    out_dir: str,
    files: dict[str, Any],
    overwrite: bool,
    is_written: Callable[[str], bool] = lambda _: False,
) -> Iterator[None]:
    """Refuses to replace what is not ours, and lists the files once they are written."""
    url, present = storage.join(out_dir, layout.EXPORT), storage.sizes(out_dir)
    earlier: Any = None
    with contextlib.suppress(ValueError):
        earlier = json.loads(storage.read_if_present(url) or b"")
    if not (isinstance(earlier, dict) and earlier.get("format") == _MARK):
        earlier = {}
    owned = {
        name
        for name, about in earlier.get("files", {}).items()
        if name in present and about.get("stamp") == _stamp(out_dir, name)
    }
    for name in files if earlier else (layout.EXPORT, *files):
        if name in present and name not in owned and not is_written(name):
            raise DatasetError(
                f"{storage.join(out_dir, name)} is in the way, and tfshards did not write it, or "
                "it has changed since. Choose another out_dir."
            )
    if earlier and not overwrite:
        raise DatasetError(f"{out_dir} holds an earlier export. Pass --overwrite to replace it.")
    storage.make_folder(out_dir)
    yield
    for name in owned.difference(files):
        storage.remove(storage.join(out_dir, name))
    listed = {name: {**about, "stamp": _stamp(out_dir, name)} for name, about in files.items()}
    storage.write(url, json.dumps({"format": _MARK, "files": listed}, indent=1).encode())


def _stamp(folder: str, name: str) -> str:
    file = find_files(storage.join(folder, name), Skipped())[0]
    return f"{file.size} {file.stamp}"
