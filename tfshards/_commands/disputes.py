"""What a command does when gigatoken fails, or a check shows that it has given wrong ids."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from tfshards._base import log
from tfshards._base.errors import DisputeError, InputError

Command = TypeVar("Command", bound=Callable[..., Any])


def settles_disputes(command: Command) -> Command:
    """Makes a command with `engine="auto"` start again with `tokenizers`."""

    @functools.wraps(command)
    def run(inputs: Any, *args: Any, **options: Any) -> Any:
        again = inputs
        if isinstance(inputs, Iterator):
            # The strings that `tokenize` gets from an iterator are texts, which are never disputed.
            kind, kept = os.PathLike if command.__name__ == "tokenize" else object, list[Any]()
            inputs, again = _keeping(inputs, kind, kept), iter(kept)
        options = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        try:
            return command(inputs, *args, **options)
        except DisputeError as error:
            if options.get("engine", "auto") != "auto":
                raise InputError(f"{error} Use --engine=tokenizers.") from None
            log.warning(f"{error} Starting again with --engine=tokenizers.")
        return command(again, *args, **options | {"engine": "tokenizers"})

    return cast(Command, run)


def _keeping(items: Iterator[Any], kind: type, kept: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, kind):
            kept.append(item)
        yield item
