"""What a command does when a check shows that gigatoken has given wrong ids."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from tfshards._base import log
from tfshards._base.errors import DisputeError

Command = TypeVar("Command", bound=Callable[..., Any])


def settles_disputes(command: Command) -> Command:
    """Makes a command with `engine="auto"` start again with `tokenizers`, if its inputs allow."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> Any:
        try:
            return command(*args, **options)
        except DisputeError as error:
            is_used_up = any(isinstance(each, Iterator) for each in (*args, *options.values()))
            if options.get("engine", "auto") != "auto" or is_used_up or not error.is_repeatable:
                raise DisputeError(f"{error} Use --engine=tokenizers.") from None
            log.warning(f"{error} Starting again with --engine=tokenizers.")
        return command(*args, **options | {"engine": "tokenizers"})

    return cast(Command, run)
