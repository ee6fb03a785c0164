"""Whether a file is one that a dataset already has, has in part, or does not have."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from tfshards._base.errors import InputError
from tfshards._inputs import compression
from tfshards._inputs.content import START_BYTES, FileIdentity, Scan
from tfshards._inputs.input_file import InputFile
from tfshards._storage import storage

_REWRITE = "or write the whole dataset again with --overwrite."


class Known(NamedTuple):
    """An input that a dataset has.

    It has no `identity` if it is not a file, or if it went into the dataset before version 0.3.0.
    """

    file: InputFile
    identity: FileIdentity | None

    def to_json(self) -> list[Any]:
        return [*self.file.recorded(), *(self.identity or ())]

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> "Known":
        identity = FileIdentity(*entry[3:]) if entry[3:] else None
        return cls(InputFile(*entry[:3]).recorded(), identity)


def refuse_changed(file: InputFile, dataset: str, earlier: InputFile) -> NoReturn:
    alias = "" if earlier.name == file.name else f" as {earlier.name}"
    raise InputError(
        f"{file.name} has changed since it went into {dataset}{alias}, and an append only adds. "
        f"Give new data a new name, {_REWRITE}"
    )


class Matching:
    """Compares files with the inputs of `dataset`.

    `named` has all the files of this run. With `has_headers`, a table of one line gave no data.
    """

    def __init__(
        self,
        dataset: str,
        known: Iterable[Known],
        named: Collection[InputFile],
        *,
        has_headers: bool,
    ) -> None:
        self._has_headers = has_headers
        self._dataset, self._named = dataset, {file.recorded() for file in named}
        self._real_folder = functools.cache(storage.real_url)
        self._by_content: dict[FileIdentity | None, list[InputFile]] = collections.defaultdict(list)
        self._by_start: dict[str, list[Known]] = collections.defaultdict(list)
        self._by_place: dict[tuple[str, str], Known] = {}
        self._present = set[FileIdentity | None]()  # The known contents that some named file has.
        self._moves = collections.Counter[tuple[str, str]]()
        # The inputs of unknown content, by what a move or a compression would leave as it is.
        self._by_looks: dict[tuple[Any, ...], InputFile] = {}
        for file, content in known:
            self._by_content[content].append(file)
            self._by_place[self._place(file)] = Known(file, content)
            if content is None:
                self._by_looks |= dict.fromkeys(self._looks(file), file)
                continue
            self._by_start[content.start].append(Known(file, content))
            if file in self._named:
                self._present.add(content)
        self._folder_sizes = collections.Counter(folder for folder, _ in self._by_place)

    def _place(self, file: InputFile) -> tuple[str, str]:
        """Returns a file's folder, and its name without the ending of a compression."""
        name = compression.without_ending(storage.base_name(file.name))
        return self._real_folder(storage.parent(file.name)), name

    def _looks(self, file: InputFile) -> list[tuple[Any, ...]]:
        name = self._place(file)[1]
        with_time = [(file.size, file.stamp), (name, file.stamp)] if file.stamp else []
        return [(name, file.size), *with_time]

    def has(self, file: InputFile, content: FileIdentity, *, may_repeat: bool) -> bool:
        """Whether the dataset has a file's content. Ask this of every file before `check_new`.

        With `may_repeat`, equal files are to be expected, as they are among samples. A file then
        counts only if it may be an earlier one that has moved.
        """
        equal = self._by_content.get(content, [])
        if not (equal := [each for each in equal if not (may_repeat and each in self._named)]):
            return False
        self._present.add(content)
        folder, name = self._place(file)
        self._moves.update({(old, folder) for old, own in map(self._place, equal) if own == name})
        return True

    def check_new(self, file: InputFile, scan: Scan, *, may_repeat: bool) -> None:
        """Refuses a file that may hold some of the dataset's data, since that would repeat."""
        for earlier, content in self._earlier_selves(file, scan):
            was_blank = content and not content.start and (self._has_headers or not content.size)
            if content not in self._present and not was_blank:
                refuse_changed(file, self._dataset, earlier)
        part = next(filter(self._by_content.__contains__, scan.beginnings), None)
        if part and not may_repeat:
            raise InputError(
                f"{file.name} begins with all of {self._by_content[part][0].name}, which "
                f"{self._dataset} has. Give only what follows its first {part.size:,} bytes, "
                f"{_REWRITE}"
            )
        for earlier, content in self._by_start.get(scan.identity.start, ()):
            if content and not content.is_read:
                raise InputError(
                    f"{file.name} begins with the same {START_BYTES:,} bytes as {earlier.name}, "
                    f"which {self._dataset} has, so it seems to be that data again. Leave it out, "
                    f"{_REWRITE}"
                )
        if alike := next(filter(None, map(self._by_looks.get, self._looks(file))), None):
            raise InputError(
                f"{file.name} may be {alike.name}, which is gone, and went into {self._dataset} "
                "before tfshards recorded the content of inputs. If it is, move it back or leave "
                "it out. If it is new, give it another name and time."
            )

    def _earlier_selves(self, file: InputFile, scan: Scan) -> Iterable[Known]:
        """Yields the inputs that a file seems to be a later state of."""
        folder, name = self._place(file)
        # A link's query may choose the file, and is not recorded.
        has_query = "?" in file.url and "?" not in file.name
        if not has_query and (folder, name) in self._by_place:
            yield self._by_place[folder, name]
        for old in self._old_folders.get(folder, ()):
            if (old, name) in self._by_place:
                yield self._by_place[old, name]
        if scan.identity.size >= START_BYTES:
            alike = self._by_start.get(scan.identity.start, ())
            yield from (each for each in alike if self._place(each.file)[1] == name)

    @functools.cached_property
    def _old_folders(self) -> dict[str, list[str]]:
        """For each folder, the folders of which it has at least half the files, by their names."""
        found = collections.defaultdict(list)
        for (old, new), count in self._moves.items():
            if old != new and 2 * count >= self._folder_sizes[old]:
                found[new].append(old)
        return found
