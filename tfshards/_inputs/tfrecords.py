"""Finding TFRecord files that have no manifest, and guessing their schema from a sample."""

import collections
import itertools
from typing import NamedTuple

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, OptionError
from tfshards._format import foreign, layout, storage
from tfshards._format.decode import decode_records
from tfshards._format.manifest import find_manifest, has_manifest, is_unfinished, load_manifest
from tfshards._format.schema import Schema
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile, Inputs, find_files
from tfshards._inputs.skipped import Skipped

_SIDE_FILES = (".json", ".txt", ".md", ".idx", ".index", ".yaml", ".csv", "_SUCCESS")
_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 1000
_SAMPLED_BYTES = 1 << 26


class RecordFile(NamedTuple):
    file: InputFile
    compression: str


def is_dataset(path: storage.PathLike) -> bool:
    """Whether `path` is the folder of a dataset, finished or not, rather than other files."""
    url = storage.to_url(path)
    if not storage.is_local(url) and has_manifest(url):  # A folder may not be listable there.
        return True
    details = storage.info(url)
    is_folder = details is not None and details["type"] == "directory"
    return is_folder and bool(is_unfinished(url) or find_manifest(url))


def find_record_files(inputs: Inputs, skipped: Skipped, out_dir: str = "") -> list[RecordFile]:
    """Expands the inputs, and passes over the notes and indexes that lie beside TFRecord files."""
    found = []
    files = [file for file in find_files(inputs, skipped) if not _is_own_side_file(file.url)]
    compressions = storage.for_each(_compression_of, files, files[0].url) if files else []
    for file, compression in zip(files, compressions, strict=True):
        if file.url.endswith(_SIDE_FILES) and (compression is None or not file.size):
            skipped.add("other_files")
        elif compression is None:
            if file.size:
                kinds.require(file.name, file.url, ["tfrecord"])
            raise InputError(f"{file.name} is not a TFRecord file, or its start is damaged.")
        else:
            found.append(RecordFile(file, compression))
    if not found:
        for file in files[:1]:
            kinds.require(file.name, file.url, ["tfrecord"])
        raise InputError(f"There is no TFRecord file in {inputs}. Check the path.")
    check_finished([each.file.url for each in found if storage.parent(each.file.url) != out_dir])
    return found


def check_finished(urls: list[str]) -> None:
    """Refuses the shards of an unfinished dataset, which would pass for the whole."""
    shards = (url for url in urls if layout.SHARD.fullmatch(storage.base_name(url)))
    for folder in sorted(set(map(storage.parent, shards))):
        job = storage.read_if_present(storage.join(folder, layout.WORK, layout.JOB))
        if job and not job.startswith(b'{"command": "adopt"'):
            load_manifest(folder)  # There is one while a replacement is written.


def _is_own_side_file(url: str) -> bool:
    name = storage.base_name(url)
    return name == layout.MANIFEST or (layout.is_data_file(name) and ".tfrecord" not in name)


def _compression_of(file: InputFile) -> str | None:
    return None if file.size is None else foreign.compression_of(file.url)


def check_schema(files: list[RecordFile], schema: Schema) -> None:
    """Tries a schema that the user gave on the first records."""
    for (url, _, _), compression in files:
        for batch in foreign.in_batches(foreign.payloads(url, compression)):
            found = {name for record in foreign.parse_all(batch, url) for name in record}
            for name in (name for name in schema if name not in found):
                absent = (
                    f'{url} begins with no feature "{name}" (found: {", ".join(sorted(found))}).'
                )
                if not schema[name].is_ragged:
                    raise OptionError(f"{absent} Check the schema.")
                log.warning(f"{absent} It is empty wherever it is absent.")
            try:
                decode_records(batch, schema, url)
            except DatasetError as error:
                raise OptionError(f"{error} Check the schema.") from None
            return


def sampled_schema(files: list[RecordFile]) -> Schema:
    """Looks at the first records of a few files, and at the last ones, which are often short."""
    files = [each for each in files if each.file.size]
    last = len(files) - 1
    survey = foreign.Survey()
    for number in sorted(
        {last * n // (_SAMPLED_FILES - 1) for n in range(_SAMPLED_FILES) if files}
    ):
        (url, size, _), compression = files[number]
        records = foreign.payloads(url, compression)
        sample: list[memoryview] = []
        for batch in foreign.in_batches(itertools.islice(records, _SAMPLED_RECORDS)):
            sample += batch
            if sum(map(len, sample)) > _SAMPLED_BYTES // _SAMPLED_FILES:
                break
        if number in (0, last) and (size or 0) <= _SAMPLED_BYTES:
            sample += collections.deque(records, 1)
        survey.see(foreign.parse_all(sample, url), url)
    if not survey.features:
        raise InputError("The TFRecord files hold no features to infer a schema from. Give one.")
    return survey.schema()
