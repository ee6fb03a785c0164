"""Rendering a chat template, which is someone else's code, as `transformers` does."""

import datetime
import functools
import json
import re
import sys
import types
from collections.abc import Callable, Iterable, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.runtime import LoopContext, Macro, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tfshards._base.errors import InputError, OptionError
from tfshards._flow.bad_rows import BadRowError
from tfshards._stages.chat import costs
from tfshards._stages.chat.costs import TooMuchError, check_size, cost_of, size_of

# The limits for one conversation. A step is a call, or a run of a short loop body or macro.
MAX_STEPS = 10_000_000
MAX_BYTES = 1_000_000_000  # All that its operations read and make, which bounds memory and time.
_NODES_IN_A_STEP = 64
_MAX_NUMBER_BITS = 4096
_SHORT_LITERAL = 256
_SHORT = 1 << 16  # A shorter text needs no check of its size.

# A `generation` tag writes these two variables around its content.
OPENING, CLOSING = "tfshards_opening", "tfshards_closing"
_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False).encode
_USUAL_JSON_OPTIONS: Any = ({}, {"indent": 2}, {"indent": 4}, {"ensure_ascii": False})
_JSON_COST = 16  # For each character that is written.
_DICT_ATTRIBUTES = frozenset(dir(dict))
# The attributes that templates use most, all of which Jinja's sandbox allows.
_SAFE_ATTRIBUTES = {
    LoopContext: {"index", "index0", "first", "last", "length", "previtem", "nextitem"},
    dict: {"get", "items", "keys", "values"},
    str: {"strip", "lstrip", "rstrip", "split", "replace", "startswith", "endswith"},
}


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        before, after = (nodes.Output([nodes.Name(name, "load")]) for name in (OPENING, CLOSING))
        return nodes.Scope([before, *body, after]).set_lineno(line)


class _Metering(NodeTransformer):
    """Puts the environment's meters around whatever a template does without calling it."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        steps = _steps_of(node) if isinstance(node, nodes.Stmt) else 0
        if isinstance(node, nodes.Concat):
            parts = nodes.Tuple(list(map(self.visit, node.nodes)), "load")
            return _through("_joined", parts)
        if _is_literal(node):
            return node
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_counted", node.iter, nodes.Const(steps))
            case nodes.Macro() | nodes.CallBlock() | nodes.Block():
                node.body.insert(0, nodes.ExprStmt(_through("_step", nodes.Const(steps))))
            case nodes.Output():
                node.nodes = [_through("_written", each) for each in node.nodes]
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=to)]) if _is_literal(to):
                pass
            case nodes.Compare():
                # A comparison ends with its shorter side, so only a search needs both measured.
                node.expr = _through("_read", node.expr)
                for each in node.ops:
                    if each.op in ("in", "notin") or len(node.ops) > 1:
                        each.expr = _through("_searched", each.expr)
            case nodes.Pair():
                node.key = _through("_read", node.key)
            case nodes.Sub():
                node.left, node.right = _through("_read", node.left), _through("_read", node.right)
                return _through("_made", node)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
                node.arg = _through("_read", node.arg)
            case nodes.Add() | nodes.Getitem() | nodes.List() | nodes.Dict():
                return _through("_made", node)
            case nodes.Tuple(ctx="load"):
                return _through("_made", node)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args or node.dyn_kwargs:
                node.dyn_args = node.dyn_args and _through("_unpacked", node.dyn_args)
                node.dyn_kwargs = node.dyn_kwargs and _through("_unpacked", node.dyn_kwargs)
        return node


def _steps_of(node: nodes.Node) -> int:
    return 1 + sum(1 for _ in node.find_all(nodes.Node)) // _NODES_IN_A_STEP


def _is_literal(node: nodes.Node) -> bool:
    """Whether a node is a short constant, or a list of them, and so needs no meter."""
    if isinstance(node, nodes.List | nodes.Tuple):
        return all(isinstance(each, nodes.Const) and _is_literal(each) for each in node.items)
    if isinstance(node, nodes.Const):
        return not isinstance(node.value, str) or len(node.value) < _SHORT_LITERAL
    return isinstance(node, nodes.TemplateData)


def _through(meter: str, node: Any, *arguments: nodes.Expr) -> Any:
    if _is_literal(node) and meter in ("_read", "_written", "_searched"):
        return node
    return nodes.Filter(node, meter, list(arguments), [], None, None)


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which blocks access to Python, with added limits on steps and bytes."""

    intercepted_binops = frozenset(["*", "**", "%"])

    def __init__(self, date: datetime.date) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        # Nothing is allowed before a rendering, or Jinja would work out constants as it compiles.
        self.steps_left = self.bytes_left = -1
        self.recursion_steps = 1
        self.tool_ids = set[int]()
        self._metered_json = self._metered("tojson", _to_json)
        for table, free in [(self.filters, costs.FREE_FILTERS), (self.tests, costs.FREE_TESTS)]:
            table |= {name: self._metered(name, table[name]) for name in table.keys() - free}
        meters = (self._step, self._counted, self._unpacked, self._read, self._searched)
        meters += (self._written, self._made, self._joined)  # type: ignore[assignment]
        self.filters |= {meter.__name__: meter for meter in meters} | {"tojson": self._json}
        self.globals |= {"raise_exception": _raise, "strftime_now": functools.partial(_time, date)}
        del self.globals["lipsum"]  # It writes random text of any length.

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Shortcuts to what the base class returns, after checks that take most of a rendering.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[:1] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step(1)
        # Jinja adds these for functions that take its context, and a template has none.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        if type(function) is Macro:
            return function(context.eval_ctx, *args, **kwargs)
        if type(function) is LoopContext:
            values = args[0] if args else kwargs.pop("iterable")
            return function(self._counted(values, self.recursion_steps), *args[1:], **kwargs)
        if function is Namespace and not args:
            self._made(kwargs)
            return Namespace(kwargs)
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        args = tuple(map(_listed, args))
        given = [*args, *kwargs.values()]
        if name == "join" and args:  # The filter has these two the other way round.
            subject, given = args[0], [subject]
        self._spend(size_of(given) if subject is None else cost_of(name, subject, given))
        if type(function) is types.BuiltinMethodType:  # This needs none of Jinja's slow checks.
            return self._made(function(*args, **kwargs))
        return self._made(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                _check_bits(left.bit_length() * right)
        elif operator == "%":
            self._spend(cost_of(operator, left, [right]))
        else:
            for one, other in [(left, right), (right, left)]:
                if isinstance(one, Sized) and isinstance(other, int):
                    check_size(size_of(one) * other)
        return self._made(self.binop_table[operator](left, right))

    def concat(self, parts: Iterable[str]) -> str:
        """Joins the output of the template, or of a macro or a block."""
        parts = list(parts)
        check_size(sum(map(len, parts)))
        return self._made("".join(parts))

    def _metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja's context precedes the subject.

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1 or type(args[0]) is not str:
                args = tuple(map(_listed, args))
            self._spend(cost_of(name, args[first], [*args[first + 1 :], *kwargs.values()]))
            return self._made(function(*args, **kwargs))

        return metered

    def _json(self, value: Any, *args: Any, **kwargs: Any) -> str:
        if id(value) not in self.tool_ids or args or kwargs not in _USUAL_JSON_OPTIONS:
            return self._metered_json(value, *args, **kwargs)
        # A tool comes from the input, and measuring it first would take as long as writing it.
        text = _to_json(value, **kwargs)
        self._spend(_JSON_COST * check_size(len(text)))
        return text

    def _step(self, steps: int) -> None:
        self.steps_left -= abs(int(steps))  # A template can call this too, with any number.
        if self.steps_left < 0:
            raise TooMuchError(f"takes over {MAX_STEPS:,} steps")

    def _spend(self, cost: int) -> None:
        self.bytes_left -= cost
        if self.bytes_left < 0:
            raise TooMuchError(f"reads and makes over {MAX_BYTES:,} bytes")

    def _counted(self, values: Iterable[Any], steps: int) -> Iterable[Any]:
        values = values if hasattr(values, "__len__") else list(values)
        self._step(len(values) * steps)  # type: ignore[arg-type]
        return values

    def _unpacked(self, values: Iterable[Any]) -> Iterable[Any]:
        return self._counted(values, 1)

    def _read(self, value: Any) -> Any:
        if type(value) is not int:
            self._spend(len(value) if type(value) is str else size_of(value))
        return value

    def _searched(self, value: Any) -> Any:
        return value if type(value) is dict else self._read(_listed(value))

    def _written(self, value: Any) -> Any:
        return value if type(value) is str else self._read(value)

    def _made(self, value: Any) -> Any:
        if type(value) is str and len(value) < _SHORT < self.bytes_left:
            self.bytes_left -= value.__sizeof__()
        elif type(value) is int:
            _check_bits(value.bit_length())
        else:
            check_size(len(value) if isinstance(value, (str, bytes, list, tuple)) else 0)
            self._spend(sys.getsizeof(value))
        return value

    @jinja2.pass_eval_context
    def _joined(self, context: Any, parts: tuple[Any, ...]) -> str:
        check_size(sum(map(size_of, parts)))
        return self._made(markup_join(parts) if context.autoescape else str_join(parts))


def _listed(value: Any) -> Any:
    """Runs a lazy filter such as `map` to its end, so that its result can be measured."""
    return list(value) if hasattr(type(value), "__next__") else value


def _check_bits(bits: int) -> None:
    if bits > _MAX_NUMBER_BITS:
        raise TooMuchError(f"makes a number of over {_MAX_NUMBER_BITS:,} bits")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    if indent is None and separators is None and not ensure_ascii and not sort_keys:
        return _PLAIN_JSON(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _time(date: datetime.date, how: str) -> str:
    check_size(256 * len(how))  # Python makes this much room for the result.
    return date.strftime(how)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _has_tag(node: nodes.Node) -> bool:
    return any(name.name == OPENING for name in node.find_all(nodes.Name))


class Sandbox:
    """A compiled template.

    Attributes:
        has_tag: Whether the template marks its targets with the `generation` tag.
        captures_tag: Whether such a tag is inside a macro or block whose output the template can
            edit afterwards.
        words: The words in its source, among which are all the variables and keys that it reads.
    """

    def __init__(self, source: str, name: str, date: datetime.date) -> None:
        self._arguments, self.name = (source, name, date), name
        self._environment = environment = _Environment(date)
        try:
            tree = environment.parse(source)
            environment.recursion_steps = _steps_of(tree)
            _Metering().visit(tree)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise OptionError(f"{name}{line}: this is no valid Jinja template: {error}") from None
        self.words = frozenset(re.findall(r"\w+", source))
        self.has_tag = _has_tag(tree)
        captures = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)
        self.captures_tag = any(map(_has_tag, tree.find_all(captures)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, self._arguments

    def render(self, variables: dict[str, Any]) -> str:
        environment, template = self._environment, self._template
        environment.steps_left, environment.bytes_left = MAX_STEPS, MAX_BYTES
        tools = variables.get("tools")
        environment.tool_ids = {id(tools), *map(id, tools)} if isinstance(tools, list) else set()
        context = template.new_context(environment.globals | variables, shared=True)
        try:
            return environment.concat(template.root_render_func(context))
        except (TooMuchError, MemoryError) as error:
            problem = str(error) or "runs out of memory"
            raise InputError(f"{self.name} {problem} for one conversation. Check it.") from None
        except jinja2.exceptions.SecurityError as error:
            raise InputError(f"{self.name} does what no template may do: {error}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            problem = str(error).rstrip(".")
            raise BadRowError(f"the chat template refuses it: {problem:.500}") from None
