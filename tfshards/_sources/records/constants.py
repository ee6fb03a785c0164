"""Adding to a file's records the columns that its folders, or its table's log, give them."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tfshards._build.job import Job
from tfshards._flow.batch import Absent, Batch, Table
from tfshards._flow.needs import Needs
from tfshards._inputs import hive
from tfshards._inputs.files import Group
from tfshards._inputs.input_file import Constant, InputFile, TablePart, constants_of
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.tables import Arrow, Cells, Objects, Texts


def unwanted_keys(groups: Sequence[Group], job: Job) -> set[str]:
    """Returns the keys of folders that give no column, though a job takes all the columns."""
    files, options = [file for group in groups for file in group.files], job.settings.options
    keys = {each.name for file in files for each in constants_of(file) if each.text is not None}
    if not keys or job.command != "import-table" or options["columns"]:
        return set()
    if job.earlier:
        if keys := keys - job.earlier.schema.keys():
            remark = f"The dataset has no {', '.join(sorted(keys))}. --overwrite would add that."
            job.skipped.add("columns_of_folders", len(keys), remark=remark)
        return keys
    if any(group.is_folder for group in groups):
        return set()
    surrounding = hive.surrounding_keys([group.url for group in groups], files)
    return (keys & surrounding).difference(options["dtypes"] or ())


def as_needed(file: InputFile, job: Job, unwanted: Collection[str] = ()) -> InputFile:
    """Returns a file with only the constants that the job reads, in the types that it asks for."""
    if not isinstance(file, TablePart):
        return file
    needed = (e for e in file.constants if job.needs.reads(e.name) and e.name not in unwanted)
    return TablePart.of(file, (_retyped(each, job) for each in needed), file.delta_table)


def _retyped(constant: Constant, job: Job) -> Constant:
    name, lasting = constant.name, job.settings.lasting
    if constant.text is None:
        return constant
    earlier = job.earlier.schema.get(name) if job.earlier else None
    dtype = (job.settings.options.get("dtypes") or {}).get(name, earlier.dtype if earlier else "")
    is_tokenized = name == lasting.get("text_key") or name in (lasting.get("tokenize") or ())
    if is_tokenized or dtype in ("string", "bytes"):
        return hive.constant(name, constant.text, "string")
    if "int" in dtype or "float" in dtype:
        return hive.constant(name, constant.text, "int64" if "int" in dtype else "float64")
    return constant


def needs_beside(constants: Sequence[Constant], needs: Needs) -> Needs:
    """Returns what is needed of a file itself. Its columns are checked with the constants."""
    types = {e.name: "text" if str(e.type) == "string" else str(e.type) for e in constants}
    return dataclasses.replace(needs, checks=(functools.partial(_check, needs, types),))


def _check(needs: Needs, constants: dict[str, str], name: str, own: dict[str, str]) -> None:
    needs.check_columns(name, constants | own)


def with_constants(
    batches: Iterator[Batch], constants: Sequence[Constant], skipped: Skipped
) -> Iterator[Batch]:
    """Adds the constants after the records' own columns. A record keeps a value that it has."""
    for batch in batches:
        for constant in constants:
            if constant.text is not None and _has_column(batch.columns, constant.name):
                _note_other_values(batch, constant, skipped)
        yield batch.with_columns(_added(batch, constants))


def _has_column(table: Table, name: str) -> bool:
    if isinstance(table, Arrow):
        return name in table.table.schema.names
    return name in table.names if isinstance(table, Cells) else isinstance(table, Objects)


def _note_other_values(batch: Batch, constant: Constant, skipped: Skipped) -> None:
    text = str(constant.text)
    values = [v for v in batch.column(constant.name) if v is not Absent and _differs(v, text)]
    if values:
        advice = (
            f"{batch.origins.names[0]} lies in {constant.name}={text}, and has a column of that "
            f"name with {values[0]!r:.40}. The file's own values are taken."
        )
        skipped.note("values_that_differ_from_their_folders", len(values), advice)


def _differs(value: Any, text: str) -> bool:
    if not isinstance(value, str | int | float):  # Writers spell a date or a time in many ways.
        return False
    if str(value).lower() == text.lower():
        return False
    with contextlib.suppress(ValueError, OverflowError):
        return float(value) != float(text)
    return True


def _added(batch: Batch, constants: Sequence[Constant]) -> Table:
    table, values = batch.columns, {each.name: each.value for each in constants}
    if isinstance(table, Texts):
        return Objects([values | {table.name: text} for text in table.values])
    if isinstance(table, Objects):
        objects = [{**own, **values, **own} for own in table.objects]
        return dataclasses.replace(table, objects=objects)
    lacking = [each for each in constants if not _has_column(table, each.name)]
    if isinstance(table, Arrow):
        return _added_to_arrow(table, lacking, batch.count)
    names = tuple(each.name for each in lacking)
    columns = [*map(table.column, table.names), *([each.value] * batch.count for each in lacking)]
    cells = [cell for row in zip(*columns, strict=True) for cell in row]
    return dataclasses.replace(table, names=[*table.names, *names], cells=cells, typed=names)


def _added_to_arrow(table: Arrow, constants: Sequence[Constant], count: int) -> Arrow:
    import pyarrow

    schema, arrays = table.table.schema, list(table.table.columns)
    for name, value, kind, _ in constants:
        schema = schema.append(field := pyarrow.field(name, kind))
        arrays.append(pyarrow.repeat(pyarrow.scalar(value, field.type), count))
    return dataclasses.replace(table, table=pyarrow.RecordBatch.from_arrays(arrays, schema=schema))
