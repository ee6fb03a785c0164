"""`tfshards COMMAND ...`"""

import difflib
import functools
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

import tfshards
from tfshards._base.words import without_secrets
from tfshards._cli.commands import COMMANDS, GROUPS, Command

_HELP = {"-h", "--help", "-help", "--helpshort", "--helpfull"}


def main(argv: list[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name in (*_HELP, "help"):
        print(_overview())
    elif name == "--version":
        print(f"tfshards {tfshards.__version__}")
    elif command := COMMANDS.get(name.replace("_", "-")):
        if argv is None:
            _import_quickly(command)
        _run(command, arguments)
    else:
        close = difflib.get_close_matches(name.lower(), [*COMMANDS, "--help", "--version"], 1)
        hint = f"Did you mean {close[0]}?" if close else "See tfshards --help."
        print(f"Error: Unknown command {without_secrets(name)!r}. {hint}", file=sys.stderr)
        sys.exit(2)


def _overview() -> str:
    lines = ["Usage: tfshards COMMAND ARGUMENTS [FLAGS]"]
    for job, commands in GROUPS.items():
        lines += ["", f"{job}:", *(f"  {each.name:<18}{each.summary}" for each in commands)]
    return "\n".join([*lines, "", "`tfshards COMMAND --help` shows a command's flags."])


def _import_quickly(command: Command) -> None:
    """Imports a command's code, in a process that is ours to tune.

    Modules live to the end, so the garbage collector need not look at them, now or at the exit.
    That saves a seventh of the start-up.
    """
    # Nothing here multiplies matrices, and the idle threads of numpy's BLAS would spin at start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    _ = command.function
    gc.freeze()
    gc.set_threshold(50_000)  # A list of many inputs would be searched again and again.
    gc.enable()


def _run(command: Command, arguments: list[str]) -> None:
    # Imported late, so that the list of commands appears at once.
    from tfshards._cli import flags, running

    function, passed_on, end = command.function, {}, [*arguments, "--"].index("--")
    known, arguments, literal = _flags_of(command), arguments[:end], arguments[end + 1 :]
    if flags.takes_args(function):
        literal, passed_on = [], {"args": literal}
    with running.as_command():
        if _HELP.intersection(arguments):
            running.show(help_of(command))
            return
        positional, given = flags.parse(known, arguments)
        leading = _leading_arguments(command, positional + literal)
        call = functools.partial(function, *leading, **given, **passed_on)
        with flags.flag_names_in_errors(known):
            if function.__annotations__["return"] is tfshards.Dataset:
                running.write_and_summarize(call)
            else:
                running.show(str(call()))


def _flags_of(command: Command) -> list[Any]:
    from tfshards._cli import flags

    return [flag for flag in flags.flags_of(command.function) if flag.name != command.second]


def help_of(command: Command) -> str:
    from tfshards._cli import flags

    passed_on = " [-- ARGS...]" if flags.takes_args(command.function) else ""
    return (
        f"Usage: tfshards {command.name} {command.arguments} [FLAGS]{passed_on}\n\n"
        f"{flags.docstring_of(command.function).description.strip()}\n\n"
        f"Example:\n  tfshards {command.name} {command.example}\n\n"
        f"Flags:\n{flags.describe(_flags_of(command))}"
    )


def _leading_arguments(command: Command, positional: list[str]) -> Sequence[str | list[str]]:
    takes_many, is_needed = "..." in command.arguments, not command.arguments.startswith("[")
    count = 2 if command.second else 1
    if (is_needed and len(positional) < count) or (len(positional) > count and not takes_many):
        raise tfshards.OptionError(
            f"{command.name} takes {command.arguments}; got {' '.join(positional) or 'none'}. "
            f"For example: tfshards {command.name} {command.example}"
        )
    return positional if len(positional) == count else [positional]
