"""Letting a command take classes of options as its own keyword arguments."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Options = TypeVar("Options")


def takes(*kinds: type) -> Callable[[Function], Function]:
    """Spells out a writing function's `**options` in its signature and its docstring.

    `help` and the command line then show the attributes of each of the `kinds` like its other
    arguments. The docstring also gets the result, which is the same for all such functions.
    """
    shared = [each for kind in kinds for each in inspect.signature(kind).parameters.values()]
    docs = (inspect.cleandoc(each.__doc__ or "") for kind in kinds for each in kind.__mro__[::-1])
    entries = "".join(f"\n{part}" for doc in docs if (part := doc.partition("Attributes:\n")[2]))

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        signature = signature.replace(parameters=[*own, *shared])

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            if name := min(keywords.keys() - signature.parameters.keys(), default=None):
                close = difflib.get_close_matches(name, signature.parameters, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}.{hint}"
                )
            return function(*args, **keywords)

        arguments, returns, rest = (inspect.getdoc(function) or "").partition("\n\nReturns:")
        result = returns + rest or "\n\nReturns:\n    The dataset, opened."
        checked.__doc__ = arguments + entries + result
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def among(options: Mapping[str, Any], kind: type[Options]) -> Options:
    """Makes one class of options from those of a function's `**options` that belong to it."""
    own = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in options.items() if name in own})
