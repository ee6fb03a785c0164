"""The source that reads files of records, in any of the formats."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from tfshards._base import log
from tfshards._base.errors import InputError, check_choice
from tfshards._base.words import without_secrets
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._build.table_appends import delta_tables
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Transform
from tfshards._flow.needs import Needs
from tfshards._format.origins_file import root_of
from tfshards._inputs import compression, kinds
from tfshards._inputs.compression import Peek
from tfshards._inputs.files import Group, InputFile, Inputs, find_groups
from tfshards._inputs.input_file import TablePart, constants_of
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.watching import ForEach
from tfshards._sources import formats
from tfshards._sources.records import constants
from tfshards._sources.records.options import DEFAULT_ENCODING, RecordOptions
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.streams import KnownFile, Span, Stream, content_of, open_raw
from tfshards._sources.records.tasks import Splitter, total_size
from tfshards._storage import storage


def identify(name: str, peek: Peek, options: RecordOptions) -> Kind:
    """Tells the format of a file, a pipe or an archive's member."""
    kind = kinds.identify(name, peek, options.text_encoding, given=options.input_format)
    if kind.format != "unknown":
        return kind
    ending = compression.without_ending(name).rpartition(".")[2].lower()
    named = (each.name for each in formats.by_name().values() if ending in each.suffixes)
    return kind._replace(format=next(named, "unknown"))


def identified(
    files: Sequence[InputFile], options: RecordOptions, for_each: ForEach = storage.for_each
) -> list[KnownFile]:
    """Looks at the start of each file."""
    # Equal kinds become one object, which a worker sends only once.
    shared: dict[Kind, Kind] = {}

    def kind_of(file: InputFile) -> Kind | None:
        if file.size is None:
            return None
        kind = identify(file.name, kinds.peek_at(file.url), options)
        return shared.setdefault(kind, kind)

    near = next((file.url for file in files if not storage.is_local(file.url)), "")
    return list(map(KnownFile, files, for_each(kind_of, files, near)))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a span of a file of records. It is sent to the workers."""

    options: RecordOptions
    needs: Needs

    def has_spans(self, known: KnownFile) -> bool:
        """Whether a file can be read from the middle."""
        if not (format := formats.by_name().get(known.format)) or known.compression:
            return False
        return bool(format.read_span) and (self.options.is_utf8 or not format.is_text)

    def read(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[Batch]:
        """Reads a span of an open file. One that cannot be read from the middle is read whole."""
        if not (added := constants_of(span.known.file)):
            return self._read_own(raw, span, skipped)
        reader = dataclasses.replace(self, needs=constants.needs_beside(added, self.needs))
        batches = reader._read_own(raw, span, skipped)
        return constants.with_constants(batches, added, skipped)

    def _read_own(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[Batch]:
        (file, kind), reading = span.known, self.reading(span.known.file.name, skipped)
        if kind is None:
            pipe = Stream(raw)
            kind = self.kind_of_pipe(identify(file.name, pipe.start, self.options), pipe, reading)
            return self.read_whole(pipe, kind, reading, None)
        if self.has_spans(span.known):
            return self.read_span(raw, span, reading)
        return self.read_whole(raw, kind, reading, file)

    def reading(self, name: str, skipped: Skipped) -> Reading:
        return Reading(name, self.options, self.needs, skipped)

    def kind_of_pipe(self, kind: Kind, pipe: Stream, reading: Reading) -> Kind:
        if kind.format in ("text", "unknown"):
            raise InputError(
                f"{reading.name} shows no format. Pass --input_format=jsonl, csv or tsv."
            )
        if kind.format not in formats.by_name():
            raise InputError(kinds.describe(reading.name, kind))
        return kind

    def read_span(self, raw: BinaryIO, span: Span, reading: Reading) -> Iterator[Batch]:
        read = formats.by_name()[span.known.format].read_span
        assert read is not None
        return read(raw, span, reading)

    def read_whole(
        self, raw: Any, kind: Kind, reading: Reading, file: InputFile | None
    ) -> Iterator[Batch]:
        """Reads all of an input. `file` is None for a pipe, and for a member of an archive."""
        format = formats.by_name()[kind.format]
        if format.read_file and file and not kind.compression:
            return format.read_file(raw, reading)
        return format.read(content_of(raw, reading.name, kind, file and reading.skipped), reading)


class RecordFiles(Source):
    """Files of records. `split` is the one to take from inputs that are named by split."""

    other_formats: tuple[str, ...] = ()  # What else `--input_format` may name.

    def __init__(self, inputs: Inputs, options: RecordOptions, split: str | None) -> None:
        choices = ("auto", *self.other_formats, *formats.by_name())
        check_choice("input_format", options.input_format, choices)
        self._inputs, self._options, self._split = inputs, options, split
        self.settings = Settings(options=options.recipe())
        self._groups: list[Group] | None = None

    def first_records(self, needs: Needs, out_dir: str) -> tuple[str, list[dict[str, Any]]]:
        """Returns the first batch's file and records, before the job begins. A pipe gives none."""
        self.skipped = Skipped()
        self._groups = find_groups(self._inputs, self.skipped, out_dir=out_dir, split=self._split)
        reader = Reader(dataclasses.replace(self._options, bad_rows="skip"), needs)
        with contextlib.suppress(InputError):  # The job itself reports what is wrong with a file.
            for file in (file for group in self._groups for file in group.files):
                (known,) = identified([file], self._options)
                if known.format not in formats.by_name():
                    continue
                with open_raw(file) as raw:
                    for batch in reader.read(raw, Span(known, 0, file.size or 0), Skipped()):
                        if batch.count:
                            return file.name, batch.columns.records()
        return "", []

    def open(self, job: Job) -> Flow:
        found = self.find(job)
        new = set(files := job.new_among([known.file for known in found]))
        job.reads(files)
        return self.flow_of([known for known in found if known.file in new], job)

    def find(self, job: Job) -> list[KnownFile]:
        """Returns the inputs. Scripts, notes and images that lie beside them are counted."""
        # A table's types would be lost on the way through a TFRecord's features.
        taken = (
            formats.by_name().keys() - {"tfrecord"}
            if job.needs.reads_twice
            else {"auto", *formats.by_name()}
        )
        groups = self._groups or find_groups(
            self._inputs, job.skipped, out_dir=job.out_dir, split=self._split
        )
        tables, unwanted = [], constants.unwanted_keys(groups, job)
        for group in groups:
            files = [constants.as_needed(file, job, unwanted) for file in group.files]
            found = identified(files, self._options, job.runner.for_each)
            own = [known for known in found if known.format in taken]
            for known in (known for known in found if known.format not in taken):
                is_named_as_table = kinds.by_name(known.file.name).format in kinds.TABLES
                if not own or is_named_as_table or known.format not in _BESIDE_TABLES:
                    raise _no_table(known)
                job.skipped.add("other_files", example=known.file.name)
            tables += own
        check_formats({known.format for known in tables}, self._options)
        return tables

    def reader(self, job: Job) -> Reader:
        return Reader(self._options, job.needs)

    def flow_of(self, files: Sequence[KnownFile], job: Job) -> Flow:
        _declare_tables([known.file for known in files], job)
        reader, is_local = self.reader(job), job.options.runner == "local"
        splitter = Splitter(self._options.task_size, reader.has_spans, reader.read)
        if splitter.few_large_streams(files):
            job.declare(Settings(division={"runner": job.options.runner}))
        content = Content(origins_root=root_of(known.file.name for known in files))

        def flow(driver_reads: bool, transforms: Sequence[Transform]) -> Flow:
            own = dataclasses.replace(splitter, transforms=tuple(transforms))
            tasks = own.tasks(files, driver_reads=driver_reads)
            return Flow(tasks, own.batches, total_size(files), content=content)

        return dataclasses.replace(
            flow(is_local and not job.needs.fixed_tasks, ()),
            bad_rows=self._options.bad_rows,
            per_file=functools.partial(flow, is_local),
        )


def _declare_tables(files: Sequence[InputFile], job: Job) -> None:
    """Records the columns that come from folders, and the Delta tables that are read."""
    plain = (file for file in files if isinstance(file, TablePart) and not file.delta_table)
    if types := {each.name: each.type for file in plain for each in file.constants}:
        log.info(f"The folders' names give the columns {', '.join(types)}.")
        job.declare(Settings(options={"folder_columns": types}))
    if tables := delta_tables(files):
        folders = {table_id: without_secrets(folder) for table_id, folder in tables.items()}
        job.declare(Settings(options={"delta_tables": folders}))


_BESIDE_TABLES = ("text", "unknown", "image", "pdf")


def check_formats(
    found: set[str], options: RecordOptions, unused: Mapping[str, object] | None = None
) -> None:
    """Names a missing extra, and warns of each flag that has no effect on the formats found.

    `unused` maps the caller's own flags to the reason why each has no effect, or to a false value.
    """
    known = [each for each in formats.by_name().values() if each.name in found]
    for each in known:
        each.require()
    if found & {"auto", *kinds.ARCHIVES}:  # The formats inside a pipe or an archive are not known.
        return
    reasons = dict(unused or {})
    has_text = "text" in found or any(each.is_text for each in known)
    if options.text_encoding != DEFAULT_ENCODING and not has_text:
        reasons["text_encoding"] = "no input is a text file"
    if not found & {"csv", "tsv"}:
        reasons |= dict.fromkeys(options.table_flags(), "no input is a CSV or TSV file")
    if options.json_rows and not found & {"json", "jsonl"}:
        reasons["json_rows"] = "no input is a JSON file"
    for flag, reason in reasons.items():
        if reason:
            log.warning(f"--{flag} has no effect, since {reason}.")


def _no_table(known: KnownFile) -> InputError:
    file, kind = known
    if kind is None:
        return InputError(f"A table is read twice, and {file.name} cannot be. Save it to a file.")
    may_be_text = kind.compression or kinds.is_text(storage.read(file.url, 0, kinds.START_BYTES))
    if kind.format == "text" or (kind.format == "unknown" and may_be_text):
        return InputError(
            f"{file.name} is not named as a table. If it is one, pass --input_format=csv, tsv or "
            "jsonl. If it is plain text, `tfshards tokenize` takes it."
        )
    return InputError(kinds.describe(file.name, kind))
