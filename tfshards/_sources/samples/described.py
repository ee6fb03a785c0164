"""Files as rows, each with the columns that a table of metadata gives it."""

import dataclasses
import functools
import itertools
import json
import posixpath
import zlib
from collections.abc import Iterator, Sequence

from tfshards._base.choices import BadRows
from tfshards._base.errors import InputError
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow import flow as flows
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Absent, Batch
from tfshards._flow.flow import Content, Flow, Reads, Task, Transform
from tfshards._flow.needs import Needs
from tfshards._format.origins import Origins
from tfshards._format.origins_file import root_of
from tfshards._inputs.companions import may_be_companion
from tfshards._inputs.files import Group, InputFile
from tfshards._inputs.hive import plain_path
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import is_split
from tfshards._sources.records.tables import Arrow
from tfshards._sources.records.tasks import Splitter
from tfshards._sources.samples import labelled
from tfshards._sources.samples.labelled import LabelledFiles, Sample
from tfshards._sources.samples.metadata import Metadata, check_files_exist
from tfshards._storage import storage

_LABEL_FIELDS = ("label", "label_name")
_ROWS = "rows of metadata"  # What a dataset's list of inputs calls them.


def described_samples(
    groups: Sequence[Group], tables: Sequence[Metadata], bad_rows: BadRows, skipped: Skipped
) -> list[Sample]:
    """Returns the files that the tables describe. Any other file of their kind is a bad row."""
    paths = {plain_path(file.url) for group in groups for file in group.files}
    described = dict[str, Metadata]()
    for table in tables:
        check_files_exist(table, paths, bad_rows, skipped)
        if twice := described.keys() & table.rows:
            raise InputError(
                f"{described[min(twice)].file.name} and {table.file.name} both describe "
                f"{min(twice)}. Move one of them out of the folder."
            )
        described |= dict.fromkeys(table.rows, table)
    endings, samples = set(map(_ending, described)), []
    table_files = {table.file for table in tables}
    for url, files, _ in groups:
        own = []
        for file in (file for file in files if file not in table_files):
            is_usual = may_be_companion(file.url) or labelled.is_litter(file.url)
            if plain_path(file.url) in described:
                own.append(file)
            elif not is_usual and (_ending(file.name) in endings or labelled.is_image(file.name)):
                error = BadRowError(f"it has no row in {tables[0].file.name}", "Add one.")
                reject(error, file.name, bad_rows, skipped)
            else:
                skipped.add("other_files", example=None if is_usual else file.name)
        samples += labelled.placed_under(url, own)
    has_own_labels = any(name in table.columns for table in tables for name in _LABEL_FIELDS)
    labels = {each.label for each in samples}
    if has_own_labels or "" in labels or all(map(is_split, labels)):
        return [each._replace(label="") for each in samples]
    return samples


def _ending(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


class DescribedFiles(LabelledFiles):
    """The tables' rows, in the order of their files. `AddFiles` adds the files themselves.

    Until then, each row's origin keeps its sample. So finding the columns' types reads no file.
    """

    def __init__(
        self,
        samples: list[Sample],
        labels: Sequence[str],
        skipped: Skipped,
        tables: Sequence[Metadata],
        bad_rows: BadRows,
    ) -> None:
        field = "image" if all(labelled.is_image(each.path) for each in samples) else "data"
        super().__init__(samples, field, labels, skipped)
        self._tables, self._bad_rows = tables, bad_rows
        self._table_of = {path: table for table in tables for path in table.rows}
        self.settings = Settings(options={"bad_rows": bad_rows})

    def new_among(self, files: list[InputFile], job: Job) -> list[InputFile]:
        """Also refuses an append if the rows of the earlier files have been edited."""
        self._digests = _digests(self._tables, files, job.needs)
        if not job.appending:
            return files
        inputs = job.appending.inputs
        new = set(inputs.new_among(files, may_repeat=True))
        digests = {d for file, _ in inputs.listed if file.url == _ROWS for d in file.stamp.split()}
        urls: dict[object, str] = {each: file.url for file, each in inputs.listed if each}
        for file in files:
            if file in new or not digests or self._digests[file] in digests:
                continue
            # A copy of a file that is still in its place is another sample.
            original = urls.get(inputs.identities.get(file), file.url)
            if original == file.url or not storage.info(original):
                table = self._table_of[plain_path(file.url)].file.name
                job.appending.refuse(
                    f"it has {file.name}, with other values than {table} now gives that file",
                    "Undo the change, or write the whole dataset again with --overwrite.",
                )
            new.add(file)
        return [file for file in files if file in new] or job.end_early()

    def flow_of(self, samples: list[Sample], job: Job) -> Flow:
        # A table grows with its files, so an append compares its rows, and not its bytes.
        rows = InputFile(_ROWS, 0, " ".join(self._digests[each.file] for each in samples))
        job.taken = [*job.taken, rows]
        job.inputs = job.watched = [*job.watched, *(table.file for table in self._tables)]

        def tasks() -> Iterator[Task]:
            by_table = itertools.groupby(samples, lambda e: self._table_of[plain_path(e.file.url)])
            for table, own in by_table:
                for some in labelled.groups(list(own), flows.TASK_BYTES):
                    yield _task(table, some)

        def flow(transforms: Sequence[Transform]) -> Flow:
            content = Content(origins_root=root_of(each.file.name for each in samples))
            read = functools.partial(_read, tuple(transforms))
            return Flow(tasks(), read, labelled.size_of(samples), content=content)

        return dataclasses.replace(flow(()), bad_rows=self._bad_rows, per_file=flow)


def _digests(
    tables: Sequence[Metadata], files: Sequence[InputFile], needs: Needs
) -> dict[InputFile, str]:
    """Returns a checksum of each file's size and rows. It stays the same if the file moves."""
    by_path, digests = {plain_path(file.url): file for file in files}, {}
    for table in tables:
        columns = {n: table.batch.column(n) for n in sorted(filter(needs.reads, table.columns))}
        for path in by_path.keys() & table.rows:
            values = (own[row] for row in table.rows[path] for own in columns.values())
            texts = [str(value) for value in values if value is not Absent and value is not None]
            checksum = zlib.crc32(ascii([by_path[path].size, *filter(None, texts)]).encode())
            digests[by_path[path]] = f"{checksum:08x}"
    return digests


def _task(table: Metadata, samples: Sequence[Sample]) -> Task:
    parts = list(labelled.groups(samples, 8 * flows.BATCH_BYTES))
    if isinstance(table.batch.columns, Arrow):  # A batch with no rows gives the names of classes.
        parts.insert(0, [])
    batches = [_batch(table, some) for some in parts]
    reads = Reads([table.file.url, *(each.file.url for each in samples)], "")
    return Task(samples[0].file.name, batches, labelled.size_of(samples), reads=reads)


def _batch(table: Metadata, samples: Sequence[Sample]) -> Batch:
    pairs = [(each, row) for each in samples for row in table.rows[plain_path(each.file.url)]]
    kept = [json.dumps({"sample": each}).encode() for each, _ in pairs]
    origins = Origins.listed([each.file.name for each, _ in pairs], [1] * len(pairs), kept)
    if not pairs:
        origins = Origins.of(table.file.name, [])
    name_of = functools.partial(_row_in, table.file.name)
    return Batch(table.batch.columns.take([row for _, row in pairs]), origins, name_of=name_of)


def _row_in(table: str, _: int) -> str:
    return f"its row in {table}"


def _read(
    transforms: tuple[Transform, ...], work: list[Batch], skipped: Skipped
) -> Iterator[Batch]:
    return Splitter(0, transforms=transforms).transformed(iter(work), skipped)


class AddFiles(Stage):
    """Adds each file's content, path and label to the typed columns of its row."""

    def __init__(self, source: DescribedFiles) -> None:
        self._source = source

    def apply(self, flow: Flow, job: Job) -> Flow:
        own, columns = self._source.content(), flow.content
        assert own.schema is not None
        assert columns.schema is not None
        if both := own.schema.keys() & columns.schema:
            raise InputError(
                f'The metadata has a column "{min(both)}", and so has every row of import-files. '
                "Rename it, or name the others with --columns."
            )
        return flow.then(
            functools.partial(_with_files, self._source.field, self._source.labels),
            schema=own.schema | columns.schema,
            class_names=own.class_names | columns.class_names,
            index_fields=own.index_fields,
        )


def _with_files(
    field: str, labels: dict[str, int], batches: Iterator[Batch], skipped: Skipped
) -> Iterator[Batch]:
    for batch in (batch for batch in batches if batch.count):
        listed = (batch.origins.fields(index)["sample"] for index in range(batch.count))
        samples = [Sample(InputFile(*file), path, label) for file, path, label in listed]
        yield labelled.batch_of(field, labels, samples, batch.columns, skipped)
