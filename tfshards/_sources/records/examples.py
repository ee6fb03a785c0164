"""Reading the features of a TFRecord file as records."""

from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import DatasetError, InputError
from tfshards._format import foreign, framing
from tfshards._format.decode import Feature
from tfshards._sources.records.batches import Objects
from tfshards._sources.records.options import Reading
from tfshards._sources.records.streams import Stream


def read_stream(stream: Stream, reading: Reading) -> Iterator[Objects]:
    """Yields batches of records. A feature of one byte string is `bytes`, and others are lists."""
    before = 0
    try:
        for payloads in foreign.in_batches(framing.scan(stream, reading.name)):  # type: ignore[arg-type]
            objects = [
                {name: _value(feature, reading.options.wants(name)) for name, feature in r.items()}
                for r in foreign.parse_all(payloads, reading.name)
            ]
            numbers = range(before + 1, (before := before + len(objects)) + 1)
            yield Objects(numbers, "record {}".format, sum(map(len, payloads)), objects)
    except DatasetError as error:
        raise InputError(str(error)) from None


def _value(feature: Feature, is_wanted: bool) -> Any:
    kind, runs = feature
    if kind == "bytes_list":
        values = [bytes(run) if is_wanted else b"" for run in runs]
        return values[0] if len(values) == 1 else values
    return foreign.numbers_of(feature) if is_wanted and kind else []
