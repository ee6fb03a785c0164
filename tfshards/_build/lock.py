"""A lock that allows only one writer at a time in a local folder."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from tfshards._base.errors import DatasetError
from tfshards._storage import storage

_PATIENCE_SECONDS = 2.0  # The workers of a killed writer hold its lock for a moment longer.


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Locks the folder itself, so a killed writer leaves neither a lock nor a lock file."""
    if not storage.is_local(folder):
        yield
        return
    with storage.reporting(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise DatasetError(
                    f"Another tfshards process is writing to {folder}. "
                    "Wait for it, or choose another out_dir."
                )
            time.sleep(0.05)
        yield
    finally:
        # Closing is not enough if the caller has forked since, and the child is still alive.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network and FUSE mounts have no locks. Writing there must still work.
    return True
