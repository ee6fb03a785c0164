"""Parallel text files as a table: each file is a column, and each line number a row."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

from tfshards._base.errors import InputError, OptionError
from tfshards._base.words import counted
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Reads, Task, Transform
from tfshards._flow.needs import Needs
from tfshards._format.origins_file import root_of
from tfshards._inputs import compression, kinds
from tfshards._inputs.files import InputFile, Inputs, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records import options
from tfshards._sources.records.decoding import line_blocks, text_chunks
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.reading import LINE, Reading
from tfshards._sources.records.source import check_formats
from tfshards._sources.records.streams import KnownFile, Span, content_of, open_raw
from tfshards._sources.records.tables import Cells
from tfshards._sources.records.tasks import Splitter, total_size
from tfshards._storage import storage

Lines = Sequence[str] | Mapping[str, Inputs]
_NEXT_COLUMN = re.compile(r",\s*(?=[^,=/?]+=)")


def paths_by_column(lines: Lines) -> dict[str, Inputs]:
    """Reads `--lines`.

    >>> paths_by_column(["source=a,b.de,target=lang=en/a.txt"])
    {'source': 'a,b.de', 'target': 'lang=en/a.txt'}
    """
    if isinstance(lines, Mapping):
        return dict(lines)
    paths = dict[str, Inputs]()
    for value in [lines] if isinstance(lines, str) else lines:
        for part in _NEXT_COLUMN.split(str(value)):
            name, _, path = part.partition("=")
            if not (name and path) or name in paths:
                raise OptionError(
                    "lines must give each column a name of its own and a path, as in "
                    f"source=a.de,target=a.en; got {part!r}."
                )
            paths[name] = os.path.expanduser(path)  # A shell leaves a `~` after `=` as it is.
    return paths


class ParallelLines(Source):
    """Reads the lines of several files side by side. The first column's file is the rows' origin.

    A column's path may stand for several files. Each then forms a **set** with one file of every
    other column.
    """

    def __init__(
        self, paths: Mapping[str, Inputs], options: RecordOptions, split: str | None
    ) -> None:
        if options.input_format not in ("auto", "text"):
            raise OptionError("--lines reads plain text. Drop --input_format.")
        self._paths, self._options, self._split = paths, options, split
        self.settings = Settings(options=options.recipe())

    def open(self, job: Job) -> Flow:
        sets = _new_sets(self._sets(job), list(self._paths), job)
        job.reads(files := list(dict.fromkeys(itertools.chain.from_iterable(sets))))
        names = {name: [each[n].name for each in sets] for n, name in enumerate(self._paths)}
        job.declare(Settings(options={"lines": names, "line_columns": list(names)}))
        check_formats({"text"}, self._options)
        known = dict(zip(files, storage.for_each(self._known, files, files[0].url), strict=True))
        by_first = {each[0].url: [known[file] for file in each] for each in sets}
        reader = _Reader(list(self._paths), by_first, self._options, job.needs)
        firsts, is_local = [known[each[0]] for each in sets], job.options.runner == "local"
        splitter = Splitter(self._options.task_size, _has_no_spans, reader.read)
        if splitter.few_large_streams(firsts):
            job.declare(Settings(division={"runner": job.options.runner}))
        content = Content(origins_root=root_of(each.file.name for each in firsts))

        def flow(driver_reads: bool, transforms: Sequence[Transform]) -> Flow:
            own = dataclasses.replace(splitter, transforms=tuple(transforms))
            tasks = map(reader.with_whole_sets, own.tasks(firsts, driver_reads=driver_reads))
            return Flow(tasks, own.batches, total_size(firsts), content=content)

        return dataclasses.replace(
            flow(is_local and not job.needs.fixed_tasks, ()),
            bad_rows=self._options.bad_rows,
            per_file=functools.partial(flow, is_local),
        )

    def _sets(self, job: Job) -> list[tuple[InputFile, ...]]:
        """Pairs the columns' files by the parts of their names that differ within a column."""
        columns = {
            name: _by_stem(find_files(path, job.skipped, out_dir=job.out_dir, split=self._split))
            for name, path in self._paths.items()
        }
        (first_name, first), *others = columns.items()
        for name, files in others:
            if len(files) != len(first):
                raise InputError(
                    f'"{first_name}" has {counted(len(first), "file")}, and "{name}" has '
                    f"{len(files):,}. Give each column of --lines one file for each of the others."
                )
            for (stem, file), (own_stem, own) in zip(first, files, strict=True):
                if re.findall(r"\d+", stem) != re.findall(r"\d+", own_stem):
                    raise InputError(
                        f"{file.name} would be paired with {own.name}, whose number differs. "
                        "Look for a missing file, or import one pair at a time with --append."
                    )
        return list(zip(*([file for _, file in each] for each in columns.values()), strict=True))

    def _known(self, file: InputFile) -> KnownFile:
        if file.size is None:
            raise InputError(
                f"A table is read twice, and {file.name} cannot be. Save it to a file."
            )
        peek, given = kinds.peek_at(file.url), self._options
        kind = kinds.identify(
            file.name, peek, given.text_encoding, given=given.input_format, is_table=True
        )
        if kind.format not in (*kinds.TEXTS, "unknown"):
            raise InputError(f"--lines takes plain text. {kinds.describe(file.name, kind)}")
        return KnownFile(file, kind)


def _has_no_spans(_: KnownFile) -> bool:
    return False


def _by_stem(files: Sequence[InputFile]) -> list[tuple[str, InputFile]]:
    """Sorts files by their names without the start and the end that all have in common."""
    names = [compression.without_ending(file.name) for file in files]
    start, end = _shared_length(names), _shared_length([name[::-1] for name in names])
    return sorted(zip((name[start : len(name) - end] for name in names), files, strict=True))


def _shared_length(names: list[str]) -> int:
    """Returns the length of the start that all names share, without cutting a number in two."""
    return len(os.path.commonprefix(names).rstrip("0123456789"))  # noqa: RUF071


def _new_sets(
    sets: list[tuple[InputFile, ...]], columns: list[str], job: Job
) -> list[tuple[InputFile, ...]]:
    """Returns the sets that an append lacks: those with a new file, or with files paired anew."""
    if not job.appending:
        return sets
    manifest = job.appending.manifest
    writes = [each["options"].get("lines", {}) for each in (manifest.recipe, *manifest.appends)]
    had = {
        names for each in writes for names in zip(*(each.get(c, ()) for c in columns), strict=False)
    }
    listed = set(itertools.chain.from_iterable(had))
    files = list(dict.fromkeys(itertools.chain.from_iterable(sets)))
    new = set(job.appending.inputs.new_among(files))

    def is_new(files: tuple[InputFile, ...]) -> bool:
        names = tuple(file.name for file in files)
        return not new.isdisjoint(files) or (listed.issuperset(names) and names not in had)

    return list(filter(is_new, sets)) or job.end_early()


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads a set of files, which `sets` has under the URL of its first."""

    columns: list[str]
    sets: dict[str, list[KnownFile]]
    options: RecordOptions
    needs: Needs

    def with_whole_sets(self, task: Task) -> Task:
        """Makes a task's finished work depend on every file that it reads."""
        assert task.reads is not None
        urls = [known.file.url for url in task.reads.urls for known in self.sets[url]]
        return task._replace(reads=Reads(urls, f"{self.columns} {task.reads.part}"))

    def read(self, raw: BinaryIO, span: Span, skipped: Skipped) -> Iterator[Batch]:
        files = self.sets[span.known.file.url]
        readings = [Reading(each.file.name, self.options, self.needs, skipped) for each in files]
        with contextlib.ExitStack() as stack:
            raws = [raw, *(stack.enter_context(open_raw(each.file)) for each in files[1:])]
            blocks = list(map(_lines, raws, files, readings))
            held, done = [next(each, []) for each in blocks], 0
            yield readings[0].batch(Cells(self.columns, [], "\t"), [], 0, LINE)  # For empty files.
            while count := min(map(len, held)):
                cells = list(itertools.chain.from_iterable(zip(*held, strict=False)))
                numbers = range(done + 1, (done := done + count) + 1)
                size = sum(map(len, cells)) + 16 * len(cells)
                yield readings[0].batch(Cells(self.columns, cells, "\t"), numbers, size, LINE)
                held = [h[count:] or next(b, []) for h, b in zip(held, blocks, strict=True)]
            if any(held):
                rests = (len(h) + sum(map(len, b)) for h, b in zip(held, blocks, strict=True))
                lengths = ", and ".join(
                    f"{reading.name} has {counted(done + rest, 'line')}"
                    for reading, rest in zip(readings, rests, strict=True)
                )
                raise InputError(
                    f"{lengths}. Parallel files must be equally long. Look for a file that is cut "
                    "short, a blank line, or a line break inside a text."
                )


def _lines(raw: BinaryIO, known: KnownFile, reading: Reading) -> Iterator[list[str]]:
    """Yields a file's lines in blocks. A lone CR or a Unicode line separator ends no line."""
    assert known.kind is not None
    stream = content_of(raw, reading.name, known.kind, reading.skipped)
    texts = text_chunks(stream.chunks(reading.options.block_size), reading, translate=False)
    done = 0
    for lines in line_blocks(map(str.encode, texts)):
        if lines is None:
            problem = f"the line is longer than {options.MAX_RECORD:,} bytes. Split it."
            reading.refuse(problem, LINE(done + 1))
        done += len(lines)
        yield [line.decode().rstrip("\r") for line in lines]
