"""The members of an archive as streams, which note what they held for a later append."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfshards._inputs import archives
from tfshards._inputs.content import Summing
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.streams import Stream


class Member(NamedTuple):
    """A regular file in an archive. Its stream is good until the next member is asked for."""

    name: str
    size: int
    stream: Stream


def _members(format: str, raw: Any, reading: Reading) -> Iterator[Member]:
    for name, size, file in archives.members(format, raw, reading.name, reading.skipped):
        take = functools.partial(reading.skipped.identities.__setitem__, f"{reading.name}:{name}")
        yield Member(name, size, Stream(Summing(file, name, take)))


tar_members, zip_members = (functools.partial(_members, format) for format in ("tar", "zip"))
