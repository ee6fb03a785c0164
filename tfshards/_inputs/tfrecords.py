"""Finding TFRecord files that have no manifest, and guessing their schema from a sample."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, OptionError, check_choice
from tfshards._format import foreign, layout
from tfshards._format.decode import decode_features
from tfshards._format.features import Survey
from tfshards._format.framing import FRAMING_BYTES
from tfshards._format.manifest import (
    IsSelectionError,
    find_manifest,
    has_manifest,
    is_unfinished,
    load_manifest,
)
from tfshards._format.schema import Schema
from tfshards._format.selection import Selection, SelectionName
from tfshards._inputs import kinds, series, splits, tfds
from tfshards._inputs.files import Group, InputFile, Inputs, existing_files, find_groups, side_files
from tfshards._inputs.probing import is_known_to_exist
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

RESHARD = "Use `tfshards reshard`, which writes a copy that can be."
_SIDE_FILES = (".json", ".txt", ".md", ".idx", ".index", ".yaml", ".csv", "_SUCCESS")
_TFDS_NAME = re.compile(r"-\d{5,}-of-\d{5,}$")
_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 1000
_SAMPLED_BYTES = 1 << 26


class RecordFile(NamedTuple):
    """A TFRecord file. For a shard of TFDS, `folder` and `split` say where it belongs."""

    file: InputFile
    compression: str
    folder: tfds.Folder | None = None
    split: str = ""

    @property
    def expected(self) -> int | None:
        """The number of its records, if TFDS has written that down."""
        return self.folder.splits[self.split].shards[self.file.url] if self.folder else None

    def payloads(self) -> Iterator[memoryview]:
        count = 0
        for payload in foreign.payloads(self.file.url, self.compression):
            count += 1
            yield payload
        if self.expected not in (None, count):
            raise InputError(
                f"{self.file.name} has {count:,} records, and {tfds.INFO} gives it "
                f"{self.expected:,}. Copy the folder again."
            )

    def batches(self) -> Iterator[list[memoryview]]:
        return foreign.in_batches(self.payloads())


def is_dataset(path: storage.PathLike | Selection) -> bool:
    """Whether `path` is a dataset, finished or not, or a selection, rather than other files."""
    if isinstance(path, Selection | SelectionName):
        return True
    url = storage.to_url(path)
    if not storage.is_local(url) and has_manifest(url):  # A folder may not be listable there.
        return True
    details = storage.info(url)
    is_folder = details is not None and details["type"] == "directory"
    try:
        return is_folder and bool(is_unfinished(url) or find_manifest(url))
    except IsSelectionError:
        return True


def find_record_files(
    inputs: Inputs,
    skipped: Skipped,
    out_dir: str = "",
    split: str | None = None,
    damaged: dict[str, str] | None = None,
) -> list[RecordFile]:
    """Expands the inputs, and passes over the notes and indexes that lie beside TFRecord files.

    If `damaged` is given, a missing or damaged file adds a message to that dict, under its URL,
    instead of raising an error.
    """
    found, problems = list[RecordFile](), dict[str, str]()
    passed_over, beside = Skipped(), functools.cache(side_files)
    groups = find_groups(inputs, passed_over, checks_series=False)
    files = [file for group in groups for file in group.files if not _is_own_side_file(file.url)]
    parents = sorted({storage.parent(f.url) for f in files if _may_be_of_tfds(f)})
    metadata = storage.for_each(tfds.Folder.at, parents, "".join(parents[:1]))
    folders = dict(zip(parents, metadata, strict=True))
    compressions = storage.for_each(_compression_of, files, files[0].url) if files else []
    for file, compression in zip(files, compressions, strict=True):
        if file.url.endswith(_SIDE_FILES) and (compression is None or not file.size):
            passed_over.add("other_files")
        elif compression is None:
            if storage.base_name(file.url) in beside(storage.parent(file.url)):
                continue
            if layout.SELECTION.fullmatch(storage.base_name(file.url)):
                part = storage.parent(file.name)
                raise InputError(f"{part} is a selection, inside an input. Name it by itself.")
            if file.size:
                kinds.require(file.name, file.url, ["tfrecord"])
            problems[file.url] = f"{file.name} is not a TFRecord file, or its start is damaged."
        else:
            found.append(RecordFile(file, compression))
    found = _in_tfds(found, folders, split)
    problems |= _tfds_problems(found, folders)
    if not problems and (split is None or not any(each.folder for each in found)):
        found = _of_split(found, groups, split, passed_over)
    for group in (group for group in groups if group.is_folder and not problems):
        taken = {each.file for each in found}.intersection(group.files)
        if gap := series.first_gap([file.name for file in taken]):
            problems[group.url] = gap
    # The other files are TFDS's metadata, which was used and not skipped.
    if all(each.folder for each in found):
        del passed_over.counts["other_files"]
    skipped.update(passed_over.to_json())
    check_finished([each.file.url for each in found if storage.parent(each.file.url) != out_dir])
    if damaged is not None:
        damaged |= problems
    elif problems:
        raise InputError(next(iter(problems.values())))
    if not found and not problems:
        for folder in filter(None, folders.values()):
            if homes := {storage.parent(url) for s in folder.splits.values() for url in s.shards}:
                raise InputError(
                    f"The inputs have only the metadata in {folder.url}, whose shards belong in "
                    f"{', '.join(sorted(homes))}. Name the folder of those that you want."
                )
        if files:
            kinds.require(files[0].name, files[0].url, ["tfrecord"])
        raise InputError(f"There is no TFRecord file in {inputs}. Check the path.")
    return found


def _may_be_of_tfds(file: InputFile) -> bool:
    """Whether to look for TFDS's metadata beside a file.

    For a remote file that costs a request, so it is done only if the name looks like a TFDS
    shard's.
    """
    is_named_so = bool(_TFDS_NAME.search(file.url)) and file.url == file.name
    return storage.is_local(file.url) or is_named_so


def _in_tfds(
    files: list[RecordFile], folders: dict[str, tfds.Folder | None], split: str | None
) -> list[RecordFile]:
    """Gives each shard of TFDS its folder and its split, and keeps those of `split`."""
    known = {
        url: (folder, name)
        for folder in filter(None, folders.values())
        for name, each in folder.splits.items()
        for url in each.shards
    }
    files = [RecordFile(*each[:2], *known.get(each.file.url, ())) for each in files]
    if known and split not in (None, splits.ALL):
        check_choice("split", split, sorted({name for _, name in known.values()}))
        if not (files := [each for each in files if each.split == split]):
            raise InputError(f"The inputs have no shard of the split {split}. Check the path.")
    return files


def _of_split(
    files: list[RecordFile], groups: list[Group], split: str | None, skipped: Skipped
) -> list[RecordFile]:
    """Keeps the files whose names have a split. With None, no folder may hold several."""
    by_file, choice, taken = {each.file: each for each in files}, splits.Choice(split, skipped), []
    for url, listed, is_folder in groups:
        own = [file for file in listed if file in by_file]
        held = sorted({by_file[file].split for file in own} - {""})
        if split is None and is_folder and len(held) > 1:
            splits.refuse_merging(url, held)
        taken += choice.among(own, url if is_folder else None)
    if files:
        choice.check(taken)
    return [by_file[file] for file in taken]


def _tfds_problems(
    files: list[RecordFile], folders: dict[str, tfds.Folder | None]
) -> dict[str, str]:
    """Checks that each split has all its shards, and no others."""
    problems = {}
    for each in files:
        folder = folders.get(storage.parent(each.file.url))
        if folder and not each.folder and not _is_own_shard(each.file.url):
            problems[each.file.url] = (
                f"{each.file.name} is no shard that {tfds.INFO} lists. Move it away, or pass "
                f"--split with one of {', '.join(folder.splits)}."
            )
    for folder, name in dict.fromkeys((each.folder, each.split) for each in files):
        if folder:
            problems |= _split_problems(folder, name)
    return problems


def _is_own_shard(url: str) -> bool:
    return bool(layout.SHARD.fullmatch(storage.base_name(url)))


def _split_problems(folder: tfds.Folder, name: str) -> Iterator[tuple[str, str]]:
    shards, size = folder.splits[name]
    present = {file.url: file for file in existing_files(list(shards))}
    for url in (url for url in shards if url not in present):
        yield url, f"{url} is missing, and {tfds.INFO} lists it. Copy the folder again."
    # TFDS has recorded sizes both with and without the framing. If neither matches, the records are
    # read to find the damaged shard.
    found = sum(f.size or 0 for f in present.values())
    framing = FRAMING_BYTES * sum(shards.values())
    if not size or found in (size, size + framing) or len(present) < len(shards):
        return
    for file in present.values():
        try:
            collections.deque(RecordFile(file, "", folder, name).payloads(), 0)
        except InputError as error:
            yield file.url, str(error)


def tfds_splits(files: Sequence[RecordFile]) -> list[str]:
    """Names the splits that some files belong to, with their folders if there are several."""
    found = dict.fromkeys((each.folder.url, each.split) for each in files if each.folder)
    is_alone = len({url for url, _ in found}) == 1
    return [split if is_alone else f"{split} of {url}" for url, split in found]


def declared(files: Sequence[RecordFile]) -> tuple[Schema, dict[str, list[str]]]:
    """Returns the fields and the class names that TFDS gives, if it gives any for all the files."""
    first, *others = dict.fromkeys(each.folder for each in files) or [None]
    for other in filter(None, others):
        if first and (first.schema, first.class_names) != (other.schema, other.class_names):
            raise InputError(f"{first.url} and {other.url} have different features. Take one.")
    return (first.schema, first.class_names) if first and all(others) else ({}, {})


def check_finished(urls: list[str]) -> None:
    """Refuses the shards of an unfinished dataset, which would pass for the whole."""
    for folder in sorted({storage.parent(url) for url in urls if _is_own_shard(url)}):
        url = storage.join(folder, layout.WORK, layout.JOB)
        job = storage.read_if_present(url) if is_known_to_exist(url) else None
        if job and not job.startswith(b'{"command": "adopt"'):
            # This raises the error for an unfinished dataset, unless the old manifest is still
            # there because the job is replacing a finished one.
            load_manifest(folder)


def _is_own_side_file(url: str) -> bool:
    name = storage.base_name(url)
    return name == layout.MANIFEST or (layout.is_data_file(name) and ".tfrecord" not in name)


def _compression_of(file: InputFile) -> str | None:
    return None if file.size is None else foreign.compression_of(file.url)


def checked_schema(files: list[RecordFile], schema: Schema) -> Schema:
    """Tries a user's schema on the first records, and returns it with their encodings."""
    known = declared(files)[0]
    schema = schema | {n: known[n] for n in schema if str(known.get(n)) == str(schema[n])}
    for each in files:
        for batch in each.batches():
            records = foreign.parse_all(batch, url := each.file.url)
            schema = Survey().see(records, url).as_stored(schema)
            found = {name for record in records for name in record}
            for name in (n for n in schema if n not in found and not schema[n]._is_listed):
                listed = ", ".join(sorted(found))
                absent = f'{url} begins with no feature "{name}" (found: {listed}).'
                if not schema[name].is_ragged:
                    raise OptionError(f"{absent} Check the schema.")
                log.warning(f"{absent} It is empty wherever it is absent.")
            try:
                decode_features(records, schema, url)
            except DatasetError as error:
                raise OptionError(f"{error} Check the schema.") from None
            return schema
    return schema


def sampled_schema(files: list[RecordFile]) -> Schema:
    """Infers a schema from the first records of a few files, and from some last records.

    A file's last record is often shorter, which shows that a feature's length varies.
    """
    known, files = declared(files)[0], [each for each in files if each.file.size]
    last, survey = len(files) - 1, Survey()
    chosen = {last * n // (_SAMPLED_FILES - 1) for n in range(_SAMPLED_FILES) if files}
    for number in sorted(chosen):
        (url, size, _), records = files[number].file, files[number].payloads()
        sample: list[memoryview] = []
        for batch in foreign.in_batches(itertools.islice(records, _SAMPLED_RECORDS)):
            sample += batch
            if sum(map(len, sample)) > _SAMPLED_BYTES // _SAMPLED_FILES:
                break
        if number in (0, last) and (size or 0) <= _SAMPLED_BYTES and not known:
            sample += collections.deque(records, 1)
        survey.see(foreign.parse_all(sample, url), url)
    if not (schema := survey.schema() | known):
        raise InputError("The TFRecord files hold no features to infer a schema from. Give one.")
    return schema
