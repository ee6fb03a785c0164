"""Public names that are imported on first use, so that only the readers ever load TensorFlow."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import lazy_loader

from tfshards._base.errors import may_need_tensorflow


def names_in_stub(
    package: str, file: str, *, public_name: str, unlisted_modules: Sequence[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Returns a package's `__getattr__`, `__dir__` and `__all__`, from its `__init__.pyi`."""
    load, list_names, names = lazy_loader.attach_stub(package, file)

    def get(name: str) -> Any:
        if name in unlisted_modules:
            return importlib.import_module(f"{package}.{name}")
        if name not in names:
            raise AttributeError(f"module {public_name!r} has no attribute {name!r}")
        with may_need_tensorflow(f"{public_name}.{name}"):
            return load(name)

    return get, list_names, names
