"""The members of an archive that `tokenize` reads, and how it reads each."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError
from tfshards._inputs import kinds, splits
from tfshards._inputs.companions import find_companions, may_be_companion
from tfshards._inputs.files import InputFile
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records import archives
from tfshards._sources.records.decoding import is_binary
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.source import identify
from tfshards._sources.records.streams import Stream, content_of, open_raw
from tfshards._sources.text import formats
from tfshards._sources.text.plain import Layout


class Archive:
    """Reads the members of an archive by the same rules as the files of a folder.

    Whether a README is data, or a CSV file is plain text, depends on the other members. So if such
    a member turns up, the archive is read a second time to list them. That is possible only if the
    archive is a `file` on its own, and not a pipe or a member of another archive.
    """

    def __init__(
        self, kind: Kind, reading: Reading, layout: Layout, file: InputFile | None
    ) -> None:
        self._kind, self._reading, self._layout, self._file = kind, reading, layout, file

    def members(self, raw: Any, split: str | None) -> Iterator[tuple[Reading, Stream, Kind]]:
        """Yields the context, the bytes and the kind of each member that holds text."""
        outer, names = self._reading, []
        choice, wanted = splits.Choice(split, outer.skipped), None
        if self._file and split not in (None, splits.ALL):
            listed = [name for name, _ in self._listing if name not in self._companions]
            wanted = choice.in_archive(outer.name, listed)
        for name, _, stream in self._all(raw, outer):
            if may_be_companion(name) and name in self._companions:
                outer.skipped.add("other_files")
                continue
            if wanted is not None and name not in wanted:
                continue
            names.append(name)
            reading = dataclasses.replace(outer, name=f"{outer.name}:{name}")
            kind = identify(name, stream.start, outer.options)
            if problem := self._why_no_text(kind, stream.start(kinds.START_BYTES)):
                outer.reject(BadRowError(f"it is {problem}"), f"member {name}")
                continue
            among_text = (kind.is_guess or kind.format in ("csv", "tsv")) and self._has_text
            kind = formats.settle(kind, stream.start, reading, self._layout, among_text)
            yield reading, stream, kind
        if wanted is None and choice.in_archive(outer.name, names) != set(names):
            raise InputError(f"{outer.name} can be read only once. To take one split, unpack it.")

    def _all(self, raw: Any, reading: Reading) -> Iterator[archives.Member]:
        if self._kind[:2] == ("zip", None) and self._file:
            return archives.zip_members(raw, reading)
        stream = content_of(raw, reading.name, self._kind, self._file and reading.skipped)
        if self._kind.format == "zip":
            return archives.zip_members(stream.in_memory(reading.name), reading)
        return archives.tar_members(stream, reading)

    def _why_no_text(self, kind: Kind, start: bytes) -> str | None:
        if not formats.is_taken(kind.format):
            return kinds.what(kind.format)
        is_plain = kind[:2] == ("unknown", None) and self._reading.options.is_utf8
        return "binary" if is_plain and b"\0" in start and is_binary(start) else None

    @functools.cached_property
    def _listing(self) -> list[tuple[str, int]]:
        if self._file is None:
            return []
        with open_raw(self._file) as raw:
            members = self._all(raw, dataclasses.replace(self._reading, skipped=Skipped()))
            return [(member.name, member.size) for member in members]

    @functools.cached_property
    def _companions(self) -> set[str]:
        return find_companions(self._listing, lambda _: b"")

    @functools.cached_property
    def _has_text(self) -> bool:
        names = (name for name, _ in self._listing if name not in self._companions)
        return any(kinds.by_name(name).format in ("text", "unknown") for name in names)
