"""Self-contained pages, which have no script and load nothing. Their HTML is in `templates`."""

import base64
import functools
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._base.words import counted
from tfshards._storage import storage
from tfshards._view.display import byte_size, printable, short

_START = b'<!doctype html>\n<html lang="en" data-generator="tfshards">'  # As in `file.html`.
_IMAGES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_MAX_IMAGE_BYTES = 500_000


class Page:
    """A template and the values that fill it. Every value is text, and is escaped."""

    def __init__(self, template: str, title: str, **values: Any) -> None:
        self._values = {"template": template, "title": title, **values}

    def html(self, frame: str = "fragment.html") -> str:
        """Renders the page, by default for a notebook."""
        return printable(_environment().get_template(frame).render(self._values))

    def write(self, path: storage.PathLike) -> None:
        url = storage.to_url(path)
        if storage.info(url) and storage.read(url, 0, len(_START)) != _START:
            raise OptionError(f"{url} exists, and is no page of tfshards. Choose another name.")
        storage.make_folder(storage.parent(url))
        storage.write(url, f"{self.html('file.html')}\n".encode())
        log.info(f"Wrote {url}.")


@functools.cache
def _environment() -> Any:
    import jinja2  # Late, because most commands write no page.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tfshards._view"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        {"byte_size": byte_size, "counted": counted, "repr": repr, "short": short},
        base64=lambda content: base64.b64encode(content).decode(),
        commas="{:,.0f}".format,
        image_format=_image_format,
        median=np.median,
        percent=lambda share, digits=1: f"{share:.{digits}%}",
    )
    return environment


def _image_format(value: Any) -> str | None:
    if not isinstance(value, bytes) or len(value) > _MAX_IMAGE_BYTES:
        return None
    return next((name for magic, name in _IMAGES.items() if value.startswith(magic)), None)
