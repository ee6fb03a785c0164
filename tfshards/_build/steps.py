"""What a runner runs."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol


class Step(Protocol):
    """A piece of work that can run anywhere, and more than once, with the same result."""

    @property
    def name(self) -> str:
        """The step's name in messages."""

    def run(self, context: Any) -> Any:
        """Does the work. `context` is what all steps of a job share. The result is small JSON."""


# Called in the driver with a finished step and its result. Returns any steps that can now start.
OnDone = Callable[[Any, Any], Iterable[Step] | None]
