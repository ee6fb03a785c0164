"""Where a job's steps run."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tfshards._base.errors import Error
from tfshards._build import local
from tfshards._build.options import WriteOptions
from tfshards._build.steps import OnDone, Step
from tfshards._storage import storage

_MANY_FILES = 10_000  # For fewer, starting workers may take longer than looking at the files.
_FILES_PER_STEP = 1000

Item = TypeVar("Item")
Result = TypeVar("Result")


class Runner(NamedTuple):
    """Runs steps in local processes or on Beam, as the options say.

    Attributes:
        packages: The packages whose versions decide the output. Every Beam worker must have the
            same versions as the driver.
    """

    options: WriteOptions
    out_dir: str
    packages: Sequence[str] = ()

    def run(
        self, steps: Iterable[Step], context: Any, on_done: OnDone, *, isolated: bool = False
    ) -> None:
        """Runs `steps`, and those that `on_done` returns. User code must be `isolated`."""
        if self.options.runner == "beam":
            from tfshards._build import beam

            beam.Waves(*self).run(steps, context, on_done, isolated=isolated)
        elif self.out_dir.startswith("memory://"):  # No other process can see memory://.
            local.run_steps(steps, context, on_done, 1)
        else:
            local.run_steps(steps, context, on_done, self.options._processes, isolated=isolated)

    def run_one(self, step: Step, context: Any) -> Any:
        results: list[Any] = []
        self.run([step], context, lambda _, result: results.append(result))
        return results[0]

    def for_each(
        self, function: Callable[[Item], Result], items: Sequence[Item], near: str
    ) -> list[Result]:
        """Does what `storage.for_each` does, but shares many local files among the workers."""
        if len(items) >= _MANY_FILES and storage.is_local(near) and self.options.runner == "local":
            steps = [_Stretch(start) for start in range(0, len(items), _FILES_PER_STEP)]
            found: dict[Step, list[Result]] = {}
            # After an error they are gone through in order, so that it names the first bad file.
            with contextlib.suppress(Error):
                self.run(steps, (function, items), found.__setitem__)
                return [result for step in steps for result in found[step]]
        return storage.for_each(function, items, near)


class _Stretch(NamedTuple):
    start: int
    name: str = "a look at the inputs"

    def run(self, context: tuple[Callable[[Any], Any], Sequence[Any]]) -> list[Any]:
        function, items = context
        return list(map(function, items[self.start : self.start + _FILES_PER_STEP]))
