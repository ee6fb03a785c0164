"""What a format gives the source of records, and what it gets in order to read a file."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, NoReturn

from tfshards._base.errors import InputError
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Batch, Table
from tfshards._flow.needs import Needs
from tfshards._format.origins import Origins
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.streams import Span, Stream

LINE = "line {}".format


@dataclasses.dataclass(frozen=True)
class Reading:
    """The context for reading one input: its name, what is asked of it, and the job's counts."""

    name: str
    options: RecordOptions
    needs: Needs
    skipped: Skipped

    def batch(
        self, table: Table, rows: Sequence[int], size: int, name_of: Callable[[int], str]
    ) -> Batch:
        """Makes a batch of records that begin at these lines, rows or items of the input."""
        return Batch(table, Origins.of(self.name, rows), size, name_of)

    def reject(self, error: BadRowError, place: str) -> None:
        """Handles a bad row: raises an error, or with `bad_rows="skip"` counts it."""
        reject(error, f"{self.name}, {place}", self.options.bad_rows, self.skipped)

    def refuse(self, problem: object, place: str) -> NoReturn:
        """Stops the run at something that skipping could not get past."""
        raise InputError(f"{self.name}, {place}: {problem}") from None

    def check_columns(self, names: list[str], types: Sequence[str]) -> None:
        """Refuses a file by its columns. Each type is `text` or another."""
        self.needs.check_columns(self.name, dict(zip(names, types, strict=True)))
        if len(set(names)) < len(names):
            twice = (name for name in names if self.needs.reads(name) and names.count(name) > 1)
            if name := next(twice, None):
                raise InputError(
                    f'{self.name} has several columns called "{name}". Rename all but one.'
                )


class Format(NamedTuple):
    """A format of records.

    Attributes:
        name: What `--input_format` calls it.
        read: Yields the records of a stream that is already decompressed.
        read_span: If a file can be read from the middle, yields the records of a span.
        read_file: If seeking spares memory, yields the records of a whole uncompressed file.
        suffixes: The endings that name it, if `kinds.identify` does not know them.
        is_text: Whether `--text_encoding` applies to it.
        require: Names a missing extra, before any work is done.
    """

    name: str
    read: Callable[[Stream, Reading], Iterator[Batch]]
    read_span: Callable[[BinaryIO, Span, Reading], Iterator[Batch]] | None = None
    read_file: Callable[[BinaryIO, Reading], Iterator[Batch]] | None = None
    suffixes: tuple[str, ...] = ()
    is_text: bool = False
    require: Callable[[], object] = object
