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
from tfshards._inputs.files import InputFile, as_they_are
from tfshards._inputs.matching import Known
from tfshards._storage import storage, stores

_TASK_FILES = 256
_TASK_BYTES = 1 << 25


def scanned(
    files: Sequence[InputFile], runner: Runner, known: Iterable[Known] = ()
) -> dict[InputFile, Scan]:
    """Reads some files for their content, in workers unless there is little to read."""
    sizes = collections.defaultdict(set)
    for each in filter(None, (each.identity for each in known)):
        sizes[each.start].add(each.size)
    tasks, read = list(_tasks(files)), functools.partial(_scans, dict(sizes))
    found: list[Any] = []
    if len(tasks) == 1 and tasks[0].weight < _TASK_BYTES:
        found += read(files, None)
    elif tasks:
        flow = Flow(tasks, read, sum(task.weight for task in tasks), label="checksums")
        run_in_order(runner, flow, list, found.extend)
    return {
        file: Scan(FileIdentity(*whole), starts, [FileIdentity(*each) for each in beginnings])
        for file, (whole, starts, beginnings) in zip(files, found, strict=True)
    }


def _tasks(files: Sequence[InputFile]) -> Iterator[Task]:
    start = size = 0
    for stop, file in enumerate(files, 1):
        size += file.size or 0
        if size >= _TASK_BYTES or stop - start == _TASK_FILES or stop == len(files):
            yield Task(files[start].name, files[start:stop], size)
            start, size = stop, 0


def _scans(sizes: Mapping[str, set[int]], files: Sequence[InputFile], _: object) -> Iterator[Scan]:
    def scan(file: InputFile) -> Scan:
        found = content.scan(file, sizes)
        return found._replace(starts=[start for start in found.starts if start in sizes])

    return iter(storage.for_each(scan, files, files[0].url))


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
        self._data, self._runner, self._inputs = data, runner, data.manifest.recipe["inputs"]
        self.listed = list(self._listed())
        self.identities, self.learned = dict[InputFile, FileIdentity](), list[Known]()

    def _listed(self) -> Iterator[Known]:
        for part in range(len(self._data.manifest.first_shards)):
            url = self._data.url(name := layout.input_list(part))
            try:
                if name in self._data.manifest.files:
                    yield from map(Known.from_json, json.loads(storage.read(url)))
                elif not part and "taken" in self._inputs:
                    yield from map(Known.from_json, self._inputs["taken"])
                elif not part:
                    yield from (
                        Known(InputFile(**f).recorded(), None)
                        for f in self._inputs.get("files", ())
                    )
            except (ValueError, TypeError):
                raise DatasetError(f"{url} is damaged. {REMEDY}") from None

    def new_by_stamp(self, inputs: Sequence[InputFile]) -> list[InputFile]:
        """Returns the new ones among inputs whose stamps are digests: datasets and tasks."""
        stamps, urls = {e.file.stamp for e in self.listed}, {e.file.url for e in self.listed}
        new = [each for each in inputs if each.stamp not in stamps]
        if changed := next((each for each in new if each.recorded().url in urls), None):
            matching.refuse_changed(changed, self._data.path, changed)
        return new

    def new_among(self, files: Sequence[InputFile], *, may_repeat: bool = False) -> list[InputFile]:
        """Returns the files whose data the dataset lacks. A pipe always counts as new.

        `Matching.has` explains `may_repeat`.
        """
        is_cut = len(self._inputs.get("files", ())) < self._inputs.get("count", 0)
        if is_cut and layout.input_list(0) not in self._data.manifest.files:
            return self._none_or_refused(files)
        as_listed = {each.file for each in self.listed if each.file.stamp}
        others = [
            file for file in files if file.size is not None and file.recorded() not in as_listed
        ]
        has_headers = self._data.manifest.recipe["options"].get("header_line") != 0
        known = self._with_contents() if others else []
        scans = scanned(others, self._runner, known)
        compared = matching.Matching(self._data.path, known, files, has_headers=has_headers)
        self.identities |= {file: scan.identity for file, scan in scans.items()}
        had = [f for f in scans if compared.has(f, self.identities[f], may_repeat=may_repeat)]
        for file in had:
            self.learned.append(Known(file, scans.pop(file).identity))
        for file, scan in scans.items():
            compared.check_new(file, scan, may_repeat=may_repeat)
        if had:
            log.info(
                f"{self._data.path} already has the data of {counted(len(had), 'input')} with "
                f"another name or time, such as {had[0].name}."
            )
        return [file for file in files if file.size is None or file in scans]

    def _with_contents(self) -> list[Known]:
        """Returns the listed files. Those with no content are read, if they are still the same."""
        contents = {file: content for file, content in self.listed if content}
        lacking = {
            file for file, _ in self.listed if file.size is not None and file not in contents
        }
        # A link whose query is not recorded cannot be asked for.
        urls = sorted(file.url for file in lacking if not stores.is_web(file.url))
        unchanged = [file for file in as_they_are(urls) if file in lacking]
        found = [
            Known(file, scan.identity) for file, scan in scanned(unchanged, self._runner).items()
        ]
        self.learned += found
        gone = [Known(file, None) for file in sorted(lacking.difference(unchanged))]
        return [*gone, *found, *(each for each in self.listed if each.identity)]

    def _none_or_refused(self, files: Sequence[InputFile]) -> list[InputFile]:
        if inputs_digest(files) == self._inputs.get("sha256"):
            return []
        raise DatasetError(
            f"{self._data.path} was written by version 0.1.0 from over 1,000 files, and lists only "
            "the first 1,000, so nothing shows which inputs are new. Write them to another "
            "folder and mix the two, or write it all again with --overwrite."
        )
