"""The source of texts: files of records, and also plain text, archives and Python strings."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError, StorageError
from tfshards._base.words import counted
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Transform
from tfshards._format.origins import Origins
from tfshards._inputs import content, kinds, splits
from tfshards._inputs.files import InputFile, Inputs, find_files
from tfshards._inputs.input_file import constants_of
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.constants import as_needed
from tfshards._sources.records.decoding import text_chunks
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.source import Reader, RecordFiles, check_formats, identified
from tfshards._sources.records.streams import KnownFile, Span, Stream, content_of
from tfshards._sources.records.tables import Texts
from tfshards._sources.records.tasks import Splitter
from tfshards._sources.text import plain, spans
from tfshards._sources.text.formats import settle
from tfshards._sources.text.members import Archive
from tfshards._sources.text.plain import Layout

MAX_NESTING = 4  # The greatest depth of archives within archives.


@dataclasses.dataclass(frozen=True)
class _TextReader(Reader):
    layout: Layout
    split: str | None

    def has_spans(self, known: KnownFile) -> bool:
        if known.format == "text":
            return self.options.is_utf8 and not known.compression
        return super().has_spans(known)

    def kind_of_pipe(self, kind: Kind, pipe: Stream, reading: Reading) -> Kind:
        # A pipe has no name to tell its format by, so a broken first line must be reported.
        kind = settle(kind._replace(is_guess=False), pipe.start, reading, self.layout, False)
        if self.options.input_format == "auto":
            log.info(f"Reading {reading.name} as {kind.format}; --input_format can say otherwise.")
        return kind

    def read_span(self, raw: BinaryIO, span: Span, reading: Reading) -> Iterator[Batch]:
        file, kind = span.known
        if kind and kind.format == "text":
            # Read whole, a small file gives its identity too, and need not be opened again.
            if span.stop - span.start == span.size < content.START_BYTES:
                return self.read_whole(raw, kind, reading, file)
            return spans.read_span(raw, span, reading, self.layout)
        return super().read_span(raw, span, reading)

    def read_whole(
        self, raw: Any, kind: Kind, reading: Reading, file: InputFile | None, depth: int = 0
    ) -> Iterator[Batch]:
        if kind.format in kinds.ARCHIVES:
            if depth == MAX_NESTING:
                raise InputError(f"{reading.name} lies in {MAX_NESTING} archives. Unpack it.")
            archive = Archive(kind, reading, self.layout, file)
            for inner, stream, own in archive.members(raw, self.split):
                yield from self.read_whole(stream, own, inner, None, depth + 1)
        elif kind.format == "text":
            stream = content_of(raw, reading.name, kind, file and reading.skipped)
            chunks = text_chunks(stream.chunks(self.options.block_size), reading)
            yield from plain.documents(chunks, reading, self.layout)
        else:
            yield from super().read_whole(raw, kind, reading, file)


class TextFiles(RecordFiles):
    """Files that hold text, or an iterable of strings. The text is the column `layout.text_key`."""

    other_formats = ("text",)

    def __init__(
        self,
        inputs: Inputs | Iterable[str],
        options: RecordOptions,
        split: str | None,
        layout: Layout,
    ) -> None:
        super().__init__(inputs, options, split)
        self._layout = layout
        self.settings |= Settings(lasting=vars(layout))

    def open(self, job: Job) -> Flow:
        files, strings = self._resolved(job)
        if files is None:
            splits.Choice(self._split, job.skipped).check_named()
            flow = self._flow_of_strings(strings, ())
        else:
            files = [as_needed(file, job) for file in files]
            job.reads(files := job.without_unpacked(job.new_among(files)))
            flow = self.flow_of(self._settled(files, job), job)
        return dataclasses.replace(flow, early=())

    def reader(self, job: Job) -> Reader:
        return _TextReader(self._options, job.needs, self._layout, self._split)

    def _resolved(self, job: Job) -> tuple[list[InputFile] | None, Iterable[Any]]:
        """Returns the input files, or else None and the documents."""
        inputs = self._inputs
        find = functools.partial(
            find_files,
            skipped=job.skipped,
            out_dir=job.out_dir,
            companions="beside data",
            opens_archives=True,
            split=self._split,
        )
        if isinstance(inputs, str | os.PathLike):
            return find(inputs), ()
        if not isinstance(inputs, Iterable):
            raise OptionError(f"inputs must be paths or an iterable of strings; got {inputs!r}.")
        if isinstance(inputs, list | tuple):
            try:
                return find(inputs), ()
            except (InputError, StorageError) as error:
                if not any(isinstance(each, str) and len(each.split()) != 1 for each in inputs):
                    raise
                # Guessing would turn a mistyped path into a dataset of that path's name.
                remedy = "A list names files; to tokenize its strings, pass iter(texts)."
                raise InputError(f"{str(error)[:300]} {remedy}") from None
        rest = iter(inputs)
        first = list(itertools.islice(rest, 1))
        # Paths from `Path.glob` and the like come in no fixed order.
        if first and isinstance(first[0], os.PathLike):
            return find(sorted([*first, *rest], key=os.fspath)), ()
        return None, itertools.chain(first, rest)

    def _settled(self, files: Sequence[InputFile], job: Job) -> list[KnownFile]:
        """Decides how to read each file, and refuses any file that holds no text."""
        found, reader = identified(files, self._options, job.runner.for_each), self.reader(job)
        among_text = any(known.format in ("text", "unknown") for known in found)
        for number, (file, kind) in enumerate(found):
            if kind is None or kind.format == "text":
                continue
            has_text = any(each.name == self._layout.text_key for each in constants_of(file))
            if not (has_text and kind.format in ("csv", "tsv")):
                peek = kinds.peek_at(file.url) if kind.format != "unknown" else bytes
                reading = reader.reading(file.name, job.skipped)
                settled = settle(kind, peek, reading, self._layout, among_text)
                found[number] = KnownFile(file, settled)
        if any(known.format in kinds.ARCHIVES for known in found):
            job.declare(Settings(options={"split_of_files": self._split}))
        counts = collections.Counter(known.format for known in found if known.kind)
        if len(counts) > 1 or any(known.kind and known.kind.is_guess for known in found):
            listed = ", ".join(f"{counted(n, 'file')} as {name}" for name, n in counts.items())
            log.info(f"Reading {listed}. --input_format can say otherwise.")
        formats, layout = {known.format for known in found}, self._layout
        no_keys = (
            formats <= {"text"}
            and not any(map(constants_of, files))
            and "no input has keys or columns"
        )
        unused = {
            "text_key": layout.text_key != "text" and no_keys,
            "keep": job.settings.options.get("keep") and no_keys,
            "bad_rows": self._options.bad_rows != "fail" and no_keys,
            "separator": layout.separator and "text" not in formats and "no input is plain text",
        }
        check_formats(formats, self._options, unused)
        return found

    def _flow_of_strings(self, strings: Iterable[Any], transforms: Sequence[Transform]) -> Flow:
        splitter = Splitter(self._options.task_size, transforms=tuple(transforms))
        batches = splitter.transformed(self._batches(strings), skipped := Skipped())
        return Flow(
            splitter.prepared("the iterable", batches, skipped, None),
            splitter.batches,
            None,
            content=Content(origins_root=""),
            bad_rows=self._options.bad_rows,
            per_file=functools.partial(self._flow_of_strings, strings),
        )

    def _batches(self, strings: Iterable[Any]) -> Iterator[Batch]:
        values, size, done = list[Any](), 0, 0
        for value in itertools.chain(strings, [end := object()]):
            if value is not end:
                values.append(value)
                size += 16 + len(value) if isinstance(value, str) else 16
            if value is end or size >= self._options.block_size:
                origins = Origins.of("", range(done + 1, (done := done + len(values)) + 1))
                yield Batch(Texts(self._layout.text_key, values, True), origins, size, _item)
                values, size = [], 0


def _item(row: int) -> str:
    return f"item {row - 1}"
