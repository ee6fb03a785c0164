"""`tfshards verify`: every damaged file of a dataset, by name."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Mapping

from tfshards._base.errors import DatasetError, InputError
from tfshards._base.words import counted, without_secrets
from tfshards._build.options import WriteOptions
from tfshards._build.progress import progress_bar
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import EDITED, Manifest, find_manifest, load_manifest
from tfshards._format.selection import Selection, is_selection, opened, selection_of
from tfshards._format.stored import REMEDY, pinned_by
from tfshards._format.verify import checksum_problem, index_problem, size_problems
from tfshards._inputs.files import Inputs
from tfshards._inputs.tfrecords import RecordFile
from tfshards._storage import storage
from tfshards._view import files
from tfshards._view.facts import contents


def verify(dataset: Inputs | Selection, *, quick: bool = False) -> str:
    """Checks every file of a dataset against its manifest, or every record of other files.

    Args:
        dataset: A dataset, or a file, folder or glob of any TFRecord files. Of a selection, both it
            and its dataset are checked.
        quick: Check only that each file exists and has the right size. Of files with no manifest,
            check only the first record.

    Returns:
        A line that says what was checked.

    Raises:
        DatasetError: If any file is damaged. The message names every damaged file.
    """
    if (folder := files.dataset_path(dataset)) is None:
        return _verify_files(dataset, quick)
    if is_selection(folder):
        data = opened(folder)
        checked = verify(Dataset(data.whole), quick=quick)
        return f"The selection is whole: {selection_of(data)}. {checked}"
    path, pinned = storage.to_url(folder), pinned_by(folder)
    manifest = pinned.manifest if pinned else find_manifest(path) or load_manifest(path)
    problems = size_problems(path, manifest)
    if not quick:
        problems |= _content_problems(path, manifest, skip=set(problems))
    url = storage.join(path, layout.MANIFEST)
    if manifest.is_edited:
        problems[url] = f"{url} {EDITED}"
    if problems:
        lines = [f"{path} has {counted(len(problems), 'damaged file')}. {REMEDY}"]
        raise DatasetError("\n  ".join(lines + [problems[url] for url in sorted(problems)]))
    checked = "sizes" if quick else "sizes and checksums"
    name = without_secrets(path)
    return f"{name} is whole: {contents(manifest.to_json())}. All {checked} match."


def _content_problems(path: str, manifest: Manifest, skip: set[str]) -> dict[str, str]:
    checks: dict[str, tuple[int, Callable[[], str | None]]] = {}
    for name, entry in [*manifest.files.items(), *((s.name, vars(s)) for s in manifest.shards)]:
        url = storage.resolve(path, name)
        checks[url] = entry["size"], functools.partial(checksum_problem, url, entry["crc32c"])
    for shard in manifest.shards:
        url = storage.join(path, shard.index)
        checks[url] = 0, functools.partial(index_problem, url, shard, manifest.index_width)
    return _problems({url: check for url, check in checks.items() if url not in skip})


def _verify_files(source: Inputs, quick: bool) -> str:
    problems, counts = dict[str, str](), list[int]()

    def check(each: RecordFile) -> str | None:
        try:
            counts.append(sum(1 for _ in itertools.islice(each.payloads(), 1 if quick else None)))
        except InputError as error:
            return str(error)
        return None

    found = files.found(source, None, problems)
    checks = {f.file.url: (f.file.size or 0, functools.partial(check, f)) for f in found}
    problems |= _problems(checks)
    if problems:
        first = f"{counted(len(problems), 'file')} of these must be copied or written again."
        raise DatasetError("\n  ".join([first, *(problems[url] for url in sorted(problems))]))
    if quick:
        return f"The first record is whole in {counted(len(found), 'file')}. No other was read."
    line = f"All checksums match: {counted(sum(counts), 'record')} in {counted(len(found), 'file')}"
    if all(each.folder or each.compression for each in found):
        return f"{line}."
    return f"{line}. With no manifest, a file that was cut between two records looks whole."


def _problems(checks: Mapping[str, tuple[int, Callable[[], str | None]]]) -> dict[str, str]:
    """Runs the checks, and returns the problems by URL. Each check comes with its size in bytes."""
    urls, problems = list(checks), {}
    with (
        progress_bar("verify", sum(checks[url][0] for url in urls), "B") as bar,
        concurrent.futures.ThreadPoolExecutor(2 * WriteOptions()._processes) as pool,
    ):
        for url, problem in zip(urls, pool.map(lambda url: checks[url][1](), urls), strict=True):
            bar.update(checks[url][0])
            if problem:
                problems[url] = problem
    return problems
