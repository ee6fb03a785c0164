"""A pass over a flow that writes nothing, such as one to find its schema."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from tfshards._build.progress import progress_bar
from tfshards._build.runner import Runner
from tfshards._flow.flow import Flow, Task
from tfshards._inputs.skipped import Skipped

Facts = TypeVar("Facts")
Result = TypeVar("Result")


class _Look(NamedTuple):
    number: int
    task: Task

    @property
    def name(self) -> str:
        return self.task.name

    def run(self, context: tuple[Callable[..., Iterator[Any]], Callable[..., Any]]) -> Any:
        read, merge = context
        return merge(read(self.task.work, Skipped()))


def surveyed(runner: Runner, flow: Flow, merge: Callable[[Iterable[Facts]], Facts]) -> Facts:
    """Merges the results of all tasks, in task order. Each must be small and fit for JSON."""
    whole = merge([])

    def take(found: Facts) -> None:
        nonlocal whole
        whole = merge([whole, found])

    run_in_order(runner, flow, merge, take)
    return whole


def run_in_order(
    runner: Runner,
    flow: Flow,
    collect: Callable[[Iterable[Facts]], Result],
    take: Callable[[Result], None],
) -> None:
    """Calls `collect` on each task's batches in a worker, and `take` on each result here.

    The results are taken in task order.
    """
    early, done = dict[int, Result](), 0
    with progress_bar(flow.label or "schema", flow.total_weight, flow.unit) as bar:

        def on_done(step: _Look, found: Result) -> None:
            nonlocal done
            bar.update(step.task.weight)
            early[step.number] = found
            while done in early:
                take(early.pop(done))
                done += 1

        steps = (_Look(number, task) for number, task in enumerate(flow.tasks))
        runner.run(steps, (flow.read, collect), on_done)
