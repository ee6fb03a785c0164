"""Whether a file is one that a dataset already has, has in part, or does not have."""

import collections
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from tfshards._base.errors import InputError
from tfshards._inputs import compression, kinds
from tfshards._inputs.companions import may_be_companion
from tfshards._inputs.content import START_BYTES, FileIdentity, Scan, joined
from tfshards._inputs.input_file import InputFile
from tfshards._storage import storage

_REWRITE = "or write the whole dataset again with --overwrite."


class Known(NamedTuple):
    """An input that a dataset has, or a member of one.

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
        f"Put only the new data in a file with a new name, {_REWRITE}"
    )


def data_members(scan: Scan) -> dict[str, Scan]:
    """Returns an archive's members, but for those that unrelated archives often share."""
    return {n: e for n, e in scan.members.items() if e.identity.start and not may_be_companion(n)}


class Matching:
    """Compares files with the inputs of `dataset`, which `recipe` made.

    `named` has all the files of this run. With `may_repeat`, equal files are to be expected, as
    they are among samples. A file then counts only if it may be an earlier one that has moved.
    """

    def __init__(
        self,
        dataset: str,
        recipe: Mapping[str, Any],
        known: Sequence[Known],
        named: Collection[InputFile],
        *,
        may_repeat: bool,
    ) -> None:
        self._has_headers, self._may_repeat = recipe["options"].get("header_line") != 0, may_repeat
        self._has_texts = recipe["command"] == "tokenize" and not recipe["options"].get("separator")
        self._dataset, self._named = dataset, {file.recorded() for file in named}
        self._real_folder = functools.cache(storage.real_url)
        self._by_place = {self._place(each.file): each for each in known}
        self._folder_sizes = collections.Counter(folder for folder, _ in self._by_place)
        self._read = [(file, content) for file, content in known if content]
        self._by_whole = collections.defaultdict[str, list[int]](list)  # Places in `_read`.
        self._by_start = collections.defaultdict[str, list[Known]](list)
        self._by_edge, self._by_end = dict[str, InputFile](), dict[str, InputFile]()
        for number, (file, content) in enumerate(self._read):
            self._by_whole[content.whole].append(number)
            self._by_start[content.start].append(Known(file, content))
            self._by_edge |= dict.fromkeys(edges := content.edges.split(), file)
            self._by_end |= dict.fromkeys(edges[-1:], file)
        # The known contents that some named file has.
        self._present = {content.whole for file, content in self._read if file in self._named}
        self._moves = collections.Counter[tuple[str, str]]()
        self._gone = [file for file, content in known if content is None]
        self._by_looks = {look: file for file in self._gone for look in self._looks(file)}

    def new_among(self, scans: Mapping[InputFile, Scan]) -> dict[InputFile, Scan]:
        """Returns the files that the dataset lacks, and refuses any that it may have in part."""
        new = {file: scan for file, scan in scans.items() if not self._has(file, scan)}
        if not self._may_repeat:
            pieces = set(self._pieces(new))
            new = {file: scan for file, scan in new.items() if file not in pieces}
        sizes = collections.Counter(file.size for file in self._gone)
        for file in self._gone:
            # A size is evidence only if it is unlikely to be met by chance.
            if sizes[file.size] == 1 and (file.size or 0) >= 10 * len(self._gone) * len(new):
                self._by_looks[file.size,] = file
        for file, scan in new.items():
            self._check_new(file, scan)
            if not self._may_repeat:
                self._check_parts(file.name, scan)
        return new

    def _place(self, file: InputFile) -> tuple[str, str]:
        """Returns a file's folder, and its name without the ending of a compression."""
        name = compression.without_ending(storage.base_name(file.name))
        return self._real_folder(storage.parent(file.name)), name

    def _looks(self, file: InputFile) -> list[tuple[Any, ...]]:
        """Returns what a move or a compression would leave as it is."""
        name = self._place(file)[1]
        with_time = [(file.size, file.stamp), (name, file.stamp)] if file.stamp else []
        return [(name, file.size), *with_time]

    def _equals(self, scan: Scan) -> list[tuple[InputFile, FileIdentity]]:
        numbers = self._by_whole.get(scan.identity.whole) or self._by_whole.get(scan.alias) or []
        return [self._read[number] for number in numbers]

    def _has(self, file: InputFile, scan: Scan) -> bool:
        equal = [e for e in self._equals(scan) if not (self._may_repeat and e[0] in self._named)]
        folder, name = self._place(file)
        self._present.update(content.whole for _, content in equal)
        places = (self._place(each) for each, _ in equal)
        self._moves.update({(old, folder) for old, own in places if own == name})
        # A compressed file that keeps the path, the size and the time of an unread one is that one.
        earlier, content = self._by_place.get((folder, name), (None, None))
        is_kept = earlier and not content and earlier[1:] == (scan.identity.size, file.stamp)
        if equal or (is_kept and file.stamp):
            return True
        if members := data_members(scan):
            return all(map(self._equals, members.values()))
        return not self._may_repeat and any(self._is_joined(scan, e) for e in scan.beginnings)

    def _is_joined(self, scan: Scan, beginning: str) -> bool:
        """Whether a file is some known ones, end to end, in the order that they were read."""
        parts, size = [], 0
        for number in range(self._by_whole.get(beginning, [len(self._read)])[0], len(self._read)):
            parts.append(self._read[number][1])
            if (size := size + parts[-1].size) >= scan.identity.size:
                break
        return size == scan.identity.size and joined(parts) == scan.identity.whole

    def _pieces(self, scans: Mapping[InputFile, Scan]) -> Iterator[InputFile]:
        """Yields the files that make up a known one: a folder's, or those that are named alike."""
        sizes = {content.size for _, content in self._read}
        places = {file: self._place(file) for file in scans}
        alike = {file: (folder, name[0], len(name)) for file, (folder, name) in places.items()}
        for key in (lambda file: places[file][0], alike.get):
            for files in (list(group) for _, group in itertools.groupby(scans, key)):
                parts = [scans[file].identity for file in files]
                if sum(part.size for part in parts) in sizes and joined(parts) in self._by_whole:
                    yield from files

    def _check_new(self, file: InputFile, scan: Scan) -> None:
        """Refuses a file that may be an earlier one, changed or not."""
        size = scan.identity.size
        for earlier, content in self._earlier_selves(file, scan):
            if content is None and earlier.size in (size, file.size):
                self._refuse_unsure(file, earlier)
            was_blank = content and not content.start and (self._has_headers or not content.size)
            if not (content and content.whole in self._present) and not was_blank:
                refuse_changed(file, self._dataset, earlier)
        looks = [*self._looks(file), (size,), (file.size,)] if self._gone else []
        if alike := next(filter(None, map(self._by_looks.get, looks)), None):
            self._refuse_unsure(file, alike)

    def _refuse_unsure(self, file: InputFile, earlier: InputFile) -> NoReturn:
        is_timed = storage.is_local(earlier.url) and earlier.stamp.replace(".", "").isdigit()
        time = f", with the time that `touch -d @{earlier.stamp}` gives" if is_timed else ""
        raise InputError(
            f"{file.name} may be {earlier.name}, which went into {self._dataset} before tfshards "
            f"recorded the content of inputs. If it is, leave it out, or put it back as it was"
            f"{time}. If it is new, change its name and its size, as with a blank line, or write "
            "it to another folder and mix the two."
        )

    def _check_parts(self, name: str, scan: Scan) -> None:
        """Refuses a file that holds some of the dataset's data, since that would repeat."""
        members = data_members(scan)
        had = {own: each.identity.size for own, each in members.items() if self._equals(each)}
        is_most = 2 * sum(had.values()) >= sum(each.identity.size for each in members.values())
        for own, each in members.items():
            if own not in had:
                self._check_parts(f"{name}:{own}", each)
            elif is_most or kinds.is_data(own) or had[own] >= START_BYTES:
                raise InputError(
                    f"{name} holds {own}, which {self._dataset} has, beside other files. Unpack "
                    "it, and give the folder in its place. Only the new files are then added."
                )
        for whole in filter(self._by_whole.__contains__, scan.beginnings):
            earlier, content = self._read[self._by_whole[whole][0]]
            if not self._may_be_header(earlier, content.size):
                raise InputError(
                    f"{name} begins with all of {earlier.name}, which {self._dataset} has. Leave "
                    f"it out if it only joins earlier inputs. If not, give only what follows its "
                    f"first {content.size:,} bytes, {_REWRITE}"
                )
        edges = scan.edges.split()
        alike = [*map(self._by_edge.get, edges[:1] + edges[-1:]), *map(self._by_end.get, edges)]
        alike += [e.file for e in self._by_start.get(scan.identity.start, ()) if _is_unread(e)]
        if other := next(filter(None, alike), None):
            raise InputError(
                f"{name} begins or ends with the same data as {other.name}, which {self._dataset} "
                "has. Leave it out, with any other piece of that file, or give only its new "
                f"records, {_REWRITE}"
            )

    def _may_be_header(self, earlier: InputFile, size: int) -> bool:
        """Whether a file is a short document, such as a licence, and was not renamed as it grew."""
        if not self._has_texts or size >= START_BYTES or kinds.is_data(earlier.name):
            return False
        if kinds.by_name(earlier.name).format != "text" or may_be_companion(earlier.url):
            return True
        return earlier in self._named or os.path.exists(earlier.url)

    def _earlier_selves(self, file: InputFile, scan: Scan) -> Iterable[Known]:
        """Yields the inputs that a file seems to be a later state of."""
        folder, name = self._place(file)
        # A link's query may choose the file, and is not recorded.
        has_query = "?" in file.url and "?" not in file.name
        for old in [*([] if has_query else [folder]), *self._old_folders.get(folder, ())]:
            if (old, name) in self._by_place:
                yield self._by_place[old, name]
        if scan.identity.size >= START_BYTES and scan.identity.edges:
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


def _is_unread(known: Known) -> bool:
    return bool(known.identity and not known.identity.is_read)
