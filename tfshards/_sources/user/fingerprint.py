"""A digest of a user's data and code, which detects many changes to a job, though not all.

A hash of the pickle would not work, since equal values pickle differently from one process to the
next.
"""

import contextlib
import copyreg
import hashlib
import os
import stat
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 32
_PLAIN = (int, float, complex, range, np.generic, type(None))


def fingerprint(value: Any, *, with_files: bool = True) -> str:
    """Returns a digest of a value.

    It covers plain data, a function's own code and closure, and with `with_files` the size and time
    of each local file that the value names.

    >>> fingerprint({"b", "a"}) == fingerprint({"a", "b"}) != fingerprint(["a", "b"])
    True
    """
    return _digest(value, 0, {}, _file_state if with_files else lambda _: None)


def _digest(
    value: Any, depth: int, seen: dict[int, tuple[str, Any]], state_of: Callable[[Any], object]
) -> str:
    """Hashes one value. `seen` keeps each visited object alive, so its `id` is not reused."""
    if isinstance(value, _PLAIN):
        return repr(value)
    digest = hashlib.sha256(type(value).__name__.encode())
    if isinstance(value, str | os.PathLike):
        digest.update(ascii((os.fspath(value), state_of(value))).encode())
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif isinstance(value, np.memmap):  # It may be far larger than memory.
        digest.update(ascii((value.shape, state_of(value.filename or ""))).encode())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif id(value) in seen:
        return seen[id(value)][0]
    elif depth < _MAX_DEPTH:
        seen[id(value)] = "a cycle", value
        inner = [_digest(part, depth + 1, seen, state_of) for part in _parts(value)]
        is_set = isinstance(value, set | frozenset)
        digest.update(" ".join(sorted(inner) if is_set else inner).encode())
        seen[id(value)] = digest.hexdigest(), value
    return digest.hexdigest()


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, type | types.ModuleType):
        return [value.__name__.encode()]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, " ".join(value.co_names)]
    if isinstance(value, types.FunctionType):
        cells = [each.cell_contents for each in value.__closure__ or () if each != types.CellType()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
    return [type(value), _state(value)]


def _state(instance: Any) -> Any:
    """Returns the state that pickling would save of an object, or else its attributes."""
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
