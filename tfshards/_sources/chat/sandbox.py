"""Rendering a chat template, which is someone else's code, as `transformers` does."""

import datetime
import json
from collections.abc import Iterable, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tfshards._base.errors import InputError, OptionError
from tfshards._sources.records.options import BadRowError

# The limit for one rendered conversation, and for any intermediate value.
MAX_CHARACTERS = 100_000_000
MAX_STEPS = 10_000_000  # The limit on loop iterations and calls for one conversation.
_MAX_NUMBER_BITS = 4096

# A `generation` tag writes these two variables around its content.
OPENING, CLOSING = "tfshards_opening", "tfshards_closing"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _TooMuchError(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        before, after = (nodes.Output([nodes.Name(name, "load")]) for name in (OPENING, CLOSING))
        return nodes.Scope([before, *body, after]).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which blocks access to Python, with added limits on steps and sizes."""

    intercepted_binops = frozenset(["*", "**"])
    steps = 0

    def __init__(self, date: datetime.date) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters |= {"tojson": _to_json, "_counted": self._counted, "_bounded": _bounded}
        self.globals |= {"raise_exception": _raise, "strftime_now": lambda how: date.strftime(how)}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A shortcut for dicts. The base class returns the same item, but only after a failed
        # attribute lookup, which takes most of a rendering's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._count(1)
        return _bounded(super().call(context, function, *map(_bounded, args), **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for one, other in [(left, right), (right, left)]:
            if isinstance(one, Sized) and isinstance(other, int):
                _check_size(len(one) * other)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise _TooMuchError(f"makes a number of over {_MAX_NUMBER_BITS:,} bits")
        return super().call_binop(context, operator, left, right)

    def _counted(self, values: Iterable[Any]) -> Iterable[Any]:
        values = values if isinstance(values, Sized) else list(values)
        self._count(len(values))
        return values

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise _TooMuchError(f"takes over {MAX_STEPS:,} steps")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise _TooMuchError(f"writes over {MAX_CHARACTERS:,} characters")


def _bounded(value: Any) -> Any:
    if type(value) in (str, list, tuple):
        _check_size(len(value))
    return value


def _has_tag(node: nodes.Node) -> bool:
    return any(name.name == OPENING for name in node.find_all(nodes.Name))


class Sandbox:
    """A compiled template.

    Attributes:
        has_tag: Whether the template marks its targets with the `generation` tag.
        captures_tag: Whether such a tag is inside a macro or block whose output the template can
            edit afterwards.
    """

    def __init__(self, source: str, name: str, date: datetime.date) -> None:
        self._arguments, self.name = (source, name, date), name
        self._environment = environment = _Environment(date)
        try:
            tree = environment.parse(source)
            for loop in tree.find_all(nodes.For):
                loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None)
            for each in tree.find_all(nodes.Assign):
                if isinstance(each.node, nodes.Add | nodes.Concat | nodes.CondExpr | nodes.Filter):
                    each.node = nodes.Filter(each.node, "_bounded", [], [], None, None)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise OptionError(f"{name}{line}: this is no valid Jinja template: {error}") from None
        self.has_tag = _has_tag(tree)
        captures = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)
        self.captures_tag = any(map(_has_tag, tree.find_all(captures)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, self._arguments

    def render(self, variables: dict[str, Any]) -> str:
        self._environment.steps, parts, size = 0, [], 0
        try:
            for part in self._template.root_render_func(self._template.new_context(variables)):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    _check_size(size)
        except (_TooMuchError, MemoryError) as error:
            problem = str(error) or "runs out of memory"
            raise InputError(f"{self.name} {problem} for one conversation. Check it.") from None
        except jinja2.exceptions.SecurityError as error:
            raise InputError(f"{self.name} does what no template may do: {error}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise BadRowError(
                f"the chat template refuses it: {str(error).rstrip('.'):.500}"
            ) from None
        return "".join(parts)
