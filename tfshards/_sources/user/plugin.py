"""Loads MindRecord plug-ins, always in a worker, since importing one may change the process."""

import builtins
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError, OptionError, as_names, check_int
from tfshards._format.schema import Schema, parse_schema
from tfshards._inputs.files import InputFile
from tfshards._sources.user.fingerprint import fingerprint
from tfshards._sources.user.tasks import seed_globally, user_code

MAX_TASKS = 10_000_000
_API = "mr_api"
_ARGUMENTS = "mr_argument.pickle"
_PACKAGE = "tfshards_plugin"
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(os.__file__).parent, Path(__file__).parents[1]))
_REQUIRED = ("mindrecord_schema", "mindrecord_task_number", "mindrecord_dict_data")


class Facts(NamedTuple):
    """What importing a plug-in has shown.

    Attributes:
        files: The plug-in's source files.
        lists: A digest of each list, tuple or array at the module's top level. Plug-ins usually
            index such a list by task number, so it must be the same in every worker.
    """

    schema: Schema
    index_fields: list[str]
    num_tasks: int
    files: list[InputFile]
    lists: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Plugin:
    """A plug-in as the user named it. With `expected` facts, it can be called to read a task."""

    name: str
    arguments: list[str]
    expected: Facts | None = None

    def facts(self) -> Facts:
        return self._loaded[1]

    def __call__(self, task: int) -> Any:
        module, found = self._loaded
        assert self.expected is not None
        for name, digest in self.expected.lists.items():
            if found.lists.get(name) != digest:
                raise ValueError(
                    f"{name} differs between two imports of {module.__file__}, so tasks could "
                    "repeat or miss rows. Sort it, or give its shuffle a seed."
                )
        # Seed again, since a worker's first task has just imported the module, which may draw
        # random numbers.
        seed_globally(task)
        return module.mindrecord_dict_data(task)

    @functools.cached_property
    def _loaded(self) -> tuple[types.ModuleType, Facts]:
        sys.stdout = sys.stderr  # Standard output is for results.
        sys.dont_write_bytecode = True
        sys.argv = [self.name, *self.arguments]
        sys.path.insert(0, os.getcwd())
        seed_globally(0)
        # The caller may have imported it already, with other arguments.
        sys.modules.pop(f"{self.name}.{_API}", None) or sys.modules.pop(self.name, None)
        before = set(sys.modules)
        with _arguments_file(self.arguments):
            module = _import(self.name)
        return module, _facts(module, before)


@contextlib.contextmanager
def _arguments_file(arguments: list[str]) -> Iterator[None]:
    """Makes `mr_argument.pickle`, from which plug-ins read their arguments, seem to exist here.

    A real file in the current folder would collide with another run's. Importing in another folder
    would break the relative paths that the plug-in opens or resolves meanwhile.
    """
    real_open, real_stat, path = io.open, os.stat, os.path.abspath(_ARGUMENTS)

    def is_it(file: Any) -> bool:
        return isinstance(file, str | Path) and os.path.abspath(file) == path

    def fake_open(file: Any, *more: Any, **options: Any) -> Any:
        if is_it(file):
            return io.BytesIO(pickle.dumps(arguments))
        return real_open(file, *more, **options)

    def fake_stat(path: Any, **options: Any) -> Any:
        return real_stat(__file__ if is_it(path) else path, **options)

    builtins.open, io.open, os.stat = fake_open, fake_open, fake_stat
    try:
        yield
    finally:
        builtins.open, io.open, os.stat = real_open, real_open, real_stat


def _import(name: str) -> types.ModuleType:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    file = path / f"{_API}.py" if path.is_dir() else path
    if file.is_file() and file.suffix == ".py":
        with user_code(f"Importing {file}"):
            return _import_file(file)
    with user_code(f"Importing {name}"):
        spec = _find(f"{name}.{_API}") or _find(name)
        if spec and spec.origin and not (path.is_dir() and spec.submodule_search_locations):
            return importlib.import_module(spec.name)
    problem = f"has no {_API}.py" if path.is_dir() else "is no Python file, folder or module"
    raise InputError(f"{name} {problem}. Name {_API}.py, or the folder or package that holds it.")


def _find(name: str) -> Any:
    """Returns a module's spec, or None. This imports its parent packages, which may raise."""
    if not all(map(str.isidentifier, name.split("."))):
        return None
    above = name.rpartition(".")[0]
    if above and not getattr(_find(above), "submodule_search_locations", None):
        return None
    return importlib.util.find_spec(name)


def _import_file(file: Path) -> types.ModuleType:
    """Imports a file with its folder as its package, even if the folder's name is no identifier."""
    sys.path[1:1] = [str(file.parent)]
    sys.path.append(str(file.parent.parent))
    sys.modules[_PACKAGE] = package = types.ModuleType(_PACKAGE)
    package.__path__ = [str(file.parent)]
    spec: Any = importlib.util.spec_from_file_location(f"{_PACKAGE}.{_API}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _facts(module: types.ModuleType, before: set[str]) -> Facts:
    """Inspects an imported plug-in. `before` names the modules that were loaded before it."""
    file = str(module.__file__)
    if missing := [name for name in _REQUIRED if not hasattr(module, name)]:
        raise InputError(f"{file} does not define {' or '.join(missing)}, which a plug-in must.")
    with user_code(f"mindrecord_task_number() of {file}"):
        count = module.mindrecord_task_number()
    try:
        count = check_int("mindrecord_task_number()", count, 0, MAX_TASKS)
        schema = parse_schema(module.mindrecord_schema)
        indexed = getattr(module, "mindrecord_index_fields", None)
        if indexed is None:
            indexed = [name for name, f in schema.items() if not f.shape and f.dtype != "bytes"]
        else:
            indexed = as_names("mindrecord_index_fields", indexed)
    except OptionError as error:
        raise InputError(f"{file}: {error}") from None
    lists = {
        name: fingerprint(value)
        for name, value in vars(module).items()
        if isinstance(value, list | tuple | np.ndarray)
    }
    return Facts(schema, indexed, max(count, 1), _source_files(file, before), lists)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


def _source_files(main: str, before: set[str]) -> list[InputFile]:
    """Returns the plug-in's file and the modules that it imported, except other libraries'."""
    modules = (each for name, each in sys.modules.items() if name not in before)
    loaded = {getattr(each, "__dict__", {}).get("__file__") for each in modules}
    installed = (f"{os.path.dirname(main)}/",) if _is_library(main) else ()
    own = {f for f in loaded if f and (f.startswith(installed) or not _is_library(f))} - {main}
    files = [main, *sorted(filter(os.path.isfile, own))]
    contents = {file: Path(file).read_bytes() for file in files}
    return [
        InputFile(file, len(content), hashlib.sha256(content).hexdigest())
        for file, content in contents.items()
    ]
