"""A digest of a user's function and tasks, which tells a resumed job from a changed one.

Pickles would not do: those of equal values differ from one process to the next.
"""

import functools
import hashlib
import os
import stat
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 16
_PLAIN = (int, float, complex, range, np.generic, type(None))


def fingerprint(value: Any) -> str:
    """Covers data, code with the variables that it uses, and the state of local files it names.

    >>> fingerprint({"b", "a"}) == fingerprint({"a", "b"}) != fingerprint(["a", "b"])
    True
    """
    return _digest(value, (), getattr(getattr(value, "func", value), "__module__", None))


def _digest(value: Any, above: tuple[int, ...], home: str | None) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    digest = hashlib.sha256(type(value).__name__.encode())
    if isinstance(value, str | os.PathLike):
        digest.update(ascii((os.fspath(value), _file_state(value))).encode())
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif isinstance(value, np.memmap):  # It may be far larger than memory.
        digest.update(ascii((value.shape, _file_state(value.filename or ""))).encode())
    elif isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif id(value) not in above and len(above) < _MAX_DEPTH:
        inner = [_digest(part, (*above, id(value)), home) for part in _parts(value, home)]
        digest.update(
            " ".join(sorted(inner) if isinstance(value, set | frozenset) else inner).encode()
        )
    return digest.hexdigest()


def _file_state(path: Any) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def _parts(value: Any, home: str | None) -> Iterator[Any]:
    """Code is followed only within `home`, the user's own module."""
    if isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, np.ndarray):
        yield from value.flat
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, " ".join(value.co_names))
    elif getattr(value, "__module__", None) != home or home is None:
        yield str(getattr(value, "__name__", "")).encode()
        if isinstance(value, types.SimpleNamespace) or hasattr(value, "__dataclass_fields__"):
            yield {} if isinstance(value, type) else getattr(value, "__dict__", {})
    elif isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        yield [value.__globals__.get(name) for name in _names(value.__code__)]
    else:
        yield {
            name: each for name, each in getattr(value, "__dict__", {}).items() if name != "__doc__"
        }
        if not isinstance(value, type):
            yield type(value)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
