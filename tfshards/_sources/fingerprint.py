"""A digest of a user's function and tasks, which tells a resumed job from a changed one.

Pickles would not do: those of equal values differ from one process to the next.
"""

import contextlib
import copyreg
import functools
import hashlib
import os
import stat
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_MAX_DEPTH = 32
_PLAIN = (int, float, complex, range, np.generic, type(None))
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(os.__file__).parent, Path(__file__).parents[1]))


def fingerprint(value: Any) -> str:
    """Covers data, code with the variables that it uses, and the state of local files it names.

    >>> fingerprint({"b", "a"}) == fingerprint({"a", "b"}) != fingerprint(["a", "b"])
    True
    """
    return _Walk(getattr(getattr(value, "func", value), "__module__", None)).digest(value, 0)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


class _Walk:
    """Follows the user's own code: that of the module `home`, and any that is not installed."""

    def __init__(self, home: str | None) -> None:
        self._home = home
        self._seen: dict[int, tuple[str, Any]] = {}  # Holding a value keeps its id from reuse.

    def digest(self, value: Any, depth: int) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        digest = hashlib.sha256(type(value).__name__.encode())
        if isinstance(value, str | os.PathLike):
            digest.update(ascii((os.fspath(value), _file_state(value))).encode())
        elif isinstance(value, bytes | bytearray):
            digest.update(value)
        elif isinstance(value, np.memmap):  # It may be far larger than memory.
            digest.update(ascii((value.shape, _file_state(value.filename or ""))).encode())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif id(value) in self._seen:
            return self._seen[id(value)][0]
        elif depth < _MAX_DEPTH:
            self._seen[id(value)] = "a cycle", value
            inner = [self.digest(part, depth + 1) for part in self._parts(value)]
            is_set = isinstance(value, set | frozenset)
            digest.update(" ".join(sorted(inner) if is_set else inner).encode())
            self._seen[id(value)] = digest.hexdigest(), value
        return digest.hexdigest()

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | set | frozenset):
            yield from value
        elif isinstance(value, np.ndarray):
            yield value.tolist()
        elif isinstance(value, Mapping):
            for item in value.items():
                yield from item
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            yield value.__wrapped__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, " ".join(value.co_names))
        elif not isinstance(value, type | types.FunctionType | types.ModuleType):
            yield from (type(value), _state(value))
        elif not self._is_users(value):
            yield value.__name__.encode()
        elif isinstance(value, types.FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            cells = value.__closure__ or ()
            yield [cell.cell_contents for cell in cells if cell != types.CellType()]
            yield [value.__globals__.get(name) for name in _names(value.__code__)]
        else:
            yield getattr(value, "__bases__", ())
            # Python's own entries come and go, as `__slotnames__` does with the first pickle.
            own = vars(value).items()
            yield {name: each for name, each in own if name[:2] != "__" or callable(each)}

    def _is_users(self, code: Any) -> bool:
        name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        return name in (self._home, "__main__") or bool(file and not is_library(file))


def _state(instance: Any) -> Any:
    """What a pickle would hold of it, or else its attributes."""
    with contextlib.suppress(Exception):
        registered = copyreg.dispatch_table.get(type(instance))
        reduced = registered(instance) if registered else instance.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced.encode()
        return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
    return getattr(instance, "__dict__", None)


def _file_state(path: Any) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
