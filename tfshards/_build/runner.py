"""Where a job's steps run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tfshards._build import local
from tfshards._build.options import WriteOptions
from tfshards._build.steps import OnDone, Step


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
