"""A file to read."""

from typing import NamedTuple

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
