"""The write path: a source, its stages and a sink, and the one function that runs them."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tfshards._build.appending import Appending
from tfshards._build.job import Job, NothingToDoError
from tfshards._build.options import WriteOptions
from tfshards._build.settings import Settings
from tfshards._flow.flow import Flow
from tfshards._flow.needs import Needs
from tfshards._inputs.skipped import Skipped

Result = TypeVar("Result")


class Component:
    """A source, a stage or a sink.

    Attributes:
        settings: Its options that decide the output, and which of them an append must keep.
        needs: What it asks of the source.
    """

    settings = Settings()
    needs = Needs()

    def check_append(self, appending: Appending) -> None:
        """Refuses an append for any reason besides a change of `settings.lasting`."""


class Source(Component):
    """Knows a format, and nothing about what becomes of its records.

    Attributes:
        skipped: What it left out, if it found its inputs before the job began.
    """

    skipped: Skipped | None = None

    def open(self, job: Job) -> Flow:
        """Finds the inputs, tells the job of them, and returns the batches of the new ones."""
        raise NotImplementedError

    def has_run(self, job: Job) -> bool:
        """Whether something besides the job's inputs shows that it is done already."""
        return False


class Stage(Component):
    """Turns batches into batches."""

    def apply(self, flow: Flow, job: Job) -> Flow:
        """Returns the new flow. A stage may first run passes of its own over `flow`."""
        raise NotImplementedError


class Sink(Component, Generic[Result]):
    """Writes batches into `out_dir`."""

    out_dir: str

    def prepare(self, flow: Flow, job: Job) -> None:
        """Declares any settings that depend on the source's flow."""

    def run(self, job: Job, flow: Callable[[], Flow]) -> Result:
        """Makes `out_dir` ready, writes the batches of `flow()`, and returns the result."""
        raise NotImplementedError

    def existing(self) -> Result:
        """Returns the result of a job that has nothing to do."""
        raise NotImplementedError


def build(
    command: str, source: Source, stages: Sequence[Stage], sink: Sink[Result], options: WriteOptions
) -> Result:
    """Sends a source's batches through the stages and into the sink, on the options' runner."""
    components = [source, *stages, sink]
    job = Job(command, sink.out_dir, options, Needs.of_all([each.needs for each in components]))
    job.skipped = source.skipped or job.skipped
    for each in components:
        if job.appending:
            each.check_append(job.appending)
        job.declare(each.settings)
    try:
        first = source.open(job)
    except NothingToDoError:
        return sink.existing()
    job.total_weight = first.total_weight
    sink.prepare(first, job)
    if source.has_run(job):
        return sink.existing()

    def last() -> Flow:
        flow = first
        for stage in stages:
            flow = stage.apply(flow, job)
        return flow

    return sink.run(job, last)
