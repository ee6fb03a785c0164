"""A function's keyword arguments as absl flags."""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from absl import flags

from tfshards._base.errors import OptionError

_WIDTH = 100
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[nrtf0\\])")
_DEFINERS: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    Sequence[str]: flags.DEFINE_multi_string,
}


class Flag(NamedTuple):
    name: str
    kind: Any
    default: Any
    help: str

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


def flags_of(function: Callable[..., Any], skip: int = 0) -> list[Flag]:
    """Returns a flag for each parameter after the first `skip`, with help from the docstring."""
    documented = inspect.getmro(function) if isinstance(function, type) else [function]
    texts = dict(_ENTRY.findall("\n".join(inspect.getdoc(each) or "" for each in documented)))
    found = []
    for name, parameter in list(inspect.signature(function).parameters.items())[skip:]:
        if parameter.kind is not parameter.VAR_KEYWORD:
            kinds = (parameter.annotation, *typing.get_args(parameter.annotation))
            kind = next((each for each in kinds if each in _DEFINERS), str)
            found.append(Flag(name, kind, parameter.default, " ".join(texts[name].split())))
    return found


def parse(known: list[Flag], argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional arguments, and the value of each flag that was given."""
    values = flags.FlagValues()
    for flag in known:
        define = _DEFINERS.get(flag.kind, flags.DEFINE_string)
        define(flag.name, None, flag.help, flag_values=values)
    try:
        positional = values(["tfshards", *map(_with_underscores, argv)])[1:]
    except flags.Error as error:
        raise OptionError(
            str(error).rstrip(".") + ("" if str(error).endswith("?") else ".")
        ) from None
    given: dict[str, Any] = {
        flag.name: values[flag.name].value for flag in known if values[flag.name].present
    }
    for flag in known:
        if flag.is_required and flag.name not in given:
            raise OptionError(f"--{flag.name} is required. {flag.help}")
    if "separator" in given:
        given["separator"] = unescape(given["separator"])
    return positional, given


def _with_underscores(argument: str) -> str:
    return re.sub(r"^--(\w[\w-]*)", lambda match: f"--{match[1].replace('-', '_')}", argument)


def unescape(text: str) -> str:
    r"""Reads the escapes that a shell leaves alone.

    >>> unescape(r"\n§\\n\x1e")
    '\n§\\n\x1e'
    """
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def describe(known: list[Flag]) -> str:
    lines = []
    for flag in known:
        if flag.is_required:
            usage = f"--{flag.name}=...  (required)"
        elif flag.kind is bool:
            usage = f"--{flag.name}"
        else:
            usage = f"--{flag.name}={'...' if flag.default in (None, ()) else flag.default}"
        text = textwrap.fill(flag.help, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
        lines.append(f"  {usage}\n{text}")
    return "\n".join(lines)
