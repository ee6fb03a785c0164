"""The options that say how inputs become documents."""

import codecs
import dataclasses
import functools
import numbers

from tfshards._base.errors import OptionError, check_choice

MAX_STRETCH = 300_000_000  # Characters with no safe cut, and bytes in one JSON line.
MAX_JSON_VALUES = 20_000_000  # In one line. Each takes about 100 bytes of memory.
MAX_SEPARATOR = 1000
DEFAULT_ENCODING = "utf-8-sig"

BLOCK_SIZE = 1 << 19  # Read and encoded at once.
TASK_SIZE = 1 << 22  # Of the input, at least. A large job gets larger tasks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions:
    """`tfshards.tokenize` describes these. The two sizes never change the output."""

    input_format: str
    text_key: str
    separator: str | None
    text_encoding: str
    bad_rows: str
    holdout: float | None
    split: str | None
    block_size: int = dataclasses.field(default_factory=lambda: BLOCK_SIZE)
    task_size: int = dataclasses.field(default_factory=lambda: TASK_SIZE)

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, ("auto", "text", "jsonl", "parquet"))
        check_choice("bad_rows", self.bad_rows, ("fail", "skip"))
        try:
            "".encode(self.text_encoding)
        except (LookupError, TypeError):
            raise OptionError(
                f"Unknown text_encoding {self.text_encoding!r}. Try utf-8, utf-16 or latin-1."
            ) from None
        if self.separator is not None:
            self._check_separator(self.separator)
        self._check_holdout()

    def _check_separator(self, separator: str) -> None:
        if not isinstance(separator, str) or not 0 < len(separator) <= MAX_SEPARATOR:
            raise OptionError(
                f"separator must be text of 1 to {MAX_SEPARATOR:,} characters; got {separator!r}."
            )
        # The text that it is looked for in has had its line ends made uniform.
        object.__setattr__(self, "separator", separator.replace("\r\n", "\n").replace("\r", "\n"))

    def _check_holdout(self) -> None:
        if self.holdout is None:
            if self.split not in (None, "train"):
                check_choice("split", self.split, ("train", "validation"))
                raise OptionError("--split=validation needs --holdout, such as --holdout=0.01.")
            object.__setattr__(self, "split", None)
            return
        if not isinstance(self.holdout, numbers.Real) or not 0 <= self.holdout < 1:
            raise OptionError(f"holdout must be a fraction in [0, 1); got {self.holdout!r}.")
        object.__setattr__(self, "holdout", float(self.holdout))
        check_choice("split", self.split, ("train", "validation"))

    @functools.cached_property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.text_encoding).name in ("utf-8", "utf-8-sig")

    def recipe(self) -> dict[str, object]:
        options = dataclasses.asdict(self)
        return {key: value for key, value in options.items() if not key.endswith("_size")}
