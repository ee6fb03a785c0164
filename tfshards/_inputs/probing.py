"""Looking for a file that the user has not named, and that need not be there."""

from tfshards._base.errors import StorageError
from tfshards._storage import storage
from tfshards._storage.outages import GaveUpError


def is_known_to_exist(url: str) -> bool:
    """A store may allow the reading of some files, and refuse to say whether others exist."""
    try:
        return bool(storage.info(url))
    except GaveUpError:
        raise
    except StorageError:
        return False
