"""Reading Common Crawl's WET files, which are WARC files of text."""

from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import InputError, import_extra
from tfshards._flow.batch import Batch
from tfshards._sources.records import options
from tfshards._sources.records.reading import Format, Reading
from tfshards._sources.records.streams import Stream
from tfshards._sources.records.tables import Objects

_KEYS = {"id": "WARC-Record-ID", "url": "WARC-Target-URI", "date": "WARC-Date"}


def require_warcio() -> Any:
    return import_extra("warcio.archiveiterator", "warc", "Reading WET files")


def read_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    """Yields batches of pages. Each page has the keys `text`, `id`, `url` and `date`."""
    name_of, objects, numbers, size = "record {}".format, list[dict[str, Any]](), list[int](), 0
    for number, record, content in _records(stream, reading):
        if record.rec_type in ("response", "request"):
            raise InputError(
                f"{reading.name} holds web pages as they were fetched, and not their text. Give "
                "the crawl's WET files, or extract the text first."
            )
        if record.rec_type != "conversion":
            reading.skipped.add("warc_records_without_text", int(record.rec_type != "warcinfo"))
            continue
        objects.append({"text": content} | {k: record.rec_headers[v] for k, v in _KEYS.items()})
        numbers.append(number)
        if (size := size + len(content) + 256) >= reading.options.block_size:
            yield reading.batch(Objects(objects), numbers, size, name_of)
            objects, numbers, size = [], [], 0
    if objects:
        yield reading.batch(Objects(objects), numbers, size, name_of)


def _records(stream: Stream, reading: Reading) -> Iterator[tuple[int, Any, bytes]]:
    """Yields each record with its number and content, and refuses one that is cut short.

    warcio itself does not notice such a record.
    """
    warcio, number = require_warcio(), 0
    records = warcio.WARCIterator(stream, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            if (record.length or 0) > options.MAX_RECORD:
                reading.refuse(f"it is over {options.MAX_RECORD:,} bytes.", f"record {number}")
            content = record.raw_stream.read() if record.length is not None else None
            records.read_to_end()
            if content is None or len(content) != record.length or records.err_count:
                raise warcio.ArchiveLoadFailed("it is not as long as its header says")
            yield number, record, content
        if not stream.end.endswith((b"\r\n\r\n", b"\n\n")):
            raise warcio.ArchiveLoadFailed("it ends inside a record")
    except warcio.ArchiveLoadFailed as error:
        problem = f"it is cut short or damaged: {str(error)[:100].strip()}. Fetch it again."
        reading.refuse(problem, f"near record {number}")


FORMATS = [Format("warc", read_stream, suffixes=("wet",), require=require_warcio)]
