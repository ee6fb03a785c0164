"""Exact, fast and reproducible TFRecord shards for `tf.data`.

The names in `__all__`, here and in `tfshards.memory`, are the public interface. The other
subpackages are not part of it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfshards.errors import (
    DatasetError,
    Error,
    InputError,
    OptionError,
    StorageError,
    UserCodeError,
    WorkerError,
)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tfshards import memory
    from tfshards.build.options import RowOptions, WriteOptions
    from tfshards.commands.adopt import adopt
    from tfshards.commands.convert import convert
    from tfshards.commands.export import export
    from tfshards.commands.head import head
    from tfshards.commands.import_datastore import import_datastore
    from tfshards.commands.import_hdf5 import import_hdf5
    from tfshards.commands.import_memmap import import_memmap
    from tfshards.commands.import_tokens import import_tokens
    from tfshards.commands.inspect import inspect
    from tfshards.commands.query import query
    from tfshards.commands.reshard import reshard
    from tfshards.commands.tokenize import tokenize
    from tfshards.commands.verify import verify
    from tfshards.commands.write import write, write_tasks
    from tfshards.data.batches import eval_batches, train_batches
    from tfshards.data.read import read
    from tfshards.format.dataset import Dataset, open
    from tfshards.format.schema import Field
    from tfshards.format.selection import Selection

# Each name is imported on first use, so that only the readers ever load TensorFlow.
_MODULES = {
    "Dataset": "format.dataset",
    "Field": "format.schema",
    "RowOptions": "build.options",
    "Selection": "format.selection",
    "WriteOptions": "build.options",
    "adopt": "commands.adopt",
    "convert": "commands.convert",
    "eval_batches": "data.batches",
    "export": "commands.export",
    "head": "commands.head",
    "import_datastore": "commands.import_datastore",
    "import_hdf5": "commands.import_hdf5",
    "import_memmap": "commands.import_memmap",
    "import_tokens": "commands.import_tokens",
    "inspect": "commands.inspect",
    "open": "format.dataset",
    "query": "commands.query",
    "read": "data.read",
    "reshard": "commands.reshard",
    "tokenize": "commands.tokenize",
    "train_batches": "data.batches",
    "verify": "commands.verify",
    "write": "commands.write",
    "write_tasks": "commands.write",
}

__all__ = [
    "Dataset",
    "DatasetError",
    "Error",
    "Field",
    "InputError",
    "OptionError",
    "RowOptions",
    "Selection",
    "StorageError",
    "UserCodeError",
    "WorkerError",
    "WriteOptions",
    "adopt",
    "convert",
    "eval_batches",
    "export",
    "head",
    "import_datastore",
    "import_hdf5",
    "import_memmap",
    "import_tokens",
    "inspect",
    "memory",
    "open",
    "query",
    "read",
    "reshard",
    "tokenize",
    "train_batches",
    "verify",
    "write",
    "write_tasks",
]


def __getattr__(name: str) -> Any:
    if name == "memory":
        return importlib.import_module("tfshards.memory")
    if name not in _MODULES:
        raise AttributeError(f"module 'tfshards' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfshards.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
