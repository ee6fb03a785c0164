"""The options that say how inputs become documents."""

import dataclasses
import shlex

from tfshards._base.errors import InputError, OptionError, check_choice
from tfshards._inputs import kinds
from tfshards._sources.chat.layouts import has_layout
from tfshards._sources.records.documents import DocumentOptions
from tfshards._sources.records.options import BadRowError

MAX_STRETCH = 300_000_000  # The most characters that a document may have with no safe cut.
MAX_SEPARATOR = 1000
_USUAL_KEYS = ("text", "content", "body", "document", "raw_content", "code")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(DocumentOptions):
    """The options for reading text. `tfshards.tokenize` describes the attributes."""

    text_key: str
    separator: str | None

    @property
    def needs_numbers(self) -> bool:
        return bool(self.keep) or not self.is_split_by_text

    @property
    def is_split_by_text(self) -> bool:
        return self.holdout.fields in ((), (self.text_key,))

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, ("auto", "text", *kinds.TABLES))
        super().__post_init__()
        if (separator := self.separator) is None:
            return
        if not isinstance(separator, str) or not 0 < len(separator) <= MAX_SEPARATOR:
            raise OptionError(
                f"separator must be text of 1 to {MAX_SEPARATOR:,} characters; got {separator!r}."
            )
        # Line ends in the text become "\n" before the search, so the separator's must too.
        object.__setattr__(self, "separator", separator.replace("\r\n", "\n").replace("\r", "\n"))

    def wants(self, column: str) -> bool:
        return column == self.text_key or column in self.keep or self.holdout.reads(column)

    def check_columns(self, name: str, types: dict[str, str]) -> None:
        if (key := self.text_key) not in types:
            holds_text = {column: kind == "text" for column, kind in types.items()}
            raise InputError(f"{name}: {missing_key(key, 'column', holds_text)}")
        if types[key] != "text":
            raise InputError(
                f'{name}: the column "{key}" holds {types[key]}, not text. '
                "Name another with --text_key."
            )

    def own_recipe(self) -> dict[str, object]:
        return {"text_key": self.text_key, "separator": self.separator} | super().own_recipe()


class ChatRowError(BadRowError):
    """A row is a conversation. Skipping it is not advised, since the others will be too."""

    advises_skipping = False


def missing_key(key: str, kind: str, holds_text: dict[str, bool]) -> BadRowError:
    """Returns the error for a record or table that lacks the text key, with a likely remedy.

    `holds_text` maps each name that was found to whether its value is text.
    """
    found = ", ".join(ascii(name[:40])[1:-1] for name in sorted(holds_text)[:12]) or "none"
    if has_layout(holds_text) and key.lower() not in map(str.lower, holds_text):
        return ChatRowError(
            f'no "{key}" {kind} (found: {found})',
            "This looks like a conversation, which `tfshards tokenize-chat` takes.",
        )
    likely = sorted(
        filter(holds_text.get, holds_text),
        key=lambda name: (name.lower() != key.lower(), name.lower() not in _USUAL_KEYS),
    )
    is_sure = len(likely) == 1 or (likely and likely[0].lower() in (key.lower(), *_USUAL_KEYS))
    remedy = "Name the one that holds the text with --text_key." if likely else ""
    if is_sure:
        remedy = f"Pass --text_key={shlex.quote(ascii(likely[0][:40])[1:-1])}."
    return BadRowError(f'no "{key}" {kind} (found: {found})', remedy)
