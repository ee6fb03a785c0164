"""The options that say how a file becomes records, and what happens to a bad one."""

import codecs
import dataclasses
import functools
from typing import NoReturn

from tfshards._base.errors import InputError, OptionError, check_choice, check_int
from tfshards._inputs.skipped import Skipped

MAX_RECORD = 300_000_000  # The bytes in one JSON line, and the characters in one cell or item.
MAX_JSON_VALUES = 20_000_000  # The most values in one record. Each takes about 100 bytes of memory.
DEFAULT_ENCODING = "utf-8-sig"

BLOCK_SIZE = 1 << 19  # About how many bytes are read and encoded at once.
TASK_SIZE = 1 << 22  # The usual bytes of input in one task. A large job gets larger tasks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """The options for reading records. The commands' docstrings describe them.

    `block_size` and `task_size` only divide the work, and never change the records.
    """

    input_format: str = "auto"
    text_encoding: str = DEFAULT_ENCODING
    bad_rows: str = "fail"
    delimiter: str | None = None
    quoting: str = "double"
    header_line: int | None = None
    block_size: int = dataclasses.field(default_factory=lambda: BLOCK_SIZE)
    task_size: int = dataclasses.field(default_factory=lambda: TASK_SIZE)

    @property
    def needs_numbers(self) -> bool:
        """Whether numbers must be exact. If not, a reader may round huge integers for speed."""
        return True

    def __post_init__(self) -> None:
        check_choice("bad_rows", self.bad_rows, ("fail", "skip"))
        check_choice("quoting", self.quoting, ("double", "none"))
        if self.header_line is not None:
            check_int("header_line", self.header_line, 0, 1000)
        try:
            "".encode(self.text_encoding)
        except (LookupError, TypeError):
            raise OptionError(
                f"Unknown text_encoding {self.text_encoding!r}. Try utf-8, utf-16 or latin-1."
            ) from None
        delimiter = "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        if delimiter is not None and (
            not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n\0'
        ):
            raise OptionError(f"delimiter must be one character, or tab; got {delimiter!r}.")
        object.__setattr__(self, "delimiter", delimiter)

    @functools.cached_property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.text_encoding).name in ("utf-8", "utf-8-sig")

    def wants(self, column: str) -> bool:
        """Whether a column is needed. A reader may leave out the others."""
        return True

    def check_columns(self, name: str, types: dict[str, str]) -> None:
        """Lets a subclass refuse a file by its columns. `types` has `text` or another type."""

    def recipe(self) -> dict[str, object]:
        names = ("input_format", "text_encoding", "bad_rows")
        return {name: getattr(self, name) for name in names} | self.table_flags()

    def table_flags(self) -> dict[str, object]:
        """Returns the options for CSV and TSV files that differ from their defaults."""
        usual = {"delimiter": None, "quoting": "double", "header_line": None}
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}


class BadRowError(Exception):
    advises_skipping = True

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}".rstrip())


@dataclasses.dataclass(frozen=True)
class Reading:
    """The context for reading one input: its name, the options and the counts of skipped data."""

    name: str
    options: RecordOptions
    skipped: Skipped

    def reject(self, error: BadRowError, place: str, count: int = 1) -> None:
        """Handles bad rows: raises an error, or with `bad_rows="skip"` counts them."""
        if self.options.bad_rows == "fail":
            advice = " To count such rows and go on, pass --bad_rows=skip."
            self.refuse(f"{error}{advice * error.advises_skipping}", place)
        self.skipped.add("bad_rows", count, f"{self.name}, {place}: {error}")

    def refuse(self, problem: object, place: str) -> NoReturn:
        """Stops the run at something that skipping could not get past."""
        raise InputError(f"{self.name}, {place}: {problem}") from None

    def check_names(self, names: list[str]) -> None:
        for name in filter(self.options.wants, names) if len(set(names)) < len(names) else ():
            if names.count(name) > 1:
                raise InputError(
                    f'{self.name} has several columns called "{name}". Rename all but one.'
                )
