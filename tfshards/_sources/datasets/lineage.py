"""Which data a dataset holds, however often it was resharded or packed on the way."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfshards._base.errors import Error
from tfshards._build.known_inputs import listed_inputs
from tfshards._format.manifest import Manifest
from tfshards._format.references import content_digest
from tfshards._format.stored import Stored
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.matching import Known
from tfshards._inputs.tfrecords import RecordFile
from tfshards._storage import storage

APPEND, SELECTION = "#append-", "#selection-"


class Part(NamedTuple):
    """A bare file, or a selection, or a dataset's first write or one of its appends.

    Attributes:
        sources: The stamps of the parts that it is a copy of, or else its own.
    """

    data: Stored | RecordFile
    file: InputFile
    sources: set[str]


def digest(manifest: Manifest) -> str:
    """Identifies a whole dataset, since a manifest has the checksums of all its data."""
    return hashlib.sha256(manifest.to_bytes()).hexdigest()


def parts_of(data: Stored | RecordFile) -> Iterator[Part]:
    if isinstance(data, RecordFile):
        yield Part(data, data.file, {data.file.stamp})
        return
    if data.choice:
        own = _hash([content_digest(data.manifest), data.choice.digest])
        yield Part(data, InputFile(f"{data.path}{SELECTION}{own[:8]}", data.size, own), {own})
        return
    recipe, seen = data.manifest.recipe, set[str]()
    is_copy = recipe.get("command") in ("reshard", "pack") and not recipe["options"].get(
        "token_key"
    )
    bounds = [*data.manifest.first_shards, len(data.manifest.shards)]
    for number, shards in enumerate(map(range, bounds, bounds[1:])):
        part, name = data.part(shards), f"{data.path}{APPEND}{number}" if number else data.path
        own = _hash([(shard.size, shard.crc32c) for shard in part.manifest.shards])
        listed, near = listed_inputs(data, number) if is_copy else [], []
        if listed and "taken" not in recipe["inputs"]:  # An earlier release may have written it.
            for url in filter(storage.is_local, {each.file.url for each in listed}):
                with contextlib.suppress(Error):
                    near.append(Stored(url))
        seen |= (sources := sources_of(listed, near) - seen)
        has_pipe = any(each.file.size is None for each in listed)
        yield Part(part, InputFile(name, part.size, own), {own} if has_pipe else sources or {own})


def source_of(known: Known) -> str:
    """Returns a part's stamp, or one like it for a file."""
    file, content = known
    return (
        file.stamp
        if len(file.stamp) == len(_hash(""))
        else _hash(content.whole if content else file)
    )


def sources_of(listed: list[Known], near: Iterable[Stored]) -> set[str]:
    """Returns the sources that a dataset's inputs stand for.

    Releases before 0.3.0 listed the `digest` of a whole dataset. If that is a version of one of the
    datasets `near`, it stands for the sources of that version.
    """
    sources = {source_of(each) for each in listed if each.file.size}
    by_place = {each.file[:2]: each.file.stamp for each in listed}
    sizes = {size for _, size in by_place}
    for data in near:
        shards, appends = data.manifest.shards, data.manifest.appends
        totals = [0, *itertools.accumulate(shard.size for shard in shards)]
        for version, stop in enumerate([*data.manifest.first_shards[1:], len(shards)], 1):
            if totals[stop] not in sizes:
                continue
            whole = digest(data.manifest.at(version))
            # The appends of 0.2.0 did not keep what is needed to get the earlier manifest back.
            if version < data.version and "before" not in appends[version - 1]:
                whole = by_place.get((data.path, totals[stop]), whole)
            if whole in sources:
                sources.remove(whole)
                sources.update(*(e.sources for e in itertools.islice(parts_of(data), version)))
    return sources


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
