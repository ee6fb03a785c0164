"""Changing one method of another library's object for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = vars(owner).get(name)
    vars(owner)[name] = method  # Keras would track what `setattr` gives a model.
    try:
        yield
    finally:
        del vars(owner)[name]
        if before:
            vars(owner)[name] = before
