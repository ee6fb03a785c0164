"""WebDataset's tar files, in which neighbouring members that share a stem are one sample."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.choices import BadRows
from tfshards._base.errors import InputError
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.bad_rows import BadRowError
from tfshards._flow.batch import Batch
from tfshards._inputs import archives, kinds
from tfshards._inputs.companions import may_be_companion
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.kinds import Kind
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.source import Reader, RecordFiles, identified
from tfshards._sources.records.streams import KnownFile, Stream, content_of
from tfshards._sources.records.tables import Objects

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript", "json", "jsn")
_INTEGER = re.compile(rb"\s*(0|-?[1-9][0-9]{0,17})\s*")
_MAX_MEMBER = 2**31 - 2**10


class Tars(RecordFiles):
    """Tar files as records. An `optional` member becomes a list of one value or none."""

    def __init__(
        self,
        files: Sequence[InputFile],
        optional: Sequence[str],
        bad_rows: BadRows,
        skipped: Skipped,
    ) -> None:
        super().__init__((), RecordOptions(bad_rows=bad_rows), None)
        self._files, self._optional, self.skipped = files, tuple(optional), skipped
        self.settings = Settings(options={"optional": optional or None, "bad_rows": bad_rows})

    def find(self, job: Job) -> list[KnownFile]:
        for file, kind in (found := identified(self._files, self._options)):
            if kind and kind.format != "tar":
                raise InputError(kinds.describe(file.name, kind))
        return found

    def reader(self, job: Job) -> Reader:
        return _SampleReader(self._options, job.needs, self._optional)


@dataclasses.dataclass(frozen=True)
class _SampleReader(Reader):
    optional: tuple[str, ...]

    def read_whole(
        self, raw: Any, kind: Kind, reading: Reading, file: InputFile | None
    ) -> Iterator[Batch]:
        stream = content_of(raw, reading.name, kind, reading.skipped)
        samples, size = dict[int, dict[str, Any]](), 0
        groups = itertools.groupby(_contents(stream, reading), lambda each: each[0])
        for number, (key, group) in enumerate(groups, 1):
            sample: dict[str, Any] = {}
            for _, ending, content in group:
                if ending in sample:
                    reading.reject(BadRowError(f'it has two members "{ending}"'), f"sample {key}")
                    break
                sample[ending], size = _decoded(ending, content), size + len(content) + 64
            else:
                lists = {name: [sample[name]] if name in sample else [] for name in self.optional}
                samples[number] = {KEY: key} | sample | lists
            if size >= reading.options.block_size:
                yield _batch(samples, size, reading)
                samples, size = {}, 0
        yield _batch(samples, size, reading)


def _batch(samples: dict[int, dict[str, Any]], size: int, reading: Reading) -> Batch:
    names = {number: f"sample {sample[KEY]}" for number, sample in samples.items()}
    return reading.batch(Objects(list(samples.values())), list(samples), size, names.__getitem__)


def _contents(tar: Stream, reading: Reading) -> Iterator[tuple[str, str, bytes]]:
    for name, size, stream in archives.members("tar", tar, reading.name, reading.skipped):
        if not (match := _NAME.fullmatch(name)) or ("/" not in name and may_be_companion(name)):
            reading.skipped.add("other_files", example=f"{reading.name}:{name}")
        elif size > _MAX_MEMBER:
            reading.refuse("it is too large, since a row must stay under 2 GiB.", f"member {name}")
        else:
            is_wanted = reading.needs.reads(ending := match[2].lower())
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
