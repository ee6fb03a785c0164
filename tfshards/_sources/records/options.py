"""The options that say how a file becomes records."""

import codecs
import dataclasses
import functools

from tfshards._base.choices import BadRows, Quoting
from tfshards._base.errors import OptionError, check_choice, check_int
from tfshards._flow import flow

MAX_RECORD = 300_000_000  # The bytes in one JSON line, and the characters in one cell or item.
MAX_JSON_VALUES = 20_000_000  # The most values in one record. Each takes about 100 bytes of memory.
DEFAULT_ENCODING = "utf-8-sig"

TASK_SIZE = 1 << 22  # The usual bytes of input in one task. A large job gets larger tasks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """How files become records.

    Attributes:
        input_format: The format of every input, such as `jsonl`, `json`, `csv`, `tsv`, `parquet` or
            `arrow`, or for `tokenize` plain `text`. `auto` goes by a file's name and first bytes.
        text_encoding: The encoding of text, JSON and CSV files.
        bad_rows: Whether a row that is broken or cannot be used should `fail` the run, or be
            counted and left out (`skip`).
        delimiter: What divides the cells of a CSV file, such as `;` or `tab`. By default, it is
            found from the first lines.
        quoting: `double` if a cell may be in double quotes, or `none` if a quote is plain text.
            `auto` is `double`, but stops where a quote seems to join several rows.
        header_line: The number of the CSV line that names the columns, for a file with a title
            above it. 0 means that there is no header, and the columns are called 1, 2 and so on.
        header_rows: The number of CSV rows that together name the columns, as in `score/math`.
        json_rows: Where a JSON value has its rows: the key of their list, `columns` if each key
            names a column, `index` if each key names a row, `values` for arrays without names, or
            `whole` if it is one row. By default, it is found from a file that is one object.
    """

    input_format: str = "auto"
    text_encoding: str = DEFAULT_ENCODING
    bad_rows: BadRows = "fail"
    delimiter: str | None = None
    quoting: Quoting = "auto"
    header_line: int | None = None
    header_rows: int | None = None
    json_rows: str | None = None
    # These two only divide the work, and never change the records.
    block_size: int = dataclasses.field(init=False, default_factory=lambda: flow.BLOCK_SIZE)
    task_size: int = dataclasses.field(init=False, default_factory=lambda: TASK_SIZE)

    def __post_init__(self) -> None:
        check_choice("bad_rows", self.bad_rows, BadRows)
        check_choice("quoting", self.quoting, Quoting)
        if self.header_line is not None:
            check_int("header_line", self.header_line, 0, 1000)
        if self.header_rows is not None:
            check_int("header_rows", self.header_rows, 1, 10)
            if self.header_line == 0:
                raise OptionError("--header_line=0 means that there is no header. Drop one flag.")
        if self.json_rows is not None and not (self.json_rows and isinstance(self.json_rows, str)):
            raise OptionError(f"json_rows must be a key, such as data; got {self.json_rows!r}.")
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

    def recipe(self) -> dict[str, object]:
        names = ("input_format", "text_encoding", "bad_rows")
        json_flags = {"json_rows": self.json_rows} if self.json_rows else {}
        return {name: getattr(self, name) for name in names} | self.table_flags() | json_flags

    def table_flags(self) -> dict[str, object]:
        """Returns the options for CSV and TSV files that may give other rows than the defaults."""
        flags = {name: getattr(self, name) for name in ("delimiter", "header_line", "header_rows")}
        flags["quoting"] = "none" if self.quoting == "none" else None
        return {name: value for name, value in flags.items() if value is not None}
