"""A file to read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tfshards._base.words import without_secrets

STDIN = "-"


class InputFile(NamedTuple):
    """A file to read. Standard input and pipes have no `size`, and can be read only once."""

    url: str
    size: int | None
    stamp: str = ""

    @property
    def name(self) -> str:
        """The name to show in messages and to tell the format by. It has no credentials in it."""
        return "standard input" if self.url == STDIN else without_secrets(self.url)

    def recorded(self) -> "InputFile":
        """Returns the file as a manifest records it, with any credentials removed from its URL."""
        return self._replace(url=url) if (url := without_secrets(self.url)) != self.url else self


class Constant(NamedTuple):
    """A column that has one value in all the rows of a file, and that the file need not store.

    Attributes:
        type: The value's Arrow type, or the name of that type. A null has one too.
        text: The value as a folder's name spells it, if it comes from one.
    """

    name: str
    value: Any
    type: Any
    text: str | None = None


class TablePart(InputFile):
    """A file of a table whose folders or log add columns. It equals the plain `InputFile`.

    Attributes:
        delta_table: The id and the folder of the Delta table that it belongs to, if any.
    """

    constants: tuple[Constant, ...] = ()
    delta_table: tuple[str, str] | None = None

    @classmethod
    def of(
        cls,
        file: InputFile,
        constants: Iterable[Constant],
        delta_table: tuple[str, str] | None = None,
    ) -> "TablePart":
        part = cls(*file)
        part.constants, part.delta_table = tuple(constants), delta_table
        return part


def constants_of(file: InputFile) -> tuple[Constant, ...]:
    return file.constants if isinstance(file, TablePart) else ()
