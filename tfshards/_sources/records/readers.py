"""The reader for each format."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO

from tfshards._base import log
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile
from tfshards._sources.records import arrow, delimited, examples, json_arrays, json_lines, warc
from tfshards._sources.records.batches import Batch
from tfshards._sources.records.options import DEFAULT_ENCODING, Reading, RecordOptions
from tfshards._sources.records.streams import KnownFile, Span, Stream, content_of
from tfshards._storage import storage

_STREAM_READERS: dict[str, Callable[[Stream, Reading], Iterator[Batch]]] = {
    "jsonl": json_lines.read_stream,
    "json": json_arrays.read_stream,
    "csv": functools.partial(delimited.read_stream, "csv"),
    "tsv": functools.partial(delimited.read_stream, "tsv"),
    "parquet": arrow.read_parquet_stream,
    "arrow": arrow.read_arrow_stream,
    "tfrecord": examples.read_stream,
    "warc": warc.read_stream,
}
FORMATS = tuple(_STREAM_READERS)


def identified(files: Sequence[InputFile], options: RecordOptions) -> list[KnownFile]:
    """Looks at the start of each file."""

    def identify(file: InputFile) -> KnownFile:
        if file.size is None:
            return KnownFile(file, None)
        peek, given = kinds.peek_at(file.url), options.input_format
        return KnownFile(file, kinds.identify(file.name, peek, options.text_encoding, given=given))

    near = next((file.url for file in files if not storage.is_local(file.url)), "")
    return storage.for_each(identify, files, near)


def require_libraries(files: Sequence[KnownFile]) -> None:
    """Names a missing extra before any work is done."""
    formats = {each.format for each in files}
    if formats & {"parquet", "arrow"}:
        arrow.require_pyarrow()
    if "warc" in formats:
        warc.require_warcio()


def warn_of_unused_flags(
    formats: set[str], options: RecordOptions, own: Mapping[str, object] | None = None
) -> None:
    """Warns of each flag that has no effect on inputs of these formats.

    `own` maps the caller's own flags to the reason why each has no effect, or to a false value.
    """
    unused = dict(own or {})
    if options.text_encoding != DEFAULT_ENCODING and not formats & {*kinds.TEXTS}:
        unused["text_encoding"] = "no input is a text file"
    if not formats & {"csv", "tsv"}:
        unused |= dict.fromkeys(options.table_flags(), "no input is a CSV or TSV file")
    for flag, reason in unused.items():
        if reason:
            log.warning(f"--{flag} has no effect, since {reason}.")


def has_spans(known: KnownFile, options: RecordOptions) -> bool:
    """Whether a file can be read from the middle."""
    if known.kind is None or known.kind.compression:
        return False
    return known.format == "parquet" or (known.format in ("jsonl", "text") and options.is_utf8)


def read_stream(stream: Stream, format: str, reading: Reading) -> Iterator[Batch]:
    """Reads records from a stream that is already decompressed."""
    return _STREAM_READERS[format](stream, reading)


def read_span(raw: BinaryIO, span: Span, reading: Reading) -> Iterator[Batch]:
    """Reads a span of an open file. A file that cannot be read from the middle is read whole."""
    kind = span.known.kind
    assert kind is not None
    if has_spans(span.known, reading.options):
        reader = arrow.read_parquet if kind.format == "parquet" else json_lines.read_span
        return reader(raw, span, reading)
    stream = content_of(raw, reading.name, kind)
    if kind[:2] == ("arrow", None) and stream.start(len(arrow.FILE_MAGIC)) == arrow.FILE_MAGIC:
        return arrow.read_arrow_file(raw, reading)
    return read_stream(stream, kind.format, reading)
