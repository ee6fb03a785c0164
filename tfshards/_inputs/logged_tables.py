"""Tables whose log, and not whose folder, says which files and rows they have."""

import functools
import json
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

from tfshards._base.errors import InputError
from tfshards._inputs import delta, hive
from tfshards._inputs.input_file import InputFile, TablePart
from tfshards._inputs.probing import is_known_to_exist
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage, stores

_HUDI_LOG, _ICEBERG_LOG = ".hoodie", "metadata"
_STREAM_LOG = "_spark_metadata"
LOGS = (delta.LOG, _HUDI_LOG, _ICEBERG_LOG, _STREAM_LOG)
_DATA = (".parquet", ".orc", ".avro")
_ICEBERG_VERSION = re.compile(r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")
_BATCH = re.compile(r"[0-9]+(\.compact)?")
_TRANSACTION = re.compile(r"-tid-(\d+)-[^/]*$")  # In the name of a file that Databricks writes.
_OWN_FILES = re.compile(r"(?P<Lance>\.lance)$|(?P<MDS>/shard\.\d+\.mds(\.\w+)?)$")
_READERS = {
    "Iceberg": "`pyiceberg` or Spark",
    "Hudi": "`hudi` or Spark",
    "Lance": "`lance.dataset`",
    "MDS": "`streaming.LocalDataset`",
}


def check_names(urls: Iterable[str]) -> None:
    """Refuses the tables whose files have a format of their own."""
    for url in urls:
        if match := _OWN_FILES.search(url):
            _refuse(url, str(match.lastgroup))


def _refuse(url: str, format: str) -> NoReturn:
    raise InputError(
        f"{url} is part of a table in the {format} format, which tfshards does not read. Read the "
        f"table with {_READERS[format]}, and save its rows as Parquet in another folder, or pass "
        "them to `tfshards.write`."
    )


class LoggedTables:
    """The tables that one run's inputs lie in. Each log is read once."""

    def __init__(self, skipped: Skipped) -> None:
        self._skipped = skipped
        self._logs_above = functools.cache(_logs_above)
        self._is_iceberg = functools.cache(_is_iceberg)
        self._committed = functools.cache(_committed)
        self._dropped_in = functools.cache(_dropped_in)
        self._read_delta = functools.cache(delta.read_table)

    def live_files(
        self, files: list[InputFile], root: str, logs: Collection[str], searched: Collection[str]
    ) -> list[InputFile]:
        """Leaves out the files that a log does not list, and refuses other tables.

        Args:
            files: What a search has found.
            root: The folder in which it began.
            logs: What it has passed that has the name of a log.
            searched: The folders of which it has taken everything.
        """
        check_names(file.name for file in files)
        count = len(files)
        if data := [file.url for file in files if file.name.endswith(_DATA)]:
            logs = {*logs, *self._logs_above(root)}
        for log in sorted(logs):
            folder, name = storage.parent(log), storage.base_name(log)
            if name == _STREAM_LOG:
                files = self._of_stream(log, files)
                continue
            if not any(url.startswith(f"{folder}/") for url in data):
                continue
            if name == _ICEBERG_LOG and storage.join(folder, delta.LOG) in logs:
                continue  # A Delta table may keep Iceberg's metadata too.
            if name == delta.LOG:
                files = self._of_delta_table(folder, files, searched)
            elif name == _HUDI_LOG or self._is_iceberg(log):
                _refuse(folder, "Hudi" if name == _HUDI_LOG else "Iceberg")
        dropped = dropped_beside(files, self._dropped_in)
        files = [file for file in files if file.url not in dropped]
        self._skipped.add("files_that_the_table_does_not_list", count - len(files))
        return files

    def _of_stream(self, log: str, files: list[InputFile]) -> list[InputFile]:
        """Leaves out the files that a streaming job of Spark's has written, and not committed."""
        start, committed = f"{storage.parent(log)}/", self._committed(log)
        return [
            file
            for file in files
            if not file.url.startswith(start) or storage.base_name(file.name) in committed
        ]

    def _of_delta_table(
        self, folder: str, files: list[InputFile], searched: Collection[str]
    ) -> list[InputFile]:
        table, start = self._read_delta(folder), f"{hive.plain_path(folder)}/"
        kept, found = list[InputFile](), set[str]()
        for file in files:
            found.add(path := hive.plain_path(file.url))
            if not path.startswith(start):
                kept.append(file)
            elif (constants := table.files.get(path.removeprefix(start))) is not None:
                kept.append(TablePart.of(file, constants, (table.id, folder)))
        whole = tuple(f"{hive.plain_path(each)}/" for each in searched)
        for path in (start + name for name in table.files if whole):
            if path.startswith(whole) and path not in found:
                raise InputError(
                    f"The Delta table {folder} lists {path}, which is missing. Fetch it, or "
                    "restore a version of the table that is whole."
                )
        return kept


def _logs_above(root: str) -> list[str]:
    """Returns the logs of any table that a folder is, or is a partition or the `data` of."""
    if stores.is_web(root):
        return []
    folders = {root, top := hive.top_of(root)}
    if storage.base_name(top) == "data":
        folders.add(storage.parent(top))
    urls = [storage.join(folder, name) for folder in folders for name in LOGS]
    # A store's root, such as `s3://`, holds buckets.
    urls = [url for url in urls if storage.is_local(root) or "/" in url.partition("://")[2]]
    exist = storage.for_each(is_known_to_exist, urls, root)
    return [url for url, exists in zip(urls, exist, strict=True) if exists]


def _committed(log: str) -> set[str]:
    """Returns the names in a stream's log. Each batch has a version line, and one for each file."""
    batches = sorted(filter(_BATCH.fullmatch, storage.listing(log)), key=_batch_number)
    first = max((n for n, name in enumerate(batches) if name.endswith(".compact")), default=0)
    urls = [storage.join(log, name) for name in batches[first:]]
    contents = storage.for_each(storage.read, urls, log)
    try:
        paths = [json.loads(line)["path"] for each in contents for line in each.splitlines()[1:]]
    except (ValueError, LookupError, TypeError):
        raise _damaged(log) from None
    return {urllib.parse.unquote(storage.base_name(path)) for path in paths}


def _dropped_in(folder: str) -> set[str]:
    """Returns the files that Databricks has replaced, or has written and not committed."""
    names, dropped = storage.listing_if_allowed(folder) or {}, set[str]()
    for marker in (storage.join(folder, n) for n in names if n.startswith("_committed_")):
        try:
            dropped.update(json.loads(storage.read(marker) or b"{}").get("removed", ()))
        except (ValueError, AttributeError, TypeError):
            raise _damaged(marker) from None
    for name in names:
        match = _TRANSACTION.search(name)
        if match and f"_started_{match[1]}" in names and f"_committed_{match[1]}" not in names:
            dropped.add(name)
    return {storage.join(folder, name) for name in dropped}


def dropped_beside(
    files: Iterable[InputFile], dropped_in: Callable[[str], set[str]] = _dropped_in
) -> set[str]:
    """Returns what Databricks has dropped from the folders of those files that it wrote."""
    folders = {storage.parent(file.url) for file in files if _TRANSACTION.search(file.url)}
    return set[str]().union(*map(dropped_in, folders))


def _damaged(log: str) -> InputError:
    return InputError(f"{log} is damaged. Fetch it again or, to read all the files, move it away.")


def _batch_number(name: str) -> int:
    return int(name.removesuffix(".compact"))


def _is_iceberg(log: str) -> bool:
    return any(map(_ICEBERG_VERSION.fullmatch, storage.listing_if_allowed(log) or ()))
