"""What is public, and which way imports point."""

import ast
import pkgutil
from pathlib import Path

import pytest

import tfshards
from tfshards import memory

PACKAGE = Path(tfshards.__file__).parent
# Each may import those before it. The command line also calls the public functions by name.
LAYERS = [
    "base",
    "format",
    "inputs",
    "order",
    "plan",
    "numpy",
    "torch",
    "tokenizers",
    "sources",
    "build",
    "exports",
    "view",
    "commands",
    "data",
    "memory",
    "cli",
]
FORBIDDEN = {
    "order": ("tfshards._format", "tfshards._inputs"),  # It does no I/O.
    "data": tuple(
        f"tfshards._{each}" for each in ("sources", "build", "exports", "view", "commands")
    ),
}
FROM_THE_TOP = {"tfshards.__version__", "tfshards.inspect"}  # `Dataset._repr_html_` calls the last.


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
        assert layer in ("data", "memory") or not any(n.startswith("tensorflow") for n in names)
        assert layer == "torch" or not any(name.startswith("torch") for name in names)


def test_only_the_listed_names_are_public():
    modules = {each.name for each in pkgutil.iter_modules([str(PACKAGE)])}
    assert modules == {"__main__", "memory", "numpy", "torch", *(f"_{layer}" for layer in LAYERS)}
    for module in (tfshards, memory, tfshards.numpy):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
    errors = {kind.__name__ for kind in tfshards.Error.__subclasses__()}
    assert errors <= set(tfshards.__all__)
