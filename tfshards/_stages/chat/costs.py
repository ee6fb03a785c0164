"""What one operation of a template may cost, worked out before it runs.

A cost is about the number of bytes that the operation reads or makes. A filter, test or method that
is not named here is taken to multiply its subject by its arguments, as `center` and `indent` do.
"""

# ruff: noqa: SIM905

import contextlib
import re
import string
import types
from collections.abc import Collection, Mapping, Sequence
from operator import length_hint
from typing import Any

from jinja2 import Undefined
from jinja2.utils import Namespace

# The limit for one rendered conversation, and for any intermediate value.
MAX_CHARACTERS = 100_000_000
_ITEM = 64  # The cost of making one small object, or of handling one in Python.
_MAX_ITEMS = MAX_CHARACTERS // _ITEM
_NUMBER = re.compile(r"\d+")
_WIDTH = re.compile(r"\d+|[*{]")  # It is written out, or taken from an argument.
_PERCENT_SPEC = re.compile(r"[%)][-+ #\d.*]+")
_SLOW_CODECS = re.compile("puny|idna", re.IGNORECASE)

# These take the same short time for any value.
FREE_FILTERS = frozenset("length count default d first last".split())
FREE_TESTS = frozenset(
    "defined undefined none boolean false true integer float string mapping number sequence "
    "iterable callable sameas escaped".split()
)
_SHALLOW = frozenset(
    "list items keys values copy reverse map select reject selectattr rejectattr".split()
)
_LINEAR = frozenset(
    "upper lower capitalize string safe truncate startswith endswith removeprefix removesuffix "
    "find index count partition in == eq equalto != ne".split()
)
_LINEAR_WITHOUT_ARGUMENTS = frozenset("trim strip lstrip rstrip tojson".split())
_QUADRATIC = frozenset("wordwrap urlize striptags pprint round".split())
# The last three use `%`, which formats if it is given text.
_FORMATS = frozenset("format format_map % odd even divisibleby".split())


class TooMuchError(Exception):
    """A template passes a limit. The message continues a sentence that names the template."""


def check_size(size: int) -> int:
    if size > MAX_CHARACTERS:
        raise TooMuchError(f"writes over {MAX_CHARACTERS:,} characters")
    return size


def size_of(value: Any) -> int:
    """Returns about the length of a value as text. A list may hold one long value many times."""
    if type(value) is str:
        return len(value)
    size, depth, level = 0, 0, [value]
    while level:
        inner = list[Any]()
        for each in level:
            if type(each) is str:
                size += len(each)
                continue
            if type(each) is dict:
                inner += each
                inner += each.values()
            elif isinstance(each, (str, bytes)):
                size += len(each)
            elif isinstance(each, int):
                size += each.bit_length() // 3
            else:
                inner += _members(each)
            if len(inner) > _MAX_ITEMS:
                check_size(len(inner) * _ITEM)
        depth += 1
        size, level = check_size(size + len(inner) * (_ITEM // 4 + depth)), inner
    return size


def _members(value: Any) -> Collection[Any]:
    if isinstance(value, (list, tuple)):
        return value
    if value is None or type(value) is Undefined:
        return ()
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, Namespace):
        return [value._Namespace__attrs]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    return value if isinstance(value, Collection) else ()


def cost_of(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """Returns the cost of a filter, a test or a method, or refuses a result that may be too long.

    >>> cost_of("upper", "abc", []), cost_of("center", "abc", [1000]) > 3000
    (3, True)
    """
    given = sum(map(size_of, arguments)) if arguments else 0
    if name == "get":
        return given
    if name in _SHALLOW:
        return length_hint(subject) * (_ITEM + given)
    size = size_of(subject)
    if name in _LINEAR or (name in _LINEAR_WITHOUT_ARGUMENTS and not arguments):
        return size + given
    if name == "join":
        count = length_hint(subject)
        return check_size(size + count * given) + count * _ITEM
    if name in ("split", "replace") and arguments and type(subject) is type(arguments[0]) is str:
        count = subject.count(arguments[0]) + 1
        return check_size(size + count * given) + count * _ITEM
    if name in _FORMATS:
        return _format_cost(subject, arguments, size, given)
    if name == "sum" and any(isinstance(each, (list, tuple)) for each in arguments):
        return (size + given) * length_hint(subject)
    factor = given + sum(abs(each) for each in arguments if isinstance(each, int))
    cost = check_size((size + 1) * factor) + size * _ITEM
    if name in _QUADRATIC or (name in ("encode", "decode") and _SLOW_CODECS.search(str(arguments))):
        cost += (size + factor) ** 2 // _ITEM
    return cost


def _format_cost(subject: Any, arguments: Sequence[Any], size: int, given: int) -> int:
    """Supposes that each field holds all the arguments, and is as wide as it could be."""
    text = str(subject)
    fields = text.count("%") + text.count("{") + text.count(")")
    check_size(fields * _ITEM)
    specs = _PERCENT_SPEC.findall(text)
    with contextlib.suppress(ValueError):
        for _, _, spec, _ in string.Formatter().parse(text):
            specs.append(spec or "")
    longest = width = 0
    if any("*" in spec or "{" in spec for spec in specs):
        longest = max((len(found[0]) for found in _NUMBER.finditer(str(arguments))), default=0)
    for spec in specs:
        parts = (found[0] for found in _WIDTH.finditer(spec))
        digits = sum(len(part) if part.isdigit() else longest for part in parts)
        width += 10 ** min(digits, 20)
    return check_size(size + fields * given + width) + fields * _ITEM
