"""Which files of a Delta table are live, and the columns that its log gives them."""

import contextlib
import json
import pathlib
import re
import tempfile
import urllib.parse
from typing import Any, NamedTuple, NoReturn

from tfshards._base.errors import InputError, import_extra
from tfshards._inputs.input_file import Constant
from tfshards._storage import storage

LOG = "_delta_log"
_ENTRY = re.compile(r"(\d{20})\.(json|checkpoint\..+)")


class DeltaTable(NamedTuple):
    """The latest version of a table.

    Attributes:
        files: The constants of each live file, by its path from the table's folder. They are its
            partition's values, and a null for each column that may have been added after it.
    """

    id: str
    files: dict[str, tuple[Constant, ...]]


def read_table(folder: str) -> DeltaTable:
    feature = f"Reading the Delta table {folder}"
    deltalake, pyarrow = (import_extra(name, "delta", feature) for name in ("deltalake", "pyarrow"))
    # The library gets a copy of the log, so that it needs no client or credentials of its own.
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(storage.join(folder, LOG), pathlib.Path(copy, LOG))
        try:
            table = deltalake.DeltaTable(copy)
            about, schema = table.metadata(), pyarrow.schema(table.schema().to_arrow())
            actions = pyarrow.table(table.get_add_actions())
        except Exception as error:  # The library raises some errors as a bare `Exception`.
            reason = str(error).replace(copy, folder).partition("\n")[0]
            raise InputError(
                f"The log of the Delta table {folder} cannot be read: {reason}. Fetch all of "
                f"{LOG} again, or save the table as Parquet with the program that wrote it."
            ) from None
        if about.configuration.get("delta.columnMapping.mode", "none") != "none":
            _refuse(folder, "column mapping")
        if _has_deletion_vectors(table):
            _refuse(folder, "deletion vectors")
    paths = list(map(urllib.parse.unquote, actions["path"].to_pylist()))
    if any(path.startswith("/") or ":/" in path for path in paths):
        _refuse(folder, "files in other folders")
    keys = about.partition_columns
    nulls = [Constant(field.name, None, field.type) for field in schema if field.name not in keys]
    types = {key: schema.field(key).type for key in keys}
    partitions = actions["partition"].to_pylist() if keys and paths else [{}] * len(paths)
    files = {
        path: (*nulls, *(Constant(key, values[key], types[key]) for key in keys))
        for path, values in zip(paths, partitions, strict=True)
    }
    return DeltaTable(about.id, files)


def _copy_log(log: str, copy: pathlib.Path) -> None:
    """Copies the last checkpoint and the commits since."""
    listed, first = storage.listing(log), 0
    with contextlib.suppress(ValueError, LookupError, TypeError):
        last = storage.read_if_present(storage.join(log, "_last_checkpoint"))
        first = int(json.loads(last or b"")["version"])
    names = [
        match[0] for match in map(_ENTRY.fullmatch, listed) if match and int(match[1]) >= first
    ]
    if "_sidecars" in listed:
        names += (f"_sidecars/{name}" for name in storage.listing(storage.join(log, "_sidecars")))
    (copy / "_sidecars").mkdir(parents=True)
    storage.for_each(
        lambda name: (copy / name).write_bytes(storage.read(storage.join(log, name))), names, log
    )


def _has_deletion_vectors(table: Any) -> bool:
    """Whether a live file has rows that are marked as deleted. Many tables only allow for it."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return False
    try:
        return any(batch.num_rows for batch in table.deletion_vectors())
    except Exception:  # Most vectors lie in files of their own, which the copy lacks.
        return True


def _refuse(folder: str, feature: str) -> NoReturn:
    raise InputError(
        f"The Delta table {folder} has {feature}, which tfshards does not read. Give a copy of its "
        "rows, as made by `rows = deltalake.DeltaTable(TABLE).scan()` and `pyarrow.dataset."
        'write_dataset(pyarrow.RecordBatchReader.from_stream(rows), COPY, format="parquet")`.'
    )
