"""What all exports share: they never replace a file that no export wrote."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfshards._base.errors import DatasetError
from tfshards._build.build import Sink
from tfshards._build.job import Job
from tfshards._build.survey import run_in_order
from tfshards._flow.flow import Flow
from tfshards._flow.needs import Needs
from tfshards._format import layout
from tfshards._format.stored import Stored
from tfshards._inputs import exported
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage


class Export(Sink[list[str]]):
    """Writes the dataset `data` in another format. The result is the names of the files."""

    def __init__(self, data: Stored, out_dir: str) -> None:
        self.data, self.out_dir = data, out_dir


class FilePerTask(Export):
    """Each task of the dataset becomes one file, which a worker writes."""

    needs = Needs(whole_documents=True)

    def write_files(
        self, job: Job, flow: Flow, suffix: str, write: Callable[[str, Iterable[Any]], None]
    ) -> list[str]:
        """Calls `write(url, batches)` for each task, or once if there is none."""
        count = max(len(tasks := list(flow.tasks)), 1)
        names = [f"part-{number:05d}-of-{count:05d}.{suffix}" for number in range(count)]
        urls = [storage.join(self.out_dir, name) for name in names]
        tasks = [t._replace(work=(t.work, url)) for t, url in zip(tasks, urls, strict=False)]
        read = functools.partial(_write_task, flow.read, write)
        writing = dataclasses.replace(flow, tasks=tasks, read=read, label="export")
        described: dict[str, Any] = {name: {} for name in names}
        with claimed(self.out_dir, described, job.options.overwrite, listing=layout.HIDDEN_EXPORT):
            if not tasks:
                write(urls[0], [])
            run_in_order(job.runner, writing, list, lambda _: None)
        return names


def _write_task(
    read: Callable[..., Iterator[Any]], write: Callable[..., None], work: Any, skipped: Skipped
) -> Iterator[None]:
    write(work[1], read(work[0], skipped))
    return iter(())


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
