"""Joins files to the rows that describe them in a `metadata.jsonl`, `.csv` or `.parquet`."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.choices import BadRows
from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Batch, Table
from tfshards._flow.needs import Needs
from tfshards._format.origins import Origins
from tfshards._inputs import content, hive, kinds
from tfshards._inputs.files import Group, InputFile, existing_files
from tfshards._inputs.probing import is_known_to_exist
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.source import Reader, check_formats, identified
from tfshards._sources.records.streams import Span, open_raw
from tfshards._sources.records.tables import Arrow, Cells, Objects
from tfshards._sources.samples.labelled import folder_of, placed_under
from tfshards._storage import storage, stores

_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NAME = re.compile(r"metadata\.(jsonl|csv|parquet)(\.(gz|zst|bz2|xz))?", re.IGNORECASE)
_DECLARED = re.compile(r"(^|_)file_names?$", re.IGNORECASE)  # As Hugging Face names the column.
_FILE_COLUMNS = ("file_name", "filename", "file", "path")


@dataclasses.dataclass(frozen=True, eq=False)
class Metadata:
    """A table that describes files.

    Attributes:
        batch: All its rows, without the column that names the files.
        columns: The names of the other columns.
        rows: The indexes of each file's rows, by the file's plain path.
    """

    file: InputFile
    batch: Batch
    columns: list[str]
    rows: dict[str, list[int]]


def find_metadata(groups: Sequence[Group], bad_rows: BadRows, skipped: Skipped) -> list[Metadata]:
    """Reads the tables that describe some inputs' files, and lie among them or beside them."""
    files = [file for group in groups for file in group.files]
    found = [file for file in files if _NAME.fullmatch(storage.base_name(file.name))]
    folders = sorted({folder for group in groups for folder in _folders_to_look_in(group)})
    beside = _existing([storage.join(folder, name) for folder in folders for name in _NAMES])
    paths = {hive.plain_path(file.url) for file in files}
    placed = (each for url, own, _ in groups if found for each in placed_under(url, own))
    has_labels, tables = len({each.label for each in placed} - {""}) > 1, []
    for file in dict.fromkeys([*found, *beside]):
        words, counts = _first_words(file), Skipped()
        is_declared = any(map(_DECLARED.search, words))
        may_fit = is_declared or file.name.endswith(".parquet") or words & {*_FILE_COLUMNS}
        # Any other table may be about something else, and must then not stop the import.
        is_needed = file in found and (is_declared or not has_labels)
        try:
            table = _read(file, bad_rows, counts) if is_needed or may_fit else None
        except InputError:
            if is_needed or is_declared:
                raise
            continue
        if table and not paths.isdisjoint(table.rows):
            tables.append(table)
            skipped.update(counts.to_json())
        elif is_needed:
            raise InputError(
                f"{file.name} describes none of the files. It needs a header, a column file_name "
                "with their paths from its own folder, and another column. To import labelled "
                "folders without it, name their files with a glob: 'FOLDER/*/*'."
            )
    return tables


def _first_words(file: InputFile) -> set[str]:
    line = content.head_of(file)[0].lstrip().partition(b"\n")[0]
    return set(re.findall(r"\w+", line.decode(errors="ignore").lower()))


def _existing(urls: list[str]) -> list[InputFile]:
    exist = storage.for_each(is_known_to_exist, urls, "".join(urls[:1]))
    return existing_files(list(itertools.compress(urls, exist)))


def _folders_to_look_in(group: Group) -> set[str]:
    """Returns where a table may lie that a pattern, or the choice of a split, has passed over."""
    if stores.is_web(group.url) and "?" in group.url:
        return set()
    top = folder_of(group.url, group.files)
    folders = {top, storage.parent(top)}
    if not group.is_folder:
        for folder in {storage.parent(file.url) for file in group.files}:
            while len(folder) > len(top):
                folders.add(folder)
                folder = storage.parent(folder)
    return {folder for folder in folders if not folder.endswith(":/")}


def _read(file: InputFile, bad_rows: BadRows, skipped: Skipped) -> Metadata | None:
    """Reads a whole table. Returns None unless one column names files, and there are others."""
    options = RecordOptions(bad_rows=bad_rows)
    reader = Reader(options, Needs((lambda _: True,), exact_numbers=True))
    (known,) = identified([InputFile(*file)], options)
    if known.kind and known.format not in kinds.TABLES:
        raise InputError(kinds.describe(file.name, known.kind))
    check_formats({known.format}, options)
    with open_raw(file) as raw:
        try:
            batches = list(reader.read(raw, Span(known, 0, file.size or 0), skipped))
        except InputError as error:
            cause = str(error).partition(". ")[0].rstrip(".")  # The rest names others' flags.
            raise InputError(
                f"{cause}. import-files needs a table in UTF-8, whose first line names file_name "
                "and the other columns."
            ) from None
    skipped.lines.clear()
    names = list(dict.fromkeys(name for batch in batches for name in _names(batch.columns)))
    if not (key := _file_column(names, file)) or len(names) == 1:
        return None
    rows, folder = dict[str, list[int]](), storage.parent(hive.plain_path(file.url))
    values = itertools.chain.from_iterable(batch.column(key) for batch in batches)
    origins = Origins.joined([batch.origins for batch in batches])
    table = _joined([batch.columns for batch in batches], key)
    whole = Batch(table, origins, name_of=batches[0].name_of)
    for index, value in enumerate(values):
        if isinstance(value, str) and value.strip():
            path = posixpath.normpath(value.strip().replace("\\", "/"))
            rows.setdefault(path if path[0] == "/" else f"{folder}/{path}", []).append(index)
        else:
            reject(BadRowError(f'"{key}" names no file'), whole.place(index), bad_rows, skipped)
    return Metadata(file, whole, [name for name in names if name != key], rows)


def _names(table: Any) -> Iterator[str]:
    if isinstance(table, Objects):
        return itertools.chain.from_iterable(table.objects)
    return iter(table.names if isinstance(table, Cells) else table.table.schema.names)


def _file_column(names: Sequence[str], file: InputFile) -> str | None:
    by_lower = {name.lower(): name for name in names}
    marked = [name for name in names if _DECLARED.search(name)]
    if marked[1:] or (marked and marked[0].endswith("s")):
        raise InputError(
            f"{file.name} names several files in each row, in {', '.join(marked)}, and a sample "
            "has one. Read the files yourself, and pass the rows to `tfshards.write`."
        )
    return next(iter(marked + [by_lower[each] for each in _FILE_COLUMNS if each in by_lower]), None)


def _joined(tables: Sequence[Any], left_out: str) -> Table:
    """Makes one table of a file's batches, and leaves out a column."""
    if isinstance(first := tables[0], Objects):
        objects = itertools.chain.from_iterable(table.objects for table in tables)
        return Objects([{k: v for k, v in each.items() if k != left_out} for each in objects])
    names = [name for name in _names(first) if name != left_out]
    if isinstance(first, Cells):
        rows = (row for table in tables for row in zip(*map(table.column, names), strict=True))
        return dataclasses.replace(first, names=names, cells=[cell for row in rows for cell in row])
    import pyarrow

    parts = [table.table.select(names) for table in tables]
    arrays = [pyarrow.concat_arrays([part[name] for part in parts]) for name in names]
    return Arrow(pyarrow.RecordBatch.from_arrays(arrays, schema=parts[-1].schema))


def check_files_exist(
    table: Metadata, found: set[str], bad_rows: BadRows, skipped: Skipped
) -> None:
    """Counts the rows whose files are not among the inputs. One that has no file is a bad row."""
    others = [path for path in table.rows if path not in found]
    folder = storage.parent(hive.plain_path(table.file.url))
    inside = [path for path in others if path.startswith(f"{folder}/")]
    present = {file.url for file in existing_files(inside)}
    for path in others:
        rows = table.rows[path]
        if path in present:
            skipped.add("rows_about_other_files", len(rows))
        else:
            error = BadRowError(f"there is no {path}", "Name each file from the table's folder.")
            reject(error, table.batch.place(rows[0]), bad_rows, skipped, len(rows))
