"""The errors that a user's mistake raises."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any, get_args

from tfshards._base.words import without_secrets


class Error(Exception):
    """This is the base class of the errors that tfshards raises for problems a user can fix.

    The message gives the place, the value and the remedy.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(a) if isinstance(a, str) else a for a in args))


class OptionError(Error, ValueError):
    """An argument or flag has a value that cannot work."""


class InputError(Error, ValueError):
    """An input is missing, or does not hold what it should."""


class DatasetError(Error):
    """A dataset is missing, unfinished or damaged, or existing files are in the way of one."""


class RangeError(Error, IndexError):
    """A record, token or document number lies outside the dataset."""


class StorageError(Error):
    """The disk or the object store failed, or refused a request."""


class WorkerError(Error):
    """A worker process died, or failed in a way that tfshards did not foresee."""


class UserCodeError(Error):
    """A plug-in or a user's function raised an exception. The message has its traceback."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "tfshards"  # A traceback then gives the name to catch.


class DisputeError(WorkerError):
    """gigatoken failed or gave wrong ids, so none of the job's work is to be trusted.

    It is no `InputError`, so that no stage takes it for the fault of a row. Users never see it.
    """


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, feature, error) from error


def missing_extra(extra: str, feature: str, cause: ImportError) -> MissingExtraError:
    return MissingExtraError(
        f'{feature} needs the "{extra}" extra, tfshards[{extra}] ({cause}). '
        f'In a checkout, run: pip install ".[{extra}]"'
    )


@contextlib.contextmanager
def may_need_tensorflow(feature: str) -> Iterator[None]:
    """Explains a failed import in an installation that was made without TensorFlow."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        is_reader = feature.endswith(("batches", "read"))
        other = ", or use tfshards.numpy or tfshards.torch" if is_reader else ""
        raise MissingExtraError(
            f"{feature} needs TensorFlow, which is not installed. "
            f"Run `pip install tensorflow`{other}."
        ) from error


def check_int(name: str, value: object, low: int, high: int | None = None) -> int:
    """Returns `value` as an int, if it is a whole number from `low` to `high`.

    >>> check_int("workers", 0, 1)
    Traceback (most recent call last):
    tfshards.OptionError: workers must be a whole number of at least 1; got 0.
    """
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise OptionError(f"{name} must be a whole number {bounds}; got {value!r}.")


def check_fraction(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise OptionError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)


def as_names(name: str, values: object) -> list[str]:
    """Reads a list of names, given one by one or with commas between.

    >>> as_names("columns", "a, b"), as_names("columns", ["a", "b,c", "a"])
    (['a', 'b'], ['a', 'b', 'c'])
    """
    given = () if values is None else values
    listed: list[Any] = (
        [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
    )
    if not all(isinstance(each, str) for each in listed):
        raise OptionError(f"{name} must be a list of names; got {values!r}.")
    parts = (part.strip() for each in listed for part in each.split(","))
    return list(dict.fromkeys(filter(None, parts)))


def by_name(flag: str, values: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Reads the values of a flag that are each written `NAME:VALUE`."""
    if isinstance(values, Mapping):
        return dict(values)
    named = {}
    for value in [values] if isinstance(values, str) else values:
        name, colon, rest = value.rpartition(":")
        if not colon:
            raise OptionError(f"--{flag} needs a column's name, as in --{flag}=NAME:{value}.")
        named[name] = rest
    return named


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuses a value that is not among the choices, which are a sequence or a `Literal` type."""
    if value not in (choices := get_args(choices) or choices):
        raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}.")
