"""From one task's text to its tokens."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tfshards._base import log
from tfshards._inputs.skipped import Skipped
from tfshards._sources.source import Tokens
from tfshards._sources.text import jsonl, parquet, plain
from tfshards._sources.text.cuts import Cutter, Piece
from tfshards._sources.text.documents import Batcher
from tfshards._sources.text.encoder import Encoder, TextBatch
from tfshards._sources.text.options import TextOptions
from tfshards._sources.text.reading import Span, TextFile, byte_chunks, open_raw, text_chunks
from tfshards._sources.text.rows import BadRowError, checked_text, reject

_SPAN_READERS = {"text": plain.read_span, "jsonl": jsonl.read_span, "parquet": parquet.read_span}


class Prepared(NamedTuple):
    """Text that the driver has read, because no worker could."""

    batches: list[TextBatch]
    skipped: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TextReader:
    options: TextOptions
    encoder: Encoder
    cutter: Cutter

    def __call__(self, work: list[Span] | Prepared, skipped: Skipped) -> Iterator[Tokens]:
        batches: Iterable[TextBatch]
        if isinstance(work, Prepared):
            skipped.update(work.skipped)
            batches = work.batches
        else:
            batches = (batch for span in work for batch in self._read_span(span, skipped))
        for batch in _gathered(batches, self.options.block_size):
            yield self.encoder.encode(batch, skipped)

    def has_spans(self, text_file: TextFile) -> bool:
        """Whether a file can be read from the middle."""
        is_plain = text_file.file.size is not None and not text_file.compression
        return text_file.format == "parquet" or (is_plain and self.options.is_utf8)

    def _read_span(self, span: Span, skipped: Skipped) -> Iterator[TextBatch]:
        text_file = span.text_file
        with open_raw(text_file.file) as raw:
            if self.has_spans(text_file):
                batcher = self._batcher(text_file.file.name, skipped)
                yield from _SPAN_READERS[text_file.format](raw, span, batcher)
            else:
                yield from self.read_stream(raw, text_file, skipped)

    def read_stream(
        self, raw: BinaryIO, text_file: TextFile, skipped: Skipped
    ) -> Iterator[TextBatch]:
        """Reads an open file from its start to its end."""
        batcher, kind = self._batcher(text_file.file.name, skipped), text_file.format
        chunks = byte_chunks(raw, text_file, self.options.block_size)
        if kind == "auto":
            first = next(chunks, b"")
            kind = "jsonl" if _begins_as_json_lines(first, self.options.text_encoding) else "text"
            log.info(f"Reading {batcher.name} as {kind}; --input_format can say otherwise.")
            chunks = itertools.chain([first], chunks)
        if kind == "jsonl":
            return jsonl.read_stream(chunks, batcher)
        return batcher.stream(text_chunks(chunks, batcher.name, self.options))

    def read_strings(self, strings: Iterable[Any], skipped: Skipped) -> Iterator[TextBatch]:
        batcher, texts, size = self._batcher("The iterable", skipped), [], 0
        for number, value in enumerate(strings):
            try:
                texts.append(checked_text(value, "it"))
                size += len(value) + 16
            except BadRowError as error:
                reject(error, batcher, functools.partial("item {}".format, number))
            if size >= self.options.block_size:
                yield from batcher.documents(texts)
                texts, size = [], 0
        yield from batcher.documents(texts)

    def _batcher(self, name: str, skipped: Skipped) -> Batcher:
        return Batcher(name, self.options, self.cutter, skipped)


def _gathered(batches: Iterable[TextBatch], block_size: int) -> Iterator[TextBatch]:
    """Joins small batches, such as those of many small files, which encode faster together."""
    texts: list[str] = []
    size = 0
    for batch in batches:
        if texts and (isinstance(batch, Piece) or 4 * size >= block_size):
            yield texts
            texts, size = [], 0
        if isinstance(batch, Piece):
            yield batch
        else:
            texts += batch
            size += sum(map(len, batch))
    if texts:
        yield texts


def _begins_as_json_lines(start: bytes, encoding: str) -> bool:
    """A pipe has no name to tell its format by. A broken first line must still be reported."""
    return bool(re.match(r'[\s\ufeff]*\{\s*"', start[:4096].decode(encoding, "ignore")))
