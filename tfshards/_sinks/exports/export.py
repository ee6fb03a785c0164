"""What all exports share: they never replace a file that no export wrote."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tfshards._base.errors import DatasetError
from tfshards._build.build import Sink
from tfshards._format import layout
from tfshards._format.stored import Stored
from tfshards._inputs import exported
from tfshards._storage import storage


class Export(Sink[list[str]]):
    """Writes the dataset `data` in another format. The result is the names of the files."""

    def __init__(self, data: Stored, out_dir: str) -> None:
        self.data, self.out_dir = data, out_dir


@contextlib.contextmanager
def claimed(
    out_dir: str,
    files: dict[str, Any],
    overwrite: bool,
    is_written: Callable[[str], bool] = lambda _: False,
    listing: str = layout.EXPORT,
) -> Iterator[None]:
    """Refuses to replace files that no export wrote, and lists the new files after the block."""
    present, owned = storage.sizes(out_dir), exported.unchanged_files(out_dir, listing)
    for name in (listing, *files) if owned is None else files:
        if name in present and name not in (owned or ()) and not is_written(name):
            raise DatasetError(
                f"{storage.join(out_dir, name)} is in the way, and tfshards did not write it, or "
                "it has changed since. Choose another out_dir."
            )
    if owned is not None and not overwrite:
        raise DatasetError(f"{out_dir} holds an earlier export. Pass --overwrite to replace it.")
    storage.make_folder(out_dir)
    yield
    for name in set(owned or ()).difference(files):
        storage.remove(storage.join(out_dir, name))
    exported.save_list(out_dir, listing, files)
