"""`tfshards verify`: every damaged file of a dataset, by name."""

import concurrent.futures
import functools
from collections.abc import Callable

from tfshards._base.errors import DatasetError
from tfshards._base.words import counted, without_secrets
from tfshards._build.options import WriteOptions
from tfshards._build.progress import progress_bar
from tfshards._format import layout, storage
from tfshards._format.consistency import contradiction
from tfshards._format.manifest import Manifest, load_manifest
from tfshards._format.stored import EDITED, REMEDY, Stored
from tfshards._format.verify import checksum_problem, index_problem, size_problems
from tfshards._view.facts import contents


def verify(dataset: storage.PathLike, *, quick: bool = False) -> str:
    """Checks every file of a dataset against its manifest.

    Args:
        dataset: The dataset's folder.
        quick: Check only that each file is there and has its size.

    Returns:
        A line that says what was checked.

    Raises:
        DatasetError: Names every damaged file.
    """
    path = storage.to_url(dataset)
    manifest = load_manifest(path)
    problems = size_problems(path, manifest)
    if not quick:
        problems |= _content_problems(path, manifest, skip=set(problems))
    url = storage.join(path, layout.MANIFEST)
    if manifest.is_edited:
        problems[url] = f"{url} {EDITED}"
    elif not (quick or problems or manifest.checksum) and (found := contradiction(Stored(path))):
        problems[url] = f"{url} does not describe the files: {found}."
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
    urls, problems = [url for url in checks if url not in skip], {}
    with (
        progress_bar("verify", sum(checks[url][0] for url in urls), "B") as bar,
        concurrent.futures.ThreadPoolExecutor(2 * WriteOptions()._processes) as pool,
    ):
        for url, problem in zip(urls, pool.map(lambda url: checks[url][1](), urls), strict=True):
            bar.update(checks[url][0])
            if problem:
                problems[url] = problem
    return problems
