"""Reads files or strings as a source of tokens."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from tfshards._base import log
from tfshards._base.errors import InputError
from tfshards._format.origins import root_of
from tfshards._format.sides import Sides
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records import readers
from tfshards._sources.records.decoding import text_chunks
from tfshards._sources.records.documents import checked_text
from tfshards._sources.records.options import BadRowError
from tfshards._sources.records.streams import KnownFile, Span, Stream, content_of
from tfshards._sources.records.tasks import Splitter, total_size
from tfshards._sources.source import Source, Tokens
from tfshards._sources.text import formats, plain
from tfshards._sources.text.cuts import Cutter, Piece
from tfshards._sources.text.documents import ITERABLE, Batcher
from tfshards._sources.text.encoder import Encoder, TextBatch
from tfshards._sources.text.members import Archive
from tfshards._sources.text.options import TextOptions
from tfshards._sources.text.values import documents_of

MAX_NESTING = 4  # The greatest depth of archives within archives.


@dataclasses.dataclass(frozen=True)
class TextReader:
    options: TextOptions
    encoder: Encoder
    cutter: Cutter

    @property
    def splitter(self) -> Splitter[TextBatch]:
        return Splitter(self.options, self._read_span, operator.attrgetter("size"))

    def file_source(
        self, files: Sequence[KnownFile], skipped: Skipped, *, driver_reads: bool
    ) -> Source[Tokens]:
        tasks = self.splitter.tasks(files, driver_reads=driver_reads)
        root = root_of(known.file.name for known in files)
        return Source(tasks, self._tokens, total_size(files), skipped=skipped, origins_root=root)

    def string_source(self, strings: Iterable[Any]) -> Source[Tokens]:
        batches = self._read_strings(strings, skipped := Skipped())
        tasks = self.splitter.prepared("the iterable", batches, skipped, None)
        return Source(tasks, self._tokens, None, origins_root="")

    def _tokens(self, work: Any, skipped: Skipped) -> Iterator[Tokens]:
        for batch in _gathered(self.splitter.items(work, skipped), self.options.block_size):
            yield self.encoder.encode(batch, skipped)

    def _read_span(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[TextBatch]:
        (file, kind), batcher = span.known, self._batcher(span.known.file.name, skipped)
        if kind is None:
            return self._read_pipe(Stream(raw), batcher)
        # Only Parquet's reader knows how many rows precede a span.
        if span.start and kind.format != "parquet":
            batcher = dataclasses.replace(batcher, is_midway=True)
        if kind.format in readers.FORMATS:
            return documents_of(readers.read_span(raw, span, batcher), batcher)
        if kind.format == "text" and readers.has_spans(span.known, self.options):
            return plain.read_span(raw, span, batcher)
        return self._read_whole(raw, kind, batcher, file)

    def _read_pipe(self, stream: Stream, batcher: Batcher) -> Iterator[TextBatch]:
        options = self.options
        kind = kinds.identify(
            batcher.name, stream.start, options.text_encoding, given=options.input_format
        )
        # A pipe has no name to tell its format by, so a broken first line must be reported.
        kind = formats.settle(kind._replace(is_guess=False), stream.start, batcher, False)
        if options.input_format == "auto":
            log.info(f"Reading {batcher.name} as {kind.format}; --input_format can say otherwise.")
        return self._read_whole(stream, kind, batcher)

    def _read_whole(
        self, raw: Any, kind: Kind, batcher: Batcher, file: InputFile | None = None, depth: int = 0
    ) -> Iterator[TextBatch]:
        if kind.format in kinds.ARCHIVES:
            if depth == MAX_NESTING:
                raise InputError(f"{batcher.name} lies in {MAX_NESTING} archives. Unpack it.")
            for name, stream, inner in Archive(kind, batcher, file).members(raw):
                own = self._batcher(name, batcher.skipped)
                yield from self._read_whole(stream, inner, own, None, depth + 1)
            return
        stream = content_of(raw, batcher.name, kind)
        if kind.format == "text":
            yield from batcher.stream(text_chunks(stream.chunks(self.options.block_size), batcher))
        else:
            yield from documents_of(readers.read_stream(stream, kind.format, batcher), batcher)

    def _read_strings(self, strings: Iterable[Any], skipped: Skipped) -> Iterator[TextBatch]:
        batcher, texts, size = self._batcher(ITERABLE, skipped), [], 0
        rows: list[int] = []
        for number, value in enumerate(strings):
            try:
                texts.append(checked_text(value, "it"))
                rows.append(number + 1)
                size += len(value) + 16
            except BadRowError as error:
                batcher.reject(error, f"item {number}")
            if size >= self.options.block_size:
                yield from batcher.documents(texts, batcher.sides(rows))
                texts, rows, size = [], [], 0
        yield from batcher.documents(texts, batcher.sides(rows))

    def _batcher(self, name: str, skipped: Skipped) -> Batcher:
        return Batcher(name, self.options, skipped, self.cutter)


def _gathered(batches: Iterable[TextBatch], block_size: int) -> Iterator[TextBatch]:
    """Joins small batches, such as those of many small files, which encode faster together."""
    texts, sides, size, next_row = list[str](), list[Sides](), 0, 0
    for batch in batches:
        if texts and (isinstance(batch.texts, Piece) or 4 * size >= block_size):
            yield TextBatch(texts, Sides.joined(sides))
            texts, sides, size = [], [], 0
        if isinstance(batch.texts, Piece):
            yield batch
        else:
            texts += batch.texts
            sides.append(batch.sides)
            size, next_row = size + batch.size, batch.next_row or next_row
    if texts or next_row:
        yield TextBatch(texts, Sides.joined(sides), next_row)
