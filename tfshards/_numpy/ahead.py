"""Working a little ahead of a loop, on threads."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tfshards._base.errors import OptionError

Result = TypeVar("Result")


class Threads(concurrent.futures.ThreadPoolExecutor):
    """A pool that no one waits for, and that belongs to the process that made it."""

    def __init__(self, count: int) -> None:
        super().__init__(count, "tfshards")
        self._count, self._process = count, os.getpid()

    def __exit__(self, *error: object) -> None:
        if os.getpid() == self._process:  # A fork may have copied the threads' locks while held.
            self.shutdown(wait=False, cancel_futures=True)

    def check_not_forked(self) -> None:
        if os.getpid() != self._process:
            raise OptionError(
                "This iterator was begun before the process was forked, and its threads stayed in "
                "the parent. Begin a new loop over the batches."
            )

    def ahead(self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Like `map`, with one call under way for each thread. An error comes in its turn.

        >>> with Threads(2) as threads:
        ...     list(threads.ahead(abs, [-3, 1, -2]))
        [3, 1, 2]
        """
        futures, calls = self._submitted(function, items), collections.deque[Any]()
        for future in futures:
            calls.append(future)
            if len(calls) > self._count:
                yield calls.popleft().result()
                self.check_not_forked()
        while calls:
            yield calls.popleft().result()
            self.check_not_forked()

    def _submitted(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        try:
            for item in items:
                yield self.submit(function, item)
        except Exception as error:
            failed = concurrent.futures.Future[Any]()
            failed.set_exception(error)
            yield failed
