"""What the source, the stages and the sink of one command share."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

from tfshards._base import log
from tfshards._build import table_appends
from tfshards._build.appending import Appending
from tfshards._build.known_inputs import scanned
from tfshards._build.options import WriteOptions
from tfshards._build.receipts import Receipts
from tfshards._build.recipe import make_recipe
from tfshards._build.runner import Runner
from tfshards._build.settings import Settings
from tfshards._build.workspace import Workspace
from tfshards._flow.flow import Reads
from tfshards._flow.needs import Needs
from tfshards._format.manifest import Manifest
from tfshards._format.recipe import Recipe
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.repeats import without_unpacked
from tfshards._inputs.skipped import Skipped


class NothingToDoError(Exception):
    """The dataset has all the inputs already."""


class Job:
    """One run of a command.

    Attributes:
        appending: The dataset that the job adds to, if any.
        skipped: What the job has counted.
        settings: All that its components have declared.
        inputs: The inputs as the recipe lists them, or None if they exist only in this process.
        watched: The files that must not change until the job ends.
        taken: What a later append compares its inputs with.
        task_paths: The files among those that a user's own code reads, and may change.
        total_weight: The sum of the weights of the source's tasks, if known.
        checks: Functions that may refuse the finished manifest, before it is committed.
        workspace: Where steps put what they make. The sink sets it before any stage is applied.
        receipts: Those of the steps that an earlier run has finished.
        scope: What the keys of its steps begin with, if other jobs share its workspace.
    """

    workspace: Workspace
    receipts: Receipts
    scope = ""

    def __init__(self, command: str, out_dir: str, options: WriteOptions, needs: Needs) -> None:
        self.command, self.out_dir, self.options, self.needs = command, out_dir, options, needs
        self.appending = Appending.of(out_dir, options, command)
        self.skipped, self.settings = Skipped(), Settings()
        self.inputs: Sequence[InputFile] | None = None
        self.watched: Sequence[InputFile] = ()
        self.taken: Sequence[InputFile] = ()
        self.task_paths: Sequence[str] = ()
        self.total_weight: int | None = None
        self.checks: list[Callable[[Manifest], None]] = []

    def declare(self, settings: Settings) -> None:
        if self.appending:
            self.appending.check_options(settings.lasting)
        self.settings |= settings

    def new_among(self, files: Sequence[InputFile], *, may_repeat: bool = False) -> list[InputFile]:
        """Returns all the files, or those that an append lacks. With none, the job ends."""
        if not self.appending:
            return list(files)
        new = table_appends.new_among(self.appending, files, self.needs, may_repeat=may_repeat)
        return new or self.end_early()

    def without_unpacked(self, files: Sequence[InputFile]) -> list[InputFile]:
        """Leaves out the repeats where both an archive and its members are among the files."""
        scan = functools.partial(scanned, self.runner, in_full=True, opens_archives=True)
        return without_unpacked(files, scan, self.skipped)

    def check_result(self, count: int, noun: str) -> None:
        """Checks how much was written. An append that adds nothing leaves no empty dataset."""
        if not self.appending or self.skipped.counts["bad_rows"]:
            self.skipped.check_result(count, noun)

    def end_early(self) -> NoReturn:
        message = f"{self.out_dir} already has all these inputs, so there is nothing to do."
        log.info(message, reuses=True)
        raise NothingToDoError

    def reads(self, files: Sequence[InputFile]) -> None:
        """Records the files that the source reads."""
        self.inputs = self.watched = self.taken = files

    @functools.cached_property
    def recipe(self) -> Recipe:
        options = {**self.settings.lasting, **self.settings.options}
        return make_recipe(self.command, options, self.inputs)

    @property
    def earlier(self) -> Manifest | None:
        """The manifest of the dataset that the job adds to, if any."""
        return self.appending.manifest if self.appending else None

    @property
    def first_shard(self) -> int:
        return len(self.earlier.shards) if self.earlier else 0

    @property
    def part(self) -> int:
        """The number of this write: 0 for a dataset's first, and one more for each append."""
        return self.earlier.version if self.earlier else 0

    @property
    def runner(self) -> Runner:
        return Runner(self.options, self.out_dir, list(self.settings.software))

    @functools.cached_property
    def _watched_by_url(self) -> dict[str, InputFile]:
        return {file.url: file.recorded() for file in self.watched}

    def state_of(self, reads: Reads | None) -> object:
        """Returns a value that changes whenever the input of a task changes.

        If `reads` does not say which of the job's inputs the task uses, the value covers them all.
        """
        if reads is None or not all(url in self._watched_by_url for url in reads.urls):
            return self.recipe["inputs"].get("sha256"), reads and reads.part
        return [self._watched_by_url[url] for url in reads.urls], reads.part
