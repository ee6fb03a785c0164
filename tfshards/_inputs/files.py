"""From the files, folders and patterns that a user names to a list of input files."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfshards._base.errors import DatasetError, InputError, OptionError
from tfshards._base.words import without_secrets
from tfshards._format import layout
from tfshards._format.manifest import IsSelectionError, find_manifest
from tfshards._format.selection import Selection
from tfshards._inputs import braces, hive, kinds, logged_tables, repeats, series, splits
from tfshards._inputs.companions import find_companions, may_be_companion
from tfshards._inputs.input_file import STDIN, InputFile, TablePart
from tfshards._inputs.leftovers import caches, is_leftover
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage, stores

Inputs = storage.PathLike | Iterable[storage.PathLike]

_LOOKED_UP_AT_ONCE = 256


class Group(NamedTuple):
    """The files that one input stands for. `url` is that of the file, the folder or the pattern."""

    url: str
    files: list[InputFile]
    is_folder: bool


def as_list(inputs: Inputs) -> list[storage.PathLike]:
    if isinstance(inputs, Selection):
        raise OptionError(f"{inputs!r} is no file. `reshard`, `pack` and `export` take selections.")
    listed = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not listed:
        raise InputError("No input was given. Name at least one file, folder or glob.")
    return listed


def find_folders(path: storage.PathLike) -> list[str]:
    """Returns the folder that `path` names, or the folders that it matches as a pattern."""
    found = []
    for url in braces.expanded(path):
        if not (folders := _folders_at(url)):
            return []
        found += folders
    return found


def _folders_at(url: str) -> list[str]:
    details, fs = storage.info(url), storage.filesystem(url)
    if details or not glob.has_magic(without_secrets(url)):
        return [url] if details and details["type"] == "directory" else []
    with storage.reporting(url):
        matches = sorted(fs.glob(url))
        if not all(map(fs.isdir, matches)):
            return []
    return [_with_protocol(match, url) for match in matches]


def find_files(inputs: Inputs, skipped: Skipped, **search: Any) -> list[InputFile]:
    """Returns the files of all the inputs. `find_groups` describes the keywords."""
    return [file for group in find_groups(inputs, skipped, **search) for file in group.files]


def find_groups(
    inputs: Inputs,
    skipped: Skipped,
    *,
    out_dir: str | None = None,
    suffixes: tuple[str, ...] = ("",),
    companions: str = "skip",
    split: str | None = splits.ALL,
    opens_archives: bool = False,
    checks_series: bool = True,
) -> list[Group]:
    """Expands each input, in sorted order. No file comes twice.

    Folders are searched to any depth. A search or a glob passes over hidden names, other
    programs' leftovers and, if `out_dir` is given, over that folder and other tfshards datasets. In
    a folder, only names that end in one of `suffixes` are taken. Of a Delta table, only the live
    files are taken. They, and the files in `key=value` folders, come as a `TablePart`.

    `companions` says what happens to READMEs, licences and markers. `skip` leaves them out, and
    `keep` keeps them. `beside data` leaves them out too, but keeps READMEs and licences if most of
    the other files are plain text.

    `split` names the split whose files to take. With None, a folder must not hold several. With
    `checks_series`, it must not lack a file of a numbered series. With `opens_archives`, an archive
    that names no split is kept, for the caller to choose among its members.
    """
    groups, choice = [], splits.Choice(split, skipped, opens_archives=opens_archives)
    tables, partitions = logged_tables.LoggedTables(skipped), dict[InputFile, hive.Partition]()
    no_links = set[str]()
    for path in _without_leftovers(as_list(inputs), skipped):
        if path == STDIN:
            groups.append(Group(STDIN, [InputFile(STDIN, None)], False))
            continue
        url, found, is_folder = storage.to_url(path), list[InputFile](), False
        for search, own in _searches(path, out_dir, suffixes, skipped):
            no_links |= search.no_links
            live = tables.live_files(own, search.root, search.logs, search.searched)
            found += live
            partitions |= _partitions(live, search.root)
            is_folder = search.searched == [url]
        if not found:
            continue
        if len(found) > 1 and companions != "keep":
            sizes = [(file.url, file.size or 0) for file in found]
            read_start = _start_of if companions == "beside data" else None
            extras = find_companions(sizes, read_start) | caches([url for url, _ in sizes])
            skipped.add("other_files", len(extras))
            found = [file for file in found if file.url not in extras]
        folder = url if is_folder else None
        found = choice.among(found, folder)
        if checks_series and folder and (gap := series.first_gap([f.name for f in found])):
            raise InputError(gap)
        groups.append(Group(url, found, is_folder))
    if not groups:
        raise InputError(f"{url} has no file that its table now lists. Check the path.")
    choice.check([file for group in groups for file in group.files])
    seen, parts = repeats.Seen(skipped, no_links), hive.with_constants(partitions)
    for group in groups:
        group.files[:] = [parts.get(file, file) for file in group.files if seen.is_new(file)]
    return [group for group in groups if group.files]


def _without_leftovers(paths: list[storage.PathLike], skipped: Skipped) -> list[storage.PathLike]:
    """Leaves out the leftovers that a shell's wildcard has named along with the data."""
    urls = list(map(storage.to_url, paths))
    left = caches(urls) | {url for url in urls if is_leftover(storage.base_name(url))}
    if left.issuperset(urls):
        return paths
    skipped.add("leftovers", len(left))
    return [path for path, url in zip(paths, urls, strict=True) if url not in left]


def _searches(
    path: storage.PathLike, out_dir: str | None, suffixes: tuple[str, ...], skipped: Skipped
) -> Iterator[tuple["_Search", list[InputFile]]]:
    """Searches for each name that an input's braces stand for.

    Each name must exist. Of several globs, as in `*.{jpg,png}`, one must match.
    """
    urls, has_files = braces.expanded(path), False
    for start in range(0, len(urls), _LOOKED_UP_AT_ONCE):
        some = urls[start : start + _LOOKED_UP_AT_ONCE]
        for url, details in zip(some, storage.for_each(storage.info, some, some[0]), strict=True):
            with storage.reporting(url):
                files = (search := _Search(url, out_dir, suffixes, skipped)).files(details)
            has_files = has_files or bool(files)
            yield search, files
    if not has_files:
        raise InputError(f"{storage.to_url(path)} matches no file. Check the path.")


def _partitions(files: list[InputFile], root: str) -> dict[InputFile, hive.Partition]:
    top = hive.top_of(root)
    of_folder = functools.cache(lambda folder: hive.partition_of(f"{folder}/", top))
    plain = (file for file in files if not isinstance(file, TablePart))
    return {file: own for file in plain if (own := of_folder(storage.parent(file.url)))}


def existing_files(urls: Sequence[str]) -> list[InputFile]:
    """Returns the current size and stamp of each of these files, and leaves out missing ones."""
    found = storage.infos(urls)
    return [_input_file(url, details) for url in urls if (details := found[url])]


def _start_of(url: str) -> bytes:
    return storage.read(url, 0, 1 << 14)


class _Search:
    """The expansion of one file, folder or glob.

    Attributes:
        root: The folder in which the search began.
        searched: The folders that the input names or matches.
        logs: What the search has passed that has the name of a table's log.
        no_links: The URLs of what a listing has shown not to be a symbolic link.
    """

    def __init__(
        self, url: str, out_dir: str | None, suffixes: tuple[str, ...], skipped: Skipped
    ) -> None:
        self.root, self.searched, self.logs = storage.parent(url), list[str](), list[str]()
        self._suffixes, self.no_links = suffixes, set[str]()
        self._url = url
        self._out_dir = out_dir and storage.real_url(out_dir)
        self._skipped = skipped
        self._fs = storage.filesystem(url)
        self._others: list[str] = []  # The files that were passed over for their endings.
        self._leftover = ""
        self._is_output: dict[str, bool] = {}
        self._side_files = functools.cache(side_files)

    def files(self, details: dict[str, Any] | None) -> list[InputFile]:
        """Returns the files, given the input's own details. Only a glob may have none."""
        if details and details["type"] != "directory" and not self._is_web_folder(details):
            return [_input_file(self._url, details)]
        if details:
            found, self.root = self._walk(self._url, ()), self._url
            problem = f"is a folder with no {' or '.join(self._suffixes) or 'input'} files in it"
        elif glob.has_magic(without_secrets(self._url)):
            # A part of the path that exists is taken literally, such as a folder called `run[1]`.
            folder = storage.parent(self._url)
            while glob.has_magic(folder) and not storage.info(folder):
                folder = storage.parent(folder)
            pattern = self._url[len(folder) :].strip("/").split("/")
            found = self._glob(folder, pattern, ()) if self._fs.isdir(folder) else iter(())
            self.root = folder
            problem = "matches no file"
        else:
            raise InputError(f"{self._url} does not exist. Check the path.")
        # `**` matches a folder and also what is in it.
        files = sorted({file.url: file for file in found}.values())
        if not files and details and storage.real_url(self._url) != self._out_dir:
            files = self._shards()
        if not files and self._others:
            logged_tables.check_names(self._others)
            kind = kinds.identify(other := self._others[-1], kinds.peek_at(other))
            raise InputError(f"{self._url} {problem}. {kinds.describe(other, kind)}")
        if not files and details and self._leftover:
            raise InputError(
                f"{self._url} has only {self._leftover}, which another program has left. Let that "
                "program finish, or name it to read it as it is."
            )
        if not files and details:
            raise InputError(f"{self._url} {problem}. Check the path.")
        return files

    def _is_web_folder(self, details: dict[str, Any]) -> bool:
        """A web server shows a folder as a page that links to what is in it."""
        is_page = details.get("mimetype") == "text/html" and "?" not in self._url
        return is_page and any(self._entries(self._url))

    def _shards(self) -> list[InputFile]:
        """Returns a dataset's shards, if the user named its folder itself as the input."""
        manifest = find_manifest(self._url) if self._holds_output(self._url) else None
        shards = manifest.shards if manifest and self._suffixes == ("",) else []
        urls = (storage.resolve(self._url, shard.name) for shard in shards)
        return find_files(list(urls), self._skipped) if shards else []

    def _glob(
        self, folder: str, pattern: list[str], ancestors: tuple[str, ...]
    ) -> Iterator[InputFile]:
        """Matches one part of the path at a time. fsspec's own glob passes over linked folders."""
        part, *rest = pattern
        if (real := storage.real_url(folder)) in ancestors and part == "**":
            return
        if part == "**" and rest:
            yield from self._glob(folder, rest, ancestors)
            part, rest, ancestors = "*", pattern, (*ancestors, real)
        for url, details in self._entries(folder):
            name = storage.base_name(url)
            if not fnmatch.fnmatchcase(name, part):
                continue
            # As in a shell, a wildcard does not stand for a leading dot.
            if name.startswith(".") and not part.startswith("."):
                self._skipped.add("hidden_files", int(not rest or rest is pattern))
            elif is_leftover(name) and name != part:
                self._skipped.add("leftovers", int(not rest or rest is pattern))
            elif not rest:
                yield from self._visit(url, details, ())
            elif self._is_folder(url, details) and storage.real_url(url) != self._out_dir:
                yield from self._glob(url, rest, ancestors)

    def _is_folder(self, url: str, details: dict[str, Any]) -> bool:
        return self._fs.isdir(url) if details.get("islink") else details["type"] == "directory"

    def _entries(self, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, details in storage.listing(folder).items():
            url = _with_protocol(details["name"].rstrip("/"), self._url)
            if name in logged_tables.LOGS:
                self.logs.append(url)
            if not details.get("islink"):
                self.no_links.add(url)
            is_own = name in (layout.WORK, layout.HIDDEN_EXPORT)
            if url != folder and not is_own and not self._is_written(url):
                yield url, details

    def _walk(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[InputFile]:
        real = storage.real_url(folder)
        if real in ancestors:  # A link back up the tree: its files are being listed already.
            return
        if not ancestors:
            self.searched.append(folder)
        for url, details in self._entries(folder):
            if storage.base_name(url).startswith("."):
                self._skipped.add("hidden_files")
            elif is_leftover(storage.base_name(url)):
                self._skipped.add("leftovers")
                self._leftover = url
            else:
                yield from self._visit(url, details, (*ancestors, real))

    def _visit(
        self, url: str, details: dict[str, Any], ancestors: tuple[str, ...]
    ) -> Iterator[InputFile]:
        if details.get("islink"):
            target = storage.info(url)
            if target is None:
                raise InputError(f"{url} is a link to nothing. Remove it, or restore its target.")
            details = target
        elif stores.is_web(url) and details["type"] == "file":
            # A web folder's listing is only the links on a page, so ask for the file's details.
            details = storage.info(url) or details
        if details["type"] == "file" and ancestors and not url.lower().endswith(self._suffixes):
            self._skipped.add("other_files")
            if not may_be_companion(url):
                self._others.append(url)
        elif details["type"] == "file":
            yield _input_file(url, details)
        elif details["type"] != "directory":
            self._skipped.add("special_files")
        elif storage.real_url(url) != self._out_dir:
            yield from self._walk(url, ancestors)

    def _is_written(self, url: str) -> bool:
        """Whether `url` is one of the files of a selection, or of a dataset, finished or not."""
        name = storage.base_name(url)
        if name == layout.MANIFEST or layout.is_data_file(name) or layout.SELECTION.fullmatch(name):
            return self._holds_output(storage.parent(url))
        # In a store, asking every folder for a manifest would cost a request each.
        is_near = storage.is_local(url) and self._holds_output(storage.parent(url))
        return is_near and name in self._side_files(storage.parent(url))

    def _holds_output(self, folder: str) -> bool:
        if self._out_dir and folder not in self._is_output:
            try:
                self._is_output[folder] = bool(
                    storage.real_url(folder) == self._out_dir
                    or storage.info(storage.join(folder, layout.WORK))
                    or find_manifest(folder)
                )
            except IsSelectionError:
                self._is_output[folder] = True
            except DatasetError:  # Somebody else's manifest.json.
                self._is_output[folder] = False
        return self._is_output.get(folder, False)


def side_files(folder: str) -> set[str]:
    """Returns the files that a dataset in a folder keeps beside its shards and their indexes."""
    with contextlib.suppress(DatasetError):  # It may be somebody else's manifest.json.
        if manifest := find_manifest(folder):
            return set(manifest.files)
    return set()


def _input_file(url: str, details: dict[str, Any]) -> InputFile:
    if details["type"] != "file":
        return InputFile(url, None)
    if details.get("contentEncoding") == "gzip":
        raise InputError(
            f"{url} has Content-Encoding: gzip, so its size is not that of the data that the store "
            "sends, and it cannot be read in ranges. Copy it without that header, or remove the "
            "header and add .gz to its name."
        )
    return InputFile(url, details["size"], stores.stamp_of(url, details))


def _with_protocol(name: str, like: str) -> str:
    """Puts the protocol of the URL `like` back on a name from one of fsspec's listings.

    fsspec's `unstrip_protocol` alone would turn gcs:// into gs://.
    """
    if storage.is_local(like) or "://" in name:
        return name
    whole, protocol = storage.filesystem(like).unstrip_protocol(name), stores.protocol_of(like)
    return re.sub(r"^\w+", protocol, whole)
