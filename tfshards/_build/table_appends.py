"""Which files are new to a dataset, when their folders or a table's log are part of their data."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tfshards._build.appending import Appending
from tfshards._flow.needs import Needs
from tfshards._inputs import delta, hive, logged_tables
from tfshards._inputs.content import FileIdentity
from tfshards._inputs.files import existing_files
from tfshards._inputs.input_file import InputFile, TablePart, constants_of
from tfshards._inputs.matching import Known


def delta_tables(files: Sequence[InputFile]) -> dict[str, str]:
    """Returns the folder of each Delta table that some files belong to, by its id."""
    return dict(f.delta_table for f in files if isinstance(f, TablePart) and f.delta_table)


def new_among(
    appending: Appending, files: Sequence[InputFile], needs: Needs, *, may_repeat: bool
) -> list[InputFile]:
    """Returns the files whose data the dataset lacks.

    Equal files in two partitions hold different rows, so each partition is compared by itself.
    """
    for table_id, folder in delta_tables(files).items():
        _check_only_grown(appending, table_id, folder)
    # Two commits to a table may add equal files.
    may_repeat = may_repeat or all(isinstance(f, TablePart) and f.delta_table for f in files)
    dropped = logged_tables.dropped_beside(files)
    if url := next((e.file.url for e in appending.inputs.listed if e.file.url in dropped), None):
        _refuse_replaced(appending, url)
    names = {each.name for file in files for each in constants_of(file)}
    keys = {key for file in files for key in hive.partition_of(file.url) if key in names}
    if not (keys := set(filter(needs.reads, keys))):
        return appending.inputs.new_among(files, may_repeat=may_repeat)

    def partition(file: InputFile) -> frozenset[tuple[str, str | None]]:
        return frozenset(pair for pair in hive.partition_of(file.url).items() if pair[0] in keys)

    named, listed = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        named[partition(file)].append(file)
    for known in appending.inputs.listed:
        listed[partition(known.file)].append(known)
    unpartitioned, new = listed.pop(frozenset(), []), set[InputFile]()
    for values, own in named.items():
        part = copy.copy(appending.inputs)
        part.listed, part.learned = listed[values] + unpartitioned, []
        new.update(part.new_among(own, may_repeat=may_repeat))
        appending.inputs.learned += part.learned
    by_content = {appending.inputs.identities.get(file): file for file in files if file in new}
    for values, earlier in listed.items():
        if values not in named:
            _check_not_renamed(appending, earlier, by_content)
    return [file for file in files if file in new]


def _check_not_renamed(
    appending: Appending, partition: list[Known], new: Mapping[FileIdentity | None, InputFile]
) -> None:
    """Refuses a new file that equals one of a partition that is gone."""
    twins = [(old, new[each]) for old, each in partition if each and each.start and each in new]
    if twins and not existing_files([old.url for old, _ in twins]):
        old, file = twins[0]
        appending.refuse(
            f"{file.name} has the data of {old.name}, which is gone, so its partition seems to "
            "have been renamed",
            "Rename it back, or write the whole dataset again with --overwrite.",
        )


def _check_only_grown(appending: Appending, table_id: str, folder: str) -> None:
    """Refuses a Delta table that has dropped a file. Its new files may hold the same rows."""
    writes = [appending.manifest.recipe, *appending.manifest.appends]
    earlier = (each["options"].get("delta_tables", {}).get(table_id, folder) for each in writes)
    live = delta.read_table(folder).files
    for start in {f"{hive.plain_path(each)}/" for each in (folder, *earlier)}:
        for path in (hive.plain_path(known.file.url) for known in appending.inputs.listed):
            if path.startswith(start) and path.removeprefix(start) not in live:
                _refuse_replaced(appending, path)


def _refuse_replaced(appending: Appending, path: str) -> NoReturn:
    appending.refuse(
        f"it has the rows of {path}, which its table has since replaced or removed",
        "Write the whole dataset again with --overwrite.",
    )
