"""The inputs that a dataset has, and which of some files are new to it."""

import collections
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfshards._base import log
from tfshards._base.errors import DatasetError
from tfshards._base.words import counted
from tfshards._build.recipe import inputs_digest
from tfshards._build.runner import Runner
from tfshards._build.survey import run_in_order
from tfshards._flow.flow import Flow, Task
from tfshards._format import layout
from tfshards._format.stored import REMEDY, Stored
from tfshards._inputs import content, matching
from tfshards._inputs.content import FileIdentity, Scan
from tfshards._inputs.files import InputFile, existing_files
from tfshards._inputs.matching import Known
from tfshards._storage import storage, stores

_TASK_FILES = 256
_TASK_BYTES = 1 << 25


def scanned(
    runner: Runner, files: Sequence[InputFile], known: Iterable[Known] = (), **options: Any
) -> dict[InputFile, Scan]:
    """Calls `content.scan` on some files, in workers unless there is little to read."""
    sizes = collections.defaultdict(set)
    for each in filter(None, (each.identity for each in known)):
        sizes[each.start].add(each.size)
    scan = functools.partial(content.scan, sizes=dict(sizes), **options)
    tasks, read, found = list(_tasks(files)), functools.partial(_scans, scan), list[Any]()
    if len(tasks) == 1 and tasks[0].weight < _TASK_BYTES:
        found += read(files, None)
    elif tasks:
        flow = Flow(tasks, read, sum(task.weight for task in tasks), label="checksums")
        run_in_order(runner, flow, list, found.extend)
    return dict(zip(files, map(Scan.from_json, found), strict=True))


def _tasks(files: Sequence[InputFile]) -> Iterator[Task]:
    start = size = 0
    for stop, file in enumerate(files, 1):
        size += file.size or 0
        if size >= _TASK_BYTES or stop - start == _TASK_FILES or stop == len(files):
            yield Task(files[start].name, files[start:stop], size)
            start, size = stop, 0


def _scans(scan: Any, files: Sequence[InputFile], _: object) -> Iterator[Scan]:
    return iter(storage.for_each(scan, files, files[0].url))


def listed_inputs(data: Stored, part: int) -> list[Known]:
    """Returns the inputs of a dataset's first write, which is part 0, or of an append."""
    url, inputs = data.url(name := layout.input_list(part)), data.manifest.recipe["inputs"]
    try:
        if name in data.manifest.files:
            return list(map(Known.from_json, json.loads(storage.read(url))))
        files = [InputFile(**each) for each in inputs.get("files", ())]
        return [] if part else list(map(Known.from_json, inputs.get("taken", files)))
    except (ValueError, TypeError):
        raise DatasetError(f"{url} is damaged. {REMEDY}") from None


def as_member(name: str, identity: FileIdentity) -> Known:
    return Known(InputFile(name, identity.size), identity)


class KnownInputs:
    """The inputs of a dataset that is being appended to.

    Attributes:
        listed: All that the dataset lists.
        identities: That of each file that was read to be compared.
        learned: What this run has found out about the data that the dataset has: new names or times
            of its files, and the content of those that had none. The append records these, so that
            the next need not read them again.
    """

    def __init__(self, data: Stored, runner: Runner) -> None:
        self._data, self._inputs = data, data.manifest.recipe["inputs"]
        self.listed = [each for part in range(data.version) for each in listed_inputs(data, part)]
        self.identities, self.learned = dict[InputFile, FileIdentity](), list[Known]()
        opens_archives = data.manifest.recipe["command"] == "tokenize"
        self._scanned = functools.partial(scanned, runner, opens_archives=opens_archives)

    def check_names(self, new: Iterable[InputFile]) -> None:
        """Refuses a dataset or a task that has other data than it had under the same name."""
        urls = {each.file.url for each in self.listed}
        if changed := next((each for each in new if each.recorded().url in urls), None):
            matching.refuse_changed(changed, self._data.path, changed)

    def new_tasks(self, tasks: Mapping[InputFile, InputFile | None]) -> set[InputFile]:
        """Returns the new ones among tasks, given the file that each of them is the path of."""
        stamps = {each.file.stamp for each in self.listed}
        # Release 0.2.0 recorded only the first word of a folder's stamp.
        tasks = {t: f for t, f in tasks.items() if stamps.isdisjoint([t.stamp, t.stamp.split()[0]])}
        files = {None, *self.new_among(list(filter(None, tasks.values())), may_repeat=True)}
        self.check_names(new := {task for task, file in tasks.items() if file in files})
        return new

    def new_among(self, files: Sequence[InputFile], *, may_repeat: bool = False) -> list[InputFile]:
        """Returns the files whose data the dataset lacks. A pipe always counts as new.

        `Matching` explains `may_repeat`.
        """
        is_cut = len(self._inputs.get("files", ())) < self._inputs.get("count", 0)
        if is_cut and layout.input_list(0) not in self._data.manifest.files:
            return self._none_or_refused(files)
        as_listed = {each.file for each in self.listed if each.file.stamp}
        others = [
            file for file in files if file.size is not None and file.recorded() not in as_listed
        ]
        if not others:
            return [file for file in files if file.size is None]
        # Inputs whose content was not recorded are read now, if they are still the same.
        contents = {file for file, identity in self.listed if identity}
        lacking = {file for file, _ in self.listed if file.size and file not in contents}
        known = [Known(file, None) for file in sorted(lacking - self._learn(lacking))]
        scans = self._scanned(others, [*self.listed, *self.learned])
        self.identities |= {file: scan.identity for file, scan in scans.items()}
        # So are objects in a store that were not fetched, if a file begins like one of them.
        starts = {scan.identity.start for scan in scans.values()}
        unread = {
            f for f, each in self.listed if each and not each.is_read and each.start in starts
        }
        self._learn(unread - {f for f, each in self.listed if each and each.is_read}, in_full=True)
        # A later entry for an object that has been fetched replaces the store's checksum.
        read = [each for each in (*self.listed, *self.learned) if each.identity]
        fetched = {file for file, each in read if each and each.is_read}
        known += [e for e in read if e.identity and (e.identity.is_read or e.file not in fetched)]
        path, recipe = self._data.path, self._data.manifest.recipe
        new = matching.Matching(path, recipe, known, files, may_repeat=may_repeat).new_among(scans)
        if had := [Known(file, scans[file].identity) for file in scans if file not in new]:
            self.learned += had
            log.info(
                f"{path} already has the data of {counted(len(had), 'input')} with another name "
                f"or time, such as {had[0].file.name}."
            )
        return [file for file in files if file.size is None or file in new]

    def _learn(self, files: set[InputFile], *, in_full: bool = False) -> set[InputFile]:
        """Reads those of some listed files that are still as they were, and returns them."""
        # A link whose query is not recorded cannot be asked for.
        urls = sorted(file.url for file in files if not stores.is_web(file.url))
        unchanged = [file for file in existing_files(urls) if file in files]
        for file, scan in self._scanned(unchanged, in_full=in_full).items():
            members = (as_member(f"{file.name}:{n}", e.identity) for n, e in scan.members.items())
            self.learned += [Known(file, scan.identity), *members]
        return set(unchanged)

    def _none_or_refused(self, files: Sequence[InputFile]) -> list[InputFile]:
        if inputs_digest(files) == self._inputs.get("sha256"):
            return []
        raise DatasetError(
            f"{self._data.path} was written by version 0.1.0 from over 1,000 files, and lists only "
            "the first 1,000, so nothing shows which inputs are new. Write them to another "
            "folder and mix the two, or write it all again with --overwrite."
        )
