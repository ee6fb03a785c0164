"""What is public, and which way imports point."""

import ast
import dataclasses
import inspect
import pkgutil
import pydoc
import typing
from pathlib import Path

import pytest

import tfshards
from tfshards import memory
from tfshards._build.options import RowOptions, WriteOptions
from tfshards._commands import keywords
from tfshards._sources.records.options import RecordOptions
from tfshards._stages.holdout import SplitOptions

PACKAGE = Path(tfshards.__file__).parent
# Each may import those before it. The command line also calls the public functions by name.
LAYERS = [
    "base",
    "storage",
    "format",
    "inputs",
    "tokenizers",
    "order",
    "plan",
    "collaters",
    "numpy",
    "torch",
    "flow",
    "build",
    "sources",
    "stages",
    "sinks",
    "view",
    "commands",
    "data",
    "memory",
    "keras",
    "cli",
]
FORBIDDEN = {
    "order": ("tfshards._storage", "tfshards._format", "tfshards._inputs"),  # It does no I/O.
    "view": ("tfshards._sources",),
    "sinks": ("tfshards._sources", "tfshards._stages"),
    "commands": tuple(f"tfshards._build.{each}" for each in ("appending", "job", "dataset_sink")),
    "data": tuple(
        f"tfshards._{each}"
        for each in ("flow", "build", "sources", "stages", "sinks", "view", "commands")
    ),
}
# The methods of datasets and selections call these commands.
FROM_THE_TOP = {f"tfshards.{name}" for name in ("__version__", "inspect", "select", "split")}
FROM_THE_TOP |= {"tfshards._commands.scanning.copies_in"}  # For `Plan.exposures`.


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_point_one_way(layer):
    allowed = tuple(f"tfshards._{each}." for each in LAYERS[: LAYERS.index(layer) + 1])
    paths = list((PACKAGE / f"_{layer}").rglob("*.py"))
    assert paths
    for path in paths:
        names = set(imports_of(path)) - FROM_THE_TOP
        assert all(n.startswith(allowed) for n in names if n.startswith(("tfshards", "."))), path
        assert not any(name.startswith(FORBIDDEN.get(layer, ())) for name in names), path
        if layer == "collaters":  # They import a library only for a batch of its own.
            continue
        assert layer in ("data", "memory", "keras") or not any(
            n.startswith("tensorflow") for n in names
        )
        assert layer == "torch" or not any(name.startswith("torch") for name in names)


def test_only_the_listed_names_are_public():
    modules = {each.name for each in pkgutil.iter_modules([str(PACKAGE)])}
    assert modules == {
        "__main__",
        "keras",
        "memory",
        "numpy",
        "torch",
        *(f"_{layer}" for layer in LAYERS),
    }
    for module in (tfshards, memory, tfshards.numpy):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
    errors = {kind.__name__ for kind in tfshards.Error.__subclasses__()}
    assert errors <= set(tfshards.__all__)


@pytest.mark.parametrize(
    ("kind", "typed", "function"),
    [
        (WriteOptions, keywords.WriteKeywords, "tokenize"),
        (RowOptions, keywords.RowKeywords, "import_table"),
        (RecordOptions, keywords.RecordKeywords, "tokenize_chat"),
        (SplitOptions, keywords.SplitKeywords, "import_files"),
    ],
)
def test_shared_options_are_visible_and_typed(kind, typed, function):
    fields = [field for field in dataclasses.fields(kind) if field.init]
    assert typing.get_type_hints(typed) == {field.name: field.type for field in fields}
    function = getattr(tfshards, function)
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    for field in fields:
        assert inspect.signature(function).parameters[field.name].default == field.default
        assert f"\n        {field.name}: " in shown
    with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) .* Did you mean 'workers'"):
        function("in", "out", worker=2)


def test_no_public_function_hides_its_options():
    for module in (tfshards, memory, tfshards.numpy):
        for name in filter(lambda n: inspect.isfunction(getattr(module, n)), module.__all__):
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            assert all(each.kind != each.VAR_KEYWORD for each in parameters), name
