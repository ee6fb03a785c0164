"""Reading the features of a TFRecord file as records."""

from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import DatasetError, InputError
from tfshards._flow.batch import Batch
from tfshards._format import foreign, framing
from tfshards._format.decode import Feature
from tfshards._format.manifest import STARTS_KEY
from tfshards._sources.records.reading import Format, Reading
from tfshards._sources.records.streams import Stream
from tfshards._sources.records.tables import Objects


def read_stream(stream: Stream, reading: Reading) -> Iterator[Batch]:
    """Yields batches of records. A feature of one byte string is `bytes`, and others are lists."""
    before = 0
    try:
        for payloads in foreign.in_batches(framing.scan(stream, reading.name)):  # type: ignore[arg-type]
            objects = [
                {name: _value(feature, reading.needs.reads(name)) for name, feature in r.items()}
                for r in foreign.parse_all(payloads, reading.name)
            ]
            if objects and STARTS_KEY in objects[0]:
                raise InputError(
                    f"{reading.name} holds token ids already, and no text. To merge or divide its "
                    "dataset, use `tfshards reshard`. For another tokenizer, start from the "
                    "original text, whose files `tfshards inspect` lists."
                )
            numbers = range(before + 1, (before := before + len(objects)) + 1)
            yield reading.batch(
                Objects(objects), numbers, sum(map(len, payloads)), "record {}".format
            )
    except DatasetError as error:
        raise InputError(str(error)) from None


def _value(feature: Feature, is_wanted: bool) -> Any:
    kind, runs = feature
    if kind == "bytes_list":
        values = [bytes(run) if is_wanted else b"" for run in runs]
        return values[0] if len(values) == 1 else values
    return foreign.numbers_of(feature) if is_wanted and kind else []


FORMATS = [Format("tfrecord", read_stream)]
