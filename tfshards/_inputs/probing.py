"""Looking for a file that the user has not named, and that need not be there."""

import functools
from collections.abc import Callable

from tfshards._base import log
from tfshards._base.errors import StorageError
from tfshards._storage import storage
from tfshards._storage.outages import ForbiddenError, GaveUpError
from tfshards._storage.storage import Result


def is_known_to_exist(url: str) -> bool:
    """A store may allow the reading of some files, and refuse to say whether others exist."""
    try:
        return bool(storage.info(url))
    except GaveUpError:
        raise
    except StorageError:
        return False


def optional(ask: Callable[[str], Result], url: str) -> Result | None:
    """Asks about a file that changes the result if it is there. Returns None if it seems missing.

    A file that is listed and may not be read is an error. With no listing, a refusal is all that a
    store says of a missing file.
    """
    try:
        return ask(url)
    except ForbiddenError:
        listing = storage.listing_if_allowed(folder := storage.parent(url))
        if listing is None:
            _warn_of_no_listing(folder)
        elif storage.base_name(url) in listing:
            raise
        return None


@functools.cache
def _warn_of_no_listing(folder: str) -> None:
    log.warning(
        f"{folder} may not be listed, so an optional file there that may not be read, such as an "
        "index or a mask, counts as missing."
    )
