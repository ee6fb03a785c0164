"""WebDataset's tar files, in which neighbouring members that share a stem are one sample."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from tfshards._format.schema import Schema
from tfshards._inputs.companions import may_be_companion
from tfshards._sources.records import archives
from tfshards._sources.records.batches import Objects
from tfshards._sources.records.options import BadRowError, Reading
from tfshards._sources.records.streams import Span, content_of
from tfshards._sources.tables.options import TableOptions

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json", "jsn")
_INTEGER = re.compile(rb"\s*(0|-?[1-9][0-9]{0,17})\s*")
_MAX_MEMBER = 2**31 - 2**10


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions(TableOptions):
    """The options for WebDataset. An `optional` member becomes a list of one value or none."""

    optional: tuple[str, ...] = ()

    def recipe(self) -> dict[str, object]:
        own = {"columns": self.columns or None, "optional": self.optional or None}
        return own | {"bad_rows": self.bad_rows} | self.holdout.recipe()

    def remedy(self, name: str) -> str:
        return (
            f"Pass --optional={name}, or leave it out with --columns. A sample's members must lie "
            "next to each other, as `tar --sort=name` puts them."
        )

    def misfit_remedy(self, name: str) -> str:
        return "Leave it out with --columns."

    def default_key(self, schema: Schema) -> str | None:
        """Returns the first member that stays bytes, such as the image."""
        return next((name for name, field in schema.items() if field.dtype == "bytes"), None)

    def whole_row(self, schema: Schema) -> Schema:
        return {name: field for name, field in schema.items() if name != KEY} or schema


def read_span(raw: BinaryIO, span: Span, reading: Reading) -> Iterator[Objects]:
    assert span.known.kind is not None and isinstance(reading.options, SampleOptions)
    members = archives.tar_members(content_of(raw, reading.name, span.known.kind), reading)
    samples, size = list[dict[str, Any]](), 0
    for key, group in itertools.groupby(_contents(members, reading), lambda each: each[0]):
        sample: dict[str, Any] = {}
        for _, ending, content in group:
            if ending in sample:
                reading.reject(BadRowError(f'it has two members "{ending}"'), f"sample {key}")
                break
            sample[ending], size = _decoded(ending, content), size + len(content) + 64
        else:
            lists = {
                name: [sample[name]] if name in sample else [] for name in reading.options.optional
            }
            samples.append({KEY: key} | sample | lists)
        if size >= reading.options.block_size:
            yield _batch(samples, size)
            samples, size = [], 0
    yield _batch(samples, size)


def _batch(samples: list[dict[str, Any]], size: int) -> Objects:
    names = [f"sample {sample[KEY]}" for sample in samples]
    return Objects(range(len(samples)), names.__getitem__, size, samples)


def _contents(
    members: Iterator[archives.Member], reading: Reading
) -> Iterator[tuple[str, str, bytes]]:
    for name, size, stream in members:
        if not (match := _NAME.fullmatch(name)) or ("/" not in name and may_be_companion(name)):
            reading.skipped.add("other_files", example=f"{reading.name}:{name}")
        elif size > _MAX_MEMBER:
            reading.refuse("it is too large, since a row must stay under 2 GiB.", f"member {name}")
        else:
            is_wanted = reading.options.wants(ending := match[2].lower())
            yield match[1], ending, stream.read(size) if is_wanted else b""


def _decoded(ending: str, content: bytes) -> Any:
    """Decodes a member as an integer or as text, if its file ending calls for that.

    Content that does not decode keeps another type, and is later reported as not fitting its
    column.
    """
    last = ending.rpartition(".")[2]
    if last in _INTEGERS and _INTEGER.fullmatch(content):
        return int(content)
    try:
        return content.decode() if last in _TEXTS + _INTEGERS else content
    except UnicodeDecodeError:
        return content
