"""A function's keyword arguments as absl flags."""

import contextlib
import difflib
import functools
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from absl import flags

from tfshards._base.errors import OptionError

_WIDTH = 100
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[nrtf0\\])")
_DEFINERS: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    Sequence[str]: flags.DEFINE_multi_string,
}
_TYPE_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}


class Flag(NamedTuple):
    name: str
    kind: Any
    default: Any
    function: Callable[..., Any]

    @property
    def help(self) -> str:
        texts = {each.arg_name: each.description for each in docstring_of(self.function).params}
        return " ".join(texts[self.name].split())

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


def flags_of(function: Callable[..., Any]) -> list[Flag]:
    """Returns a flag for each parameter but the first and `args`."""
    found = []
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        kinds = (parameter.annotation, *typing.get_args(parameter.annotation))
        kind = next((each for each in kinds if each in _DEFINERS), str)
        if name != "args":
            found.append(Flag(name, kind, parameter.default, function))
    return found


def takes_args(function: Callable[..., Any]) -> bool:
    """Whether the function has `args`, which gets whatever follows `--` on the command line."""
    return "args" in inspect.signature(function).parameters


@functools.cache
def docstring_of(function: Callable[..., Any]) -> Any:
    import docstring_parser  # Imported late, since only help and errors need it.

    return docstring_parser.parse(function.__doc__, docstring_parser.Style.GOOGLE)


def parse(known: list[Flag], argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional arguments, and the value of each flag that was given."""
    values = flags.FlagValues()
    for flag in known:
        define = _DEFINERS.get(flag.kind, flags.DEFINE_string)
        define(flag.name, None, "", flag_values=values)
    argv, kinds = list(map(_with_underscores, argv)), {f"--{f.name}": f.kind for f in known}
    for name, after in itertools.pairwise([*argv, "--"]):
        # absl would take the next flag as this flag's value. That is right only for --beam_options,
        # whose values are flags.
        lacks_value = after == "--" or (after.startswith("--") and name != "--beam_options")
        if kinds.get(name, bool) is not bool and lacks_value:
            raise OptionError(f"{name} needs a value. Write {name}=VALUE.")
    names = [flag.name for flag in known]
    try:
        positional = values(["tfshards", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname.lower(), list(values), 1)
        hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
        raise OptionError(f"Unknown flag {error.flagname!r}. {hint}") from None
    except (flags.Error, ValueError) as error:
        message = str(error).rstrip(".")
        if wrong := re.match(r"(?s)flag (--\w+)=(.*?): ", message):
            message = f"{wrong[1]} must be {_TYPE_IN_WORDS[kinds[wrong[1]]]}; got {wrong[2]!r}"
        raise OptionError(f"{message}.") from None
    given: dict[str, Any] = {name: values[name].value for name in names if values[name].present}
    for flag in known:
        if flag.is_required and flag.name not in given:
            raise OptionError(f"--{flag.name} is required. {flag.help}")
    if "separator" in given:
        given["separator"] = unescape(given["separator"])
    return positional, given


@contextlib.contextmanager
def flag_names_in_errors(known: list[Flag]) -> Iterator[None]:
    """Puts `--` before an `OptionError` that begins with the name of one of the flags."""
    try:
        yield
    except OptionError as error:
        if str(error).partition(" ")[0] in {flag.name for flag in known}:
            raise OptionError(f"--{error}") from None
        raise


def _with_underscores(argument: str) -> str:
    return re.sub(r"^--(\w[\w-]*)", lambda match: f"--{match[1].replace('-', '_')}", argument)


def unescape(text: str) -> str:
    r"""Replaces backslash escapes, which a shell passes on as they are, with their characters.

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
